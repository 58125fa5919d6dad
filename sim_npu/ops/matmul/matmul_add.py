"""MatmulAddFp32, behind `_npu_matmul_add_fp32`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Signature
from sim_npu.gate import aclnn
from sim_npu.kernels import matmul as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import matmul as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["MatmulAddFp32"]


@register
@dataclass(frozen=True, kw_only=True)
class MatmulAddFp32(Operator):
    """Adds `xᵀ @ weight` to the float32 matrix `c`, in place."""

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def signature(self) -> Signature:
        inputs = [slot("x", "[k, m]"), slot("weight", "[k, n]"), slot("c", "[m, n]")]
        rules = [
            aclnn.one_dtype("matmul-add.dtype", ["x", "weight"], "float16 or bf16", common.HALVES),
            aclnn.one_dtype("matmul-add.sum-dtype", ["c"], "float", [DType.FLOAT]),
            aclnn.each(
                "matmul-add.shape",
                ["c"],
                "[m, n], for x [k, m] and weight [k, n]",
                lambda call, c: (
                    not (
                        call["x"].rank == call["weight"].rank == 2
                        and call["x"].shape[0] == call["weight"].shape[0]
                        and c.shape == (call["x"].shape[1], call["weight"].shape[1])
                    )
                    and f"{list(c.shape)}"
                ),
                "Pass x and weight with the summed axis first.",
            ),
        ]
        outputs = [slot("cOut", "[m, n]", in_place="c")]
        return common.signature(self, "matmul-add", inputs, outputs, rules)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["c"]]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        total = kernels.matmul_add(call.bits("x"), call.bits("weight"), call.bits("c"))
        return {"cOut": written(np.asarray(total), row_taint(call, (1,), x=(), weight=(), c=()))}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(2 * call["x"].shape[0] * call["c"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `k`, `m` and `n`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, k: int = 8, m: int = 16, n: int = 32
    ) -> Arrays:
        common.check_sizes(k=k, m=m, n=n)
        x, weight = normal(rng, (k, m), dtype, 1.0), normal(rng, (k, n), dtype, 1.0)
        return {"x": x, "weight": weight, "c": normal(rng, (m, n), np.dtype(np.float32), 1.0)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.matmul_add(*inputs.values())]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[DType.FLOAT]
