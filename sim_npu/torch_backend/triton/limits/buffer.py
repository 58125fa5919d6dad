"""Whether a kernel's blocks can fit in a vector core's unified buffer, or a cube core's buffers.

The figure is a lower bound. The device's compiler adds temporaries and padding, so a kernel that
passes here may still overflow there.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sim_npu.device.chips import Chip
from sim_npu.errors import Finding
from sim_npu.torch_backend.triton.checks import TIGHT_BUFFER
from sim_npu.torch_backend.triton.compiler.ir import Block, Op, Region, Value
from sim_npu.torch_backend.triton.limits.blocks import Held, held
from sim_npu.torch_backend.triton.refusals import UNIFIED_BUFFER

_LISTED = 6
_CUBE_ROOM = 512 * 1024
"""The largest of a cube core's buffers, L1. Triton-Ascend's manual says that it sets a limit, but
not whether the compiler splits a product to fit, so no product is refused."""


class _Moment(NamedTuple):
    """The blocks that an operation starts with, largest first."""

    size: int
    blocks: list[Held]
    place: str

    def __str__(self) -> str:
        parts = [_described(each) for each in self.blocks[:_LISTED]]
        if len(self.blocks) > _LISTED:
            parts.append(f"{len(self.blocks) - _LISTED} more")
        return f"at least {_kib(self.size)} at once at {self.place} ({'; '.join(parts)})"


def _kib(size: int) -> str:
    return f"{size / 1024:.7g} KiB"


def _described(block: Held) -> str:
    kind = block.value.type
    return f"{_kib(block.size)} for {kind.element}{list(kind.shape)} from {block.place}"


def _moment(live: Iterable[Held], place: str) -> _Moment:
    largest: dict[Value, Held] = {}
    for each in sorted(live, key=lambda each: (-each.size, each.place)):
        largest.setdefault(each.buffer, each)
    return _Moment(sum(each.size for each in largest.values()), [*largest.values()], place)


def _moments(
    region: Region, after: set[Value], blocks: Mapping[Value, Held], before: set[Value]
) -> Iterator[_Moment]:
    """Goes backwards from what is needed `after` a region, and adds what it needs to `before`.

    A result is never counted with an operand that it outlives, since it may take its place.
    """
    needs: dict[Block, set[Value]] = {}
    for block in reversed(region):
        live = after.union(*(needs.get(each, ()) for each in block.ops[-1].targets))
        for op in reversed(block.ops):
            live.difference_update(op.results)
            later = live.copy() if op.regions else live
            for inner in op.regions:
                yield from _moments(inner, later, blocks, live)
            if used := blocks.keys() & op.operands:
                live |= used
                yield _moment((blocks[each] for each in live), op.place)
        needs[block] = live.difference(block.arguments)
    before.update(*(needs[block] for block in region[:1]))


def _peak(kernel: Op) -> _Moment:
    moments = _moments(kernel.regions[0], set(), held(kernel), set())
    return max(reversed([_Moment(0, [], ""), *moments]), key=lambda each: each.size)


def _doubled(kernel: Op, peak: _Moment) -> int:
    """How much of the peak may get a second buffer. Without a loop, only what is loaded may.

    vLLM-Ascend's gated norm shows this: it has no loop, and its results fill over half the room.
    """
    ops = list(kernel.walk())
    if any(op.name in ("scf.for", "scf.while") for op in ops):
        return peak.size
    loaded = {op.results[0] for op in ops if op.name == "tt.load"}
    return sum(each.size for each in peak.blocks if each.buffer in loaded)


def _oversized(products: Iterable[Op], name: str) -> Iterator[str]:
    """A batch of products may be done one at a time."""
    for op in products:
        kinds = (each.type for each in op.operands)
        left, right, result = (math.prod(each.shape[-2:]) * each.itemsize for each in kinds)
        if max(left + right, result) > _CUBE_ROOM:
            yield (
                f"Triton kernel {name} multiplies tiles of {_kib(left)} and {_kib(right)} into one "
                f"of {_kib(result)} at {op.place}, and a cube core's largest buffer has "
                f"{_kib(_CUBE_ROOM)}"
            )


def check(kernel: Op, name: str, chip: Chip, *, multibuffer: bool) -> list[Finding]:
    if chip.unified_buffer_kib is None:
        return []
    room, peak = chip.unified_buffer_kib * 1024, _peak(kernel)
    problem = f"Triton kernel {name} holds {peak}, and the unified buffer has {_kib(room)}"
    if products := [op for op in kernel.walk() if op.name == "tt.dot"]:
        # The compiler may keep such a kernel's blocks in the cube core's buffers, or split them.
        if peak.size > 2 * room:
            shared = f"{problem} in each of the two vector cores that can share them"
            return [TIGHT_BUFFER.finding(shared)]
        return [TIGHT_BUFFER.finding(each) for each in dict.fromkeys(_oversized(products, name))]
    if peak.size > room:
        raise UNIFIED_BUFFER.error(problem)
    if multibuffer and peak.size + (more := _doubled(kernel, peak)) > room:
        return [TIGHT_BUFFER.finding(f"{problem}, where double buffering takes {_kib(more)} more")]
    return []
