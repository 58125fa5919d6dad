"""A group's own state, from which the process group and the fused operators start collectives."""

import itertools
import weakref
from typing import Any

import torch

from sim_npu.device import Device, Stream
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.bridge import format_of
from sim_npu.torch_backend.distributed import checks, operands
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.collective import Collective
from sim_npu.torch_backend.distributed.link import Lane, Link
from sim_npu.torch_backend.distributed.moves import Move, Parts, Reduction
from sim_npu.verdict.callers import caller

LONGEST_PLACE = 200


def _counts(parts: Parts) -> dict[str, int]:
    return {f"{peer}": tensor.numel() for peer, tensor in parts.items()}


class Communicator:
    """A group's streams, buffer and link, and the three kinds of collective that all calls are."""

    has_streams = True
    """Otherwise each call runs on the current stream, as fused ones always do."""

    def __init__(self, rank: int, size: int, link: Link | None, buffer_bytes: int) -> None:
        self.rank, self.size, self.link, self.buffer_bytes = rank, size, link, buffer_bytes
        self._streams: dict[tuple[Lane, Device], Stream] = {}
        self._captures = itertools.count()
        self._dispatches: bool | None = None
        self._buffers: weakref.finalize | None = None

    @property
    def is_prepared(self) -> bool:
        return self._buffers is not None

    def prepare(self) -> None:
        """HCCL has one buffer to send from, and one to receive into."""
        if self._buffers is None:
            nbytes = 2 * self.buffer_bytes if self.link else 0
            self._buffers = weakref.finalize(self, backend.device().memory.set_aside(nbytes))
            self._buffers.atexit = False

    def release(self) -> None:
        if self._buffers:
            self._buffers()
        self._buffers = None

    def _start(
        self, call: str, terms: dict[str, Any], sends: Parts, receives: Parts, op: Reduction | None
    ) -> Collective:
        tensors, fused = [*sends.values(), *receives.values()], call.startswith("npu_")
        lane: Lane = ()
        if call in ("send", "recv"):
            lane = (self.rank, *sends) if sends else (*receives, self.rank)
        with backend.using(tensors[0].device):
            self.prepare()
            if self._dispatches is None:
                self._dispatches = "_moe_" in call
            elif self._dispatches != ("_moe_" in call):
                problem = f"{call} at {caller()} runs on a group that has both uses"
                backend.device().sanitizer.report([checks.SHARED_GROUP.finding(problem)])
            stream = current = backend.stream()
            if self.has_streams and not fused:
                key = lane, backend.device()
                stream = self._streams[key] = self._streams.get(key) or backend.device().stream()
            replayed = next(self._captures) if current.recording and not (lane or fused) else None
            terms = {"dtype": f"{tensors[0].dtype}".removeprefix("torch."), **terms}
            out, back = ({} if "count" in terms else _counts(x) for x in (sends, receives))
            intent = Intent(call, caller()[-LONGEST_PLACE:], terms, out, back, replayed)
            move = Move(self.rank, self.size, sends, receives, op)
            return Collective(self.link, lane, stream, intent, move)

    def exchange(self, call: str, sends: Parts, receives: Parts, **terms: Any) -> Collective:
        if self.rank in sends and self.rank in receives:
            own = receives[self.rank].numel(), sends[self.rank].numel()
            operands.expect(call, "elements in this rank's own part of the output", *own)
        return self._start(call, terms, sends, receives, None)

    def reduce(
        self, call: str, op: Reduction, sends: Parts, output: torch.Tensor | None, **terms: Any
    ) -> Collective:
        receives = {} if output is None else self.to_all(output)
        return self._start(call, {"op": op.name, **terms}, sends, receives, op)

    def all_reduce(self, call: str, op: Reduction, tensor: torch.Tensor) -> Collective:
        terms = {"count": tensor.numel(), "op": op.name, "format": format_of(tensor).name}
        return self._start(call, terms, {}, {self.rank: tensor}, op)

    def broadcast(self, call: str, tensor: torch.Tensor, root: int) -> Collective:
        sends = self.to_all(tensor) if root == self.rank else {}
        terms = {"count": tensor.numel(), "root": root, "format": format_of(tensor).name}
        return self.exchange(call, sends, {} if sends else {root: tensor}, **terms)

    def parts(self, tensor: torch.Tensor) -> dict[int, torch.Tensor]:
        """A contiguous tensor in equal parts, one for each rank."""
        return dict(enumerate(tensor.detach().view(self.size, tensor.numel() // self.size)))

    def to_all(self, tensor: torch.Tensor) -> dict[int, torch.Tensor]:
        return dict.fromkeys(range(self.size), tensor)
