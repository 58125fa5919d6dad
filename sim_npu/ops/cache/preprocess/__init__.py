"""MlaPreprocess: everything between a layer's hidden states and MultiLatentAttention."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Signature
from sim_npu.ops.cache.preprocess import checks, launch, samples, signature
from sim_npu.ops.cache.preprocess.params import PreprocessParams, on_fixed_route
from sim_npu.ops.define.params import float32
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.widths import COMPRESSED, HEAD, ROPE
from sim_npu.reference.preprocess import preprocess
from sim_npu.tensor import TensorDesc

__all__ = ["MlaPreprocess"]


@register
@dataclass(frozen=True, kw_only=True)
class MlaPreprocess(PreprocessParams):
    """Turns hidden states into absorbed queries, and caches each token's latent and rotary key.

    The input is normalised and projected by wdqkv to 512 latent, 64 rotary and 1536 query
    columns. The query is normalised and projected by wuq to 128 plain and 64 rotary columns a
    head, and wuk takes the plain ones to the latent's 512. Rotary columns are paired by halves.
    The normalised latent and the rotary key go to the token's slot, unless that is -1. For an
    int8 cache, qNopeScale multiplies the query while ctkvScale divides the latent.

    A hidden size of 7168 with int8 weights takes the fixed route, which ignores epsilon; anything
    else takes the general route. With float weights the input is not normalised, and gamma0, the
    betas, biases and quantisation tensors are required but unread. The general route's arithmetic
    is inferred from ATB's tests, and the fixed route's rounding from reading its kernel.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "split": {"cache_mode": "krope_ctkv"},
        "fused": {"cache_mode": "kvcache"},
        "int8": {"cache_mode": "int8_nzcache"},
        "nz-per-token": {"cache_mode": "nzcache", "quant_mode": "per_token_quant_symm"},
    }
    checks: ClassVar[tuple[Check, ...]] = checks.CHECKS

    def signature(self) -> Signature:
        return signature.signature(self)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        rows = call.dim("input", 0), call.dim("wuk", 0)
        outputs = [TensorDesc(call["kvCache"].dtype, (*rows, self.query_width)), call["kvCache"]]
        if not self.fused:
            outputs += [TensorDesc(call["input"].dtype, (*rows, ROPE)), call["kvCacheRope"]]
        return outputs

    def route(self, call: Call) -> str:
        return f"the {'fixed' if on_fixed_route(call) else 'general'} route"

    def plan(self, call: Call) -> launch.Plan:
        return launch.plan(self, call)

    def scratch_bytes(self, call: Call) -> int:
        """Our estimate: the int8 input, and the int32 sums of both projections."""
        tokens, hidden = call["input"].shape
        return tokens * (hidden + 4 * (COMPRESSED + HEAD * call.dim("wuk", 0)))

    def unread(self, call: Call, plan: launch.Plan) -> Collection[str]:
        return [slot.name for slot in call.signature.inputs if slot.name not in plan.reads]

    def sanitize(self, call: Call, plan: launch.Plan) -> Iterable[Hazard]:
        return checks.sanitize(self, call, plan)

    def compute(
        self, call: Call, plan: launch.Plan, spoiled: Collection[int]
    ) -> Mapping[str, Write]:
        return launch.compute(self, call, plan)

    def work_kind(self, call: Call, cost: Cost) -> str:
        return "matmul"

    def cost(self, call: Call, plan: launch.Plan) -> Cost:
        return launch.cost(self, call, plan)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `tokens`, `heads`, `hidden`, `blocks`, `block_size`, `weights` (int8 or float)
        and `wuk` (nd or nz)."""
        return samples.sample(self, rng, dtype, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return preprocess(
            inputs,
            cache_mode=int(self.cache_mode),
            quant_mode=int(self.quant_mode),
            epsilon=float32(self.epsilon),
        )

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        if self.int8_cache and output in ("qOut0", "kvCacheOut0"):
            return Tolerance(1, "absolute")
        return Tolerance(0.01, "rms")  # An activation one int8 step off moves a whole row.

    def case_data(self, case: Case) -> Arrays:
        return samples.case_data(self, case)
