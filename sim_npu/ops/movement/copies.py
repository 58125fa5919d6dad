"""Concat, Split and Transpose. They move bits, which NumPy does without compiling anything."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, parameter, require, shaped
from sim_npu.gate.rules import DIM
from sim_npu.gate.signature import Combination, Problem
from sim_npu.ops.define.common import HALVES, check_sizes
from sim_npu.ops.define.params import Int, Ints, param, reserved
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Operator, Taint, Write, reserved_rule
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import written
from sim_npu.ops.define.samples import normal
from sim_npu.ops.movement.concat_d import concatenate
from sim_npu.reference import movement as oracle
from sim_npu.tensor import MAX_RANK, DType, TensorDesc
from sim_npu.tensor.buffer import aligned_copy

__all__ = ["Concat", "Split", "Transpose"]


def _table(*integers: DType) -> tuple[Combination, ...]:
    return tuple({"element": dtype} for dtype in (*HALVES, *integers))


def _resized(desc: TensorDesc, axis: int, size: int) -> TensorDesc:
    shape = list(desc.shape)
    shape[axis] = size
    return replace(desc, shape=tuple(shape))


def _rearranged(
    call: Call, run: int, arrange: Callable[[np.ndarray, int], Sequence[np.ndarray]]
) -> dict[str, Write]:
    """The outputs of an operator that moves x in runs of `run` elements of its last axis.

    `arrange(array, unit)` makes them from an array whose entries each stand for `unit` elements,
    so that poison takes the same road as the data.
    """
    parts = arrange(call.array("x"), 1)
    taints: Sequence[Taint | None] = [None] * len(parts)
    if found := taint(call, "x", rows=call["x"].numel // run):
        marks = arrange(found.rows.reshape(*call["x"].shape[:-1], -1), run)
        taints = [Taint(part.ravel(), found.origin) if part.any() else None for part in marks]
    return {
        slot.name: written(aligned_copy(part), poison)
        for slot, part, poison in zip(call.signature.outputs, parts, taints, strict=True)
    }


def _cube(
    rng: np.random.Generator, dtype: np.dtype, axis: int, extent: int, size: int
) -> np.ndarray:
    """A sample with `extent` along `axis`, and `size` along the others."""
    shape = [size] * max(2, min(max(axis + 1, -axis), MAX_RANK))
    shape[axis % len(shape)] = extent
    check_sizes(size=size, rest=math.prod(shape) // max(size, 1))
    return normal(rng, tuple(shape), dtype)


@register
@dataclass(frozen=True, kw_only=True)
class Concat(Operator):
    """Puts x before y along one axis, bit for bit. Nothing is broadcast."""

    concat_dim: int = param(0, Int(), "The axis; a negative one counts from the end.")
    rsv: tuple[int, ...] = reserved()

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"last-axis": {"concat_dim": -1}}

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("concat.reserved", self.rsv)

    def signature(self) -> Signature:
        inputs = Slot("x", "[..., a, ...]"), Slot("y", "[..., b, ...]")
        outputs = (Slot("output", "[..., a + b, ...]"),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()))

    def _axis(self, call: Call) -> int:
        return self.concat_dim + call["x"].rank * (self.concat_dim < 0)

    def _rules(self) -> Iterator[Rule]:
        yield require(
            "concat.axis",
            "a concatDim that both inputs have",
            lambda c: (
                not 0 <= self._axis(c) < min(c["x"].rank, c["y"].rank)
                and f"{self.concat_dim} for ranks {c['x'].rank} and {c['y'].rank}"
            ),
            "Count axes from 0, or from -1 for the last.",
        )
        yield shaped(
            "concat.shapes",
            "y",
            "the shape of x except along concatDim",
            lambda c: [None if i == self._axis(c) else n for i, n in enumerate(c["x"].shape)],
            "Nothing is broadcast: expand it first.",
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        axis = self.concat_dim
        return [_resized(call["x"], axis, call.dim("x", axis) + call.dim("y", axis))]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        return {"output": concatenate(call, ("x", "y"), self.concat_dim)}

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `size`, the extent of every axis. y is one longer along the joined one."""
        return self._sample(rng, dtype, **sizes)

    def _sample(self, rng: np.random.Generator, dtype: np.dtype, *, size: int = 4) -> Arrays:
        extents = {"x": size, "y": size + 1}
        return {slot: _cube(rng, dtype, self.concat_dim, n, size) for slot, n in extents.items()}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.concat([inputs["x"], inputs["y"]], self.concat_dim)]


@register
@dataclass(frozen=True, kw_only=True)
class Split(Operator):
    """Cuts x along one axis into two or three consecutive parts, bit for bit."""

    split_dim: int = param(0, Int(), "The axis. Without splitSizes it may count from the end.")
    split_num: int = param(2, Int(), "How many parts there are, 2 or 3.")
    split_sizes: tuple[int, ...] = param((), Ints(), "The parts' lengths; if empty, all equal.")
    rsv: tuple[int, ...] = reserved()

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "halves": {},
        "sizes": {"split_dim": 1, "split_num": 3, "split_sizes": (8, 2, 6)},
    }

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("split.reserved", self.rsv)
        count, fix = self.split_num, "For more parts, split a part again."
        yield parameter("split.count", "splitNum 2 or 3", count in (2, 3), f"{count}", fix)

    def signature(self) -> Signature:
        inputs = (Slot("x", "[..., sum of sizes, ...]", "element"),)
        outputs = (Slot(f"output{i}", "[..., size, ...]", "element") for i in range(self.split_num))
        table = _table(DType.INT64) if self.split_num == 2 else _table()
        return Signature(self.name, inputs, tuple(outputs), tuple(self._rules()), table)

    def _rules(self) -> Iterator[Rule]:
        axis, count, sizes = self.split_dim, self.split_num, self.split_sizes
        yield require(
            "split.axis",
            "-rank <= splitDim < rank",
            lambda c: not -c["x"].rank <= axis < c["x"].rank and f"{axis} for rank {c['x'].rank}",
            "Name an axis of x.",
        )
        if not sizes:
            yield require(
                "split.equal-parts",
                "a length along splitDim that is a multiple of splitNum",
                lambda c: c.dim("x", axis) % count != 0 and f"{c.dim('x', axis)} for {count} parts",
                "Give splitSizes for unequal parts.",
                status=DIM,
                slot="x",
            )
            return
        yield require(
            "split.sizes-axis",
            "a splitDim of 0 or more with splitSizes",
            lambda _: axis < 0 and f"{axis}",
            "Count the axis from the start.",
        )
        yield require(
            "split.sizes-count",
            "splitNum entries in splitSizes",
            lambda _: len(sizes) != count and f"{len(sizes)} for splitNum {count}",
            "Set splitNum too; its default is 2.",
        )
        yield require(
            "split.sizes-positive",
            "splitSizes of 1 or more",
            lambda _: min(sizes) < 1 and f"{list(sizes)}",
            "Leave empty parts out.",
        )
        yield require(
            "split.sizes-total",
            "splitSizes that add up to the length along splitDim",
            lambda c: sum(sizes) != c.dim("x", axis) and f"{list(sizes)} for {c.dim('x', axis)}",
            "Every element must go to one part.",
        )

    def _sizes(self, call: Call) -> tuple[int, ...]:
        share = call.dim("x", self.split_dim) // self.split_num
        return self.split_sizes or (share,) * self.split_num

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [_resized(call["x"], self.split_dim, size) for size in self._sizes(call)]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        axis, sizes = self.split_dim, self._sizes(call)
        cuts, last = np.cumsum(sizes[:-1]), axis in (-1, call["x"].rank - 1)
        run = math.gcd(*sizes) if last else call.dim("x", -1)
        return _rearranged(
            call, run, lambda x, unit: np.split(x, cuts // unit if last else cuts, axis)
        )

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `size`, the extent of the other axes and, without splitSizes, of each part."""
        return self._sample(rng, dtype, **sizes)

    def _sample(self, rng: np.random.Generator, dtype: np.dtype, *, size: int = 4) -> Arrays:
        extent = sum(self.split_sizes) or size * self.split_num
        return {"x": _cube(rng, dtype, self.split_dim, extent, size)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return oracle.split(inputs["x"], self.split_dim, self.split_num, self.split_sizes)


@register
@dataclass(frozen=True, kw_only=True)
class Transpose(Operator):
    """Reorders the axes of x into a contiguous output, bit for bit."""

    perm: tuple[int, ...] = param((), Ints(), "For each axis of the output, the axis of x.")
    rsv: tuple[int, ...] = reserved()

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"swap": {"perm": (1, 0, 2)}}

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("transpose.reserved", self.rsv)

    def signature(self) -> Signature:
        inputs = (Slot("x", "[...]", "element"),)
        outputs = (Slot("output", "the axes of x in perm's order", "element"),)
        table = _table(DType.INT8, DType.INT32, DType.INT64)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table)

    def _rules(self) -> Iterator[Rule]:
        perm = self.perm

        def wrong_length(call: Call) -> Problem:
            return len(perm) != call["x"].rank and f"{len(perm)} for rank {call['x'].rank}"

        text, fix = "an entry in perm for each axis of x", "List the axes that stay in place too."
        yield require("transpose.perm-length", text, wrong_length, fix)
        yield require(
            "transpose.permutation",
            "each of 0 to rank - 1 once in perm",
            lambda _: sorted(perm) != list(range(len(perm))) and f"{list(perm)}",
            "Count axes from the start; negative ones are refused.",
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [replace(call["x"], shape=tuple(call.dim("x", axis) for axis in self.perm))]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        keeps_rows = 0 < self.perm[-1] == len(self.perm) - 1
        run = call.dim("x", -1) if keeps_rows else 1
        return _rearranged(call, run, lambda x, _: [x.transpose(self.perm)])

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `size`, the extent of the first axis. Each further axis is one longer."""
        return self._sample(rng, dtype, **sizes)

    def _sample(self, rng: np.random.Generator, dtype: np.dtype, *, size: int = 2) -> Arrays:
        shape = tuple(range(size, size + min(max(len(self.perm), 1), MAX_RANK)))
        check_sizes(size=size, rest=math.prod(shape[1:]))
        return {"x": normal(rng, shape, dtype)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.transpose(inputs["x"], self.perm)]
