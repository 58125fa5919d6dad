"""Descriptor rules that the operators which fill and read a paged cache have in common."""

from collections.abc import Callable, Iterable, Iterator

from sim_npu.errors import Status
from sim_npu.gate import Call, Rule, Stage, require
from sim_npu.gate.rules import DIM
from sim_npu.gate.signature import Problem
from sim_npu.tensor import nz_strip


def each(
    name: str,
    slots: Iterable[str],
    text: str,
    got: Callable[[Call, str], Problem],
    fix: str,
    *,
    status: Status = DIM,
    stage: Stage = Stage.DESCRIPTORS,
) -> Iterator[Rule]:
    """The same requirement of several slots. `got` is as in `require`, and is told the slot."""

    def rule(slot: str) -> Rule:
        return require(
            name, text, lambda call: got(call, slot), fix, status=status, stage=stage, slot=slot
        )

    return map(rule, slots)


def agree(
    name: str,
    slot: str,
    other: str,
    axes: dict[int, str],
    fix: str,
    *,
    status: Status = DIM,
    stage: Stage = Stage.DESCRIPTORS,
) -> Rule:
    """`slot` has the extents of `other` along `axes`, which say what each one counts."""

    def got(call: Call) -> Problem:
        same = all(call.dim(slot, axis) == call.dim(other, axis) for axis in axes)
        return not same and f"{list(call[slot].shape)} beside {list(call[other].shape)}"

    counted = " and ".join(f"{noun} (dim {axis})" for axis, noun in axes.items())
    return require(
        name, f"the {counted} of {other}", got, fix, status=status, stage=stage, slot=slot
    )


def nz_block_size(name: str) -> Iterator[Rule]:
    fix = "An NZ cache is [blocks, strips, block size, strip width]; see cache_to_nz."
    yield agree(name, "valueCache", "keyCache", {2: "block size"}, fix)
    yield from each(
        name,
        ["keyCache"],
        "a block size (dim 2) that is a multiple of 16",
        lambda call, slot: (not (size := call.dim(slot, 2)) or size % 16 != 0) and str(size),
        fix,
    )


def nz_strips(name: str) -> Iterator[Rule]:
    return each(
        name,
        ["keyCache", "valueCache"],
        "strips of 32 bytes: a dim 3 of 16, or of 32 for int8",
        lambda call, slot: call.dim(slot, 3) != nz_strip(call[slot].dtype) and str(call[slot]),
        "Take the shape from nz_shape, or convert the cache with cache_to_nz.",
    )
