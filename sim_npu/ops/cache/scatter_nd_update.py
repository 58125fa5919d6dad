"""ScatterNdUpdate: ACL's indexed assignment, with which some back ends fill their caches."""

import math
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.cache.slots import Cache
from sim_npu.ops.define import FLOATS, Declared, Require, Shapes, T, register
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more, taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Cost, Writes
from sim_npu.ops.define.samples import draw
from sim_npu.reference import cache as reference
from sim_npu.tensor.buffer import Data

INDEX_RANGE = Check(
    "scatter-nd.index-range",
    "error",
    "An index lies beyond its axis, or is negative in a row that is not padding.",
    "Negative indices do not wrap. For padding, fill the whole row with -1.",
)
REPEATED_INDEX = Check(
    "scatter-nd.repeated-index",
    "warning",
    "Two updates go to one place. Which wins is a race on the device; here the last does.",
    "Unless they are padding, give each update a place of its own.",
)
UPDATE_SHAPE = Check(
    "scatter-nd.update-shape",
    "error",
    "The updates are read as flat memory, and are too few or have rows of another width.",
    "Pass one slice of var for each row of the indices.",
)


@register
class ScatterNdUpdate(Declared):
    """Replaces slices of `var`, in place and bit for bit; behind `npu_scatter_nd_update_`.

    Each row of `indices` has `a` entries. They address the first `a` axes of `var`, and the slice
    there becomes the matching slice of `updates`. Padding is skipped, as vLLM-Ascend expects: a row
    of -1, or `[-1, block size - 1]`, which is what the slot -1 divides into. The time does not
    depend on the size of `var`, which may have gaps along its first axis.
    """

    modes, spaced = {"update": {}}, ("var",)
    oracle: ClassVar[Any] = reference.scatter_nd_update
    checks: ClassVar[tuple[Check, ...]] = (INDEX_RANGE, REPEATED_INDEX, POISONED_INDEX)
    prefix, format_rule, output_rule = "scatter-nd", None, "output"
    sizes = {"tokens": 9, "blocks": 3, "block_size": 16, "width": 64}
    inputs = {
        "var": T("*indexed *slice", (*FLOATS, "bool", "int8", "int64"), shape_rule=None),
        "indices": T("... a", ("int32", "int64"), dtype_rule="index-dtype", shape_rule=None),
        "updates": T("... *slice", shape_rule="updates", fix="Nothing is broadcast."),
    }
    outputs = {"varOut": T("*indexed *slice", in_place="var", tolerance=EXACT)}
    rules = [
        Require(
            "indices",
            "indices.rank >= 2 and indices.shape[-1] <= var.rank",
            "For a list of rows, pass indices.view(-1, 1).",
        ),
        "updates",
    ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"...": shapes["indices"][:-1], "slice": shapes["var"][shapes["indices"][-1] :]}

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return ("var",)

    def _is_padding(self, indices: np.ndarray, extents: tuple[int, ...]) -> np.ndarray:
        last = [-1, *(extent - 1 for extent in extents[1:])]
        return (indices == -1).all(axis=1) | (indices == last).all(axis=1)

    def _targets(self, call: Call) -> np.ndarray:
        """The slice that each row is written to, unless that is outside var."""
        return _places(call)[1]

    def _clashes(self, call: Call, pairs: np.ndarray) -> np.ndarray:
        """Those of these pairs of rows with one place whose order may matter."""
        return pairs

    def sanitize(self, call: Call, plan: Any) -> Iterator[Hazard]:
        yield from check_indices(call, "indices")
        indices, places = _places(call)
        label, shape = call.label("indices"), call["var"].shape
        outside = np.flatnonzero(places < 0)
        if (stray := outside[~self._is_padding(indices[outside], shape[: indices.shape[1]])]).size:
            problem = (
                f"row {stray[0]} is {indices[stray[0]].tolist()}, but var is "
                f"{list(shape)}{more(stray.size, 'row')}"
            )
            yield INDEX_RANGE.found(call, f"{label}: {problem}", ())
        order = np.argsort(places, kind="stable")[outside.size :]
        repeats = np.flatnonzero(np.diff(places[order]) == 0)
        pairs = np.stack([order[repeats], order[repeats + 1]], axis=1)
        if repeats.size and len(pairs := self._clashes(call, pairs)):
            first, second = pairs[0]
            problem = f"rows {first} and {second} are both {indices[first].tolist()}"
            yield REPEATED_INDEX.found(call, f"{label}: {problem}{more(len(pairs), 'row')}")

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        var, places, updates = call["var"], self._targets(call), _updates(call)
        width = updates.shape[1]
        # With one slice a block there is no layout to remember: the caller may be writing either.
        slices = Cache("varOut", var.numel // width, 1, width, var.dtype.numpy, nz=False)
        return {"varOut": slices.write(places, updates, taint(call, "updates", rows=len(updates)))}

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * call["updates"].nbytes + call["indices"].nbytes)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """A write to a paged cache."""
        if not 0 < size.tokens <= (room := size.blocks * size.block_size):
            raise ValueError(
                f"{size.tokens} tokens do not fit {size.blocks} blocks of {size.block_size}."
            )
        slots = rng.choice(room, size.tokens, replace=False)
        return {
            "var": draw(rng, (size.blocks, size.block_size, size.width), dtype),
            "indices": np.stack(np.divmod(slots, size.block_size), axis=1).astype(np.int32),
            "updates": draw(rng, (size.tokens, size.width), dtype),
        }


@register
class ScatterNdUpdateSk(ScatterNdUpdate):
    """vLLM-Ascend's ScatterNdUpdate, behind `npu_scatter_nd_update_sk`.

    It folds each row of `indices` into one number, and skips the row if that is negative. It reads
    `updates` as flat memory, so their axes of 1 do not matter. Equal updates may share a place.
    """

    prefix, checks = "scatter-nd-sk", (*ScatterNdUpdate.checks, UPDATE_SHAPE)
    oracle = reference.scatter_rows
    inputs = ScatterNdUpdate.inputs | {
        "var": T("*indexed *slice", (*FLOATS, "bool", "int8", "uint8", "int64"), shape_rule=None),
        "updates": T(),
    }
    rules = [
        Require(
            "indices",
            "indices.rank == 2 and indices.shape[-1] <= var.rank",
            "For a list of rows, pass indices.view(-1, 1).",
        )
    ]

    def _is_padding(self, indices: np.ndarray, extents: tuple[int, ...]) -> np.ndarray:
        return _folded(indices, extents) < 0

    def _targets(self, call: Call) -> np.ndarray:
        return _folded(call.array("indices"), call["var"].shape[: call.dim("indices", 1)])

    def _clashes(self, call: Call, pairs: np.ndarray) -> np.ndarray:
        rows = _updates(call).view(np.uint8)
        return pairs[np.asarray((rows[pairs[:, 0]] != rows[pairs[:, 1]]).any(axis=1))]

    def sanitize(self, call: Call, plan: Any) -> Iterator[Hazard]:
        given, count, width = call["updates"], call.dim("indices", 0), math.prod(plan["slice"])
        rows, spare = divmod(given.numel, width)
        if spare or rows < count or (rows > count and width != given.numel // given.shape[0]):
            problem = f"expected {[count, *plan['slice']]}, got {list(given.shape)}"
            yield UPDATE_SHAPE.found(call, f"{call.label('updates')}: {problem}")
        else:
            yield from super().sanitize(call, plan)


def _folded(indices: np.ndarray, extents: tuple[int, ...]) -> np.ndarray:
    """Each row as one number, which stops just outside the slices so that it cannot overflow."""
    steps = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    return (indices.astype(float) @ steps).clip(-1, math.prod(extents)).astype(np.int64)


def _updates(call: Call) -> Data:
    """As rows that each fill one slice of var."""
    return call.data("updates").reshape(-1, math.prod(call["var"].shape[call.dim("indices", -1) :]))


def _places(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """The indices as `[updates, a]`, and which slice of var each row names: -1 if none."""
    indices = call.array("indices").reshape(-1, call.dim("indices", -1)).astype(np.int64)
    extents = call["var"].shape[: indices.shape[1]]
    inside = ((indices >= 0) & (indices < extents)).all(axis=1)
    return indices, np.where(inside, np.ravel_multi_index(tuple(indices.T), extents, "clip"), -1)
