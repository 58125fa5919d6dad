"""Carrying poison through a collective, by making the same move again with masks for data.

Only the host's thread may touch a buffer's shadow. So masks are read when a collective starts,
travel in the link's thread, and are written when it ends.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.device.sanitizer.origins import packed, unpacked
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.distributed.moves import FACTOR, Move, Reduction
from sim_npu.torch_backend.tensors import poison

_ANY = Reduction("MAX")


def _flags(like: torch.Tensor, mask: poison.Mask = None) -> torch.Tensor:
    flags = torch.zeros(like.shape, dtype=torch.int8, device="cpu")
    return flags if mask is None else flags.copy_(mask)


class Marks:
    """Those of one run. `earlier` are of the runs before it on its stream that have not ended."""

    def __init__(self, move: Move, earlier: Sequence["Marks"]) -> None:
        self._move = move
        self._read = {
            peer: (mask, x.root.shadow.origin)
            for peer, x in move.reads.items()
            if (mask := poison.of(x)) is not None
        }
        roots = {x.root for x in move.reads.values() if x.numel()}
        self._earlier = [
            (output, each._written, part)
            for each in earlier
            for part, output in each._move.outputs.items()
            if output.root in roots
        ]
        self._written: dict[int, tuple[torch.Tensor, str]] = {}

    def _catch_up(self, peer: int, x: torch.Tensor) -> None:
        """An input may be the output of an earlier run, whose marks its shadow lacks as yet."""
        mask, origin = self._read.pop(peer, (None, ""))
        writes = [(x, mask)]
        for output, written, part in self._earlier:
            if output.root is x.root:
                mask, origin = written.get(part, (None, origin))
                writes.append((output, mask))
        if any(mask is not None for _, mask in writes):
            scratch = SimpleNamespace(shadow=type(x.root.shadow)(x.root.nbytes, Mark.WRITTEN))
            views = [view.detach() for view, _ in writes]
            for view, (_, mask) in zip(views, writes, strict=True):
                view.root = scratch
                poison.mark(view, mask)
            if (mask := poison.of(views[0])) is not None:
                self._read[peer] = mask, origin

    def origin(self) -> str | None:
        """Of the poison in this rank's inputs, if any. Ask once the earlier runs have moved."""
        for peer, x in self._move.reads.items() if self._earlier else ():
            self._catch_up(peer, x)
        self._earlier = []
        return next((packed(origin) for _, origin in self._read.values()), None)

    def carry(self, link: Any, tag: int, origins: Mapping[int, str]) -> None:
        """Every rank calls it, with the `origins` of those that have poison."""
        if not origins:
            return
        move, masks = self._move, {peer: mask for peer, (mask, _) in self._read.items()}
        inputs = {r: _flags(x, masks.get(FACTOR, masks.get(r))) for r, x in move.inputs.items()}
        outputs = {peer: _flags(x) for peer, x in move.outputs.items()}
        sends, receives = (inputs, outputs) if move.sends else ({}, inputs or outputs)
        move._replace(sends=sends, receives=receives, op=move.op and _ANY).run(link, tag)
        for peer, flags in receives.items():
            if flags.any():
                source = peer if peer in origins else min(origins)
                rank = None if source == move.rank else link.ranks[source]
                self._written[peer] = flags.bool(), unpacked(origins[source], rank)

    def write(self) -> None:
        for peer, x in self._move.outputs.items():
            mask, origin = self._written.get(peer, (None, ""))
            poison.mark(x, mask)
            if mask is not None:
                x.root.shadow.origin = origin
