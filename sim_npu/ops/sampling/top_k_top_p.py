"""TopKTopP, behind `npu_top_k_top_p`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Signature, require
from sim_npu.gate import aclnn
from sim_npu.kernels import sampling as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import sampling as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["TopKTopP"]


@register
@dataclass(frozen=True, kw_only=True)
class TopKTopP(Operator):
    """Sets the logits that top-k and then top-p reject to minus infinity.

    Ties with the k-th largest survive top-k, and the largest logit always survives top-p.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def signature(self) -> Signature:
        filters = [slot(name, "[batch]", optional=True) for name in ("p", "k")]
        rules = [
            aclnn.one_dtype("top-k-top-p.dtype", ["logits", "p"], "a float type", common.FLOATS),
            aclnn.one_dtype("top-k-top-p.k-dtype", ["k"], "int32", [DType.INT32]),
            require(
                "top-k-top-p.shape",
                "logits [batch, vocabulary], and p, k or both as [batch]",
                lambda call: (
                    (
                        call["logits"].rank != 2
                        or {call[name].shape for name in ("p", "k") if name in call}
                        != {call["logits"].shape[:1]}
                    )
                    and ", ".join(
                        f"{name} {list(call[name].shape)}" for name in ("logits", "p", "k")
                    )
                ),
                "Give one p or k for each row.",
                status=aclnn.INVALID,
            ),
        ]
        inputs = [slot("logits", "[batch, vocabulary]"), *filters]
        outputs = [slot("out", "[batch, vocabulary]")]
        return common.signature(self, "top-k-top-p", inputs, outputs, rules)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["logits"]]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        filters = [call.array(name)[:, None] if name in call else None for name in ("p", "k")]
        (out,) = map_rows(kernels.top_k_top_p, [call.array("logits"), *filters], fewest=1)
        rows = (len(out),)
        return {"out": written(out, row_taint(call, rows, logits=rows, p=rows, k=rows))}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(5 * call["logits"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 4, width: int = 512
    ) -> Arrays:
        common.check_sizes(rows=rows, width=width)
        return {
            "logits": normal(rng, (rows, width), dtype, 3.0),
            "p": rng.uniform(0.3, 0.95, rows).astype(dtype),
            "k": rng.integers(1, width + 1, rows, np.int32),
        }

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.top_k_top_p(inputs["logits"], inputs.get("p"), inputs.get("k"))]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(0.0)
