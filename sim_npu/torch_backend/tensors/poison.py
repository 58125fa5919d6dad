"""Following poison through PyTorch's own operators, element by element.

Tensors here are aliases on the host, each with its allocation as `root`. A mask is a bool tensor
that broadcasts to its tensor, or `None` if nothing is poison. When unsure, an element is clean.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.tensors import memory

Mask: TypeAlias = torch.Tensor | None
Arguments = dict[str, Any]
Rule = Callable[[Arguments, torch.Tensor], None]
"""Marks an operator's output once it has run."""

STEERING = ("index", "indices", "condition", "mask")
_POISON = Mark.POISON.value
_MOST_RUNS = 1 << 24
"""A view of more separate runs of bytes counts as clean from its first element to its last."""
_BOUNDING = ("clamp", "min", "max", "fmin", "fmax", "remainder", "fmod", "bitwise_and", "sign")
"""These make any integer a valid index."""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _may_hold(view: Any) -> bool:
    root = getattr(view, "root", None)
    return root is not None and bool(root.shadow.may_hold & _POISON) and view.numel() > 0


def _grid(sizes: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    steps = (np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True))
    return functools.reduce(np.add.outer, steps, np.zeros((), np.int64))


def _run_of(view: torch.Tensor, least: int = 0) -> tuple[int, int]:
    """How many axes, `least` or more, lie outside a run of adjacent elements, and its length."""
    outer, run = view.dim(), 1
    while outer > least and (view.stride(outer - 1) == run or view.size(outer - 1) == 1):
        outer -= 1
        run *= view.size(outer)
    return outer, run


def _runs(view: torch.Tensor) -> tuple[list[int], np.ndarray | None, int]:
    """An order of the axes, and in that order where each run starts, and their length."""
    order = sorted(range(view.dim()), key=view.stride, reverse=True)
    ordered = view.permute(order)
    outer, run = _run_of(ordered)
    if math.prod(ordered.shape[:outer]) > _MOST_RUNS:
        return order, None, run
    return (
        order,
        view.storage_offset() + _grid(ordered.shape[:outer], ordered.stride()[:outer]),
        run,
    )


def _units(starts: np.ndarray, run: int, largest: int) -> tuple[int, np.ndarray]:
    """The runs in aligned units that divide `largest`: their length, and their indices."""
    unit = math.gcd(run, largest, int(np.gcd.reduce(starts, axis=None)))
    return unit, (starts.reshape(-1, 1) // unit + np.arange(run // unit)).ravel()


def _take(view: torch.Tensor, starts: np.ndarray, run: int) -> Mask:
    shadow = view.root.shadow
    unit, at = _units(starts, run, max(shadow.grain // view.itemsize, 1))
    marks = shadow.read(unit * view.itemsize, at) & _POISON != 0
    return torch.from_numpy(marks.repeat(unit)) if marks.any() else None


def _put(view: torch.Tensor, starts: np.ndarray, run: int, mask: Mask) -> None:
    shadow, item = view.root.shadow, view.itemsize
    flags = np.zeros(1, bool) if mask is None else mask.reshape(-1).numpy()
    changes = np.flatnonzero(flags[1:] != flags[:-1]) + 1
    if starts.size == 1 and not len(changes):
        start = starts.item()
        shadow.fill_range(start * item, (start + run) * item, _POISON * int(flags[0]))
    elif starts.size:
        unit, at = _units(starts, run, int(np.gcd.reduce(changes)))
        shadow.write(unit * item, at, flags[::unit] * np.uint8(_POISON))


def of(view: Any) -> Mask:
    if not _may_hold(view):
        return None
    if view.root.shadow.is_all(_POISON):
        return torch.ones((), dtype=torch.bool, device="cpu")
    sizes = [size if step else 1 for size, step in zip(view.shape, view.stride(), strict=True)]
    order, starts, run = _runs(view.as_strided(sizes, view.stride()))
    if starts is None or (mask := _take(view, starts, run)) is None:
        return None
    return mask.view([sizes[axis] for axis in order]).permute(np.argsort(order).tolist())


def mark(view: torch.Tensor, mask: Mask = None, sources: Sequence[Any] = ()) -> None:
    """Notes that every element has been written, with poison from `sources` where `mask` says."""
    shadow = (root := getattr(view, "root", None)) and root.shadow
    if not shadow or (mask is None and not shadow.may_hold) or not view.numel():
        return
    offset, nbytes, gaps = memory.extent(view)
    if not gaps and (mask is None or mask.numel() == 1):
        shadow.fill_range(offset, offset + nbytes, _POISON * (mask is not None and bool(mask)))
    else:
        order, starts, run = _runs(view)
        if starts is None:
            return shadow.fill_range(offset, offset + nbytes, Mark.WRITTEN)
        _put(view, starts, run, None if mask is None else mask.expand(view.shape).permute(order))
    _blame(view, mask, sources)


def _blame(view: torch.Tensor, mask: Mask, sources: Sequence[Any]) -> None:
    if mask is not None and (source := next(filter(_may_hold, sources), None)) is not None:
        view.root.shadow.origin = source.root.shadow.origin


def _whole(view: torch.Tensor) -> torch.Tensor:
    mask = of(view)
    return (torch.zeros((), dtype=torch.bool, device="cpu") if mask is None else mask).expand(
        view.shape
    )


def overwrite(arguments: Arguments, output: torch.Tensor) -> None:
    mark(output)


def _elementwise(name: str, arguments: Arguments, output: torch.Tensor) -> None:
    """A float is poison only if it is still NaN, and an integer only if it is not zero."""
    sources = [value for key, value in arguments.items() if key != "out" and _may_hold(value)]
    if not sources:
        return mark(output)
    masks = [mask for mask in map(of, sources) if mask is not None]
    dtype, mask = output.dtype, None
    if masks and dtype in _FLOATS:
        mask = functools.reduce(torch.logical_or, masks) & output.isnan()
    elif masks and dtype in (torch.int32, torch.int64) and not name.startswith(_BOUNDING):
        mask = functools.reduce(torch.logical_or, masks) & (output != 0)
    mark(output, mask, sources)


def _choice(arguments: Arguments, output: torch.Tensor) -> None:
    """`where` and the masked writes."""
    own, other, mask = arguments["self"], arguments.get("other"), None
    if _may_hold(own) or _may_hold(other):
        if "condition" in arguments:
            mask = torch.where(arguments["condition"].bool(), _whole(own), _whole(other))
        else:
            mask = _whole(own) & ~arguments["mask"]
    mark(output, mask, (own, other))


def _cat(arguments: Arguments, output: torch.Tensor) -> None:
    parts, mask = arguments["tensors"], None
    if any(map(_may_hold, parts)):
        mask = torch.cat([_whole(part) for part in parts], arguments.get("dim", 0))
    mark(output, mask, parts)


def _rearranged(op: Any, arguments: Arguments, output: torch.Tensor) -> None:
    source, *rest = arguments.values()
    mark(output, op(_whole(source), *rest) if _may_hold(source) else None, [source])


def _padded(mask: torch.Tensor, pad: Sequence[int], value: Any = 0) -> torch.Tensor:
    return torch.constant_pad_nd(mask, pad)


def _indexed(view: torch.Tensor, indices: Sequence[Any]) -> tuple[np.ndarray, int, list[int]]:
    """Where the runs of `view[indices]` start, their length, and its shape."""
    given: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        given += index.nonzero().unbind(1) if is_mask else [index]
    outer, run = _run_of(view, len(given))
    picked = [axis for axis, index in enumerate(given) if index is not None]
    starts = np.array(view.storage_offset())
    for axis in picked:
        starts = starts + given[axis].long().numpy() % view.size(axis) * view.stride(axis)
    whole = [axis for axis in range(outer) if axis not in picked]
    ahead = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    first, last = (
        _grid([view.size(axis) for axis in axes], [view.stride(axis) for axis in axes])
        for axes in (whole[:ahead], whole[ahead:])
    )
    starts = np.add.outer(np.add.outer(first, starts), last)
    return np.asarray(starts), run, [*starts.shape, *view.shape[outer:]]


def _indices(arguments: Arguments) -> list[Any]:
    """As `Tensor.__getitem__` takes them."""
    if "indices" in arguments:
        return arguments["indices"]
    rank = arguments["self"].dim()
    return [None] * (arguments["dim"] % rank) + [arguments["index"].reshape(-1)] if rank else []


def _pointwise_indices(arguments: Arguments) -> list[Any]:
    """Those of `gather` and `scatter`."""
    index, rank = arguments["index"], arguments["self"].dim()
    if not rank or index.dim() != rank:
        return _indices(arguments)
    grid = list(map(torch.from_numpy, np.indices(index.shape, sparse=True)))
    grid[arguments["dim"]] = index
    return grid


def _read(indices: Callable[[Arguments], Any], arguments: Arguments, output: torch.Tensor) -> None:
    source, mask = arguments["self"], None
    if _may_hold(source) and output.numel():
        mask = _take(source, *_indexed(source, indices(arguments))[:2])
    mark(output, None if mask is None else mask.view(output.shape), [source])


def _write(indices: Callable[[Arguments], Any], arguments: Arguments, output: torch.Tensor) -> None:
    own = arguments["self"]
    values = next((arguments[key] for key in ("values", "source", "src") if key in arguments), None)
    if output is not own:
        mark(output, of(own), [own])
    if output.numel() and (_may_hold(output) or _may_hold(values)):
        starts, run, shape = _indexed(output, indices(arguments))
        if (mask := of(values)) is not None:
            mask = mask[tuple(map(slice, shape))] if "src" in arguments and mask.dim() else mask
            fits = mask.dim() <= len(shape) and all(
                size in (1, wanted)
                for size, wanted in zip(mask.shape[::-1], shape[::-1], strict=False)
            )
            mask = mask.expand(shape) if fits else None
        _put(output, starts, run, mask)
        _blame(output, mask, [values])


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("fill", "zero", "copy"), overwrite),
    **dict.fromkeys(("where", "masked_fill", "masked_scatter"), _choice),
    **{name: functools.partial(_rearranged, getattr(torch, name)) for name in ("flip", "roll")},
    **dict.fromkeys(("index", "index_select"), functools.partial(_read, _indices)),
    **dict.fromkeys(
        ("index_put", "index_put_impl", "index_copy", "index_fill", "index_add", "index_reduce"),
        functools.partial(_write, _indices),
    ),
    **dict.fromkeys(
        ("scatter", "scatter_add", "scatter_reduce"), functools.partial(_write, _pointwise_indices)
    ),
    "gather": functools.partial(_read, _pointwise_indices),
    "cat": _cat,
    "constant_pad_nd": functools.partial(_rearranged, _padded),
}


def moves(name: str) -> bool:
    """Whether the operator only picks or rearranges elements, as its `STEERING` arguments say."""
    return name in _RULES


def rule_for(name: str, tags: Sequence[torch.Tag]) -> Rule:
    """`name` has no namespace and no underscores at its ends."""
    if name not in _RULES and torch.Tag.pointwise in tags:
        return functools.partial(_elementwise, name)
    return _RULES.get(name, overwrite)
