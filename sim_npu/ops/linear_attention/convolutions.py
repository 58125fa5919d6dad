"""The causal convolutions of `fla_npu`: one for prompts, and one for decoding and drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.ops.define import Int, Require, Rules, T, Tensors, TorchCall, param, register
from sim_npu.ops.define.protocol import EXACT, Arrays, Rows, Taint
from sim_npu.ops.linear_attention.history import (
    EACH_REQUEST,
    INPUTS,
    INTEGERS,
    RULES,
    Convolution,
    Served,
    defined,
    draw_requests,
    flat_arguments,
)
from sim_npu.ops.linear_attention.requests import BAD_COUNT, check_counts, check_entries
from sim_npu.reference import linear_attention as reference
from sim_npu.tensor.buffer import Data

_NEW_STATES = T("slots kept width", in_place="convStates", tolerance=EXACT)


@register
class CausalConv1dFn(Convolution):
    """Convolves each channel of each prompt with its last few tokens, and keeps their history.

    `x` is `[tokens, width]` with cumulative offsets, or `[batch, tokens, width]`. The last row of
    `weight` meets the current token. A request starts from the first `taps - 1` rows of its slot
    if `hasInitialState` says so, and otherwise from zeros. It leaves its last inputs in those rows.
    Without `cacheIndices`, request b has slot b. One that is empty, or whose slot marks padding, is
    skipped, and its rows of `y` stay unwritten.
    """

    pad_slot_id: int = param(-1, Int(64), "Another slot that marks padding.")
    head_num: int = param(0, Int(64), "If positive, `y` is split into so many heads, which lead.")

    modes = {"silu": {"activation": "silu"}, "heads": {"head_num": 4}}
    sizes = {"lengths": (37, 1, 2, 20), "width": 128, "taps": 4}
    inputs = INPUTS | {
        "convStates": replace(INPUTS["convStates"], optional=True),
        "hasInitialState": replace(EACH_REQUEST, dtype=("bool", *INTEGERS)),
    }
    torch = TorchCall(
        "fla_npu::causal_conv1d_fn(Tensor x, Tensor weight, Tensor? bias, Tensor(a!)? conv_states, "
        "Tensor? query_start_loc, Tensor? cache_indices, Tensor? has_initial_state, "
        "str? activation, int? pad_slot_id, int? null_block_id, int head_num) -> Tensor"
    )

    @property
    def outputs(self) -> Tensors:
        rows = "head_num tokens width/head_num" if self.head_num else "tokens width"
        return {"y": T(f"*batch {rows}"), "convStatesOut": replace(_NEW_STATES, optional=True)}

    @property
    def rules(self) -> Rules:
        return [
            *RULES,
            Require("heads", "head_num >= 0", "Pass 0 to keep the channels together."),
            Require("head-width", "width % (16 * max(head_num, 1)) == 0", "Use fewer heads."),
            Require("offsets", "x.rank == 3 or queryStartLoc is not None", "Pass [0, tokens]."),
            Require("pool", "hasInitialState is None or convStates is not None", "Pass the pool."),
        ]

    @property
    def skipped(self) -> tuple[int, ...]:
        return *super().skipped, self.pad_slot_id

    def first_rows(self, call: Call, served: Served) -> np.ndarray:
        if "hasInitialState" not in call:
            return np.full(len(served.requests), -1)
        return np.where(call.array("hasInitialState")[served.requests], 0, -1)

    def check_history(self, call: Call, served: Served) -> Iterator[Hazard]:
        return check_entries(call, "hasInitialState", served.requests)

    def output(self, call: Call, tokens: np.ndarray, y: Data, poison: Taint | None) -> Rows:
        heads, length = self.head_num or 1, call.dim("x", -2)
        batch, place = np.divmod(tokens[:, None], length)
        at = ((batch * heads + np.arange(heads)) * length + place).ravel()
        poison = poison and Taint(poison.rows.repeat(heads), poison.origin)
        return Rows(at, y.reshape(len(at), y.shape[1] // heads), poison)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Every other request goes on from a history."""
        arrays = draw_requests(rng, dtype, size)
        return {**arrays, "hasInitialState": np.arange(len(arrays["cacheIndices"])) % 2 == 1}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        y, pool = reference.conv_prefill(
            *flat_arguments(inputs),
            inputs.get("hasInitialState"),
            silu=bool(self.activation),
            skipped=self.skipped,
        )
        y = y.reshape(inputs["x"].shape)
        if self.head_num:
            y = y.reshape(*y.shape[:-1], self.head_num, -1).swapaxes(-2, -3)
        return y, pool if "convStates" in inputs else np.zeros(0)


@register
class CausalConv1dUpdate(Convolution):
    """As `CausalConv1dFn`, for requests that all go on from their history, with or without drafts.

    `x` may also be `[requests, width]` without offsets, and `y` may be `x` itself. A request of
    which `a` tokens were accepted at the previous step starts from row `a - 1` of its slot. With
    such counts it leaves every row that the next step may start from, if they fit.
    """

    modes = {"silu": {"activation": "silu"}}
    sizes = {"lengths": (3, 1, 2, 3), "width": 128, "taps": 4, "drafts": 2}
    checks = (*Convolution.checks, BAD_COUNT)
    inputs = INPUTS | {"numAcceptedTokens": EACH_REQUEST}
    outputs = {"y": T("*batch tokens width", may_alias=("x",)), "convStatesOut": _NEW_STATES}
    rules = [
        *RULES,
        Require("draft-taps", "numAcceptedTokens is None or taps == 4", "Leave the counts out."),
    ]
    torch = TorchCall(
        "fla_npu::causal_conv1d_update(Tensor x, Tensor(a!) conv_state, Tensor weight, "
        "Tensor? bias, str? activation, Tensor? conv_state_indices, Tensor? num_accepted_tokens, "
        "Tensor? query_start_loc, int? null_block_id, Tensor(b!) out) -> ()",
        names={"conv_state": "convStates", "conv_state_indices": "cacheIndices", "out": "y"},
    )

    def _spare_rows(self, call: Call) -> int:
        """The rows of a slot that only drafts use."""
        return call.dim("convStates", 1) - call.dim("weight", 0) + 1

    def first_rows(self, call: Call, served: Served) -> np.ndarray:
        if "numAcceptedTokens" not in call:
            return np.zeros(len(served.requests), int)
        counts = call.array("numAcceptedTokens")[served.requests]
        return counts.clip(1, self._spare_rows(call) + 1) - 1

    def kept_rows(self, call: Call, served: Served) -> np.ndarray:
        usual, drafts = super().kept_rows(call, served), served.lengths - 1
        fit = (drafts <= self._spare_rows(call)) & ("numAcceptedTokens" in call)
        return usual + drafts * fit

    def check_history(self, call: Call, served: Served) -> Iterator[Hazard]:
        most = self._spare_rows(call) + 1
        return defined(check_counts(call, "numAcceptedTokens", served.requests, most))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Without drafts there are no counts."""
        arrays = draw_requests(rng, dtype, size, size.drafts)
        counts = 1 + np.arange(len(arrays["cacheIndices"]), dtype=np.int32) % (size.drafts + 1)
        return {**arrays, "numAcceptedTokens": counts} if size.drafts else arrays

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        y, pool = reference.conv_update(
            *flat_arguments(inputs),
            inputs.get("numAcceptedTokens"),
            silu=bool(self.activation),
            skipped=self.skipped,
        )
        return y.reshape(inputs["x"].shape), pool
