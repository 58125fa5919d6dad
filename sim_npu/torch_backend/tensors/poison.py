"""Following poison through PyTorch's own operators, element by element.

Tensors here are aliases on the host, each with its allocation as `root`. A mask is a bool tensor
that broadcasts to its tensor, or `None` if nothing is poison.
"""

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory, picks

Mask: TypeAlias = torch.Tensor | None
Arguments = dict[str, Any]
Masks = dict[int, torch.Tensor]
"""Of the inputs that hold poison, by their `id`."""

STEERING = {"condition", "mask"}
_POISON = Mark.POISON.value
_MOST_RUNS = 1 << 24
"""A view of more separate runs of bytes counts as clean from its first element to its last."""
_MOVERS = re.compile(
    r"fill|zero|copy|where|masked_(fill|scatter)|flip|roll|cat|repeat|constant_pad_nd"
)
_ELEMENTWISE = re.compile(
    r"fill|floor_divide|irshift|hardswish|native_dropout|searchsorted|bucketize|isin"
)
"""Beside those that PyTorch tags."""
_TABLES = ("sorted_sequence", "boundaries", "test_elements")
"""Each element of the result depends on the whole of these."""
_BY_SLICE = re.compile(r"sort|topk|kthvalue|mode|(nan)?median|hash_tensor")
"""Beside the reductions that PyTorch tags."""
_WHOLE = re.compile(
    r"(hist|unique|grid_sampler|multi\w*_margin_loss|linalg_(?!cross|solve_triangular))\w*|renorm"
)
"""NaN is lost in these, or is not safe to give them."""
_CLEAN = re.compile(r"zero|argm(ax|in)|multinomial|isnan")
"""A position is valid whatever the values were, and a test for NaN is how garbage is handled."""
_EXTREMES = re.compile(r"clamp(_m(ax|in))?|maximum|minimum")
_ON_FLOATS = {"int_mm": torch.ops.aten.mm}


def _may_hold(view: Any) -> bool:
    root = getattr(view, "root", None)
    return root is not None and bool(root.shadow.may_hold & _POISON) and view.numel() > 0


def _runs(view: torch.Tensor) -> tuple[list[int], np.ndarray | None, int]:
    """An order of the axes, and in that order where each run starts, and their length."""
    order = sorted(range(view.dim()), key=view.stride, reverse=True)
    layout = picks.Layout.of(view.permute(order))
    outer, run = layout.split()
    return order, None if math.prod(layout.shape[:outer]) > _MOST_RUNS else layout.runs({})[0], run


def _units(starts: np.ndarray, run: int, largest: int) -> tuple[int, np.ndarray]:
    """The runs in aligned units that divide `largest`: their length, and their indices."""
    unit = math.gcd(run, largest, int(np.gcd.reduce(starts, axis=None)))
    return unit, (starts.reshape(-1, 1) // unit + np.arange(run // unit)).ravel()


def _take(view: torch.Tensor, starts: np.ndarray, run: int) -> Mask:
    shadow = view.root.shadow
    unit, at = _units(starts, run, max(shadow.grain // view.itemsize, 1))
    marks = shadow.read(unit * view.itemsize, at) & _POISON != 0
    return torch.from_numpy(marks.repeat(unit)) if marks.any() else None


def _put(view: torch.Tensor, starts: np.ndarray, run: int, mask: Mask, clears: bool = True) -> None:
    shadow, item = view.root.shadow, view.itemsize
    flags = np.zeros(1, bool) if mask is None else mask.reshape(-1).numpy()
    changes = np.flatnonzero(flags[1:] != flags[:-1]) + 1
    if starts.size == 1 and not len(changes) and (clears or flags[0]):
        start = starts.item()
        shadow.fill_range(start * item, (start + run) * item, _POISON * int(flags[0]))
    elif starts.size:
        unit, at = _units(starts, run, int(np.gcd.reduce(changes)))
        flags = flags[::unit]
        if clears:
            shadow.write(unit * item, at, flags * np.uint8(_POISON))
        else:
            shadow.write(unit * item, at[flags], _POISON)


def of(view: Any) -> Mask:
    if not _may_hold(view):
        return None
    if view.root.shadow.is_all(_POISON):
        return _everywhere(True)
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


def _everywhere(value: bool) -> torch.Tensor:
    return torch.full((), value, device="cpu")


def _shows_nan(x: torch.Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and x.itemsize > 1


def _decides(name: str, clean: Any, output: torch.Tensor) -> Any:
    """Where this operand alone decides the result, or bounds it so that it is a valid index."""
    if _EXTREMES.fullmatch(name):
        return output == clean
    if name == "bitwise_and" and output.dtype != torch.bool:
        return not output.is_signed() or clean >= 0
    if name in ("mul", "logical_and", "bitwise_and"):
        return clean == 0
    return name in ("logical_or", "bitwise_or") and output.dtype == torch.bool and clean != 0


def _settled(name: str, arguments: Arguments, masks: Masks, output: torch.Tensor) -> torch.Tensor:
    """Where the result of an element-wise operator is valid whatever the poison stands for."""
    operands = [
        arguments[x] for x in ("self", "other", "min", "max") if arguments.get(x) is not None
    ]
    clean = [~masks.get(id(x), _everywhere(False)) for x in operands]
    if name == "nan_to_num":
        return _everywhere(output.is_floating_point())
    if name in ("sub", "bitwise_xor") and operands[0] is operands[1]:
        return output == 0
    if name == "clamp" and len(operands) == 3:
        return clean[1] & clean[2]
    if name in ("remainder", "fmod"):
        return clean[1] & (output >= 0)
    before = (getattr(x, "before", x) for x in operands)
    each = (ok & _decides(name, x, output) for x, ok in zip(before, clean, strict=True))
    return reduce(torch.logical_or, each, _everywhere(False))


class Rule:
    """Marks the outputs of one operator once it has run. They come in the order of its schema.

    In general an element is poison if it would be NaN had the poison been NaN, as it mostly is.
    Operators that work by element, by slice or by index have rules that need no values.
    """

    def __init__(self, op: Any) -> None:
        schema = private.schema_of(op)
        self._op, self._name = op, (name := schema.name.partition("::")[2].strip("_"))
        self._defaults = {each.name: each.default_value for each in schema.arguments}
        self._written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        self._steering = picks.indices_of(name, self._defaults)
        self._unread = self._steering | {each.name for each in schema.arguments if each.is_out}
        self._pick = None if "embedding" in name else _pick_for(name)
        is_random = "generator" in self._defaults
        if name == "fill" or (is_random and "rrelu" not in name):
            self._unread |= {*self._written}
        self._masks = self._by_nan
        if name in ("where", "masked_fill"):  # Either choice may be valid, so this one is followed.
            self._steering |= STEERING
            self._unread |= self._steering
        elif torch.Tag.reduction in op.tags or _BY_SLICE.fullmatch(name):
            self._masks = self._by_slice
        elif _WHOLE.fullmatch(name):
            self._masks = lambda arguments, masks, outputs: [_everywhere(True)] * len(outputs)
        elif is_random or _ELEMENTWISE.fullmatch(name) or _is_pointwise(name):
            self._masks = self._by_element

    def remember(self, arguments: Arguments, outputs: Sequence[Any]) -> None:
        """Before a run that reads poison, keeps the values that it will update in place."""
        for each in outputs if self._masks == self._by_element else ():
            if id(each) in (id(arguments.get("self")), id(arguments.get("other"))):
                each.before = each.clone()

    def __call__(self, arguments: Arguments, outputs: Sequence[torch.Tensor]) -> None:
        if self._pick:
            if self._pick.writes:
                return _write(self._pick, arguments, outputs[0], self._name.endswith("_add"))
            return _read(self._pick, arguments, outputs[0])
        read = [value for key, value in arguments.items() if key not in self._unread]
        inputs = [] if _CLEAN.fullmatch(self._name) else memory.tensors_in(read)
        masks = {id(x): mask for x in inputs if (mask := of(x)) is not None}
        values = [x for n, x in enumerate(outputs) if masks and not (n and self._is_position(x))]
        found = values and self._masks(arguments, masks, values)
        spoiled = dict(zip(map(id, values), found, strict=True))
        for output in outputs:
            mark(output, spoiled.get(id(output)), [x for x in inputs if id(x) in masks])

    def _is_position(self, later: torch.Tensor) -> bool:
        """Integers that come after the first result are positions, as those of a sort."""
        return later.dtype in (torch.int32, torch.int64) and self._name not in ("aminmax", "frexp")

    def _by_element(self, arguments: Arguments, masks: Masks, outputs: Sequence[Any]) -> list[Mask]:
        tables = {id(arguments.get(key)) for key in _TABLES}
        mask = reduce(torch.logical_or, (x.any() if at in tables else x for at, x in masks.items()))
        if (settled := _settled(self._name, arguments, masks, outputs[0])).any():
            mask = mask & (~settled | outputs[0].isnan())
        return [_fitted(mask, output) for output in outputs]

    def _by_slice(self, arguments: Arguments, masks: Masks, outputs: Sequence[Any]) -> list[Mask]:
        source, dims = arguments["self"], arguments.get("dim", self._defaults.get("dim"))
        if dims in (None, [], ()) or not source.dim():
            return [_everywhere(True)] * len(outputs)
        keep = outputs[0].dim() == source.dim()
        return [masks[id(source)].expand(source.shape).any(dims, keep)] * len(outputs)

    def _by_nan(self, arguments: Arguments, masks: Masks, outputs: Sequence[Any]) -> list[Mask]:
        sources = [x for x in memory.tensors_in([*arguments.values()]) if id(x) in masks]
        if all(map(_shows_nan, [*sources, *outputs])) and all(
            (x.isnan() | ~masks[id(x)]).all() for x in sources
        ):
            return [output.isnan() for output in outputs]
        twins = iter(self._rerun(arguments, masks))
        return [
            next((x.isnan() for x in twins if x.shape == output.shape), _everywhere(True))
            for output in outputs
        ]

    def _rerun(self, arguments: Arguments, masks: Masks) -> list[torch.Tensor]:
        """The float results of the call on floats with NaN for poison; none if it cannot be run."""

        def twin(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [*map(twin, x)]
            if isinstance(x, torch.dtype) and not x.is_complex:
                return x if x.is_floating_point and x.itemsize > 1 else torch.float32
            if not isinstance(x, torch.Tensor):
                return x
            values = x if _shows_nan(x) else torch.ones_like(x, dtype=torch.float32)
            return values.masked_fill(masks.get(id(x), _everywhere(False)), math.nan)

        given = {key: x if key in self._steering else twin(x) for key, x in arguments.items()}
        if "indices" in self._written:
            given["indices"] = arguments["indices"].clone()
        try:
            with private.kernels_only():
                result = _ON_FLOATS.get(self._name, self._op)(**given)
        except RuntimeError:
            return []
        results = memory.tensors_in([*map(given.get, self._written), result])
        return [*filter(_shows_nan, results)]


def _is_pointwise(name: str) -> bool:
    """PyTorch tags only some overloads, and few gradients."""
    packet = getattr(torch.ops.aten, name.removesuffix("_backward"), None)
    overloads = packet.overloads() if packet else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def _fitted(mask: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    sizes = zip(mask.shape[::-1], output.shape[::-1], strict=False)
    fits = mask.dim() <= output.dim() and all(size in (1, wanted) for size, wanted in sizes)
    return mask if fits else mask.any()


def _pick_for(name: str) -> picks.Pick | None:
    return picks.pick_for(name, True) or picks.pick_for(name, False)


def _read(pick: picks.Pick, arguments: Arguments, output: torch.Tensor) -> None:
    source, mask = arguments["self"], None
    if _may_hold(source) and output.numel():
        mask = _take(source, *pick.runs(arguments, source)[:2])
    mark(output, None if mask is None else mask.view(output.shape), [source])


def _write(pick: picks.Pick, arguments: Arguments, output: torch.Tensor, adds: bool) -> None:
    own = arguments["self"]
    values = next(arguments[x] for x in ("values", "source", "src", "value") if x in arguments)
    if output is not own:
        mark(output, of(own), [own])
    if not output.numel() or not (_may_hold(output) or _may_hold(values)):
        return
    starts, run, shape = pick.runs(arguments, output)
    combines = adds or arguments.get("accumulate") or "reduce" in arguments
    if not (combines and arguments.get("include_self", True)):
        _put(output, starts, run, None)
    if starts.size and (mask := of(values)) is not None:
        mask = torch.atleast_1d(mask.expand(values.shape))
        if "src" in arguments:  # It may be larger than the index.
            mask = mask[tuple(map(slice, shape))]
        if mask.numel() != math.prod(shape):
            mask = mask.expand(*[-1] * (mask.dim() - len(shape)), *shape)
        _put(output, starts, run, mask, clears=False)
        _blame(output, mask, [values])


def moves(name: str) -> bool:
    """Whether the operator only picks or rearranges elements, as indices or `STEERING` say."""
    return bool(_MOVERS.fullmatch(name) or ("embedding" not in name and _pick_for(name)))
