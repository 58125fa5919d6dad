"""Choosing experts by a token's id, as DeepSeek-V4's first layers do, or else by their scores."""

import functools
from collections.abc import Collection, Iterator
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as kernels
from sim_npu.ops.define import FLOATS, Arrays, Require, T, TorchCall, Writes, register
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.values import OUT_OF_RANGE
from sim_npu.ops.moe.gating import CHOICE_RULES, Gating
from sim_npu.reference import moe as reference

TABLE_WIDTH = Check(
    "moe-gating-hash.table-width",
    "error",
    "The table of experts is not k wide. It is read as flat memory, k entries for each token id.",
    "Give it k columns.",
)
IGNORED_TABLE = Check(
    "moe-gating-hash.ignored-table",
    "warning",
    "Some groups of experts are excluded, so the experts are ranked and the table is ignored.",
    "Pass the table, or the groups, but not both.",
)
_IDS, _TABLE, _REPLICAS = "inputIds", "tid2eid", "expertReplicaRoutingTable"


@register
class MoeGatingTopKHash(Gating):
    """vLLM-Ascend's MoeGatingTopK, in which `tid2eid` can give the experts for each token id.

    The id -1 counts as 0. With `biasVl`, an image's tokens are ranked with that bias, table or no
    table. The replica table then turns expert e of token t into its entry `[t % copies, e]`.
    """

    norm_type: int = param(0, Int(), "Scores are 0 a softmax, 1 a sigmoid, or 2 sqrt(softplus).")
    image_sentinel_lo: int = param(129257, Int(), "The first id that stands for an image.")
    image_sentinel_count: int = param(5, Int(), "How many ids do.")

    prefix, checks = "moe-gating-hash", (TABLE_WIDTH, IGNORED_TABLE, OUT_OF_RANGE, POISONED_INDEX)
    modes = {
        "hashed": {"k": 6, "norm_type": 2, "routed_scaling_factor": 1.5},
        "images": {"k": 6, "norm_type": 2, "image_sentinel_lo": 12, "out_flag": True},
        "replicas": {"k": 4, "norm_type": 1, "renorm": 1, "k_group": 2, "group_count": 4},
    }
    inputs = {
        "x": T("tokens experts", FLOATS, fill=2),
        "bias": T("experts", optional=True, fill=0.1),
        _IDS: T("tokens", ("int32", "int64"), optional=True, fill=None),
        _TABLE: T("", ("int32", "int64"), optional=True, fill=None),
        "biasVl": T("experts", optional=True, fill=None),
        _REPLICAS: T("copies experts", "int32", optional=True, fill=None),
    }
    rules = [
        Require("norm-type", "norm_type in (0, 1, 2)", "Pass 2 for DeepSeek-V4."),
        Require("eps", "eps > 0", "Leave it out."),
        Require("factor", "routed_scaling_factor > 0", "Pass 1 to leave the weights as they are."),
        Require("root-renorm", "norm_type != 2 or renorm != 1", "Pass 0; it normalises anyway."),
        Require("root-groups", "norm_type != 2 or group_count == 1", "Leave the groups out."),
        Require("image-groups", "not biasVl or group_count == 1", "Leave the groups out."),
        Require("ids", f"{_IDS} or not ({_TABLE} or biasVl)", "Pass each token's id."),
        Require(
            "unused-ids",
            f"not {_IDS} or norm_type == 2 or not (renorm or {_REPLICAS})",
            "With these options experts are only ranked. Leave out the ids and what needs them.",
        ),
        *CHOICE_RULES,
    ]
    oracle = reference.gate_by_hash
    sizes = {"tokens": 9, "experts": 32, "vocabulary": 12}
    torch = TorchCall(
        "_C_ascend::moe_gating_top_k_hash(Tensor x, int k, Tensor? bias=None, "
        "Tensor? input_ids=None, Tensor? tid2eid=None, int k_group=1, int group_count=1, "
        "float routed_scaling_factor=1.0, float eps=1e-20, int group_select_mode=0, int renorm=0, "
        "int norm_type=0, bool out_flag=False, Tensor? bias_vl=None, int image_sentinel_lo=129257, "
        "int image_sentinel_count=5, Tensor? expert_replica_routing_table=None) "
        "-> (Tensor y, Tensor expert_idx, Tensor out)"
    )

    def _hashes(self, call: Call) -> bool:
        return _TABLE in call and self.k_group == self.group_count

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        if self._hashes(call):
            return ("bias",)
        return (_TABLE,) if "biasVl" in call else (_TABLE, _IDS)

    def _is_image(self, call: Call) -> np.ndarray:
        if "biasVl" not in call:
            return np.zeros(call.dim("x", 0), bool)
        ids, first = _ids(call), self.image_sentinel_lo
        return (ids >= first) & (ids < first + self.image_sentinel_count)

    def _entries(self, call: Call, tokens: np.ndarray) -> np.ndarray:
        """Where in the table these tokens' experts are."""
        return _ids(call)[tokens, None] * self.k + np.arange(self.k)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        unread = self.unread(call, plan)
        for slot in (_IDS, _REPLICAS):
            yield from check_indices(call, slot) if slot in call and slot not in unread else ()
        if self._hashes(call):
            yield from self._check_table(call, plan["experts"])
        elif _TABLE in call:
            problem = f"only {self.k_group} of {self.group_count} groups stay, so it is not read"
            yield IGNORED_TABLE.found(call, f"{call.label(_TABLE)}: {problem}")

    def _check_table(self, call: Call, experts: int) -> Iterator[Hazard]:
        table, label = call[_TABLE], call.label(_TABLE)
        ids, tokens = _ids(call), np.flatnonzero(~self._is_image(call))
        known = table.numel // self.k
        if table.rank > 1 and table.shape[-1] != self.k:
            problem = f"expected [vocabulary, k={self.k}], got {list(table.shape)}"
            yield TABLE_WIDTH.found(call, f"{label}: {problem}")
        elif (stray := tokens[(ids[tokens] < 0) | (ids[tokens] >= known)]).size:
            problem = f"position {stray[0]} is {ids[stray[0]]}, outside -1 to {known - 1}"
            problem += more(stray.size, "position")
            yield OUT_OF_RANGE.found(call, f"{call.label(_IDS)}: {problem}")
        else:
            entries, used = self._entries(call, tokens).ravel(), np.zeros(table.numel, bool)
            used[entries] = True
            yield from check_indices(call, _TABLE, used)
            chosen = call.array(_TABLE).ravel()[entries]
            if (wrong := np.flatnonzero((chosen < 0) | (chosen >= experts))).size:
                problem = (
                    f"token id {entries[wrong[0]] // self.k} has the expert {chosen[wrong[0]]}, "
                    f"outside 0 to {experts - 1}{more(wrong.size, 'choice')}"
                )
                yield OUT_OF_RANGE.found(call, f"{label}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        is_image = self._is_image(call)
        given = np.full((len(is_image), self.k), -1, np.int32)
        if self._hashes(call):
            given[~is_image] = call.array(_TABLE).ravel()[self._entries(call, ~is_image)]
        kernel = functools.partial(
            kernels.gate_with_given,
            choice=(self.k, self.k_group, self.group_count, self.group_select_mode),
            norm_type=self.norm_type,
            normalise=bool(self.norm_type or self.renorm),
        )
        biases = {x: call.bits(x) if x in call else None for x in ("bias", "biasVl")}
        shared = *biases.values(), self.routed_scaling_factor, self.eps
        y, experts, scores = map_rows(kernel, [call.data("x"), given, is_image], *shared)
        if _REPLICAS in call:
            experts = call.data(_REPLICAS)[np.arange(len(y))[:, None] % plan["copies"], experts]
        grid, read = is_image.shape, biases.keys() - set(self.unread(call, plan))
        of_weights = row_taint(call, grid, x=grid, **dict.fromkeys(sorted(read), ()))
        writes = {"y": written(y, of_weights), "expertIdx": experts}
        if self.out_flag:
            writes["out"] = written(scores, row_taint(call, grid, x=grid))
        return writes

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Type 2 gets a table, and images if their ids follow its own. The others get replicas."""
        arrays, experts, known = dict(super().draw(rng, dtype, size)), size.experts, size.vocabulary
        if self.norm_type != 2:
            return arrays | {_REPLICAS: draw(rng, (2, experts), np.int32, (0, 2 * experts - 1))}
        images = self.image_sentinel_count * (self.image_sentinel_lo == known)
        arrays[_IDS] = draw(rng, (size.tokens,), np.int32, (-1, known + images - 1))
        order = draw(rng, (known, experts), np.float32).argsort(axis=1)
        arrays[_TABLE] = order[:, : self.k].astype(np.int32)
        return arrays | ({"biasVl": draw(rng, (experts,), dtype)} if images else {})


def _ids(call: Call) -> np.ndarray:
    ids = call.array(_IDS).astype(np.int64)
    return np.where(ids == -1, 0, ids)
