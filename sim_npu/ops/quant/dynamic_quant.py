"""DynamicQuant, behind `npu_dynamic_quant`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Signature
from sim_npu.gate import aclnn
from sim_npu.kernels import quant as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import quant as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["DynamicQuant"]


@register
@dataclass(frozen=True, kw_only=True)
class DynamicQuant(Operator):
    """Quantises each row to int8, with a float32 scale that maps its largest magnitude to 127.

    This is the ACL operator behind `npu_dynamic_quant`, per token and without smoothing. Ties
    round to even. A row of zeros is given the scale 0 and stays zero.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def signature(self) -> Signature:
        rules = [
            aclnn.one_dtype("dynamic-quant.dtype", ["x"], "float16 or bf16", common.HALVES),
            aclnn.each(
                "dynamic-quant.rank",
                ["x"],
                "rank 2 or more",
                lambda _, x: x.rank < 2 and f"{list(x.shape)}",
                "View a single row as [1, width].",
            ),
        ]
        outputs = [slot("y", "[..., width]"), slot("scale", "[...]")]
        return common.signature(self, "dynamic-quant", [slot("x", "[..., width]")], outputs, rules)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        shape = call["x"].shape
        return [TensorDesc(DType.INT8, shape), TensorDesc(DType.FLOAT, shape[:-1])]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        count = call["scale"].numel
        y, scale = map_rows(kernels.dynamic_quant, [call.array("x").reshape(count, -1)])
        poison = row_taint(call, (count,), x=(count,))
        return {"y": written(y, poison), "scale": written(scale, poison)}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(2 * call["x"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 5, width: int = 512
    ) -> Arrays:
        common.check_sizes(rows=rows, width=width)
        return {"x": normal(rng, (rows, width), dtype, 30.0)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return oracle.dynamic_quant(inputs["x"])

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[DType.INT8 if output == "y" else DType.FLOAT]
