"""The operators of `fla_npu` that take a few tokens of each request through the delta rule."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check
from sim_npu.gate import Call, aclnn, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.define import (
    FLOATS,
    Bool,
    Float,
    Require,
    Rules,
    T,
    Tensors,
    Text,
    TorchCall,
    param,
    register,
)
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.linear_attention.recurrent import (
    COUNTS,
    LONG_REQUEST,
    MOST_TOKENS,
    SLOTS,
    Recurrent,
)
from sim_npu.ops.linear_attention.requests import Requests
from sim_npu.ops.linear_attention.rule import HEADS, Preparation, plain_tokens
from sim_npu.ops.linear_attention.switches import (
    BOUND,
    GATE,
    RAW,
    SWITCHES,
    Kimi,
    Switched,
    gate_weights,
)
from sim_npu.tensor import DType

UNTRIED_LENGTH = Check(
    "linear-attention.untried-length",
    "warning",
    f"A recurrent call has a request of more than {MOST_TOKENS} tokens. The older of its two "
    "kernels stops in silence there, and the newer one's limit is not known.",
    LONG_REQUEST.fix,
)
_STATES = ("float", "bfloat16")
POOL = "slots heads width depth"
OUTPUTS = {"out": T("tokens heads width"), "stateOut": T(POOL, in_place="state")}
CHANNEL_GATES = T("tokens heads depth", "float", optional=True)
MOST_HEADS = Require("head-count", "heads <= 256", "Split the heads between calls.")


@register
class RecurrentGatedDeltaRule(Recurrent, Switched):
    """The gated delta rule for decoding and drafts; see `ChunkGatedDeltaRuleFwd` for the rule.

    `actualSeqLengths` is a number of leading tokens to skip, and then each request's length. The
    slots are by a token's place in the batch, or in its request. A request of which `a` tokens
    were accepted at the previous step starts from the slot at its place `a - 1`. Each token leaves
    the state in its own slot, and the running state stays float32. `gk` adds to `g` for each key
    channel. Empty requests are skipped, and tokens of no request stay unwritten in `out`.

    The device has two kernels behind this name, and a call must suit one of them.
    """

    prefix = "recurrent-delta-rule"
    lengths_slot, skips = "actualSeqLengths", True
    modes = {"raw": RAW, "prepared": {}}
    checks = (*Recurrent.checks, UNTRIED_LENGTH)
    inputs = plain_tokens(_STATES, ("bfloat16", "float")) | {
        "gk": CHANNEL_GATES,
        "state": T(POOL, _STATES),
        "actualSeqLengths": T("requests+1", "int32"),
        SLOTS: T("tokens | requests *", "int32"),
        COUNTS: T("requests", "int32", optional=True),
        **gate_weights("heads"),
    }
    outputs = OUTPUTS
    torch = TorchCall(
        "fla_npu::recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, "
        "Tensor(a!) state, Tensor beta, float? scale, Tensor actual_seq_lengths, "
        "Tensor ssm_state_indices, Tensor? num_accepted_tokens, Tensor? g, Tensor? gk, "
        f"{SWITCHES}) -> Tensor"
    )

    @property
    def preparation(self) -> Preparation:
        return self.switched()

    @property
    def rules(self) -> Rules:
        def got(call: Call) -> Problem:
            newer, older = self._needs_newer(call), self._needs_older(call)
            return (
                newer
                and older
                and f"{newer}, which the older lacks, and {older}, which the newer lacks"
            )

        text = "what one of its two kernels takes"
        fix = "Do without one of the two."
        return [GATE, HEADS, require(f"{self.prefix}.kernel", text, got, fix, status=aclnn.INVALID)]

    def _needs_newer(self, call: Call) -> str | None:
        sizes = self.axes(call)
        reasons = {
            **{name: getattr(self, name) for name in (*RAW, "allow_neg_eigval")},
            "slots by request": call[SLOTS].rank == 2,
            "a float32 beta": call["beta"].dtype is DType.FLOAT,
            "a bfloat16 g": "g" in call and call["g"].dtype is DType.BF16,
            "neither g nor gk": "g" not in call and "gk" not in call,
            "over 256 heads": sizes["heads"] > 256,
            "heads over 512 wide": max(sizes["depth"], sizes["width"]) > 512,
        }
        return next(filter(reasons.get, reasons), None)

    def _needs_older(self, call: Call) -> str | None:
        sizes = self.axes(call)
        reasons = {
            "gk": "gk" in call,
            "heads that are not 128 wide": (sizes["depth"], sizes["width"]) != (128, 128),
            "over 16 value heads for a key head": sizes["heads"] > 16 * sizes["key_heads"],
        }
        return next(filter(reasons.get, reasons), None)

    def long_request(self, call: Call) -> Check:
        return LONG_REQUEST if self._needs_older(call) else UNTRIED_LENGTH

    def split(self, values: np.ndarray) -> Requests:
        return Requests.after(values)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """For the newer kernel if there is a switch, and otherwise for the older."""
        is_newer = self.allow_neg_eigval or self.preparation != Preparation()
        arrays, lengths = self.draw_pooled(rng, dtype, size, by_request=is_newer)
        if is_newer:
            del arrays["gk"]
        return self.in_order(arrays | {"actualSeqLengths": np.insert(lengths, 0, 0)})


@register
class RecurrentKda(Recurrent, Kimi):
    """Kimi's delta attention for decoding: `RecurrentGatedDeltaRule` with a decay for each channel.

    `cuSeqlens` is cumulative, over the flattened tokens. Without it each row of the batch is a
    request, and without slots request b has slot b. Normalising adds no epsilon.
    """

    scale: float = param(128**-0.5, Float(), "Multiplies the output.")
    layout: str = param("BSND", Text(), "`BSND`, or `TND` without a batch axis.")
    state_v_first: bool = param(False, Bool(), "Whether a state is `[width, depth]`.")

    prefix = "recurrent-kda"
    modes = {"safe": RAW | {"safe_gate": True, "state_v_first": True}, "plain": {"layout": "TND"}}
    rules = [
        Require("layout", "layout in ('BSND', 'TND')", "Pass one of those."),
        *(GATE, BOUND, HEADS, MOST_HEADS),
        Require("head-size", "depth == 128 and width in (128, 256)", "Pad the heads."),
    ]
    torch = TorchCall(
        "fla_npu::recurrent_kda(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
        "Tensor(a!) initial_state, Tensor? cu_seqlens, Tensor? ssm_state_indices, "
        "Tensor? num_accepted_tokens, str layout, float? scale, bool state_v_first, "
        f"{SWITCHES}, bool safe_gate, float? lower_bound) -> Tensor",
        names={"q": "query", "k": "key", "v": "value", "initial_state": "state"},
    )

    @property
    def preparation(self) -> Preparation:
        return self.switched(0.0)

    @property
    def is_transposed(self) -> bool:
        return not self.state_v_first

    @property
    def _rows(self) -> str:
        return "batch tokens" if self.layout == "BSND" else "tokens"

    @property
    def inputs(self) -> Tensors:
        rows, index = self._rows, T("", ("int32", "int64"), optional=True)
        return {
            "query": T(f"{rows} key_heads depth", "bfloat16", fix="Check the layout."),
            "key": T(f"{rows} key_heads depth"),
            "value": T(f"{rows} heads width"),
            "g": T(f"{rows} heads depth", FLOATS[::-1]),
            "beta": T(f"{rows} heads", FLOATS[::-1]),
            "state": T(self.state_axes("slots"), _STATES),
            "cuSeqlens": replace(index, axes="requests+1"),
            SLOTS: replace(index, axes="* | requests *"),
            COUNTS: replace(index, axes="requests"),
            **gate_weights("heads*depth"),
        }

    @property
    def outputs(self) -> Tensors:
        state = T(self.state_axes("slots"), in_place="state")
        return {"out": T(f"{self._rows} heads width"), "stateOut": state}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays, lengths = self.draw_pooled(rng, dtype, size, by_request=self.layout == "BSND")
        return self.in_order(arrays | {"cuSeqlens": np.cumsum([0, *lengths], dtype=np.int32)})
