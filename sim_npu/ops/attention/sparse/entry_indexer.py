"""DeepSeek-V4's indexer, whose keys are compressed entries, and the metadata that it needs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import AclStatus, Hazard, Refusal
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.metadata import METADATA
from sim_npu.ops.attention.sparse.entries import GLOBAL, RECORD, RESIDUAL, SHARED, ByEntry
from sim_npu.ops.attention.sparse.layouts import BAD_LENGTH, CHECKS
from sim_npu.ops.attention.sparse.ranking import Indexer
from sim_npu.ops.attention.sparse.requests import Requests
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX
from sim_npu.ops.define.protocol import Arrays, Writes
from sim_npu.reference.attention import sparse as reference

REFUSED_LENGTH = Refusal(
    "indexer.metadata-lengths",
    "totals that start at 0 and never fall, no negative length, and residuals below cmp_ratio",
    "The device checks these as the call runs. seqused_k counts entries, not tokens.",
    AclStatus.ACLNN_ERR_PARAM_INVALID,
    phase="execute",
)
_LENGTHS = ", ".join(
    f"Tensor? {name}=None"
    for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cmp_residual_k")
)
_LAYOUTS = "str layout_q='TND', str layout_k='PA_BBND', int mask_mode=3"
_RANKS = "int cp_world=1, int cp_rank=0, int cp_kv_cache_interleave_size=1"


@register
class QuantLightningIndexerV2(Indexer, ByEntry):
    """QuantLightningIndexer over entries, each of which stands for `cmpRatio` tokens.

    `sequsedK` counts entries, and `cmpResidualK` the tokens left over. A query sees an entry once
    all its tokens have come, and one that sees none gets only -1. With `enableDcp` the keys are
    one rank's share of those that `causalSeqlensKvGlobal` counts, and the indices stay local.
    `metadata` must be what QuantLightningIndexerV2Metadata makes of the same lengths and options.
    """

    cmp_ratio: int = param(4, Int(), "The tokens of an entry.")
    return_value: int = param(0, Int(), "1 gives the scores too, in bfloat16 and padded with -inf.")
    initialize_outputs: bool = param(
        True, Bool(), "With `enableDcp`, whether rows that no request owns are padded too."
    )

    checks = (*CHECKS, *RECORD.checks)
    sizes = {**Indexer.sizes, "heads": 32}
    modes = {
        "paged": {"topk": 128},
        "batched": {"topk": 64, "layout_q": "BSND", "layout_k": "BSND", "mask_mode": 0},
        "packed": {"topk": 64, "layout_k": "TND", "cmp_ratio": 2, "return_value": 1},
        "shared": SHARED | {"return_value": 1},
    }
    torch = TorchCall(
        "_C_ascend::npu_quant_lightning_indexer_v2(Tensor query, Tensor key, Tensor weights, "
        "Tensor query_dequant_scale, Tensor key_dequant_scale, int topk, int quant_mode, *, "
        f"{_LENGTHS}, Tensor? block_table=None, Tensor? output_idx_offset=None, "
        f"Tensor? metadata=None, int max_seqlen_q=-1, {_LAYOUTS}, int cmp_ratio=4, "
        f"int return_value=0, bool enable_dcp=False, {_RANKS}, "
        "Tensor? causal_seqlens_kv_global=None, bool initialize_outputs=True) "
        "-> (Tensor sparse_indices, Tensor sparse_values)",
        returns=("sparseIndices", "sparseValues"),
    )

    @property
    def inputs(self) -> Tensors:
        return {
            **self._operands(int8=True),
            "metadata": replace(METADATA, optional=True),
            "blockTable": T("batch table_width", "int32", optional=True),
            **self._counts,
        }

    @property
    def outputs(self) -> Tensors:
        axes = f"{self._rows} 1 topk"
        values = {"sparseValues": T(axes, "bfloat16")} if self.return_value else {}
        return {"sparseIndices": T(axes, "int32"), **values}

    @property
    def rules(self) -> Rules:
        table = "(blockTable is not None) == (layout_k == 'PA_BBND')"
        return [
            *super().rules,
            Require("return-value", "return_value in (0, 1)", "Pass 1 for the scores."),
            Require("dcp-values", "return_value or not enable_dcp", "Pass return_value=1."),
            Require("metadata", "metadata is not None", f"Pass the result of {RECORD.maker}."),
            Require("block-table", table, "Pass one for a paged cache, and only then."),
            Require("head-counts", "heads in (32, 64)", "Pad the heads with weights of 0."),
        ]

    @property
    def _fills_spare_rows(self) -> bool:
        return super()._fills_spare_rows or (self.enable_dcp and self.initialize_outputs)

    def requests(self, call: Call, plan: Sizes) -> Requests:
        requests = super().requests(call, plan)
        if self.enable_dcp and self._causal:
            ends = call.array(GLOBAL).astype(np.int64)
            return replace(requests, ends=ends, keys_among=self._local_keys)
        return requests.pooled(self.cmp_ratio, RESIDUAL)

    def _check_lengths(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from self._check_counts(call, plan)
        lengths = {slot: call.array(slot) for slot in self._counts if slot in call}
        queries, keys = (np.full(spans.batch, spans.rows) for spans in self._spans(plan))
        implied = {"query lengths": queries, "key lengths": keys}
        yield from RECORD.check(call, "metadata", self._fields(plan["heads"], lengths), implied)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        requests = self.requests(call, plan)
        return self._results(requests, self._rank(requests, self.topk))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """`lengths` count entries."""
        lengths = self._sample_counts(rng, size)
        metadata = RECORD.words(self._fields(size.heads, lengths))
        return self._drawn({**super().draw(rng, dtype, size), **lengths, "metadata": metadata})

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        ranks = self.cp_world, self.cp_rank, self.cp_kv_cache_interleave_size
        options = {"causal": self._causal, "padded": self._fills_spare_rows}
        results = reference.entry_indexer(inputs, self.topk, self.cmp_ratio, ranks, **options)
        return results[: len(self.outputs)]


def _adapt(call: str, a: SimpleNamespace) -> dict[str, object]:
    return {"enable_dcp": bool(a.enable_dcp), "device": None}


@register
class QuantLightningIndexerV2Metadata(ByEntry):
    """Makes the `metadata` of QuantLightningIndexerV2, which is opaque.

    On the device it splits queries and keys among cores. Here it records the lengths and options,
    so that the indexer can tell when it is stale. Unlike the indexer, it refuses bad lengths.
    """

    num_heads_q: int = param(64, Int(), "The query's heads.")
    num_heads_k: int = param(1, Int(), "Must be 1.")
    head_dim: int = param(128, Int(), "Must be 128.")
    batch_size: int = param(0, Int(), "A hint, which changes nothing here.")
    max_seqlen_k: int = param(0, Int(), "A hint, which changes nothing here.")

    prefix, checks, outputs = "indexer", (POISONED_INDEX,), {"metadata": METADATA}
    sizes = {"lengths": (300, 40), "q_lengths": 2}
    modes = {
        "paged": {"topk": 512, "cmp_ratio": 4},
        "batched": {"layout_q": "BSND", "layout_k": "BSND", "mask_mode": 0},
        "packed": {"layout_k": "TND"},
        "shared": SHARED,
    }
    torch = TorchCall(
        f"_C_ascend::{RECORD.maker}(int num_heads_q, int num_heads_k, int head_dim, int topk, "
        f"int quant_mode, *, {_LENGTHS}, Tensor? causal_seqlens_kv_global=None, int batch_size=0, "
        f"int max_seqlen_q=0, int max_seqlen_k=0, {_LAYOUTS}, int cmp_ratio=1, int enable_dcp=0, "
        f"{_RANKS}, str device='npu') -> Tensor",
        adapt=_adapt,
    )

    @property
    def inputs(self) -> Tensors:
        return self._counts

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            Require("head-counts", "num_heads_q in (32, 64)", "Pad the heads with weights of 0."),
            Require("key-shape", "(num_heads_k, head_dim) == (1, 128)", "Pass 1 and 128."),
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        for hazard in self._check_counts(call, plan):
            if hazard.finding.rule == BAD_LENGTH.name:
                problem = hazard.finding.message.removesuffix(f". {BAD_LENGTH.fix}")
                raise REFUSED_LENGTH.error(problem)
            yield hazard

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        lengths = {slot: call.array(slot) for slot in self.inputs if slot in call}
        return {"metadata": RECORD.words(self._fields(self.num_heads_q, lengths))}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return self._drawn(self._sample_counts(rng, size))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """The words are ours, so there is nothing independent to compare them with."""
        return [RECORD.words(self._fields(self.num_heads_q, inputs))]
