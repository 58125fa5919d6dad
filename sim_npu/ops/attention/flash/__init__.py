"""FlashAttentionScore: the attention of training, behind `npu_fusion_attention`."""

import reprlib
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Stage, aclnn, require
from sim_npu.gate.axes import Sizes, dim
from sim_npu.gate.signature import Problem as Found
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.attention.flash.card import CardProblem
from sim_npu.ops.attention.flash.tiles import LENGTHS, OPERANDS, Problem, packed_lengths
from sim_npu.ops.attention.fused.checks import MASK_CONTENT, check_triangle, triangle
from sim_npu.ops.attention.fused.params import MASK_SIZE, TOP_LEFT, UNLIMITED
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, Work, register
from sim_npu.ops.define.params import Float, Int, Text, param
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys, taint
from sim_npu.ops.define.protocol import Arrays, Cost, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import leading
from sim_npu.ops.define.samples import SCORE_SPREAD
from sim_npu.ops.define.slots import FLOATS
from sim_npu.ops.define.unmodelled import later, only
from sim_npu.ops.define.values import Shapes
from sim_npu.reference.attention.flash import flash_attention

HIDDEN_ROW = Check(
    "flash-attention.hidden-row",
    "warning",
    "The mask hides every key from a query, as for padding. Its result counts as uninitialised.",
    "Non-zero hides a key. If the row is padding, ignore its result.",
)
_AXES = {
    "BSH": "batch {0} {1}*{2}",
    "SBH": "{0} batch {1}*{2}",
    "BSND": "batch {0} {1} {2}",
    "BNSD": "batch {1} {0} {2}",
    "TND": "{0} {1} {2}",
}
_HEADS = {"head_num": 4, "scale": 0.125}


@register
class FlashAttentionScore(Declared):
    """Attention over dense keys, with a backward pass.

    The sparse modes are FusedInferAttentionScore's, but without a mask every key is visible,
    whatever the mode. `TND` takes running totals; trailing zeros switch the last requests off, and
    rows past the last total are unwritten. `softmaxMax` and `softmaxSum` hold each value eight
    times. In `TND` their bytes are `[heads, rows, 8]`, request by request, unless `softmaxLayout`
    is `TND` too. A row from which the caller's own mask hides every key is NaN, and counts as
    uninitialised.
    """

    head_num: int = param(1, Int(64), "Query heads. The key's shape gives its own.")
    input_layout: str = param("BSND", Text(), ", ".join(_AXES) + ".")
    scale: float = param(1.0, Float(), "Multiplies the scores; no 1/sqrt(d) is implied.")
    keep_prob: float = param(1.0, Float(), "Only 1, no dropout, is modelled.")
    pre_tockens: int = param(UNLIMITED, Int(64), "How far back a window reaches.")
    next_tockens: int = param(UNLIMITED, Int(64), "How far ahead a window reaches.")
    sparse_mode: int = param(0, Int(64), "0 to 4.")
    softmax_layout: str = param("", Text(), "Empty, or TND.")

    prefix, checks = "flash-attention", (MASK_CONTENT, HIDDEN_ROW, POISONED_KEY)
    modes = {
        "causal": _HEADS | {"sparse_mode": 3},
        "masked": _HEADS | {"input_layout": "SBH", "pre_tockens": 9},
        "packed": _HEADS | {"input_layout": "TND", "sparse_mode": 2},
    }
    work = Work(kind="attention_prefill")
    sizes = {"batch": 2, "rows": 11, "keys": 20, "kv_heads": 2, "width": 64, "value_width": 32}

    def _axes(self, *names: str) -> str:
        return _AXES.get(self.input_layout, "").format(*names)

    @property
    def _packed(self) -> bool:
        return self.input_layout == "TND"

    @property
    def inputs(self) -> Tensors:
        spread = f"{SCORE_SPREAD} * (abs(scale) or 1)**-1 * width**-0.5"
        mask = "height length | masks mask_heads height length"
        mask = f"{MASK_SIZE} {MASK_SIZE}" if self.sparse_mode >= TOP_LEFT else mask
        return {
            "query": T(self._axes("rows", "head_num", "width"), FLOATS, fill=spread),
            "key": T(self._axes("keys", "kv_heads", "width")),
            "value": T(self._axes("keys", "kv_heads", "value_width")),
            "attenMask": T(mask, ("bool", "uint8"), optional=True, fill=None, shape_rule="mask"),
            "sink": T("head_num", "float", optional=True, fill=SCORE_SPREAD),
            **dict.fromkeys(LENGTHS * self._packed, T("requests", "int32", host=True, fill=None)),
        }

    @property
    def outputs(self) -> Tensors:
        each = "rows head_num 8" if self._packed else "batch head_num rows 8"
        statistic = T(each, "float", tolerance=Tolerance(2**-14))
        out = T(self._axes("rows", "head_num", "value_width"))
        return {"attentionOut": out, "softmaxMax": statistic, "softmaxSum": statistic}

    @property
    def rules(self) -> Rules:
        def dropout(_: Call) -> Found:
            return self.keep_prob < 1 and f"keepProb {self.keep_prob}"

        text = "running totals within the rows that there are, and a mask for the longest request"
        fix = "Pass the cumulative sums of the lengths, without a leading 0."
        lengths = require(
            "flash-attention.lengths",
            text,
            self._bad_lengths,
            fix,
            status=aclnn.TILING,
            stage=Stage.HOST,
        )
        unpacked = [
            Require(
                "mask-size", "(height, length) == (rows, keys)", "Give it Sq rows and Sk columns."
            ),
            Require("mask-batch", "masks in (1, batch)", "Give one mask, or one for each request."),
        ]
        return [
            Require("layout", f"input_layout in {tuple(_AXES)}", "Pass the layout that query has."),
            Require("heads", "0 < head_num <= 256", "Pass the number of query heads."),
            Require("keep-prob", "0 < keep_prob <= 1", "Pass 1 for no dropout."),
            only("flash-attention.dropout", "without dropout", dropout, Stage.CREATE),
            *later(self.prefix, self, sparse_mode=(5, 6, 7, 8)),
            Require("sparse-mode", "0 <= sparse_mode <= 4", "Pass 3 for causal attention."),
            Require(
                "softmax-layout",
                "not softmax_layout or softmax_layout == input_layout == 'TND'",
                "Leave it out.",
            ),
            Require("head-groups", "head_num % kv_heads == 0", "Correct head_num, or the layout."),
            Require("widths", "value_width <= width <= 768", "Pad the query and the key."),
            Require("mask-heads", "mask_heads in (1, head_num)", "Give one mask, or one a head."),
            *([lengths] if self._packed else unpacked),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"batch": 1} if self._packed else {}

    def _bad_lengths(self, call: Call) -> Found:
        if any(call.tensors[slot].host is None for slot in LENGTHS):
            return "no host data"
        lengths, mask = packed_lengths([*map(call.host, LENGTHS)]), call["attenMask"].shape
        for slot, own, operand, axis in zip(LENGTHS, lengths, OPERANDS, (-2, -1), strict=False):
            rows = call.dim(operand, 0)
            if own.min(initial=0) < 0 or own.sum() > rows:
                return f"{slot} {reprlib.repr(call.host(slot).tolist())} for {rows} rows"
            small = dim(call["attenMask"], axis) < own.max(initial=0)
            wrong = small or mask[:-3] not in ((), (1,), call[slot].shape)
            if wrong and "attenMask" in call and self.sparse_mode < TOP_LEFT:
                return f"the mask {list(mask)} for a length of {own.max(initial=0)}"
        return None

    def _problem(self, call: Call, plan: Sizes) -> Problem:
        given = (name for name in self.inputs if name in call)
        arrays = {name: (call.host if name in LENGTHS else call.data)(name) for name in given}
        return (CardProblem if call.on_card else Problem)(self, plan, arrays)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        problem = self._problem(call, plan)
        # A mask may hide keys that are padding.
        if "attenMask" not in call or (self._packed and self.sparse_mode >= TOP_LEFT):
            keys = problem.lengths[1] if self._packed else np.ones(1, int)
            spans = plan["keys"] if self._packed else 1, keys.cumsum() - keys, keys.cumsum()
            for hazard in check_dense_keys(call, OPERANDS[1:], *spans):
                yield hazard._replace(spoils=None)
        if "attenMask" in call and self.sparse_mode >= TOP_LEFT:
            yield from check_triangle(call)
        elif problem.may_hide_rows and (first := problem.first_hidden_row()):
            where = f"hides every key from query {first[1]} of sequence {first[0]}"
            yield HIDDEN_ROW.found(call, f"{call.label('attenMask')}: {where}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        problem = self._problem(call, plan)
        out, *statistics = problem.attend()
        hidden = np.zeros(out.shape[:2], bool)
        if problem.may_hide_rows:
            hidden = np.asarray(statistics[1] == 0)
        out, *statistics = (filled(each, hidden, np.nan) for each in (out, *statistics))
        out, queries = problem.laid_out(out.astype(call["query"].dtype.numpy)), problem.lengths[0]
        if not len(out):
            return {}
        if not self.softmax_layout:
            places = np.split(np.arange(hidden.size).reshape(hidden.shape), queries.cumsum()[:-1])
            by_head = np.concatenate([part.T.ravel() for part in places])
            statistics = [each.ravel()[by_head] for each in statistics]
        repeated = [each.repeat(8).reshape(queries.sum(), -1) for each in statistics]
        poison = taint(call, "query")
        if hidden.any():
            rows = problem.laid_out(hidden[..., None]).reshape(len(out), -1)
            rows = rows | poison.rows[: len(out), None] if poison else rows
            poison = Taint(rows.ravel(), poison.origin if poison else f"a row that {self.name} hid")
            out = out.reshape(rows.size, -1)
        first = leading(out, poison) if self._packed or poison else out
        return dict(zip(self.outputs, (first, *map(leading, repeated)), strict=True))

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[np.ndarray]) -> Arrays:
        return Problem(self, self.axes(call), arrays).gradients(grads[0])

    def cost(self, call: Call, plan: Sizes) -> Cost:
        lengths = {slot: call.host(slot) for slot in LENGTHS * self._packed}
        pairs = int(np.dot(*Problem(self, plan, lengths).lengths))
        pairs //= 2 if "attenMask" in call and self.sparse_mode >= TOP_LEFT and pairs > 1 else 1
        flops = 2 * self.head_num * (plan["width"] + plan["value_width"]) * pairs
        return Cost(flops, super().cost(call, plan).bytes)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = dict(super().draw(rng, dtype, size))
        shape = 1 if self._packed else size.batch, self.head_num, size.rows, size.keys
        arrays["attenMask"] = (
            triangle() if self.sparse_mode >= TOP_LEFT else rng.random(shape) < 0.3
        )
        for slot, rows in zip(LENGTHS * self._packed, (size.rows, size.keys), strict=False):
            arrays[slot] = np.linspace(0, rows, size.batch + 1).astype(np.int32)[1:]
        return {name: arrays[name] for name in self.inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return flash_attention(self, inputs)
