"""How each kind of collective moves and combines data. Tensors here are the host's aliases."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

Parts = Mapping[int, torch.Tensor]
"""Tensors by the rank that they go to or come from."""

_COMBINE = {"MIN": torch.minimum, "MAX": torch.maximum, "PRODUCT": torch.mul}
_THROUGH_INT32 = (torch.bool, torch.uint8, torch.int16)


class Reduction(NamedTuple):
    name: str
    factor: Any = None
    """What PREMUL_SUM multiplies by."""

    def before(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.int() if tensor.dtype in _THROUGH_INT32 else tensor
        return tensor if self.factor is None else tensor * self.factor

    def after(self, total: torch.Tensor, size: int, output: torch.Tensor) -> None:
        if total is not output:
            output.copy_(total.view(output.shape))
        if self.name == "AVG":
            output.div_(size)


def exchange(rank: int, sends: Parts, receives: Parts, link: Any, tag: int) -> None:
    staged = {peer: x.contiguous() for peer, x in receives.items() if peer != rank}
    if link is not None:
        link.exchange(
            {peer: x.contiguous() for peer, x in sends.items() if peer != rank}, staged, tag
        )
    for peer, output in receives.items():
        source = sends[rank] if peer == rank else staged[peer]
        if source.data_ptr() != output.data_ptr():
            output.copy_(source.reshape(output.shape))


def reduce(
    rank: int, size: int, op: Reduction, sends: Parts, output: Any, link: Any, tag: int
) -> None:
    """Combines what every rank sends to this one, in order of rank. `output` is `None` if none."""
    sends = {peer: op.before(x) for peer, x in sends.items()}
    sources = range(0 if output is None else size)
    parts = {peer: sends[rank].new_empty(sends[rank].numel()) for peer in sources}
    exchange(rank, sends, parts, link, tag)
    if parts:
        combine: Callable[..., torch.Tensor] = _COMBINE.get(op.name, torch.add)
        op.after(functools.reduce(combine, parts.values()), size, output)


def all_reduce(size: int, op: Reduction, tensor: torch.Tensor, link: Any, tag: int) -> None:
    total = op.before(tensor)
    if link is not None and total.numel():
        kind = getattr(dist.ReduceOp, op.name if op.name in _COMBINE else "SUM")
        link.gloo.allreduce([total], kind).wait()
    op.after(total, size, tensor)
