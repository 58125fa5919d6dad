"""Loads and stores, through pointers, block pointers and tensor descriptors."""

import math
from collections.abc import Callable
from typing import Any

import triton.language as tl

from sim_npu.torch_backend.triton.dialect.block_pointers import (
    BlockPointer,
    Descriptor,
    NanDescriptor,
    make_block_ptr,
)
from sim_npu.torch_backend.triton.dialect.semantic import Semantic, require_mask


def _is_boolean(pointer: tl.tensor) -> bool:
    return pointer.dtype.is_ptr() and pointer.dtype.element_ty.is_bool()


def _padding(pointer: tl.tensor, is_nan: bool) -> float:
    if is_nan and not pointer.dtype.element_ty.is_floating():
        raise ValueError(f"Blocks of {pointer.dtype.element_ty} cannot be padded with NaN.")
    return math.nan if is_nan else 0


def load(
    s: Semantic,
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = None,
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> tl.tensor:
    """A masked lane with no `other` is zero, or undefined without `care_padding`."""
    if isinstance(pointer, BlockPointer):
        if mask is not None or other is not None:
            raise ValueError("A load through a block pointer takes neither `mask` nor `other`.")
        s._str_to_padding_option(padding_option)
        pointer, mask = pointer.lanes(s, boundary_check)
        other = None if mask is None else _padding(pointer, padding_option == "nan")
    elif boundary_check or padding_option:
        raise ValueError("`boundary_check` and `padding_option` are for block pointers.")
    if mask is not None:
        require_mask(mask := s.to_tensor(mask))
        if other is None and care_padding and pointer.dtype.is_ptr():
            dtype = pointer.dtype.element_ty
            other = s.scalar_constant(0, tl.int64 if dtype.is_ptr() else dtype)
    if is_boolean := _is_boolean(pointer):
        pointer = s.cast(pointer, tl.pointer_type(tl.int8, const=pointer.dtype.const))
    hints = {"cache_modifier": cache_modifier, "eviction_policy": eviction_policy}
    loaded = tl.load(pointer, mask, other, volatile=volatile, **hints, _semantic=s)
    if is_boolean:
        s.loaded_booleans.append(loaded.handle)
    return loaded


def store(
    s: Semantic,
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = None,
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> tl.tensor:
    value = s.to_tensor(value)
    if isinstance(pointer, BlockPointer):
        if mask is not None:
            raise ValueError("A store through a block pointer takes no `mask`.")
        pointer, mask = pointer.lanes(s, boundary_check)
    elif boundary_check:
        raise ValueError("`boundary_check` is for block pointers.")
    if mask is not None:
        require_mask(mask := s.to_tensor(mask))
    if _is_boolean(pointer):
        value = s.truth(value)  # PyTorch's CPU operators take no byte but 0 and 1 for a bool.
    hints = {"cache_modifier": cache_modifier, "eviction_policy": eviction_policy}
    return tl.store(pointer, value, mask, **hints, _semantic=s)


def _described(s: Semantic, descriptor: Descriptor, offsets: Any) -> tuple[tl.tensor, Any]:
    return descriptor.moved(s, offsets).lanes(s, [*range(len(descriptor.shape))])


def load_described(s: Semantic, descriptor: Descriptor, offsets: Any) -> tl.tensor:
    pointers, inside = _described(s, descriptor, offsets)
    return load(s, pointers, inside, _padding(pointers, isinstance(descriptor, NanDescriptor)))


def write_described(write: Callable[..., Any]) -> Callable[..., None]:
    """A descriptor's method that does what this store or atomic function of `tl` does."""

    def method(s: Semantic, descriptor: Descriptor, offsets: Any, value: tl.tensor) -> None:
        s.validate_store_like(descriptor, value, offsets)
        pointers, inside = _described(s, descriptor, offsets)
        write(pointers, value, inside, _semantic=s)

    return method


def index_select_simd(
    s: Semantic,
    src: tl.tensor,
    dim: int,
    index: tl.tensor,
    src_shape: list[Any],
    src_offset: list[Any],
    read_shape: list[int],
) -> tl.tensor:
    """Tiles of a contiguous tensor, one for each index along `dim`, cut short at its edges."""
    rank = len(src_shape)
    if not 0 <= dim < rank - 1:
        raise ValueError(f"index_select_simd takes any axis but the last of {rank}, got {dim}.")
    if len(index.shape) != 1 or not index.dtype.is_int():
        raise TypeError(f"index_select_simd takes a row of integers, got {index.type}.")
    strides = [s.scalar_constant(1, tl.int64)]
    for size in src_shape[:0:-1]:
        strides.insert(0, s.mul(strides[0], size, False))
    offsets, block = list(src_offset), list(read_shape)
    offsets[dim], block[dim] = 0, 1
    others = [axis for axis in range(rank) if axis != dim]
    tile = make_block_ptr(s, src, src_shape, strides, offsets, block, [*range(rank)])
    pointers, inside = tile.lanes(s, others)
    rows = s.mul(tl.expand_dims(index, others, _semantic=s), strides[dim], False)
    return load(s, s.add(pointers, rows, False), inside)
