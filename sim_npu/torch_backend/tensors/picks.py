"""Which arguments of PyTorch's operators are indices, and which elements those pick."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sim_npu.tensor.extent import Runs
from sim_npu.tensor.footprint import Footprint

Picked = dict[int, np.ndarray]
"""For some axes, in order, the places along them. The arrays broadcast together."""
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


class Layout(NamedTuple):
    """A tensor's place in its storage, in elements."""

    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, view: torch.Tensor) -> "Layout":
        return cls(int(view.storage_offset()), view.shape or (1,), view.stride() or (1,))

    def split(self, least: int = 0) -> tuple[int, int]:
        """How many axes, `least` or more, lie outside a run of adjacent elements; its length."""
        outer, run = len(self.shape), 1
        while outer > least and (self.strides[outer - 1] == run or self.shape[outer - 1] == 1):
            outer -= 1
            run *= self.shape[outer]
        return outer, run

    def runs(self, picked: Picked) -> tuple[np.ndarray, int, list[int]]:
        """Where the runs of `tensor[picked]` start, in its order; their length; and its shape."""
        offset, shape, strides = self
        axes = list(picked)
        outer, run = self.split(max(axes, default=-1) + 1)
        places = (at.astype(np.int64) % shape[axis] * strides[axis] for axis, at in picked.items())
        steps = [np.arange(shape[n]) * strides[n] for n in range(outer) if n not in picked]
        adjacent = axes and axes[-1] - axes[0] < len(axes)
        steps.insert(axes[0] if adjacent else 0, sum(places, np.array(offset)))
        starts = np.asarray(functools.reduce(np.add.outer, steps))
        return starts, run, [*starts.shape, *shape[outer:]]


def _advanced(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    axes: list[Any] = []
    for index in indices:
        axes += [index] if index is None or index.dtype.kind == "i" else [*np.argwhere(index).T]
    return {axis: index for axis, index in enumerate(axes) if index is not None}


def _slices(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    return {dim: indices[0].ravel()}


def _elements(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    index = np.atleast_1d(indices[0])
    return dict(enumerate(np.indices(index.shape, sparse=True))) | {dim: index}


def _flat(shape: Sequence[int], dim: int, indices: list[Any]) -> Picked:
    return dict(enumerate(np.unravel_index(indices[0].ravel() % math.prod(shape), shape)))


_READERS: dict[str, Picker] = {
    **dict.fromkeys(("index_select", "embedding_bag", "embedding_bag_forward_only"), _slices),
    "index": _advanced,
    "gather": _elements,
    "take": _flat,
}
_WRITERS: dict[str, Picker] = {
    **dict.fromkeys(("index_copy", "index_fill", "index_add", "index_reduce"), _slices),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _elements),
    **dict.fromkeys(("index_put", "index_put_impl"), _advanced),
    "embedding_renorm": _slices,
    "put": _flat,
}


def _operands(arguments: dict[str, Any]) -> tuple[torch.Tensor, int, list[Any]]:
    """The tensor that is indexed, the axis, and copies of the indices."""
    view, given = next(iter(arguments.values())), arguments.get("indices", arguments.get("index"))
    indices = given if isinstance(given, list | tuple) else [given]
    return view, arguments.get("dim", 0), [x if x is None else x.clone() for x in indices]


class Pick(NamedTuple):
    """The arguments that it takes are the host's aliases, as they are when the task runs."""

    picker: Picker
    writes: bool

    def _picked(self, layout: Layout, dim: int, indices: list[Any]) -> Picked:
        arrays = [x if x is None else x.numpy() for x in indices]
        return self.picker(layout.shape, dim % len(layout.shape), arrays)

    def runs(self, arguments: dict[str, Any], view: torch.Tensor) -> tuple[Any, int, list[int]]:
        """`Layout.runs` of what a call that has succeeded picks from `view`."""
        layout = Layout.of(view)
        return layout.runs(self._picked(layout, *_operands(arguments)[1:]))

    def footprint(self, arguments: dict[str, Any]) -> Footprint:
        view, dim, indices = _operands(arguments)
        layout, item = Layout.of(view), view.itemsize

        def find() -> Runs:
            try:
                starts, run, _ = layout.runs(self._picked(layout, dim, indices))
            except (ArithmeticError, IndexError, TypeError, ValueError):  # The kernel refuses it.
                starts, run, _ = layout.runs({})
            return starts * item, run * item

        return Footprint(find, sum(x.numel() for x in indices if x is not None))


def pick_for(name: str, in_place: bool) -> Pick | None:
    """`name` has no namespace and no underscores at its ends."""
    picker = (_WRITERS if in_place else _READERS).get(name)
    return Pick(picker, in_place) if picker else None
