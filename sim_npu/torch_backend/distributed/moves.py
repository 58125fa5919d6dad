"""How each kind of collective moves and combines data. Tensors here are the host's aliases."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

Parts = Mapping[int, torch.Tensor]
"""Tensors by the rank that they go to or come from."""
FACTOR = -1
"""Stands in place of a rank for a reduction's factor."""

_COMBINE = {"MIN": torch.minimum, "MAX": torch.maximum, "PRODUCT": torch.mul}
_THROUGH_INT32 = (torch.bool, torch.uint8, torch.int16)


class Reduction(NamedTuple):
    name: str
    factor: Any = None
    """What PREMUL_SUM multiplies by: a number, or a tensor without axes."""

    def before(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.int() if tensor.dtype in _THROUGH_INT32 else tensor
        return tensor if self.factor is None else tensor * self.factor

    def after(self, total: torch.Tensor, size: int, output: torch.Tensor) -> None:
        if total is not output:
            output.copy_(total.view(output.shape))
        if self.name == "AVG":
            output.div_(size)


class Move(NamedTuple):
    """One rank's share of a collective. A reduction that sends nothing is done in place."""

    rank: int
    size: int
    sends: Parts
    receives: Parts
    op: Reduction | None = None

    @property
    def inputs(self) -> Parts:
        return self.receives if self.op and not self.sends else self.sends

    @property
    def reads(self) -> Parts:
        """The inputs, and the factor if that is a tensor."""
        factor = self.op and self.op.factor
        return {**self.inputs, FACTOR: factor} if isinstance(factor, torch.Tensor) else self.inputs

    @property
    def outputs(self) -> Parts:
        """A reduction has one, whichever rank's part it receives."""
        return {peer: x for peer, x in self.receives.items() if not self.op or peer == self.rank}

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Move":
        """The same move on what `function` gives for each tensor."""
        op, reads = self.op, self.reads
        return self._replace(
            sends={peer: function(x) for peer, x in self.sends.items()},
            receives={peer: function(x) for peer, x in self.receives.items()},
            op=op._replace(factor=function(op.factor)) if op and FACTOR in reads else op,
        )

    def run(self, link: Any, tag: int) -> None:
        if self.op is None:
            self._exchange(self.sends, self.receives, link, tag)
        elif self.sends:
            self._reduce(self.op, link, tag)
        else:
            self._all_reduce(self.op, link)

    def _exchange(self, sends: Parts, receives: Parts, link: Any, tag: int) -> None:
        staged = {peer: x.contiguous() for peer, x in receives.items() if peer != self.rank}
        if link is not None:
            others = {peer: x.contiguous() for peer, x in sends.items() if peer != self.rank}
            link.exchange(others, staged, tag)
        for peer, output in receives.items():
            source = sends[peer] if peer == self.rank else staged[peer]
            if source.data_ptr() != output.data_ptr():
                output.copy_(source.reshape(output.shape))

    def _reduce(self, op: Reduction, link: Any, tag: int) -> None:
        """Combines what every rank sends to this one, in order of rank."""
        sends = {peer: op.before(x) for peer, x in self.sends.items()}
        own = sends.get(self.rank)
        parts = {} if own is None else {r: own.new_empty(own.numel()) for r in range(self.size)}
        self._exchange(sends, parts, link, tag)
        if parts:
            combine: Callable[..., torch.Tensor] = _COMBINE.get(op.name, torch.add)
            op.after(functools.reduce(combine, parts.values()), self.size, self.receives[self.rank])

    def _all_reduce(self, op: Reduction, link: Any) -> None:
        total = op.before(tensor := self.receives[self.rank])
        if link is not None and total.numel():
            kind = getattr(dist.ReduceOp, op.name if op.name in _COMBINE else "SUM")
            link.gloo.allreduce([total], kind).wait()
        op.after(total, self.size, tensor)
