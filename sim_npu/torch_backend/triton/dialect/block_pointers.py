"""Block pointers, which Triton-Ascend has and upstream Triton has removed."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from sim_npu.torch_backend.triton.arithmetic import tensor


def _numbers(values: Any) -> tuple[int, ...]:
    several = isinstance(values, list | tuple | tl.tuple)
    return tuple(map(operator.index, values if several else [values]))


@dataclasses.dataclass(frozen=True)
class BlockPointer:
    base: tl.tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offsets: tuple[int, ...]
    block_shape: tuple[int, ...]

    @property
    def dtype(self) -> tl.dtype:
        """Kernels ask it, or `type`, for its `element_ty`."""
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Sequence[Any]) -> "BlockPointer":
        moved = (a + b for a, b in zip(self.offsets, _numbers(offsets), strict=True))
        return dataclasses.replace(self, offsets=tuple(moved))

    def lanes(self, boundary_check: Any) -> tuple[tl.tensor, tl.tensor]:
        """Each lane's pointer, and whether it is inside `shape` along the checked axes."""
        axes = zip(self.offsets, self.block_shape, strict=True)
        indices = np.ix_(*(np.arange(first, first + size) for first, size in axes))
        elements = sum(index * step for index, step in zip(indices, self.strides, strict=True))
        inside = np.ones(self.block_shape, bool)
        for axis in _numbers(() if boundary_check is None else boundary_check):
            inside &= (indices[axis] >= 0) & (indices[axis] < self.shape[axis])
        pointers = self.base + tensor(elements, tl.int64, self.block_shape)
        return pointers, tensor(inside, tl.int1, self.block_shape)


def make_block_ptr(
    base: tl.tensor, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> BlockPointer:
    """`order` only tells the compiler how the block lies in memory."""
    return BlockPointer(base, *map(_numbers, (shape, strides, offsets, block_shape)))


def install() -> None:
    plain_load, plain_store = tl.load, tl.store

    def load(pointer: Any, *args: Any, **options: Any) -> tl.tensor:
        checked, padding = options.pop("boundary_check", ()), options.pop("padding_option", "")
        if not isinstance(pointer, BlockPointer):
            return plain_load(pointer, *args, **options)
        return plain_load(*pointer.lanes(checked), np.nan if padding == "nan" else 0)

    def store(pointer: Any, value: Any, *args: Any, **options: Any) -> Any:
        checked = options.pop("boundary_check", ())
        if not isinstance(pointer, BlockPointer):
            return plain_store(pointer, value, *args, **options)
        pointers, inside = pointer.lanes(checked)
        return plain_store(pointers, value, inside)

    tl.load, tl.store = load, store
    tl.make_block_ptr, tl.advance = make_block_ptr, lambda base, offsets: base.advance(offsets)
