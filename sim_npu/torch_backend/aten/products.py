"""PyTorch's matrix products, by the quickest route that this CPU has."""

import functools
from typing import Any

import numpy as np
import torch

from sim_npu.kernels.core.products import has_bfloat16
from sim_npu.ops.define.repeats import equal_runs
from sim_npu.torch_backend.internals import threads

NAMES = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_int_mm")

_MM = torch.ops.aten.mm.default
_HALVES = (torch.float16, torch.bfloat16)
_FEW_ROWS = 4
"""Up to here PyTorch's own dot products of a half type are quicker than widening the weight."""
_ALIKE_ROWS = 8
"""From here on a row's sums are taken in the same order, however many rows there are."""
_WIDENED = 1 << 21
"""A larger weight is widened in blocks of this many elements, which stay in the cache."""


def multiply(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    left, right = args[-2:]
    if left.dtype not in _HALVES:
        if right.dtype in _HALVES and left.dtype == torch.float32 and op is _MM:
            return op(left, right.float())  # SGLang's indexer counts on this of the device.
        return op(*args, **kwargs)
    is_plain = "out" not in kwargs and _is_plain(args)
    if is_plain and left.shape[0] > 1 and (runs := _equal_rows(left)):  # As in a dummy run.
        product = functools.partial(_once_each, op, args, kwargs, *runs)
        return threads.alone(product) if right.nbytes in threads.MODEST else product()
    return _in_half(op, args, kwargs, is_plain)


def _is_plain(args: list[Any]) -> bool:
    """Whether two matrices fit each other, and any bias is one row. PyTorch refuses misfits."""
    *bias, left, right = args
    fits = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]
    return fits and (not bias or bias[0].shape == right.shape[1:])


def _equal_rows(left: torch.Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    return None if left.is_neg() else equal_runs([left.view(torch.int16).numpy()])


def _once_each(
    op: Any, args: list[Any], kwargs: dict[str, Any], firsts: np.ndarray, counts: np.ndarray
) -> torch.Tensor:
    *bias, left, right = args
    rows = max(len(firsts), min(left.shape[0], _ALIKE_ROWS))
    some = left.index_select(0, torch.from_numpy(np.resize(firsts, rows)))
    result = _in_half(op, [*bias, some, right], kwargs, is_plain=True)
    return result.index_select(0, torch.from_numpy(np.arange(len(firsts)).repeat(counts)))


def _in_half(op: Any, args: list[Any], kwargs: dict[str, Any], is_plain: bool) -> Any:
    """A half type that the CPU lacks goes by way of float32, which is tens of times faster."""
    *bias, left, right = args
    if (dtype := left.dtype) == torch.bfloat16 and has_bfloat16():
        return op(*args, **kwargs)
    options = dict(kwargs)
    out = options.pop("out", None)
    few = _FEW_ROWS if right.stride()[-2:-1] == (1,) else 1
    operands = args if out is None else [*args, out]
    if left.shape[-2:-1] <= (few,) or any(x.dtype != dtype for x in operands):
        return op(*args, **kwargs)
    if is_plain and right.numel() > _WIDENED:
        step, wide = max(_WIDENED // len(right), len(left)), left.float()
        blocks = zip(*(x.split(step, -1) for x in (*bias, right)), strict=True)
        parts = (op(*(x.float() for x in own), wide, y.float(), **options) for *own, y in blocks)
        return torch.cat([part.to(dtype) for part in parts], 1)
    result = op.overloadpacket(*(x.float() for x in args), **options)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)
