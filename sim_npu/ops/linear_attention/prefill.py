"""The operators of `fla_npu` that take prompts through the delta rule."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.gate import Call, Rule, Stage, aclnn, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.cache.tables import runs
from sim_npu.ops.define import (
    Bool,
    Float,
    Int,
    Require,
    Rules,
    T,
    Tensors,
    Text,
    TorchCall,
    param,
    register,
    samples,
)
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.linear_attention.chunked import Chunked
from sim_npu.ops.linear_attention.rule import HEADS, Preparation
from sim_npu.ops.linear_attention.switches import (
    BOUND,
    GATE,
    RAW,
    SWITCHES,
    Kimi,
    Switched,
    gate_weights,
)

_NAMES = {"q": "query", "k": "key", "v": "value", "initial_state": "state"}
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale, int chunk_size, "
    "str layout, Tensor? initial_state, bool output_final_state, SymInt[]? cu_seqlens, "
    f"SymInt[]? chunk_indices, bool state_v_first, {SWITCHES}"
)
_LISTS = {
    "cuSeqlens": T("requests+1", "int32", optional=True, host=True),
    "chunkIndices": T("2*chunks", "int32", optional=True, host=True),
}


def _chunks(offsets: np.ndarray, size: int) -> np.ndarray:
    """The flat pairs of a request and one of its chunks."""
    return np.stack(runs(-(-np.diff(offsets) // size)), axis=1).ravel().astype(np.int32)


class _Listed(Chunked, Switched):
    """The chunked operators of `fla_npu`, which have layouts, and take offsets from the host."""

    scale: float = param(128**-0.5, Float(), "Multiplies the output.")
    layout: str = param("BNSD", Text(), "`BNSD` or `NTD` put heads first; `BSND` or `TND`, tokens.")
    chunk_size: int = param(64, Int(64), "The tokens in a chunk of `chunkIndices`.")
    output_final_state: bool = param(False, Bool(), "Whether there is a `finalState`.")
    state_v_first: bool = param(False, Bool(), "Whether a state is `[width, depth]`.")

    @property
    def is_transposed(self) -> bool:
        return not self.state_v_first

    @property
    def _batch(self) -> str:
        return "batch"

    def _axes(self, heads: str, channels: str = "") -> str:
        rows = f"{heads} tokens" if self.layout in ("BNSD", "NTD") else f"tokens {heads}"
        return f"{self._batch} {rows} {channels}".strip()

    @property
    def _projections(self) -> dict[str, T]:
        keys = T(self._axes("key_heads", "depth"), fix="Check the layout.")
        return {"query": keys, "key": keys, "value": T(self._axes("heads", "width"))}

    @property
    def outputs(self) -> Tensors:
        final = {"finalState": T(self.state_axes("requests"), "state")}
        out = T(f"{self._batch} tokens heads width".strip())
        return {"out": out} | (final if self.output_final_state else {})

    @property
    def rules(self) -> Rules:
        return [
            Require("layout", "layout in ('BNSD', 'NTD', 'BSND', 'TND')", "Pass one of those."),
            Require("chunk-size", "chunk_size in (64, 128)", "Try 64."),
            Require("chunks", "chunkIndices is None or cuSeqlens is not None", "Pass both."),
            HEADS,
            Require("batch", "cuSeqlens is None or batch == 1", "Put the requests end to end."),
            self._host_rule("offsets", "cuSeqlens", "offsets that rise from 0 to the tokens"),
            self._host_rule("chunk-indices", "chunkIndices", "each request's chunks, in order"),
        ]

    def _host_rule(self, name: str, slot: str, text: str) -> Rule:
        def got(call: Call) -> Problem:
            if slot not in call:
                return None
            if call.tensors[slot].host is None:
                return "a tensor without a host buffer"
            values, offsets = call.host(slot), call.host("cuSeqlens").astype(np.int64)
            tokens = self.axes(call)["tokens"]
            if offsets[0] or offsets[-1] != tokens or (np.diff(offsets) < 0).any():
                return f"{_few(offsets)} for {tokens} tokens"
            wanted = offsets if slot == "cuSeqlens" else _chunks(offsets, self.chunk_size)
            return not np.array_equal(values, wanted) and f"{_few(values)}, not {_few(wanted)}"

        fix = "Make the lists anew for each batch."
        options: dict[str, Any] = {"status": aclnn.INVALID, "stage": Stage.HOST, "slot": slot}
        return require(f"{self.prefix}.{name}", text, got, fix, **options)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        offsets = np.cumsum([0, *samples.lengths_array(size.lengths, "lengths")], dtype=np.int32)
        axes = {"batch": 1, "tokens": int(offsets[-1]), "requests": len(offsets) - 1}
        arrays = self.draw_tokens(rng, dtype, size, **axes)
        lists = {"cuSeqlens": offsets, "chunkIndices": _chunks(offsets, self.chunk_size)}
        return self.in_order(arrays | lists)


def _few(values: np.ndarray) -> str:
    return np.array2string(values, 1000, separator=", ", threshold=12, formatter={"int": str})


@register
class ChunkGatedDeltaRuleFwd(_Listed):
    """The gated delta rule over prompts, as Qwen3-Next and Qwen3.5 prefill with it.

    At each token a head's state S `[width, depth]` decays to `S * exp(g)`, learns
    `beta * outer(value - S @ key, key)`, and gives `scale * S @ query`. Value heads share query
    and key heads in turn. Only the query, key and value follow the layout. Each row of the batch
    is a request, unless `cuSeqlens` cuts its one row into several. `state` defaults to zeros.
    Normalised queries and keys are rounded to their dtype.
    """

    prefix = "chunk-delta-rule"
    modes = {
        "qwen": {
            "output_final_state": True,
            "state_v_first": True,
            "use_qk_l2norm_in_kernel": True,
        },
        "plain": {"layout": "BSND", "output_final_state": True},
        "sigmoid": {"layout": "TND", "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
    }
    torch = TorchCall(
        f"fla_npu::chunk_gated_delta_rule_fwd({_ARGUMENTS}) -> (Tensor, Tensor)", names=_NAMES
    )

    @property
    def preparation(self) -> Preparation:
        return self.switched(rounds=True)

    @property
    def inputs(self) -> Tensors:
        gate = T("batch tokens heads", ("float", "query"))
        state = T(self.state_axes("requests"), ("float", "query"), optional=True)
        refused = dict.fromkeys(gate_weights("heads"), T("", (), optional=True))
        return self._projections | {"g": gate, "beta": gate} | _LISTS | {"state": state} | refused

    @property
    def rules(self) -> Rules:
        fix = "Compute the log decay first, and pass that as g."
        return [
            Require("raw-gate", "not use_gate_in_kernel", fix),
            Require("gate-weights", "aLog is None and dtBias is None", fix),
            Require("head-size", "depth == 128 and width in (128, 256)", "Pad the heads."),
            *super().rules,
        ]


def _default_scale(call: str, a: SimpleNamespace) -> dict[str, float]:
    return {"scale": 64**-0.5} if a.scale is None and a.q.shape[-1:] == (64,) else {}


@register
class ChunkKdaFwd(_Listed, Kimi):
    """Kimi's delta attention over prompts: `ChunkGatedDeltaRuleFwd` with a decay for each channel.

    `g` and `beta` follow the layout too, and `TND` and `NTD` have no batch axis.
    """

    layout: str = param("BSND", Text(), "`BNSD` or `NTD` put heads first; `BSND` or `TND`, tokens.")
    epsilon: float = param(1e-6, Float(), "Added to the squares of a query or key to normalise.")

    prefix = "chunk-kda"
    modes = {
        "safe": RAW | {"safe_gate": True, "output_final_state": True, "state_v_first": True},
        "softplus": {"layout": "NTD", "use_gate_in_kernel": True, "output_final_state": True},
    }
    torch = TorchCall(
        f"fla_npu::chunk_kda_fwd({_ARGUMENTS}, bool safe_gate, float? lower_bound, float epsilon) "
        "-> (Tensor, Tensor)",
        names=_NAMES,
        adapt=_default_scale,
    )

    @property
    def preparation(self) -> Preparation:
        return self.switched(self.epsilon, rounds=True)

    @property
    def _batch(self) -> str:
        return "" if self.layout in ("TND", "NTD") else "batch"

    @property
    def _is_fused(self) -> bool:
        return self.use_qk_l2norm_in_kernel or self.use_beta_sigmoid_in_kernel

    @property
    def inputs(self) -> Tensors:
        given = self._projections
        if self._is_fused:
            given["query"] = T(given["query"].axes, "bfloat16", fix=given["query"].fix)
        given["g"] = T(self._axes("heads", "depth"), ("float", "bfloat16"))
        given["beta"] = T(self._axes("heads"), ("float", "bfloat16"))
        state = T(self.state_axes("requests"), "float", optional=True)
        return given | _LISTS | {"state": state} | gate_weights("heads*depth")

    @property
    def rules(self) -> Rules:
        fused = Require(
            "fused", "depth == 128 and chunk_size == 64", "Normalise, and take the sigmoid, first."
        )
        head_size = Require("head-size", "depth == width and depth in (64, 128)", "Pad the heads.")
        return [GATE, BOUND, head_size, *[fused] * self._is_fused, *super().rules]
