"""Products whose results are summed over a group."""

from collections.abc import Collection

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.ops.collective.chips import on_chips
from sim_npu.ops.define import HALVES, Declared, Require, Rules, T, Tensors, Work, Writes, register
from sim_npu.ops.define.params import Bool, Dtype, Int, Text, param
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.matmul import products
from sim_npu.reference import collective as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data

_GROUP = "Use a group of such a size."


class _Summed(Declared):
    world_size: int = param(2, Int(), "The size of the group.")
    reduce_op: str = param("sum", Text(), "Must be sum.")

    sizes, work = {"rows": 8, "k": 256, "n": 48}, Work(cube="2 * rows * k * n")

    @property
    def rules(self) -> Rules:
        return [Require("reduce-op", "reduce_op == 'sum'", "Leave it out.")]

    def _sums(self, call: Call, plan: Sizes) -> Data:
        x = call.data("x1").reshape(-1, plan["k"])
        matrix, kind = call.bits("x2", (plan["k"], plan["n"])), x.dtype.kind == "i"
        owner = np.zeros(len(x), np.int32)
        return products.multiply(x, owner, lambda _: matrix, np.int32 if kind else np.float32)

    def _write(self, call: Call, y: Data) -> Writes:
        poison = row_taint(call, y.shape[:1], x1=y.shape[:1])
        return {"y": written(y.astype(call["y"].dtype.numpy, copy=False), poison)}


@register
class MatmulAllReduce(_Summed):
    """One rank's `x1 @ x2 + bias + x3`, which its call then sums over the group.

    So a bias that every rank passes is added once for each.
    """

    inputs = {
        "x1": T("... k"),
        "x2": T("k n", fill="k**-0.5"),
        "bias": T("n", optional=True),
        "x3": T("... n", optional=True),
    }
    outputs, oracle = {"y": T("... n")}, reference.biased_product

    @property
    def rules(self) -> Rules:
        size = Require("world-size", "world_size in (1, 2, 4, 8)", _GROUP)
        return [*super().rules, size, Require("rank", "x1.rank in (2, 3)", "Merge batch axes.")]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        terms = (call.data(slot).reshape(-1, plan["n"]) for slot in ("bias", "x3") if slot in call)
        return self._write(call, sum((x.astype(np.float32) for x in terms), self._sums(call, plan)))


@register
class MatmulReduceScatter(_Summed):
    """One rank's `x1 @ x2`. Its call sums that over the group, and gives each rank some rows."""

    comm_mode: str = param("ai_cpu", Text(), "ai_cpu or aiv. Only aiv takes int8.")
    int8: bool = param(False, Bool(), "Whether the operands are int8, with scales.")
    output_dtype: DType = param(DType.BF16, Dtype(), "With int8, bf16 or float16.")

    modes = {"half": {}, "int8": {"int8": True, "comm_mode": "aiv"}}
    oracle = reference.scaled_product

    @property
    def inputs(self) -> Tensors:
        scales = {
            "x1Scale": T("rows 1", "float", optional=True, fill=GAINS),
            "x2Scale": T("1 n", "float", fill=(1e-5, 2e-5)),
        }
        x1 = T("rows k", "int8" if self.int8 else HALVES)
        return {"x1": x1, "x2": T("k n", fill="k**-0.5"), **(scales if self.int8 else {})}

    @property
    def outputs(self) -> Tensors:
        return {"y": T("rows n", self.output_dtype if self.int8 else None)}

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            Require(
                "mode", "comm_mode == 'aiv' or (comm_mode == 'ai_cpu' and not int8)", "Pass aiv."
            ),
            Require("output-dtype", "output_dtype in (BF16, FLOAT16)", "Leave it out."),
            Require("world-size", "world_size in (2, 4, 8, 16, 32)", _GROUP),
            *on_chips(self, "A2", Require("a2-world-size", "world_size <= 8", _GROUP)),
            Require("rows", "rows % world_size == 0", "Pad the rows."),
            Require("depth", "256 <= k < 65535", "Use a plain product and reduce_scatter."),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        y = self._sums(call, plan)
        if self.int8:
            rows = call.data("x1Scale").ravel() if "x1Scale" in call else None
            group, scale = np.zeros(len(y), np.int32), call.data("x2Scale")
            y = products.rescale(y, group, self.output_dtype.numpy, row_scale=rows, scale=scale)
        return self._write(call, y)
