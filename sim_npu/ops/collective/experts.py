"""Sending tokens to the ranks that hold their experts, and back.

Both operators see every rank's tokens, one rank after another, as their calls gather them.
"""

from collections.abc import Collection, Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as kernels
from sim_npu.ops.collective.chips import on_chips
from sim_npu.ops.define import Declared, Require, Rules, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.indexing import scattered
from sim_npu.ops.define.params import Int, Text, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Taint, Writes
from sim_npu.ops.define.rows import leading, map_rows, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import collective as reference

BAD_ROUTING = Check(
    "moe-distribute.routing",
    "error",
    "An active token has an expert id that is out of range or repeated, or follows a masked token.",
    "Give each token different experts, below moeExpertNum, and put masked tokens last.",
)
CHANGED_ROUTING = Check(
    "moe-distribute.changed-routing",
    "error",
    "Combine is given other expert ids, another mask or other assist information than dispatch.",
    "Pass both calls the same ids and mask, and hand dispatch's results on untouched.",
)
_ASSIST = 128
_BUFFER = "Raise HCCL_BUFFSIZE, or the group's hccl_buffer_size."
_SIZE, _FEWER, _DEFAULT = "Use a group of such a size.", "Choose fewer experts.", "Leave it out."
_WORLD = "ep_world_size*tokens"


class _Distributed(Declared):
    ep_world_size: int = param(2, Int(), "The size of the group.")
    ep_rank_id: int = param(0, Int(), "This rank. Experts are shared out in order of rank.")
    moe_expert_num: int = param(8, Int(), "The experts on all ranks.")
    buffer_bytes: int = param(200 << 20, Int(64), "The size of the group's buffer.")
    comm_alg: str = param("", Text(), "How tokens travel, which changes only the limits.")

    prefix = "moe-distribute"
    sizes = {"tokens": 5, "choices": 3, "width": 1024}

    @property
    def _routing(self) -> Tensors:
        return {
            "expertIds": T(f"{_WORLD} choices", "int32"),
            "activeMask": T(f"{_WORLD} | {_WORLD} choices", "bool", optional=True),
        }

    @property
    def rules(self) -> Rules:
        return [
            Require("world-size", "2 <= ep_world_size <= 768", _SIZE),
            Require("rank", "0 <= ep_rank_id < ep_world_size", "Pass the rank within the group."),
            Require(
                "experts",
                f"0 < moe_expert_num <= {512 if self._layered else 1024} "
                "and moe_expert_num % ep_world_size == 0",
                "Give every rank as many experts.",
            ),
            Require("choices", "choices <= min(16, moe_expert_num)", _FEWER),
            *on_chips(self, "A2", *self._on_a2()),
            *on_chips(self, "A3", *self._on_a3()),
        ]

    @property
    def _layered(self) -> bool:
        """Whether tokens go first between servers. How large a buffer that takes is not known."""
        return self.comm_alg == "hierarchy"

    def _on_a2(self) -> Iterator[Require]:
        tokens, width = (512, 10240) if self._layered else (256, 7168)
        yield Require("a2-algorithm", "comm_alg in ('', 'fullmesh', 'hierarchy')", _DEFAULT)
        yield Require("a2-world-size", "ep_world_size in (*range(9), 16, 32, 64, 128, 256)", _SIZE)
        yield Require("a2-tokens", f"tokens <= {tokens}", "Split the batch.")
        yield Require("a2-width", f"width % 32 == 0 and width <= {width}", "Pad the hidden size.")
        if not self._layered:
            yield Require("a2-buffer", "buffer_bytes >= 2 * (held * 2 * width + 2**21)", _BUFFER)

    def _on_a3(self) -> Iterator[Require]:
        known = "", "fullmesh_v1", "fullmesh_v2", "hierarchy"
        tokens = 256 if self.comm_alg in known[2:] else 512
        yield Require("a3-algorithm", f"comm_alg in {known}", _DEFAULT)
        yield Require("a3-tokens", f"tokens <= {tokens}", "Split the batch.")
        if self.comm_alg == "fullmesh_v2":
            yield Require("a3-choices", "choices <= 12", _FEWER)
        yield Require("a3-width", "1024 <= width <= 8192", "Use all-to-all for this size.")
        if not self._layered:
            up = "({} + 511) / 512 * 512".format
            least = f"2 * tokens * (moe_expert_num * ({up('2 * width + 64')})"
            least += f" + (choices + 1) * ({up('2 * width')}))"
            yield Require("a3-buffer", f"buffer_bytes >= {least}", _BUFFER)

    def known_axes(self, shapes: Shapes) -> Sizes:
        own = self.moe_expert_num // self.ep_world_size
        rows, choices = (*shapes["expertIds"], 1)[:2]
        return {"own": own, "held": rows * min(own, choices)}

    def _active(self, call: Call) -> np.ndarray:
        shape = call["expertIds"].shape
        mask = call.data("activeMask").reshape(shape[0], -1) if "activeMask" in call else True
        return np.broadcast_to(np.asarray(mask), shape)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from check_indices(call, "activeMask")
        for hazard in check_indices(call, "expertIds", self._active(call)):
            yield hazard._replace(spoils=None)

    def _received(self, call: Call, plan: Sizes) -> tuple[np.ndarray, np.ndarray]:
        """The pairs for this rank's experts, by expert, rank and token, and each one's expert."""
        local = call.array("expertIds").astype(np.int64) - self.ep_rank_id * plan["own"]
        pairs = np.flatnonzero(self._active(call) & (local >= 0) & (local < plan["own"]))
        pairs = pairs[np.argsort(local.flat[pairs], kind="stable")]
        return pairs, local.flat[pairs]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Each rank's last token is masked."""
        rows, own = self.ep_world_size * size.tokens, self.moe_expert_num // self.ep_world_size
        size.held, size.own = rows * min(own, size.choices), own
        ids = rng.random((rows, self.moe_expert_num)).argsort()[:, : size.choices].astype(np.int32)
        mask = np.arange(1, rows + 1) % size.tokens > 0
        return {**super().draw(rng, dtype, size), "expertIds": ids, "activeMask": mask}


@register
class MoeDistributeDispatch(_Distributed):
    """Picks the rows for this rank's experts, in order of expert, rank and token.

    The rest of `expandX` is unwritten. `assistInfo` and `epRecvCounts` are opaque, and go to
    MoeDistributeCombine. `dynamicScales` is unwritten unless the rows are quantised.
    """

    quant_mode: int = param(0, Int(), "0 sends rows as they are, and 2 quantises each to int8.")
    expert_token_nums_type: int = param(1, Int(), "0 for running totals, 1 for counts.")

    modes = {"plain": {}, "int8": {"quant_mode": 2, "ep_rank_id": 1, "expert_token_nums_type": 0}}
    checks, oracle = (POISONED_INDEX, BAD_ROUTING), reference.dispatch
    work = Work(vector="tokens * choices * (1 + quant_mode * width)")

    @property
    def inputs(self) -> Tensors:
        fill = GAINS if self.quant_mode else None
        scales = T("moe_expert_num width", "float", optional=True, fill=fill)
        return {"x": T(f"{_WORLD} width", fill=20), **self._routing, "scales": scales}

    @property
    def outputs(self) -> Tensors:
        return {
            "expandX": T("held width", "int8")
            if self.quant_mode
            else T("held width", tolerance=EXACT),
            "dynamicScales": T("held", "float"),
            "assistInfo": T(f"{_ASSIST}*held", "int32"),
            "expertTokenNums": T("own", "int64"),
            "epRecvCounts": T("moe_expert_num", "int32"),
        }

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            Require("quant-mode", "quant_mode in (0, 2)", "Pass 2 for int8."),
            Require("count-type", "expert_token_nums_type in (0, 1)", "Pass 1 for counts."),
            Require("scales", "quant_mode or not scales", "They smooth rows before quantising."),
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        ids, active = call.array("expertIds"), self._active(call)
        ordered = np.sort(np.where(active, ids, -1 - np.arange(plan["choices"])))
        stray = (active & ((ids < 0) | (ids >= self.moe_expert_num))).any(axis=1)
        faults = {"has the experts {}": stray | (np.diff(ordered) == 0).any(axis=1)}
        if call["activeMask"].rank == 1:
            by_rank = active[:, 0].reshape(self.ep_world_size, -1)
            faults["follows a masked token"] = by_rank > np.minimum.accumulate(by_rank, axis=1)
        for what, wrong in faults.items():
            if wrong.any():
                rank, token = divmod(row := int(wrong.argmax()), plan["tokens"])
                problem = f"token {token} of rank {rank} {what.format(ids[row].tolist())}"
                yield BAD_ROUTING.found(call, problem)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        pairs, experts = self._received(call, plan)
        tokens, own, ranks = pairs // plan["choices"], plan["own"], self.ep_world_size
        sent = np.bincount(experts * ranks + tokens // plan["tokens"], minlength=own * ranks)
        counts = sent.reshape(own, ranks).sum(axis=1)
        writes = {
            "assistInfo": _assist(pairs, experts, plan["held"]),
            "expertTokenNums": counts if self.expert_token_nums_type else counts.cumsum(),
            "epRecvCounts": sent.cumsum(dtype=np.int32),
        }
        rows, poison = [call.data("x")[tokens]], taint(call, "x")
        if self.quant_mode and len(tokens):
            scales = call.bits("scales") if "scales" in call else None
            kernel = partial(kernels.quantise_routed, dynamic=True)
            rows = map_rows(kernel, [*rows, experts + self.ep_rank_id * own], scales, None)
        poison = poison and Taint(poison.rows[tokens], poison.origin)
        return writes | {
            name: leading(x, poison) for name, x in zip(self.outputs, rows, strict=False)
        }


@register
class MoeDistributeCombine(_Distributed):
    """Weights this rank's rows by `expertScales`, and adds them up for every rank's tokens.

    Its call then sums that over the group, and gives each rank its own tokens.
    """

    checks, oracle = (POISONED_INDEX, CHANGED_ROUTING), reference.combine
    outputs = {"partialSums": T(f"{_WORLD} width", "float")}
    work = Work(vector="2 * tokens * choices * width")

    @property
    def inputs(self) -> Tensors:
        return {
            "expandX": T("held width"),
            "assistInfo": T(f"{_ASSIST}*held", "int32"),
            "expertScales": T(f"{_WORLD} choices", "float"),
            **self._routing,
        }

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        yield from check_indices(call, "assistInfo")
        pairs, experts = self._received(call, plan)
        fits = len(pairs) <= plan["held"]
        if not fits or (_assist(pairs, experts, plan["held"]) != call.array("assistInfo")).any():
            yield CHANGED_ROUTING.found(call, f"expects other rows on rank {self.ep_rank_id}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        (pairs, _), shape = self._received(call, plan), call["expertIds"].shape
        terms = scattered(call.data("expandX")[: len(pairs)].astype(np.float32), pairs, shape)
        weights = scattered(call.data("expertScales").ravel()[pairs], pairs, shape)
        (sums,) = map_rows(kernels.combine, [terms, weights, None])
        if poison := taint(call, "expandX"):
            tokens = pairs[poison.rows[: len(pairs)]] // plan["choices"]
            poison = Taint(np.isin(np.arange(shape[0]), tokens), poison.origin)
        return {"partialSums": written(sums, poison)}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = dict(super().draw(rng, dtype, size))
        routing = arrays["expertIds"], arrays["activeMask"], size.own, self.ep_rank_id
        return arrays | {"assistInfo": reference.assist(*routing, size.held).astype(np.int32)}


def _assist(pairs: np.ndarray, experts: np.ndarray, rows: int) -> np.ndarray:
    """Each row's pair and local expert, counted from 1, and then zeros."""
    info = np.zeros((rows, _ASSIST), np.int32)
    info[: len(pairs), 0], info[: len(pairs), 1] = pairs + 1, experts + 1
    return info.ravel()
