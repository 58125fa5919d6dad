"""Sorting tokens by expert. A pair is a token and one of its choices, numbered token by token."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as kernels
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Int, Ints, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more, taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Taint, Write, Writes
from sim_npu.ops.define.rows import leading, map_rows
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.slots import FLOATS
from sim_npu.ops.define.torch_call import Adapter
from sim_npu.ops.define.unmodelled import later
from sim_npu.ops.define.values import Shapes
from sim_npu.reference import moe as reference
from sim_npu.tensor.buffer import Data

UNKNOWN_EXPERT = Check(
    "moe.unknown-expert",
    "warning",
    "An expert id lies outside 0 to expertNum - 1, so that choice is dropped in silence.",
    "Pass global ids and the number of all experts; activeExpertRange skips other devices'.",
)
_ARGUMENTS = (
    "(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
    "SymInt active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
    "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode={}, "
    "int[] active_expert_range=[], int row_idx_type=0{}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_ROUTED = {"expert_num": 8, "expert_tokens_num_flag": True}


def _unless_all(count: str, pairs: str) -> Adapter:
    """Drops a number of rows that leaves out no pair."""
    return lambda _, a: {count: None} if (vars(a)[count] or 0) >= vars(a)[pairs].numel() else {}


def _taken(call: Call, slot: str, tokens: np.ndarray) -> Taint | None:
    found = taint(call, slot)
    return found and Taint(found.rows[tokens], found.origin)


@register
class MoeInitRouting(Declared):
    """Copies each token once for each of its experts, in order of expert, perhaps quantised.

    Choices outside the active range are dropped, which leaves the last rows of `expandedX` and
    `expandedScale` unwritten. `expertTokens` is unwritten without its flag.
    """

    active_num: int = param(-1, Int(64), "If positive, the most rows that `expandedX` has.")
    expert_capacity: int = param(-1, Int(64), "Ignored.")
    expert_num: int = param(-1, Int(64), "How many experts there are, on all devices.")
    drop_pad_mode: int = param(0, Int(), "Only 0 is modelled.")
    expert_tokens_num_type: int = param(
        0, Int(), "`expertTokens` holds 0 running totals, 1 counts, or 2 ids with their counts."
    )
    expert_tokens_num_flag: bool = param(False, Bool(), "Whether `expertTokens` is written.")
    quant_mode: int = param(-1, Int(), "-1 copies, 0 quantises by scale and offset, 1 by row.")
    active_expert_range: tuple[int, ...] = param((), Ints(), "From and up to; by default all.")
    row_idx_type: int = param(0, Int(), "0 gives each pair's row, or -1; 1 gives each row's pair.")

    prefix, checks, oracle = "moe-routing", (POISONED_INDEX, UNKNOWN_EXPERT), reference.route
    modes = {
        "copy": _ROUTED | {"expert_tokens_num_type": 1, "active_expert_range": (2, 6)},
        "dynamic": _ROUTED | {"quant_mode": 1, "row_idx_type": 1, "active_expert_range": (2, 6)},
        "static": _ROUTED | {"quant_mode": 0, "expert_tokens_num_type": 2, "active_num": 9},
    }
    sizes = {"tokens": 6, "choices": 2, "width": 64}
    work = Work(vector="tokens * choices * (1 + 3 * width * (quant_mode >= 0))")
    torch = TorchCall(
        "npu::npu_moe_init_routing_v2" + _ARGUMENTS.format(-1, ", int? x_dtype=None"),
        "_C_ascend::npu_moe_init_routing_custom" + _ARGUMENTS.format(0, ""),
        adapt=_unless_all("active_num", "expert_idx"),
    )

    @property
    def _range(self) -> tuple[int, ...]:
        return self.active_expert_range or (0, self.expert_num)

    @property
    def inputs(self) -> Tensors:
        own = self._range[-1] - self._range[0]
        scale = {-1: "tokens", 0: "1"}.get(self.quant_mode, f"{own} width | 1 width")
        return {
            "x": T("tokens width", (*FLOATS, "int8") if self.quant_mode < 0 else FLOATS, fill=20),
            "expertIdx": T("tokens choices", "int32", fill=(0, self.expert_num - 1)),
            "scale": T(scale, "float", optional=True, fill=GAINS, shape_rule="scale"),
            "offset": T("1", "float", optional=True, fill=None if self.quant_mode else 3),
        }

    @property
    def outputs(self) -> Tensors:
        copies = self.quant_mode < 0
        counts = "expert_num 2" if self.expert_tokens_num_type == 2 else "high-low"
        return {
            "expandedX": T("kept width", tolerance=EXACT) if copies else T("kept width", "int8"),
            "expandedRowIdx": T("tokens*choices", "int32"),
            "expertTokens": T(counts, "int64"),
            "expandedScale": T("kept", "float"),
        }

    @property
    def rules(self) -> Rules:
        low, high = ("active_expert_range[0]", "active_expert_range[1]")
        low, high = (low, high) if self.active_expert_range else ("0", "expert_num")
        most = 5120 if self.expert_tokens_num_type == 2 else 10240
        return [
            *later(self.prefix, self, drop_pad_mode=(1,), quant_mode=(2, 3)),
            Require("drop-pad-mode", "drop_pad_mode == 0", "Leave it out."),
            Require("quant-mode", "-1 <= quant_mode <= 1", "Pass -1 for none."),
            Require("count-type", "0 <= expert_tokens_num_type <= 2", "Pass 1 for counts."),
            Require("index-type", "row_idx_type in (0, 1)", "Leave it out."),
            Require("active-num", "active_num >= -1", "Pass -1 for every row."),
            Require("range-length", "len(active_expert_range) in (0, 2)", "Pass [from, up to]."),
            Require(
                "range",
                f"0 <= {low} < {high} <= min(expert_num, {most})",
                "Pass expert_num, which counts the experts on all devices.",
            ),
            Require(
                "static-scales", "quant_mode or (scale and offset)", "Pass -1 for no quantising."
            ),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        pairs = math.prod(shapes["expertIdx"])
        kept = min(pairs, self.active_num) if self.active_num > 0 else pairs
        return {"kept": kept, "low": self._range[0], "high": self._range[1]}

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from check_indices(call, "expertIdx")
        ids = call.array("expertIdx")
        if len(stray := np.argwhere((ids < 0) | (ids >= self.expert_num))):
            problem = f"token {stray[0, 0]} has expert {ids[*stray[0]]} of {self.expert_num}"
            problem += more(len(stray), "choice")
            yield UNKNOWN_EXPERT.found(call, f"{call.label('expertIdx')}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        ids = call.array("expertIdx").ravel().astype(np.int64) - plan["low"]
        order = np.lexsort((ids, ids < 0)).astype(np.int32)
        own = plan["high"] - plan["low"]
        counts = np.bincount(ids[(ids >= 0) & (ids < own)], minlength=own)
        routed, row_of = order[: counts.sum()], np.full(len(ids), -1, np.int32)
        row_of[routed] = np.arange(len(routed))
        writes: dict[str, Write] = {"expandedRowIdx": order if self.row_idx_type else row_of}
        if self.expert_tokens_num_flag:
            used = np.flatnonzero(counts)
            listed = np.stack([np.r_[used + plan["low"], 0], np.r_[counts[used], 0]], axis=1)
            forms = counts.cumsum(), counts, listed[: self.expert_num]
            writes["expertTokens"] = leading(forms[self.expert_tokens_num_type])
        if len(routed := routed[: plan["kept"]]):
            tokens = routed // plan["choices"]
            rows, poison = self._rows(call, tokens, ids[routed]), _taken(call, "x", tokens)
            for name, data in zip(("expandedX", "expandedScale"), rows, strict=False):
                writes[name] = leading(data, poison)
        return writes

    def _rows(self, call: Call, tokens: np.ndarray, experts: np.ndarray) -> list[Data]:
        if self.quant_mode < 0:
            return [call.data(slot)[tokens] for slot in ("x", "scale") if slot in call]
        tables = (call.bits(slot) if slot in call else None for slot in ("scale", "offset"))
        kernel = partial(kernels.quantise_routed, dynamic=bool(self.quant_mode))
        return map_rows(kernel, [call.data("x")[tokens], experts], *tables)


@register
class MoeTokenPermute(Declared):
    """Copies each token for each of its experts, in order of expert, and gives each pair's row."""

    num_out_tokens: int = param(0, Int(64), "Keeps so many rows or, if negative, drops so many.")

    prefix, checks, oracle = "moe-permute", (POISONED_INDEX,), reference.permute
    modes = {"all": {}, "fewer": {"num_out_tokens": -3}}
    inputs = {
        "tokens": T("rows width", (*FLOATS, "int8")),
        "indices": T("rows choices | rows", ("int32", "int64"), fill=(0, 7)),
    }
    outputs = {"permuted": T("kept width", tolerance=EXACT), "sortedIndices": T("pairs", "int32")}
    rules = [
        Require("choices", "choices <= 512", "Split the choices between calls."),
        Require("kept", "kept > 0", "Drop fewer rows."),
    ]
    sizes = {"rows": 6, "choices": 2, "width": 64}
    torch = TorchCall(
        "npu::npu_moe_token_permute(Tensor tokens, Tensor indices, SymInt? num_out_tokens=None, "
        "bool padded_mode=False) -> (Tensor, Tensor)",
        adapt=_unless_all("num_out_tokens", "indices"),
        gradient=("tokens",),
    )

    def known_axes(self, shapes: Shapes) -> Sizes:
        pairs, count = math.prod(shapes["indices"]), self.num_out_tokens
        return {"pairs": pairs, "kept": min(pairs, count) if count > 0 else max(pairs + count, 0)}

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        return check_indices(call, "indices")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        order = np.argsort(call.array("indices").ravel(), kind="stable")
        tokens = order[: plan["kept"]] // plan.get("choices", 1)
        return {
            "permuted": leading(call.data("tokens")[tokens], _taken(call, "tokens", tokens)),
            "sortedIndices": np.argsort(order).astype(np.int32),
        }

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[np.ndarray]) -> Arrays:
        """Each token has the sum of those of its rows that were kept."""
        order, grad = np.argsort(arrays["indices"].ravel(), kind="stable"), grads[0]
        total = np.zeros(arrays["tokens"].shape, np.float32)
        for rows in np.argsort(order).reshape(len(total), -1).T:
            total[rows < len(grad)] += grad[rows[rows < len(grad)]]
        return {"tokens": total}
