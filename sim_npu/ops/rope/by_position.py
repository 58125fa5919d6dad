"""Rotary embeddings that look each position up in a table of cosines and then sines."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from sim_npu.gate import ATB, Call, Sizes
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Int, Ints, Text, param
from sim_npu.ops.define.protocol import Writes
from sim_npu.ops.define.rows import looked_up, map_rows, row_taint, written
from sim_npu.ops.define.slots import FLOATS
from sim_npu.ops.define.values import Within
from sim_npu.reference import rope as reference
from sim_npu.tensor.buffer import Data

_POSITIONS = Within(0, "table_rows - 1")
_SIZES = {"tokens": 5, "heads": 4, "kv_heads": 2, "table_rows": 40}
_OPERANDS = ("query", "key")


def _tables(rows: Data, style: str) -> list[Data]:
    """A table's rows `[tokens, r]` as cosines and sines, each once for both channels of a pair."""
    xp = rows.__array_namespace__()
    return [xp.tile(x, 2) if style == "half" else x.repeat(2, 1) for x in xp.hsplit(rows, 2)]


def _writes(call: Call, results: Sequence[Data]) -> Writes:
    rows = call["query"].shape[:1]
    return {
        f"{slot}Out": written(data, row_taint(call, rows, **{slot: rows}))
        for slot, data in zip(_OPERANDS, results, strict=True)
    }


@register
class RotaryEmbedding(Declared):
    """Rotates whole heads of query and key in place, with the arithmetic of Rope."""

    head_size: int = param(128, Int(), "The width of a head, and of the table.")
    is_neox_style: bool = param(True, Bool(), "Whether pairs are of halves, or of neighbours.")

    dialect, sizes, modes = ATB, _SIZES, {"half": {}, "interleave": {"is_neox_style": False}}
    inputs = {
        "query": T("tokens heads*head_size | tokens heads head_size"),
        "key": T("tokens kv_heads*head_size | tokens kv_heads head_size"),
        "positions": T("tokens", ("int64", "int32"), values=_POSITIONS),
        "cosSinCache": T("table_rows head_size", fill=(-1, 1), fix="Only whole heads are rotated."),
    }
    outputs = {
        "queryOut": T("tokens heads*head_size", in_place="query"),
        "keyOut": T("tokens kv_heads*head_size", in_place="key"),
    }
    rules = [
        Require("head-size", "16 <= head_size <= 4096 and head_size % 2 == 0", "Correct it."),
        Require("head-groups", "heads % kv_heads == 0", "Give each key head whole query heads."),
        Require("aligned-width", "kv_heads * head_size % 16 == 0", "Add key heads, or pad them."),
    ]
    oracle = reference.rotary_embedding
    work = Work(vector="3 * tokens * (heads + kv_heads) * head_size")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        style, blocks = ("half", 2) if self.is_neox_style else ("interleave", self.head_size)
        tables = _tables(looked_up(call, "cosSinCache", call.array("positions")), style)
        rows = [call.data(slot).reshape(plan["tokens"], -1) for slot in _OPERANDS]
        return _writes(call, map_rows(partial(kernels.rope, blocks=blocks), [*rows, *tables]))


@register
class Mrope(Declared):
    """Rotates the leading channels of each head of query and key, as many as the table is wide.

    With sections, a token has a position for each, and each frequency takes that of its section.
    """

    head_size: int = param(128, Int(), "The width of a head.")
    mrope_section: tuple[int, ...] = param((), Ints(), "How many frequencies each section has.")
    rotary_mode: str = param(
        "half", Text(), "Pairs are of halves, or with interleave of neighbours."
    )
    cache_mode: str = param(
        "default", Text(), "Sections are runs of frequencies, or with interleave take turns."
    )

    modes = {
        "plain": {},
        "sections": {"mrope_section": (8, 12, 12), "rotary_mode": "interleave"},
        "in-turns": {"mrope_section": (12, 10, 10), "cache_mode": "interleave"},
    }
    outputs = {"queryOut": T("tokens heads*head_size"), "keyOut": T("tokens kv_heads*head_size")}
    sizes, oracle = _SIZES | {"rotary": 64}, reference.mrope
    work = Work(vector="3 * tokens * (heads + kv_heads) * rotary")
    torch = TorchCall(
        "npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, "
        "int head_size, *, int[]? mrope_section=None, str? rotary_mode='half', "
        "str? cache_mode='default') -> (Tensor, Tensor)"
    )

    @property
    def inputs(self) -> Tensors:
        positions = f"{len(self.mrope_section)} tokens" if any(self.mrope_section) else "tokens"
        return {
            "query": T("tokens heads*head_size", FLOATS, fix="Merge the heads into one axis."),
            "key": T("tokens kv_heads*head_size"),
            "positions": T(positions, ("int64", "int32"), values=_POSITIONS),
            "cosSinCache": T("table_rows rotary", fill=(-1, 1)),
        }

    @property
    def rules(self) -> Rules:
        unit = "(16 if query.dtype == FLOAT else 32)"
        rules = [
            Require(
                "rotary-mode",
                "rotary_mode in ('half', 'interleave')",
                "rotary_mode only support half or interleave.",
            ),
            Require(
                "cache-mode",
                "cache_mode in ('default', 'interleave')",
                "cache_mode only support default or interleave.",
            ),
            Require("head-size", "head_size > 0", "Pass the width of a head."),
            Require(
                "rotary-width", "rotary <= head_size", "The table has a column for each channel."
            ),
            Require("alignment", f"head_size % {unit} == rotary % {unit} == 0", "Pad them."),
        ]
        if any(self.mrope_section):
            count = "len(mrope_section) in ((3,) if cache_mode == 'interleave' else (3, 4))"
            fix = "Share the frequencies out between 3 or 4 sections."
            rules += [
                Require("section-count", f"{count} and min(mrope_section) >= 0", fix),
                Require("sections", "2 * sum(mrope_section) == rotary", fix),
            ]
        return rules

    def _looked_up(self, call: Call, rotary: int) -> Data:
        positions = call.array("positions")
        rows = looked_up(call, "cosSinCache", positions.ravel())
        if not any(self.mrope_section):
            return rows
        section = np.repeat(np.arange(len(positions)), self.mrope_section)
        if self.cache_mode == "interleave":
            frequency = np.arange(rotary // 2)
            section = frequency % 3 * (frequency < 3 * self.mrope_section[1])
        return rows.reshape(*positions.shape, rotary)[np.tile(section, 2), :, np.arange(rotary)].T

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        tables = _tables(self._looked_up(call, plan["rotary"]), self.rotary_mode)
        rows = [call.data(slot).reshape(plan["tokens"], -1, self.head_size) for slot in _OPERANDS]
        kernel = partial(kernels.rotate_leading, style=self.rotary_mode)
        return _writes(call, map_rows(kernel, [*rows, *tables]))
