"""SwiGlu, behind `npu_swiglu`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Signature
from sim_npu.gate import aclnn
from sim_npu.kernels import activation as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import activation as oracle
from sim_npu.tensor import TensorDesc

__all__ = ["SwiGlu"]


@register
@dataclass(frozen=True, kw_only=True)
class SwiGlu(Operator):
    """Splits an axis into halves `a` and `b`, and gives `silu(a) * b`."""

    dim: int = param(-1, Int(), "The axis that is split.")
    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def signature(self) -> Signature:
        rules = [
            aclnn.one_dtype("swiglu.dtype", ["x"], "float16, bf16 or float", common.FLOATS),
            aclnn.each(
                "swiglu.axis",
                ["x"],
                f"an axis {self.dim} of even size",
                lambda _, x: (
                    (not -x.rank <= self.dim < x.rank or x.shape[self.dim] % 2 == 1)
                    and f"{list(x.shape)}"
                ),
                "Join the gate and the value along that axis.",
            ),
        ]
        return common.signature(self, "swiglu", [slot("x", "[...]")], [slot("y", "[...]")], rules)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        shape = list(call["x"].shape)
        shape[self.dim] //= 2
        return [TensorDesc(call["x"].dtype, shape)]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        count = math.prod(call["x"].shape[: self.dim])
        (y,) = map_rows(kernels.swiglu, [call.array("x").reshape(count, -1)])
        return {"y": written(y, row_taint(call, (count,), x=(count,)))}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(5 * call["y"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 6, width: int = 512
    ) -> Arrays:
        common.check_sizes(rows=rows, width=width)
        return {"x": normal(rng, (rows, width), dtype, 3.0)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.swiglu(inputs["x"], self.dim)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[descs["x"].dtype]
