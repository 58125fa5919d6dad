"""ACL's own pair of operators for the gated delta rule, which `torch_npu` calls."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Require, T, TorchCall, register, samples
from sim_npu.ops.define.poison import POISONED_INDEX
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.linear_attention.chunked import Chunked
from sim_npu.ops.linear_attention.decode import CHANNEL_GATES, MOST_HEADS, OUTPUTS, POOL
from sim_npu.ops.linear_attention.recurrent import COUNTS, SLOTS, Recurrent
from sim_npu.ops.linear_attention.requests import BAD_LENGTHS, Requests
from sim_npu.ops.linear_attention.rule import HEADS, plain_tokens

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor{} state, *, Tensor? beta=None, "
    "float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None, "
    "Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None"
)
"""Those of the recurrent call and of its functional twin, with a gap for the pool's annotation."""


@register
class AclChunkGatedDeltaRule(Chunked):
    """ACL's gated delta rule over prompts; see `ChunkGatedDeltaRuleFwd` for the rule.

    `actualSeqLengths` has each request's length, on the device. Without `g` nothing decays.
    """

    prefix, lengths_slot = "acl-chunk-delta-rule", "actualSeqLengths"
    checks = (*Chunked.checks, BAD_LENGTHS, POISONED_INDEX)
    inputs = plain_tokens() | {
        "actualSeqLengths": T("requests", "int32"),
        "state": T("requests heads width depth"),
    }
    outputs = {"out": T("tokens heads width"), "finalState": T("requests heads width depth")}
    rules = [
        HEADS,
        Require("head-count", "heads <= 64", "Split the heads between calls."),
        Require("head-size", "depth <= 128 and width <= 128", "Use smaller heads."),
    ]
    torch = TorchCall(
        "npu::npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, "
        "Tensor? beta=None, Tensor? initial_state=None, Tensor? actual_seq_lengths=None, "
        "float? scale=None, Tensor? g=None) -> (Tensor, Tensor)",
        names={"initial_state": "state"},
    )

    def split(self, values: np.ndarray) -> Requests:
        return Requests.after(np.append(0, values))

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from self.requests(call).check(call, "actualSeqLengths", plan["tokens"])
        yield from super().sanitize(call, plan)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        lengths = samples.lengths_array(size.lengths, "lengths")
        arrays = self.draw_tokens(
            rng, dtype, size, tokens=int(lengths.sum()), requests=len(lengths)
        )
        return self.in_order(arrays | {"actualSeqLengths": lengths})


@register
class AclRecurrentGatedDeltaRule(Recurrent):
    """ACL's gated delta rule for decoding; see `RecurrentGatedDeltaRule`.

    `actualSeqLengths` has only each request's length, and there is a slot for each token.
    """

    prefix, lengths_slot = "acl-recurrent-delta-rule", "actualSeqLengths"
    inputs = plain_tokens() | {
        "gk": CHANNEL_GATES,
        "state": T(POOL),
        "actualSeqLengths": T("requests", "int32"),
        SLOTS: T("tokens", "int32"),
        COUNTS: T("requests", "int32", optional=True),
    }
    outputs = OUTPUTS
    rules = [
        HEADS,
        MOST_HEADS,
        Require("head-size", "depth <= 512 and width <= 512", "Use smaller heads."),
    ]
    torch = TorchCall(f"npu::npu_recurrent_gated_delta_rule({ARGUMENTS.format('(a!)')}) -> Tensor")

    def split(self, values: np.ndarray) -> Requests:
        return Requests.after(np.append(0, values))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays, lengths = self.draw_pooled(rng, dtype, size, by_request=False)
        return self.in_order(arrays | {"actualSeqLengths": lengths})
