"""ScatterNdUpdate: ACL's indexed assignment, with which some back ends fill their caches."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, aclnn, shaped
from sim_npu.ops.cache.slots import Cache
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more, taint
from sim_npu.ops.define.protocol import Arrays, Check, Cost, Hazard, Operator, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import normal
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["ScatterNdUpdate"]

_DATA = (DType.FLOAT16, DType.BF16, DType.FLOAT, DType.BOOL, DType.INT8, DType.INT64)

INDEX_RANGE = Check(
    "scatter-nd.index-range",
    "error",
    "An index is negative, or lies beyond its axis.",
    "Negative indices neither wrap nor are skipped; send padding to a spare row.",
)
REPEATED_INDEX = Check(
    "scatter-nd.repeated-index",
    "warning",
    "Two updates go to one place. Which wins is a race on the device; here the last does.",
    "Unless they are padding, give each update a place of its own.",
)


@register
@dataclass(frozen=True, kw_only=True)
class ScatterNdUpdate(Operator):
    """Replaces slices of `var`, in place and bit for bit; behind `npu_scatter_nd_update_`.

    Each row of `indices` has `a` entries. They address the first `a` axes of `var`, and the slice
    there becomes the matching slice of `updates`. The time does not depend on the size of `var`.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"update": {}}
    checks: ClassVar[tuple[Check, ...]] = (INDEX_RANGE, REPEATED_INDEX, POISONED_INDEX)

    def signature(self) -> Signature:
        inputs = (
            Slot("var", "any shape", None),
            Slot("indices", "[..., a]", None),
            Slot("updates", "[..., the axes of var after the first a]", None),
        )
        outputs = (Slot("varOut", "that of var", None, in_place="var"),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table=({},))

    def _rules(self) -> Iterator[Rule]:
        text = "one of float16, bf16, float32, bool, int8 and int64 for var and updates"
        yield aclnn.one_dtype("scatter-nd.dtype", ["var", "updates"], text, _DATA)
        integers = (DType.INT32, DType.INT64)
        yield aclnn.one_dtype("scatter-nd.index-dtype", ["indices"], "int32 or int64", integers)
        yield aclnn.each(
            "scatter-nd.indices",
            ["indices"],
            "rank 2 or more, and a last extent of at most the rank of var",
            lambda call, desc: (
                (desc.rank < 2 or desc.shape[-1] > call["var"].rank) and f"{list(desc.shape)}"
            ),
            "For a list of rows, pass indices.view(-1, 1).",
        )
        yield shaped(
            "scatter-nd.updates",
            "updates",
            "a slice of var for each row of indices",
            lambda call: call["indices"].shape[:-1] + call["var"].shape[call.dim("indices", -1) :],
            "Reshape it; nothing is broadcast.",
            status=aclnn.INVALID,
        )
        yield aclnn.as_inferred("scatter-nd.output", self.infer)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["var"]]

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return ("var",)

    def sanitize(self, call: Call, plan: Any) -> Iterator[Hazard]:
        yield from check_indices(call, "indices")
        indices, places = _places(call)
        label = call.label("indices")
        if (stray := np.flatnonzero(places < 0)).size:
            problem = (
                f"row {stray[0]} is {indices[stray[0]].tolist()}, but var is "
                f"{list(call['var'].shape)}{more(stray.size, 'row')}"
            )
            yield INDEX_RANGE.found(call, f"{label}: {problem}", ())
        order = np.argsort(places, kind="stable")[stray.size :]
        if (repeats := np.flatnonzero(np.diff(places[order]) == 0)).size:
            first, second = order[repeats[0] : repeats[0] + 2]
            problem = f"rows {first} and {second} are both {indices[first].tolist()}"
            yield REPEATED_INDEX.found(call, f"{label}: {problem}{more(repeats.size, 'row')}")

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        var, (_, places) = call["var"], _places(call)
        updates = call.array("updates").reshape(len(places), -1)
        width = updates.shape[1]
        # With one slice a block there is no layout to remember: the caller may be writing either.
        slices = Cache("varOut", var.numel // width, 1, width, var.dtype.numpy, nz=False)
        return {"varOut": slices.write(places, updates, taint(call, "updates", rows=len(places)))}

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * call["updates"].nbytes + call["indices"].nbytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `tokens`, `blocks`, `block_size` and `width`, of a write to a paged cache."""
        return _sample(rng, dtype, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.scatter_nd_update(*inputs.values()).astype(np.float64)]


def _places(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """The indices as `[updates, a]`, and which slice of var each row names: -1 if none."""
    indices = call.array("indices").reshape(-1, call.dim("indices", -1)).astype(np.int64)
    extents = call["var"].shape[: indices.shape[1]]
    inside = ((indices >= 0) & (indices < extents)).all(axis=1)
    return indices, np.where(inside, np.ravel_multi_index(tuple(indices.T), extents, "clip"), -1)


def _sample(
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    tokens: int = 9,
    blocks: int = 3,
    block_size: int = 16,
    width: int = 64,
) -> Arrays:
    shape = (blocks, block_size, width)
    if min(tokens, *shape) < 1 or math.prod(shape) > aclnn.MAX_SAMPLE_VALUES:
        raise ValueError(f"Sizes must be positive, with at most {aclnn.MAX_SAMPLE_VALUES} values.")
    if tokens > blocks * block_size:
        raise ValueError(f"{tokens} tokens do not fit {blocks} blocks of {block_size}.")
    slots = rng.choice(blocks * block_size, tokens, replace=False)
    return {
        "var": normal(rng, shape, dtype),
        "indices": np.stack(np.divmod(slots, block_size), axis=1).astype(np.int32),
        "updates": normal(rng, (tokens, width), dtype),
    }
