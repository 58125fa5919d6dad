"""Where a graph's internal tensors lie in the workspace. It needs descriptors alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sim_npu.graph.raw_tensor import DYNAMIC_BYTES, RawTensor
from sim_npu.tensor import Format, TensorDesc, align_up

ALIGNMENT = 512
ALGORITHMS = ("no-reuse", "first-fit", "best-fit", "split-and-merge")
"""In the order of `ATB_WORKSPACE_MEM_ALLOC_ALG_TYPE`, whose default is `first-fit`."""


class Step(NamedTuple):
    """One kernel, with the internal tensors that it reads and writes."""

    label: str
    reads: Sequence[str]
    writes: dict[str, TensorDesc]
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Placement:
    """One internal tensor, alive from step `first` to step `last`, both included."""

    tensor: RawTensor
    offset: int
    """From the start of the intermediates, which follow the scratch."""
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    steps: tuple[str, ...]
    placements: tuple[Placement, ...]
    scratch_bytes: int
    intermediate_bytes: int

    @property
    def workspace_bytes(self) -> int:
        return self.scratch_bytes + self.intermediate_bytes


def raw_tensor(desc: TensorDesc, symbol: str, id: int) -> RawTensor:
    format = Format.FRACTAL_NZ if desc.format == Format.FRACTAL_NZ else Format.ND
    return RawTensor(desc.dtype, desc.shape, format, symbol, id)


@dataclass
class _Block:
    offset: int
    size: int
    free: bool = False


class _Region:
    """Blocks in address order. Only `split-and-merge` ever changes a block's size."""

    def __init__(self, algorithm: str) -> None:
        if algorithm not in ALGORITHMS:
            raise ValueError(
                f"Unknown allocator {algorithm!r}. Use one of: {', '.join(ALGORITHMS)}."
            )
        self._algorithm = algorithm
        self._blocks: list[_Block] = []
        self.peak = 0

    def take(self, size: int) -> _Block:
        blocks = self._blocks
        fitting = [block for block in blocks if block.free and block.size >= size]
        if self._algorithm == "best-fit":
            fitting.sort(key=lambda block: block.size)
        if not fitting:
            blocks.append(_Block(blocks[-1].offset + blocks[-1].size if blocks else 0, size))
            self.peak = max(self.peak, blocks[-1].offset + size)
            return blocks[-1]
        block = fitting[0]
        if self._algorithm == "split-and-merge" and block.size > size:
            rest = _Block(block.offset + size, block.size - size, free=True)
            blocks.insert(blocks.index(block) + 1, rest)
            block.size = size
        block.free = False
        return block

    def release(self, block: _Block) -> None:
        blocks, block.free = self._blocks, self._algorithm != "no-reuse"
        if self._algorithm == "split-and-merge":
            for index in reversed(range(1, len(blocks))):
                if blocks[index].free and blocks[index - 1].free:
                    blocks[index - 1].size += blocks.pop(index).size
        while blocks and blocks[-1].free:
            blocks.pop()


def allocate(steps: Sequence[Step], algorithm: str = "first-fit") -> MemoryPlan:
    """Places each tensor when it is first written, and releases it when no step refers to it.

    A step's outputs are placed before its inputs are released. A tensor that is written again with
    another size gets room for the largest.
    """
    descs: dict[str, TensorDesc] = {}
    for step in steps:
        for name, desc in step.writes.items():
            descs[name] = max(descs.get(name, desc), desc, key=lambda each: each.nbytes)
    tensors = {name: raw_tensor(desc, name, id) for id, (name, desc) in enumerate(descs.items())}
    for step in steps:
        for name in (*step.reads, *step.writes):
            tensors[name].add_ref(+1)
    region, placements = _Region(algorithm), {}
    alive: dict[str, tuple[_Block, int, int]] = {}
    for index, step in enumerate(steps):
        for name in step.writes:
            if name not in alive:
                tensor = tensors[name]
                unplaced = tensor.is_dummy or tensor.nbytes == DYNAMIC_BYTES
                size = 0 if unplaced else align_up(tensor.nbytes, ALIGNMENT)
                alive[name] = region.take(size), size, index
        for name in (*step.reads, *step.writes):
            if tensors[name].add_ref(-1) == 0:
                block, size, first = alive.pop(name)
                placements[name] = Placement(tensors[name], block.offset, size, first, index)
                region.release(block)
    scratch = align_up(max((step.scratch_bytes for step in steps), default=0), ALIGNMENT)
    labels = tuple(step.label for step in steps)
    return MemoryPlan(labels, tuple(placements[name] for name in tensors), scratch, region.peak)
