"""The elements of their first tensor that PyTorch's indexing operators read or write."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from sim_npu.tensor.extent import Extent, Runs
from sim_npu.tensor.footprint import Footprint

Picked = dict[int, np.ndarray]
"""For some axes, the places along them. The arrays broadcast together."""
Picker = Callable[[Sequence[int], int, list[Any]], Picked]
"""From the tensor's shape, the argument `dim`, and the indices."""

_INDICES = re.compile(
    r"\w+\.(index|(maximum_)?indices|offsets|offset2bag|repeats|sorter|targets|(LU_)?pivots)"
    r"|\w+\.(\w+_)?lengths|(nll|multi(label)?_margin)_loss\w*\.target"
    r"|masked_(select|scatter)\.mask|(bincount|one_hot)\.self"
)
"""As `operator.argument`."""
_FINDERS = re.compile(
    r"(max|min|sort|topk|kthvalue|mode|(nan)?median|cumm(ax|in)(_helper)?|linalg_\w+_factor(_ex)?)"
    r"|linalg_(det|slogdet|solve_ex)|\w*max_pool\dd(_with_indices)?"
)
"""Their `indices` or `pivots` are results."""


def indices_of(name: str, arguments: Iterable[str]) -> set[str]:
    """The arguments whose values steer addresses. `name` is as for `pick_for`."""
    found = {each for each in arguments if _INDICES.fullmatch(f"{name}.{each}")}
    return set() if _FINDERS.fullmatch(name) else found


def _advanced(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    axes: list[Any] = []
    for index in indices:
        axes += index.nonzero() if index is not None and index.dtype.kind in "bu" else [index]
    return {axis: index for axis, index in enumerate(axes) if index is not None}


def _slices(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    return {dim: indices[0]}


def _elements(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    return dict(enumerate(np.indices(indices[0].shape, sparse=True))) | {dim: indices[0]}


def _flat(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    return dict(enumerate(np.unravel_index(indices[0] % np.prod(shape), shape)))


_READERS: dict[str, Picker] = {
    **dict.fromkeys(("index", "unsafe_index"), _advanced),
    **dict.fromkeys(("index_select", "embedding"), _slices),
    "gather": _elements,
    "take": _flat,
}
_WRITERS: dict[str, Picker] = {
    **dict.fromkeys(("index_put", "index_put_impl"), _advanced),
    **dict.fromkeys(("index_copy", "index_fill", "index_add", "index_reduce"), _slices),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _elements),
    "put": _flat,
}


def _runs(picker: Picker, layout: tuple[Any, ...], dim: int, indices: list[Any]) -> Runs:
    offset, shape, strides, item = layout
    try:
        picked = picker(shape, dim % len(shape), [x if x is None else x.numpy() for x in indices])
        steps = (at.astype(np.int64) % shape[axis] * strides[axis] for axis, at in picked.items())
        firsts = np.unique(sum(steps, np.int64(0))) * item
    except (ArithmeticError, IndexError, TypeError, ValueError):
        picked, firsts = {}, np.zeros(1, np.int64)  # A scalar, or a call that the kernel refuses.
    rest = [axis for axis in range(len(shape)) if axis not in picked]
    starts, length = Extent.of(
        offset, [shape[axis] for axis in rest], [strides[axis] for axis in rest], item
    ).runs()
    return np.add.outer(firsts, starts), length


class Pick(NamedTuple):
    picker: Picker
    writes: bool

    def footprint(self, arguments: dict[str, Any]) -> Footprint:
        """The arguments' tensors are the host's aliases, as they are when the task runs."""
        view, given = next(iter(arguments.values())), arguments.get("indices")
        given = given if isinstance(given, list | tuple) else [arguments.get("index", given)]
        indices = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in given]
        layout = view.storage_offset(), view.shape, view.stride(), view.itemsize
        find = partial(_runs, self.picker, layout, arguments.get("dim", 0), indices)
        return Footprint(find, sum(x.numel() for x in indices if x is not None))


def pick_for(name: str, in_place: bool) -> Pick | None:
    """`name` has no namespace and no underscores at its ends."""
    picker = (_WRITERS if in_place else _READERS).get(name)
    return Pick(picker, in_place) if picker else None
