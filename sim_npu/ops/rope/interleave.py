"""InterleaveRope, behind `npu_interleave_rope`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Signature, shapes
from sim_npu.gate import aclnn
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import ROPE, slot
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import rope as oracle
from sim_npu.tensor import TensorDesc

__all__ = ["InterleaveRope"]


@register
@dataclass(frozen=True, kw_only=True)
class InterleaveRope(Operator):
    """Rotary embedding for channels that are paired with their neighbours.

    This is the ACL operator behind `npu_interleave_rope`. The result is not interleaved again: it
    holds the 32 rotated even channels, then the odd ones, as KvRmsNormRopeCache stores keys.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def signature(self) -> Signature:
        shape, table = "[batch, heads, tokens, 64]", "[batch, 1, tokens or 1, 64]"
        inputs = [slot("x", shape), slot("cos", table), slot("sin", table)]
        text = "x, cos and sin all float16 or all bf16"
        rules = [
            aclnn.one_dtype("interleave-rope.dtype", ["x", "cos", "sin"], text, common.HALVES),
            shapes(
                "interleave-rope.shapes",
                "For packed tokens, view x as [tokens, heads, 1, 64] and cos and sin as "
                "[tokens, 1, 1, 64].",
                status=aclnn.INVALID,
                x="B H S 64",
                cos="B 1 S 64 | B 1 1 64",
                sin="B 1 S 64 | B 1 1 64",
            ),
        ]
        return common.signature(self, "interleave-rope", inputs, [slot("y", shape)], rules)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["x"]]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        batch, heads, tokens, _ = call["x"].shape
        rows = [
            np.broadcast_to(call.array(name), (batch, call.dim(name, 1), tokens, ROPE))
            .swapaxes(1, 2)
            .reshape(batch * tokens, -1, ROPE)
            for name in ("x", "cos", "sin")
        ]
        (y,) = map_rows(kernels.interleave_rope, rows)
        grids = {name: call[name].shape[:3] for name in ("x", "cos", "sin")}
        poison = row_taint(call, grids["x"], **grids)
        return {"y": written(y.reshape(batch, tokens, heads, ROPE).swapaxes(1, 2), poison)}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(3 * call["x"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `batch`, `heads` and `tokens`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        batch: int = 2,
        heads: int = 4,
        tokens: int = 3,
    ) -> Arrays:
        common.check_sizes(ROPE, batch=batch, heads=heads, tokens=tokens)
        x = normal(rng, (batch, heads, tokens, ROPE), dtype)
        return {"x": x} | common.rotations(rng, (batch, 1, tokens), dtype)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.interleave_rope(inputs["x"], inputs["cos"], inputs["sin"])]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[descs["x"].dtype]
