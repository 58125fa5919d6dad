"""ConcatD: ACL's concatenation of a list of tensors."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.gate import Call, Sizes, aclnn, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.define import FLOATS, Int, Require, Rules, Shapes, T, Tensors, param, register
from sim_npu.ops.define.protocol import EXACT, Arrays
from sim_npu.ops.define.samples import check_shapes, draw
from sim_npu.ops.movement.moves import Move, axes_before
from sim_npu.reference import movement as oracle
from sim_npu.tensor import MAX_RANK, DType, TensorDesc
from sim_npu.tensor.buffer import Data

MAX_INPUTS = 2048
_INTEGERS = (f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_DTYPES: tuple[DType | str, ...] = (*FLOATS, "double", "bool", *_INTEGERS)


@register
class ConcatD(Move):
    """Joins `N` tensors along one axis, bit for bit.

    This is an ACL operator with one variadic group, `x`. Inputs without elements are skipped.
    The limit on `N` is the simulator's own.
    """

    n: int = param(1, Int(64), f"ACL's `N`: how many inputs are joined, 1 to {MAX_INPUTS}.")
    concat_dim: int = param(0, Int(64), "The axis; a negative one counts from the end.")

    modes = {"last-axis": {"n": 3, "concat_dim": -1}}
    variadic = {"x": "n"}
    output_rule, sizes = "output", {"size": 8}
    outputs = {"y": T("*before total *after", tolerance=EXACT)}

    @property
    def _slots(self) -> list[str]:
        return aclnn.members("x", min(max(self.n, 1), MAX_INPUTS))

    @property
    def inputs(self) -> Tensors:
        fix = "Pad it, or join on another axis."
        first = T("*before * *after", _DTYPES, optional=True, fix=fix)
        return dict.fromkeys(self._slots, replace(first, dtype=None)) | {"x0": first}

    @property
    def rules(self) -> Rules:
        def first(call: Call) -> TensorDesc:
            return next((call[slot] for slot in self._slots if slot in call), TensorDesc())

        def bad_axis(call: Call) -> Problem:
            axis, rank = self.concat_dim, first(call).rank
            return not -rank <= axis < rank and f"{axis} for rank {rank}"

        def nothing(call: Call) -> Problem:
            return first(call).is_empty and "none"

        rule = functools.partial(require, status=aclnn.INVALID)
        return [
            Require("input-count", f"1 <= n <= {MAX_INPUTS}", "Pass the number of inputs."),
            rule("concat-d.elements", "elements", nothing, "Skip the launch, as ACL does."),
            *("dtype", "format"),
            rule("concat-d.axis", "-rank <= concatDim < rank", bad_axis, "Name an input's axis."),
            "shapes",
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return axes_before(next(iter(shapes.values()), ()), self.concat_dim)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        parts = [call[slot] for slot in self._slots if slot in call]
        shape = list(parts[0].shape)
        shape[self.concat_dim] = sum(part.shape[self.concat_dim] for part in parts)
        return [replace(parts[0], shape=tuple(shape))]

    def move(self, *inputs: Data) -> Sequence[Data]:
        return [inputs[0].__array_namespace__().concatenate(inputs, self.concat_dim)]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """`size` is the extent of every axis but the joined one, where it is the largest."""
        rank, extent = min(max(2, self.concat_dim + 1, -self.concat_dim), MAX_RANK), size.size
        check_shapes(vars(size), [(self.n, *[extent] * rank)])
        shapes = np.full((self.n, rank), extent)
        shapes[:, self.concat_dim % rank] = rng.integers(1, extent + 1, self.n)
        parts = [draw(rng, shape, dtype) for shape in shapes]
        return dict(zip(self._slots, parts, strict=True))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.concat(list(inputs.values()), self.concat_dim)]
