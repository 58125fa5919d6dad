"""Functions that cut, join and reorder blocks of any size."""

from typing import Any

import triton.language as tl

from sim_npu.torch_backend.triton.dialect.semantic import Semantic, plain, require_alike


def _axis(x: tl.tensor, dim: int | None) -> int:
    """The last one by default."""
    return tl.core._wrap_axis(-1 if dim is None else dim, len(x.shape))


def _offsets(
    s: Semantic, name: str, block: tl.tensor, offsets: Any, sizes: Any, strides: Any
) -> list[tl.tensor]:
    """Refuses a slice at a constant offset that leaves its block."""
    shape = plain(block.shape)
    if not shape or not len(shape) == len(offsets) == len(sizes) == len(strides):
        raise ValueError(f"{name}: each axis of {shape} needs an offset, a size and a stride.")
    if not all(isinstance(each, int) and each > 0 for each in (*sizes, *strides)):
        raise ValueError(f"{name}: sizes and strides must be positive constants.")
    for at, size, stride, whole in zip(offsets, sizes, strides, shape, strict=True):
        if isinstance(at, int) and not 0 <= at < whole - (size - 1) * stride:
            known = [each if isinstance(each, int) else ... for each in offsets]
            raise ValueError(
                f"{name}: offsets {known}, sizes {sizes} and strides {strides} do not lie inside "
                f"a block of shape {shape}."
            )
    values = [s.to_tensor(each) for each in offsets]
    if any(each.type.is_block() or not each.dtype.is_int() for each in values):
        raise TypeError(f"{name}: offsets must be integer scalars.")
    return [s.cast(each, tl.int64) for each in values]


def _symbol(name: str, *numbers: int) -> str:
    return " ".join([name, *(str(int(each)) for each in numbers)])


def extract_slice(s: Semantic, ful: tl.tensor, offsets: Any, sizes: Any, strides: Any) -> tl.tensor:
    at = _offsets(s, "extract_slice", ful, offsets, sizes, strides)
    return s.extern(_symbol("extract", *strides), [ful, *at], tl.block_type(ful.dtype, sizes))


def insert_slice(
    s: Semantic, ful: tl.tensor, sub: tl.tensor, offsets: Any, sizes: Any, strides: Any
) -> tl.tensor:
    """A copy of `ful` with `sub` in it."""
    at = _offsets(s, "insert_slice", ful, offsets, sizes, strides)
    if sub.type != (wanted := tl.block_type(ful.dtype, sizes)):
        raise TypeError(f"insert_slice: the part must be a {wanted}, got {sub.type}.")
    return s.extern(_symbol("insert", *strides), [ful, sub, *at], ful.type)


def get_element(s: Semantic, src: tl.tensor, indice: Any) -> tl.tensor:
    ones = [1] * len(indice)
    at = _offsets(s, "get_element", src, indice, ones, ones)
    return s.extern(_symbol("extract", *ones), [src, *at], src.dtype)


def flip(s: Semantic, x: tl.tensor, dim: int | None = None) -> tl.tensor:
    offsets, strides, axis = [0] * len(x.shape), [1] * len(x.shape), _axis(x, dim)
    offsets[axis], strides[axis] = plain(x.shape)[axis] - 1, -1
    at = [s.scalar_constant(each, tl.int64) for each in offsets]
    return s.extern(_symbol("extract", *strides), [x, *at], x.type)


def sort_any_axis(
    s: Semantic, ptr: tl.tensor, dim: int | None = -1, descending: bool = False
) -> tl.tensor:
    symbol = _symbol("sort", _axis(ptr, dim), bool(descending), not ptr.dtype.is_int_unsigned())
    return s.extern(symbol, [ptr], ptr.type)


def sort(s: Semantic, x: tl.tensor, dim: int | None = None, descending: bool = False) -> tl.tensor:
    if _axis(x, dim) != len(x.shape) - 1:
        raise ValueError(f"Only the last axis can be sorted, got axis {dim}.")
    return sort_any_axis(s, x, dim, descending)


def topk(
    s: Semantic, x: tl.tensor, k: int, dim: int | None = None, descending: bool = True
) -> tl.tensor:
    rank, sizes = len(x.shape), [*plain(x.shape)[:-1], k]
    return extract_slice(s, sort(s, x, dim, descending), [0] * rank, sizes, [1] * rank)


def cat(
    s: Semantic, input: tl.tensor, other: tl.tensor, can_reorder: bool = False, dim: int = 0
) -> tl.tensor:
    """It keeps the order even where it need not."""
    require_alike(input, other, "tl.cat")
    shape, axis = plain(input.shape), _axis(input, dim)
    order = [*range(axis), len(shape), *range(axis, len(shape))]
    shape[axis] *= 2
    return s.reshape(s.permute(s.join(input, other), order), shape, False)


def subscript(s: Semantic, x: tl.tensor, items: Any) -> tl.tensor:
    """`None` adds an axis. A colon does nothing, even where no axis is left for it."""
    for axis, item in enumerate(items if isinstance(items, list) else [items]):
        if item is None and (axis <= len(x.shape) or not x.type.is_block()):
            x = s.expand_dims(x, min(axis, len(x.shape)))
        elif not isinstance(item, tl.slice) or any(
            plain(each) is not None for each in (item.start, item.stop, item.step)
        ):
            raise ValueError(f"Unsupported index at axis {axis} of {x.type}: use `:` or None.")
    return x


def histogram(s: Semantic, input: tl.tensor, num_bins: int, mask: Any = None) -> tl.tensor:
    """The device counts 64-bit integers too."""
    if input.dtype.is_int() and input.dtype.int_bitwidth != 32:
        narrow = s.cast(input, tl.int32)
        input = s.where(s.equal(s.cast(narrow, input.dtype), input), narrow, -1)
    return tl.histogram(input, num_bins, mask, _semantic=s)
