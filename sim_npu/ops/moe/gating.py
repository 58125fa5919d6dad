"""Choosing each token's experts."""

from collections.abc import Collection

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as kernels
from sim_npu.ops.define import FLOATS, Declared, Require, Rowwise, T, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.protocol import Writes
from sim_npu.reference import moe as reference

_GROUPS = "Correct the number of groups."
CHOICE_RULES = (
    Require("select-mode", "group_select_mode in (0, 1)", "Pass 1 for DeepSeek-V3."),
    Require("renorm", "renorm in (0, 1)", "Pass 1 to normalise softmax weights."),
    Require("kept-groups", "1 <= k_group <= group_count", _GROUPS),
    Require("groups", "experts % group_count == 0", _GROUPS),
    Require("group-size", "experts / group_count > group_select_mode", _GROUPS),
    Require("k", "1 <= k <= k_group * experts / group_count", "Keep more groups."),
    Require("experts", "(experts / group_count + 31) / 32 * 32 * group_count <= 2048", _GROUPS),
)


class Gating(Declared):
    """What the operators that rank experts, alone or in groups, have in common."""

    k: int = param(1, Int(), "Experts a token.")
    k_group: int = param(1, Int(), "How many groups stay.")
    group_count: int = param(1, Int(), "Into how many consecutive groups the experts fall.")
    group_select_mode: int = param(0, Int(), "A group scores 0 its best, or 1 its best two's sum.")
    renorm: int = param(0, Int(), "1 normalises softmax weights; sigmoid ones always are.")
    norm_type: int = param(0, Int(), "Probabilities are 0 a softmax, or 1 a sigmoid.")
    out_flag: bool = param(False, Bool(), "Whether `out` is written.")
    routed_scaling_factor: float = param(1.0, Float(), "Multiplies the weights.")
    eps: float = param(1e-20, Float(), "Added to the sum that normalises.")

    outputs = {
        "y": T("tokens k"),
        "expertIdx": T("tokens k", "int32", made_from=()),
        "out": T("tokens experts", "float"),
    }
    work = Work(vector="(6 + k) * tokens * experts")


@register
class MoeGatingTopK(Gating, Rowwise):
    """Picks each token's `k` best experts from its best groups, best first.

    Experts are ranked by their probability plus `bias`, and weighted by the probability alone.
    Ties go to the lower index. `out` holds every probability, and is unwritten without `outFlag`.
    NaN logits, which padded rows often have, give valid ids and NaN weights, and no finding.
    """

    prefix, rows = "moe-gating", "tokens"
    modes = {
        "deepseek": {"k": 6, "k_group": 2, "group_count": 4, "group_select_mode": 1}
        | {"norm_type": 1, "routed_scaling_factor": 2.5},
        "softmax": {"k": 4, "k_group": 1, "group_count": 2, "out_flag": True},
        "renormalised": {"k": 4, "renorm": 1},
    }
    inputs = {"x": T("tokens experts", FLOATS), "bias": T("experts", optional=True, fill=0.1)}
    rules = [
        Require("norm-type", "norm_type in (0, 1)", "Pass 0 for softmax, or 1 for sigmoid."),
        *CHOICE_RULES,
    ]
    kernel, oracle = kernels.gate, reference.gate
    sizes = {"tokens": 9, "experts": 32}
    torch = TorchCall(
        "npu::npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
        "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
        "int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, "
        "float eps=1e-20) -> (Tensor, Tensor, Tensor)",
        "_C_ascend::moe_gating_top_k(Tensor x, int k, int k_group, int group_count, "
        "int group_select_mode, int renorm, int norm_type, bool out_flag, "
        "float routed_scaling_factor, float eps, Tensor? bias_opt=None) "
        "-> (Tensor, Tensor, Tensor)",
        names={"bias_opt": "bias"},
        gradient=("x",),
    )

    def unwritten(self, call: Call) -> Collection[str]:
        return () if self.out_flag else ("out",)


@register
class MoeGatingTopKSoftmax(Rowwise):
    """Gives each token's `k` largest softmax values, as they are, and their experts.

    A finished token is sent to the expert after the last. `rowIdx[t, j]` is `j * tokens + t`.
    """

    k: int = param(1, Int(), "Experts a token.")

    prefix, modes = "moe-gating-softmax", {"default": {"k": 3}}
    inputs = {"x": T("... experts", FLOATS), "finished": T("...", "bool", optional=True)}
    outputs = {
        "y": T("... k"),
        "expertIdx": T("... k", "int32", made_from=("finished",)),
        "rowIdx": T("... k", "int32"),
    }
    rules = [
        Require("rank", "x.rank in (2, 3)", "View x as [tokens, experts]."),
        Require("k", "1 <= k <= min(experts, 1024)", "Choose fewer experts."),
    ]
    kernel, oracle = kernels.gate_softmax, reference.gate_softmax
    sizes = {"rows": 9, "experts": 32}
    work = Work(vector="(5 + k) * rows * experts")
    torch = TorchCall(
        "npu::npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) "
        "-> (Tensor, Tensor, Tensor)"
    )

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        rows = np.arange(self.k * plan["rows"], dtype=np.int32).reshape(self.k, -1).T
        return {**super().compute(call, plan, spoiled), "rowIdx": rows}
