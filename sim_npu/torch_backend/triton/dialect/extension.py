"""`triton.language.extra.cann.extension`: the operations that Triton-Ascend adds."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from sim_npu.torch_backend.triton.arithmetic import shape_of, tensor, widened


def _window(
    name: str, block: tl.tensor, offsets: Sequence[Any], sizes: Sequence[Any], steps: Sequence[Any]
) -> tuple[slice, ...]:
    shape = shape_of(block)
    at, counts, strides = ([operator.index(n) for n in each] for each in (offsets, sizes, steps))
    if len(at) == len(counts) == len(strides) == len(shape):
        axes = zip(at, counts, strides, strict=True)
        window = tuple(slice(first, first + (n - 1) * step + 1, step) for first, n, step in axes)
        if all(0 <= cut.start < cut.stop <= n for cut, n in zip(window, shape, strict=True)):
            return window
    raise ValueError(
        f"{name}: offsets {at}, sizes {counts} and strides {strides} do not lie inside a block of "
        f"shape {list(shape)}."
    )


def extract_slice(
    ful: tl.tensor, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> tl.tensor:
    part = ful.handle.data[_window("extract_slice", ful, offsets, sizes, strides)]
    return tensor(part, ful.dtype, part.shape)


def insert_slice(
    ful: tl.tensor,
    sub: tl.tensor,
    offsets: Sequence[Any],
    sizes: Sequence[Any],
    strides: Sequence[Any],
) -> tl.tensor:
    """A copy of `ful` with `sub` in it."""
    data, window = ful.handle.data.copy(), _window("insert_slice", ful, offsets, sizes, strides)
    data[window] = sub.handle.data.reshape(data[window].shape)
    return tensor(data, ful.dtype, data.shape)


def get_element(src: tl.tensor, indice: Sequence[Any]) -> tl.tensor:
    ones = [1] * len(indice)
    return tensor(src.handle.data[_window("get_element", src, indice, ones, ones)], src.dtype)


def sort(ptr: tl.tensor, dim: int = -1, descending: bool = False) -> tl.tensor:
    data = np.sort(widened(ptr.handle.data), operator.index(dim))
    return tensor(np.flip(data, operator.index(dim)) if descending else data, ptr.dtype, data.shape)


def compile_hint(ptr: tl.tensor, hint_name: str, hint_val: object = None) -> None:
    """Advice to the compiler, which changes no result."""


def multibuffer(src: tl.tensor, size: int) -> None:
    """Asks the compiler to overlap copies with arithmetic, which changes no result."""


def scope(core_mode: str, **hints: object) -> contextlib.AbstractContextManager[None]:
    """Says which kind of core runs a block, which changes no result."""
    return contextlib.nullcontext()
