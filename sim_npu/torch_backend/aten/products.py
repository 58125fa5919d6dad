"""PyTorch's matrix products, by the quickest route that this CPU has."""

from typing import Any

import torch

from sim_npu.kernels.core.products import has_bfloat16

NAMES = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_int_mm")


def multiply(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A half type that the CPU lacks goes by way of float32, which is tens of times faster."""
    options, dtype = dict(kwargs), args[0].dtype
    out = options.pop("out", None)
    slow = dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bfloat16())
    operands = args if out is None else [*args, out]
    if not slow or args[-2].shape[-2:-1] <= (1,) or any(x.dtype != dtype for x in operands):
        return op(*args, **kwargs)
    result = op.overloadpacket(*(x.float() for x in args), **options)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)
