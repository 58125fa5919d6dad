"""ConcatD: ACL's concatenation of a list of tensors."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, aclnn, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Operator, Rows, Taint, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import normal
from sim_npu.reference import movement as oracle
from sim_npu.tensor import MAX_RANK, DType, TensorDesc

__all__ = ["ConcatD", "concatenate"]

MAX_INPUTS = 2048
_DTYPES = (
    *(DType.FLOAT16, DType.BF16, DType.FLOAT, DType.DOUBLE, DType.BOOL),
    *(DType.INT8, DType.INT16, DType.INT32, DType.INT64),
    *(DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64),
)


def concatenate(call: Call, slots: Sequence[str], axis: int) -> Write:
    """The inputs joined along `axis`, with their poison."""
    joined = np.concatenate([call.array(slot) for slot in slots], axis)
    # Poison moves in the longest runs of elements that no input's border cuts.
    outer = math.prod(joined.shape[:axis])
    run = math.gcd(*(call[slot].numel // outer for slot in slots))
    if axis % joined.ndim < joined.ndim - 1:
        run = joined.shape[-1]
    counts = [call[slot].numel // run for slot in slots]
    taints = [taint(call, slot, rows=count) for slot, count in zip(slots, counts, strict=True)]
    if not (found := next(filter(None, taints), None)):
        return joined
    marks = [
        (part.rows if part else np.zeros(count, bool)).reshape(outer, -1)
        for part, count in zip(taints, counts, strict=True)
    ]
    poison = Taint(np.hstack(marks).ravel(), found.origin)
    return Rows(np.arange(sum(counts)), joined.reshape(-1, run), poison)


@register
@dataclass(frozen=True, kw_only=True)
class ConcatD(Operator):
    """Joins `N` tensors along one axis, bit for bit.

    This is an ACL operator with one variadic group, `x`. Inputs without elements are skipped.
    The limit on `N` is the simulator's own.
    """

    n: int = param(1, Int(64), f"ACL's `N`: how many inputs are joined, 1 to {MAX_INPUTS}.")
    concat_dim: int = param(0, Int(64), "The axis; a negative one counts from the end.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"last-axis": {"n": 3, "concat_dim": -1}}
    variadic: ClassVar[Mapping[str, str]] = {"x": "n"}

    @property
    def _slots(self) -> list[str]:
        return aclnn.members("x", self.n)

    def creation_rules(self) -> Iterator[Rule]:
        text, fix = f"1 <= N <= {MAX_INPUTS}", "Pass the number of inputs."
        yield aclnn.attribute("concat-d.input-count", text, 1 <= self.n <= MAX_INPUTS, self.n, fix)

    def signature(self) -> Signature:
        inputs = tuple(Slot(name, "[..., size, ...]", None, optional=True) for name in self._slots)
        outputs = (Slot("y", "[..., sum of sizes, ...]", None),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table=({},))

    def _rules(self) -> Iterator[Rule]:
        slots, axis = self._slots, self.concat_dim

        def bad_axis(call: Call) -> Problem:
            rank = aclnn.first(call, slots).rank
            return not -rank <= axis < rank and f"{axis} for rank {rank}"

        def other_axes(desc: TensorDesc) -> tuple[int, ...]:
            at = axis % desc.rank
            return desc.shape[:at] + desc.shape[at + 1 :]

        def bad_shape(call: Call, desc: TensorDesc) -> Problem:
            leader = aclnn.first(call, slots)
            fits = desc.rank == leader.rank and other_axes(desc) == other_axes(leader)
            return not fits and f"{list(desc.shape)} after {list(leader.shape)}"

        yield require(
            "concat-d.elements",
            "an input with elements",
            lambda call: aclnn.first(call, slots).is_empty and "only empty ones",
            "Skip the launch, as the ACL entry points do.",
            status=aclnn.INVALID,
        )
        yield aclnn.one_dtype("concat-d.dtype", slots, "one float, integer or bool dtype", _DTYPES)
        yield aclnn.row_major("concat-d.format", slots)
        text, fix = "-rank <= concatDim < rank", "Name an axis of the inputs."
        yield require("concat-d.axis", text, bad_axis, fix, status=aclnn.INVALID)
        text, fix = "shapes that differ only along concatDim", "Pad it, or join on another axis."
        yield aclnn.each("concat-d.shapes", slots, text, bad_shape, fix)
        yield aclnn.as_inferred("concat-d.output", self.infer)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        parts = [call[slot] for slot in self._slots if slot in call]
        shape = list(parts[0].shape)
        shape[self.concat_dim] = sum(part.shape[self.concat_dim] for part in parts)
        return [replace(parts[0], shape=tuple(shape))]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        slots = [slot for slot in self._slots if slot in call]
        return {"y": concatenate(call, slots, self.concat_dim)}

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `size`, the extent of every axis but the joined one, where it is the largest."""
        return self._sample(rng, dtype, **sizes)

    def _sample(self, rng: np.random.Generator, dtype: np.dtype, *, size: int = 8) -> Arrays:
        rank = max(2, self.concat_dim + 1, -self.concat_dim)
        if rank > MAX_RANK or size < 1 or self.n * size**rank > aclnn.MAX_SAMPLE_VALUES:
            raise ValueError(
                f"size must be positive, with at most {aclnn.MAX_SAMPLE_VALUES} values in all and "
                f"{MAX_RANK} axes, got {size} and {rank} axes."
            )
        shapes = np.full((self.n, rank), size)
        shapes[:, self.concat_dim] = rng.integers(1, size + 1, self.n)
        parts = [normal(rng, tuple(shape), dtype) for shape in shapes]
        return dict(zip(self._slots, parts, strict=True))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.concat(list(inputs.values()), self.concat_dim)]
