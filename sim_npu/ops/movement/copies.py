"""Concat, Split and Transpose. They move bits, which NumPy does without compiling anything."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.gate import ATB, Call, Stage
from sim_npu.gate.axes import Sizes
from sim_npu.gate.rules import PARAM
from sim_npu.ops.define import Declared, Int, Ints, Require, Rules, param, register, reserved
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Taint, Write, Writes
from sim_npu.ops.define.rows import written
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.ops.define.values import Shapes
from sim_npu.ops.movement.concat_d import axes_before, concatenate
from sim_npu.reference import movement as oracle
from sim_npu.tensor import MAX_RANK, TensorDesc
from sim_npu.tensor.buffer import aligned_copy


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
    return draw(rng, shape, dtype)


@register
class Concat(Declared):
    """Puts x before y along one axis, bit for bit. Nothing is broadcast."""

    concat_dim: int = param(0, Int(), "The axis; a negative one counts from the end.")
    rsv: tuple[int, ...] = reserved()

    dialect, modes, sizes = ATB, {"last-axis": {"concat_dim": -1}}, {"size": 4}
    inputs = {
        "x": T("*before a *after"),
        "y": T("*before b *after", fix="Nothing is broadcast: expand it first."),
    }
    outputs = {"output": T("*before a+b *after", tolerance=EXACT)}
    rules = [
        Require(
            "axis",
            "-x.rank <= concat_dim and len(before) < min(x.rank, y.rank)",
            "Name an axis that both inputs have, from 0, or from -1 for the last.",
            status=PARAM,
        ),
        "shapes",
    ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return axes_before(shapes["x"], self.concat_dim)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        return {"output": concatenate(call, ("x", "y"), self.concat_dim)}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        extents = {"x": size.size, "y": size.size + 1}
        return {s: _cube(rng, dtype, self.concat_dim, n, size.size) for s, n in extents.items()}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.concat([inputs["x"], inputs["y"]], self.concat_dim)]


@register
class Split(Declared):
    """Cuts x along one axis into two or three consecutive parts, bit for bit."""

    split_dim: int = param(0, Int(), "The axis. Without splitSizes it may count from the end.")
    split_num: int = param(2, Int(), "How many parts there are, 2 or 3.")
    split_sizes: tuple[int, ...] = param((), Ints(), "The parts' lengths; if empty, all equal.")
    rsv: tuple[int, ...] = reserved()

    modes = {
        "halves": {},
        "sizes": {"split_dim": 1, "split_num": 3, "split_sizes": (8, 2, 6)},
    }
    dialect, sizes = ATB, {"size": 4}

    @property
    def inputs(self) -> Tensors:
        dtypes = (*HALVES, "int64") if self.split_num == 2 else HALVES
        return {"x": T("*before length *after", dtypes, shape_rule=None)}

    @property
    def outputs(self) -> Tensors:
        return {
            f"output{i}": T(f"*before size{i} *after", tolerance=EXACT)
            for i in range(self.split_num)
        }

    @property
    def rules(self) -> Rules:
        late = functools.partial(Require, status=PARAM, stage=Stage.DESCRIPTORS)
        rules = [
            Require("count", "split_num in (2, 3)", "For more parts, split a part again."),
            late("axis", "-x.rank <= split_dim < x.rank", "Name an axis of x."),
        ]
        if not self.split_sizes:
            fix = "Give splitSizes for unequal parts."
            return [*rules, Require("equal-parts", "length % split_num == 0", fix)]
        return [
            *rules,
            late("sizes-axis", "split_dim >= 0", "With splitSizes, count from the start."),
            late("sizes-count", "len(split_sizes) == split_num", "Set splitNum too."),
            late("sizes-positive", "min(split_sizes) >= 1", "Leave empty parts out."),
            late("sizes-total", "sum(split_sizes) == length", "Every element must go to one part."),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return axes_before(shapes["x"], self.split_dim)

    def _sizes(self, call: Call) -> tuple[int, ...]:
        share = call.dim("x", self.split_dim) // self.split_num
        return self.split_sizes or (share,) * self.split_num

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [_resized(call["x"], self.split_dim, size) for size in self._sizes(call)]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        axis, sizes = self.split_dim, self._sizes(call)
        cuts, last = np.cumsum(sizes[:-1]), axis in (-1, call["x"].rank - 1)
        run = math.gcd(*sizes) if last else call.dim("x", -1)
        return _rearranged(
            call, run, lambda x, unit: np.split(x, cuts // unit if last else cuts, axis)
        )

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        extent = sum(self.split_sizes) or size.size * self.split_num
        return {"x": _cube(rng, dtype, self.split_dim, extent, size.size)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return oracle.split(inputs["x"], self.split_dim, self.split_num, self.split_sizes)


@register
class Transpose(Declared):
    """Reorders the axes of x into a contiguous output, bit for bit."""

    perm: tuple[int, ...] = param((), Ints(), "For each axis of the output, the axis of x.")
    rsv: tuple[int, ...] = reserved()

    dialect, modes, sizes = ATB, {"swap": {"perm": (1, 0, 2)}}, {"size": 2}
    inputs = {"x": T("*axes", (*HALVES, "int8", "int32", "int64"), shape_rule=None)}
    outputs = {"output": T("*permuted", tolerance=EXACT)}
    rules = [
        Require("perm-length", "len(perm) == x.rank", "List axes that stay too.", status=PARAM),
        Require(
            "permutation",
            "sorted(perm) == list(range(x.rank))",
            "Count axes from the start; negative ones are refused.",
            status=PARAM,
        ),
    ]

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [replace(call["x"], shape=tuple(call.dim("x", axis) for axis in self.perm))]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        keeps_rows = 0 < self.perm[-1] == len(self.perm) - 1
        run = call.dim("x", -1) if keeps_rows else 1
        return _rearranged(call, run, lambda x, _: [x.transpose(self.perm)])

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        rank = min(max(len(self.perm), 1), MAX_RANK)
        return {"x": draw(rng, range(size.size, size.size + rank), dtype)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.transpose(inputs["x"], self.perm)]
