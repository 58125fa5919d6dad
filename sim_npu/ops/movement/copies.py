"""ATB's Concat, Split and Transpose."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.gate import ATB, Call, Sizes, Stage
from sim_npu.gate.rules import PARAM
from sim_npu.ops.define import Int, Ints, Require, Rules, Shapes, param, register, reserved
from sim_npu.ops.define.protocol import EXACT, Arrays
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.ops.movement.moves import Move, axes_before
from sim_npu.reference import movement as reference
from sim_npu.tensor import MAX_RANK, TensorDesc
from sim_npu.tensor.buffer import Data


def _cube(
    rng: np.random.Generator, dtype: np.dtype, axis: int, extent: int, size: int
) -> np.ndarray:
    """A sample with `extent` along `axis`, and `size` along the others."""
    shape = [size] * max(2, min(max(axis + 1, -axis), MAX_RANK))
    shape[axis % len(shape)] = extent
    return draw(rng, shape, dtype)


@register
class Concat(Move):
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

    def move(self, *inputs: Data) -> Sequence[Data]:
        return [inputs[0].__array_namespace__().concatenate(inputs, self.concat_dim)]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        extents = {"x": size.size, "y": size.size + 1}
        return {s: _cube(rng, dtype, self.concat_dim, n, size.size) for s, n in extents.items()}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [reference.concat([inputs["x"], inputs["y"]], self.concat_dim)]


@register
class Split(Move):
    """Cuts x along one axis into two or three consecutive parts, bit for bit."""

    split_dim: int = param(0, Int(), "The axis. Without splitSizes it may count from the end.")
    split_num: int = param(2, Int(), "How many parts there are, 2 or 3.")
    split_sizes: tuple[int, ...] = param((), Ints(), "The parts' lengths; if empty, all equal.")
    rsv: tuple[int, ...] = reserved()

    modes = {
        "halves": {},
        "sizes": {"split_dim": 1, "split_num": 3, "split_sizes": (8, 2, 6)},
    }
    dialect, sizes, oracle = ATB, {"size": 4}, reference.split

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

    def _sizes(self, length: int) -> tuple[int, ...]:
        return self.split_sizes or (length // self.split_num,) * self.split_num

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        x, axis = call["x"], self.split_dim % call["x"].rank
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        return [replace(x, shape=(*before, size, *after)) for size in self._sizes(length)]

    def move(self, *inputs: Data) -> Sequence[Data]:
        (x,), axis = inputs, self.split_dim
        return x.__array_namespace__().split(x, np.cumsum(self._sizes(x.shape[axis]))[:-1], axis)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        extent = sum(self.split_sizes) or size.size * self.split_num
        return {"x": _cube(rng, dtype, self.split_dim, extent, size.size)}


@register
class Transpose(Move):
    """Reorders the axes of x into a contiguous output, bit for bit."""

    perm: tuple[int, ...] = param((), Ints(), "For each axis of the output, the axis of x.")
    rsv: tuple[int, ...] = reserved()

    dialect, modes, sizes = ATB, {"swap": {"perm": (1, 0, 2)}}, {"size": 2}
    inputs = {"x": T("*axes", (*HALVES, "int8", "int32", "int64"), shape_rule=None)}
    outputs, oracle = {"output": T("*permuted", tolerance=EXACT)}, reference.transpose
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

    def move(self, *inputs: Data) -> Sequence[Data]:
        return [x.transpose(self.perm) for x in inputs]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        rank = min(max(len(self.perm), 1), MAX_RANK)
        return {"x": draw(rng, range(size.size, size.size + rank), dtype)}
