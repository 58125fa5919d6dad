"""The lengths and options that DeepSeek-V4's indexer shares with the call that prepares it."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.lengths import MAX, Spans, check_between, running_totals
from sim_npu.ops.attention.metadata import Fields, Record
from sim_npu.ops.attention.sparse.layouts import BAD_LENGTH, Masked, sample_lengths
from sim_npu.ops.define import Require, Rules, T, Tensors
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.samples import draw

RECORD = Record("npu_quant_lightning_indexer_v2_metadata")
RESIDUAL, GLOBAL = "cmpResidualK", "causalSeqlensKvGlobal"
SHARED = {"topk": 64, "cmp_ratio": 1, "enable_dcp": True}
SHARED |= {"cp_world": 3, "cp_rank": 1, "cp_kv_cache_interleave_size": 4}
"""A mode in which ranks share the keys."""
_SIDES = ("cuSeqlensQ", "sequsedQ"), ("cuSeqlensK", "sequsedK")
_RANKS = ("cp_world", "cp_rank", "cp_kv_cache_interleave_size")


class ByEntry(Masked):
    topk: int = param(2048, Int(), "How many entries each query keeps.")
    quant_mode: int = param(2, Int(), "Must be 2: int8, with a scale for each token and head.")
    cmp_ratio: int = param(1, Int(), "The tokens of an entry.")
    max_seqlen_q: int = param(-1, Int(), "A hint, which changes nothing here.")
    enable_dcp: bool = param(False, Bool(), "Whether ranks share the keys, for decode.")
    cp_world: int = param(1, Int(), "How many ranks share them.")
    cp_rank: int = param(0, Int(), "Which of them this is.")
    cp_kv_cache_interleave_size: int = param(1, Int(), "How many keys each gets in its turn.")

    @property
    def _counts(self) -> Tensors:
        totals = T("batch+1", "int32", optional=True, fix="Begin the totals with a 0.")
        each = T("batch", "int32", optional=True)
        return {
            "sequsedK": each,
            "cuSeqlensQ": totals,
            RESIDUAL: each,
            GLOBAL: each,
            "cuSeqlensK": totals,
            "sequsedQ": each,
        }

    @property
    def rules(self) -> Rules:
        packed = "Pass totals for a TND layout, and only then."
        residual = f"({RESIDUAL} is not None) == (cmp_ratio > 1 and mask_mode == 3)"
        ranks = "0 <= cp_rank < cp_world and cp_kv_cache_interleave_size > 0"
        shared = "not enable_dcp or (cmp_ratio, layout_q, layout_k) == (1, 'TND', 'PA_BBND')"
        alone = f"enable_dcp or ({', '.join(_RANKS)}) == (1, 0, 1)"
        return [
            *super().rules,
            Require("quant-mode", "quant_mode == 2", "Pass int8 queries and keys, and 2."),
            Require("topk", "1 <= topk <= 2048", "Keep fewer entries."),
            Require("ratio", "cmp_ratio in (1, 2, 4, 8, 16, 32, 64, 128)", "Use one of those."),
            Require("dcp-options", alone, "Pass enable_dcp too, or leave them out."),
            Require("dcp-ranks", ranks, "Count the ranks from 0."),
            Require("dcp-layouts", shared, "Share only uncompressed, paged keys."),
            Require("dcp-lengths", f"({GLOBAL} is not None) == enable_dcp", "Pass both or none."),
            Require("query-totals", "(cuSeqlensQ is not None) == (layout_q == 'TND')", packed),
            Require("key-totals", "(cuSeqlensK is not None) == (layout_k == 'TND')", packed),
            Require("key-counts", "sequsedK is not None or layout_k != 'PA_BBND'", "Pass them."),
            Require("residual", residual, "Pass the tokens left over then, and only then."),
            Require("batch", "batch > 0", "Begin the totals with a 0."),
        ]

    def _spans(self, plan: Sizes) -> list[Spans]:
        sizes = plan.get("tokens", MAX), plan.get("keys", MAX)
        return [
            Spans(plan.get("batch", 0), rows, *slots, from_zero=True)
            for rows, slots in zip(sizes, _SIDES, strict=True)
        ]

    def _check_counts(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        for spans in self._spans(plan):
            yield from spans.check(call, BAD_LENGTH)
        for slot, most in ((RESIDUAL, self.cmp_ratio - 1), (GLOBAL, MAX)):
            yield from check_between(call, BAD_LENGTH, slot, 0, most)

    def _local_keys(self, tokens: np.ndarray) -> np.ndarray:
        """How many of so many leading tokens are this rank's."""
        turn = self.cp_kv_cache_interleave_size
        rounds, rest = np.divmod(tokens, turn * self.cp_world)
        return rounds * turn + (rest - self.cp_rank * turn).clip(0, turn)

    def _fields(self, heads: int, lengths: Arrays) -> Fields:
        """What the split among cores depends on."""
        queries, keys = (
            lengths.get(counts, np.diff(lengths[totals]) if totals in lengths else None)
            for totals, counts in _SIDES
        )
        options = "layout_q", "topk", "cmp_ratio", "mask_mode", "enable_dcp", *_RANKS
        return {
            "num_heads_q": heads,
            **{name: self.parameters[name] for name in options},
            "query lengths": queries,
            "key lengths": keys,
            "cmp_residual_k": lengths.get(RESIDUAL),
            "causal_seqlens_kv_global": lengths.get(GLOBAL),
        }

    def _sample_counts(self, rng: np.random.Generator, size: SimpleNamespace) -> Arrays:
        counts = sample_lengths(size)
        arrays = {"sequsedK": counts[1]}
        for (totals, used), layout, each in zip(_SIDES, self._layouts, counts, strict=True):
            arrays |= {totals: running_totals(each)} if layout == "TND" else {used: each}
        if self.cmp_ratio > 1 and self._causal:
            arrays[RESIDUAL] = draw(rng, counts[1].shape, np.int32, (0, self.cmp_ratio - 1))
        if self.enable_dcp:  # The next token would be this rank's.
            turn = self.cp_kv_cache_interleave_size
            rounds, rest = np.divmod(counts[1], turn)
            arrays[GLOBAL] = (rounds * self.cp_world + self.cp_rank) * turn + rest
        return {name: each.astype(np.int32) for name, each in arrays.items()}
