"""Block pointers and tensor descriptors, as the pointers and masks that they stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.language import core

from sim_npu.torch_backend.triton.dialect.semantic import Semantic


@dataclass(frozen=True, eq=False)
class _WindowType(core.base_type):
    holder: type["Window"]
    scalars: core.tuple_type
    block_type: tl.block_type

    @property
    def element_ty(self) -> tl.block_type:
        return self.block_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WindowType) and self.mangle() == other.mangle()

    def __str__(self) -> str:
        return f"{self.holder.__name__}{self.block_type}"

    def mangle(self) -> str:
        return f"{self.holder.__name__}{self.block_type.mangle()}"

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        self.scalars._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple["Window", int]:
        scalars, cursor = self.scalars._unflatten_ir(handles, cursor)
        return self.holder(scalars, self.block_type), cursor


class Window(core.base_value):
    """A block's place in a tensor. Loops, branches and calls carry it as its scalars."""

    def __init__(self, scalars: tl.tuple, block: tl.block_type) -> None:
        self.base, self.shape, self.strides, self.offsets = self._scalars = scalars
        self.type = _WindowType(type(self), scalars.type, block)

    def _flatten_ir(self, handles: list[Any]) -> None:
        self._scalars._flatten_ir(handles)

    def _set_name(self, builder: Any, name: str) -> None:
        """Its scalars keep the names that they have."""

    def moved(self, s: Semantic, offsets: Any) -> "Window":
        steps = _indices(s, offsets, len(self.offsets))
        at = tl.tuple([s.add(a, b, False) for a, b in zip(self.offsets, steps, strict=True)])
        scalars = tl.tuple([self.base, self.shape, self.strides, at])
        return type(self)(scalars, self.type.block_type)

    def lanes(self, s: Semantic, checked: Any) -> tuple[tl.tensor, tl.tensor | None]:
        """Each lane's pointer, and whether it is inside the shape along the checked axes."""
        checked, axes = _listed(checked), range(len(self.shape))
        if len(set(checked) & set(axes)) != len(checked):
            raise ValueError(f"boundary_check must name some of {[*axes]} once, got {checked}.")
        pointers, inside = self.base, None
        for axis, size in enumerate(self.type.block_type.shape):
            index = s.add(s.arange(0, size), self.offsets[axis], False)
            for other in axes:
                index = index if other == axis else s.expand_dims(index, other)
            pointers = s.add(pointers, s.mul(index, self.strides[axis], False), False)
            if axis in checked:
                within = s.and_(s.greater_equal(index, 0), s.less_than(index, self.shape[axis]))
                inside = within if inside is None else s.and_(inside, within)
        return pointers, inside


class BlockPointer(Window):
    @property
    def dtype(self) -> _WindowType:
        """Kernels ask it for its `element_ty`."""
        return self.type


class Descriptor(Window, core.tensor_descriptor):
    """Its offsets are zero, since each access brings its own."""


class NanDescriptor(Descriptor):
    """It gives NaN, and not zero, outside its shape."""


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [] if values is None else [values]


def _indices(s: Semantic, values: Any, rank: int) -> tl.tuple:
    def index(value: Any) -> tl.tensor:
        value = s.to_tensor(value)
        if value.type.is_block() or not value.dtype.is_int():
            raise TypeError(f"Sizes, strides and offsets are integer scalars, got {value.type}.")
        return s.cast(value, tl.int64)

    if len(values := _listed(values)) != rank:
        raise ValueError(f"Expected a value for each of {rank} axes, got {len(values)}.")
    return tl.tuple([*map(index, values)])


def _window(
    s: Semantic, holder: Callable[..., Window], base: tl.tensor, block: Any, *fields: Any
) -> Window:
    if not base.type.is_ptr():
        raise TypeError(f"The base must be one pointer, got {base.type}.")
    if base.dtype.element_ty.is_bool():
        base = s.cast(base, tl.pointer_type(tl.int8))
    kind = tl.block_type(base.dtype.element_ty, _listed(block))
    return holder(tl.tuple([base, *(_indices(s, each, len(kind.shape)) for each in fields)]), kind)


def make_block_ptr(
    s: Semantic,
    base: tl.tensor,
    shape: Any,
    strides: Any,
    offsets: Any,
    block_shape: Any,
    order: Any,
) -> Window:
    """`order` only tells the compiler how the block lies in memory."""
    if sorted(_listed(order)) != list(range(len(_listed(block_shape)))):
        raise ValueError(f"order must be a permutation of the block's axes, got {order}.")
    return _window(s, BlockPointer, base, block_shape, shape, strides, offsets)


def advance(s: Semantic, base: BlockPointer, offsets: Any) -> Window:
    if not isinstance(base, BlockPointer):
        raise TypeError(f"tl.advance takes a block pointer, got {base.type}.")
    return base.moved(s, offsets)


def make_tensor_descriptor(
    s: Semantic,
    base: tl.tensor,
    shape: Sequence[Any],
    strides: Sequence[Any],
    block_shape: Sequence[int],
    padding_option: str = "zero",
) -> Window:
    if not 1 <= len(shape) <= 5:
        raise ValueError(f"A tensor descriptor has 1 to 5 axes, got {len(shape)}.")
    if isinstance(strides[-1], int) and strides[-1] != 1:
        raise ValueError(f"A tensor descriptor's last stride must be 1, got {strides[-1]}.")
    if (size := block_shape[-1] * base.dtype.element_ty.itemsize) < 16:
        raise ValueError(f"A tensor descriptor's block needs rows of 16 bytes, got {size}.")
    s._str_to_padding_option(padding_option)
    holder = NanDescriptor if padding_option == "nan" else Descriptor
    return _window(s, holder, base, block_shape, shape, strides, [0] * len(shape))
