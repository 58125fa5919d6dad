"""Block-sparse attention, and the call that makes its metadata."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Rule, Sizes
from sim_npu.ops.attention.block_sparse.chosen import BAD_CHOICE, BLOCK, BLOCKS, COUNTS, Chosen
from sim_npu.ops.attention.lengths import running_totals
from sim_npu.ops.attention.listed import pool
from sim_npu.ops.attention.listed.batch import (
    BAD_LENGTH,
    KEY_LENGTHS,
    OFFSETS,
    Batch,
    check_lengths,
    lengths_of,
)
from sim_npu.ops.attention.listed.launch import attend
from sim_npu.ops.attention.metadata import METADATA, Fields, Record
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.define import Declared, Require, Rules, T, TorchCall, Work, register, samples
from sim_npu.ops.define.params import Float, Int, Ints, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices
from sim_npu.ops.define.protocol import Arrays, Cost, Writes
from sim_npu.ops.define.rows import row_taint
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference.attention.block_sparse import block_sparse_attention

WIDTH = 128
RECORD = Record("generic_block_sparse_attention_metadata")

_CHOICES = {
    COUNTS: T("key_heads tokens", "int32"),
    BLOCKS: T("key_heads tokens top_k", "int32"),
    OFFSETS: T("batch+1", "int64"),
    KEY_LENGTHS: T("batch", "int32"),
}
_LISTS = "Tensor sparse_block_idx, Tensor sparse_block_count"
_LENGTHS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_kv=None, Tensor? seqused_q=None, "
    "Tensor? seqused_kv=None"
)
_LAYOUTS = "str layout_q='TND', str layout_kv='PA_BBND', int layout_sparse_pattern=4"
_PRECISION = "int softmax_precision=1, int win_left=-1, int win_right=-1"
_TAIL = "int residual_block_mode=0, bool is_consistent_topk=False"


def _fields(lengths: Arrays, heads: int, lists: Sequence[int]) -> Fields:
    """Layers that choose other blocks share one record, so of the lists it has only the shape."""
    return {
        "num_heads_q": heads,
        "the shape of sparse_block_idx": np.array(lists),
        "cu_seqlens_q": lengths[OFFSETS],
        "seqused_kv": lengths[KEY_LENGTHS],
    }


class _BlockSparse(Declared):
    block_shape: tuple[int, ...] = param((1, BLOCK), Ints(), "A block's queries and keys.")
    softmax_precision: int = param(1, Int(), "0 for float32, or 1. Here both sum in float32.")

    prefix = "block-sparse"
    sizes = {"lengths": (700, 40), "q_lengths": 2, "top_k": 4}

    @property
    def rules(self) -> Rules:
        shape, precision = list(self.block_shape), self.softmax_precision
        return [
            only(
                f"{self.prefix}.modelled-block-shape",
                f"for a block_shape of [1, {BLOCK}]",
                lambda _: shape != [1, BLOCK] and f"{shape}",
            ),
            only(
                f"{self.prefix}.modelled-precision",
                "for a softmax_precision of 0 or 1",
                lambda _: precision not in (0, 1) and f"{precision}",
            ),
        ]

    def _draw_choices(self, rng: np.random.Generator, size: SimpleNamespace, heads: int) -> Arrays:
        """Each token has its own block, and others that are earlier, in rising order."""
        keys = samples.lengths_array(size.lengths, "lengths")
        queries = samples.lengths_array(size.q_lengths, "q_lengths", len(keys))
        offsets = running_totals(queries).astype(np.int64)
        own = Batch(offsets[:-1], queries, keys).position // BLOCK
        blocks = samples.draw(rng, (heads, len(own), size.top_k), np.int32, (-1, -1))
        for head, row in np.argwhere(np.broadcast_to(own >= 0, blocks.shape[:2])):
            chosen = [*np.sort(rng.permutation(own[row])[: size.top_k - 1]), own[row]]
            blocks[head, row, : len(chosen)] = chosen
        counts = (blocks >= 0).sum(axis=2, dtype=np.int32)
        return {COUNTS: counts, BLOCKS: blocks, OFFSETS: offsets, KEY_LENGTHS: keys}


def _only_width(prefix: str, width: Callable[[Call], int]) -> Rule:
    text = f"for heads of {WIDTH}"
    return only(f"{prefix}.modelled-width", text, lambda x: width(x) != WIDTH and f"{width(x)}")


def _without_hints(call: str, a: SimpleNamespace) -> Mapping[str, object]:
    return dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"))


@register
class GenericBlockSparseAttentionMetadata(_BlockSparse):
    """Makes the opaque `metadata` of GenericBlockSparseAttention, from the same lengths and heads.

    Of `sparseBlockIdx` it uses only the shape. The main call reports any difference as an error.
    """

    num_heads_q: int = param(16, Int(), "The query's heads.")
    num_heads_kv: int = param(2, Int(), "The heads of the keys and values.")
    head_dim: int = param(WIDTH, Int(), "The width of a head.")

    inputs, outputs, checks = _CHOICES, {"metadata": METADATA}, (POISONED_INDEX,)
    torch = TorchCall(
        *(
            f"{name}{RECORD.maker}({_LISTS}, int num_heads_q, int num_heads_kv, int head_dim, "
            f"int[] block_shape, *, {_LENGTHS}, int max_seqlen_q=-1, int max_seqlen_kv=-1, "
            f"{_LAYOUTS}, int mask_mode=1, int quant_mode=0, {_PRECISION}, {_TAIL}) -> Tensor"
            for name in ("cann_ops_transformer::", "_C_ascend::npu_")
        ),
        adapt=_without_hints,
    )

    @property
    def rules(self) -> Rules:
        groups = "min(num_heads_q, num_heads_kv) > 0 and num_heads_q % num_heads_kv == 0"
        return [
            *super().rules,
            _only_width(self.prefix, lambda _: self.head_dim),
            Require("planned-groups", groups, "Give each key head as many query heads."),
            Require("key-heads", "key_heads == num_heads_kv", "List blocks for each key head."),
        ]

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return (BLOCKS,)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """Rows that no request owns may hold anything."""
        for slot in lengths_of(call):
            yield from check_indices(call, slot)
        owned = np.arange(plan["tokens"]) < call.array(OFFSETS)[-1]
        yield from check_indices(call, COUNTS, np.tile(owned, plan["key_heads"]))

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        fields = _fields(lengths_of(call), self.num_heads_q, call[BLOCKS].shape)
        return {"metadata": RECORD.words(fields)}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return self._draw_choices(rng, size, self.num_heads_kv)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """The words are opaque, so only the main call can judge them."""
        return [RECORD.words(_fields(inputs, self.num_heads_q, inputs[BLOCKS].shape))]


@register
class GenericBlockSparseAttention(_BlockSparse):
    """Causal grouped-query attention, in which each token sees the blocks that it has chosen.

    Under key head n, token t sees the first `sparseBlockCount[n, t]` blocks of `sparseBlockIdx`,
    as far as its own position. Block i is a request's 128 tokens from 128 * i on, whatever the page
    size, and a repeated one counts twice. A row that sees nothing gives 0, and one that no request
    owns is not written. `metadata` comes from GenericBlockSparseAttentionMetadata.
    """

    softmax_scale: float = param(0.0, Float(), "Multiplies the scores. 0 stands for 128 ** -0.5.")

    spaced, work = ("k", "v"), Work(kind="sparse_attention")
    checks = (BAD_LENGTH, *pool.CHECKS, *RECORD.checks, BAD_CHOICE)
    sizes = {**_BlockSparse.sizes, "heads": 16, "key_heads": 2, "block_size": 128}
    modes = {"default": {"softmax_precision": 0}}
    inputs = {
        "q": T("tokens heads width"),
        **dict.fromkeys(("k", "v"), T("blocks block_size key_heads width")),
        **_CHOICES,
        "blockTable": T("batch table_width", "int32"),
        "metadata": METADATA,
    }
    outputs = {"out": T("tokens heads width", roundings=2)}  # The weights are rounded too.
    torch = TorchCall(
        "cann_ops_transformer::generic_block_sparse_attention(Tensor q, Tensor k, Tensor v, "
        f"{_LISTS}, int[] block_shape, *, Tensor? metadata=None, Tensor? attn_mask=None, "
        "Tensor? q_dequant_scale=None, Tensor? k_dequant_scale=None, Tensor? v_dequant_scale=None, "
        f"Tensor? p_quant_scale=None, {_LENGTHS}, Tensor? block_table=None, {_LAYOUTS}, "
        "float softmax_scale=0.0, int mask_mode=1, int quant_mode=0, float dst_type_max=0.0, "
        f"{_PRECISION}, bool return_softmax_lse=False, {_TAIL}, "
        "ScalarType? attention_out_dtype=None) -> (Tensor, Tensor)",
        returns=("out", "softmaxLse"),
    )

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            _only_width(self.prefix, lambda call: call.dim("q", -1)),
            Require("groups", "heads % key_heads == 0", "Give each key head as many query heads."),
            Require("precision", "q.dtype != BF16 or softmax_precision == 0", "Pass 0."),
        ]

    @property
    def _scale(self) -> float:
        return self.softmax_scale or WIDTH**-0.5

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """Any error leaves the whole launch undefined."""
        yield from check_lengths(call, plan["tokens"])
        fields = _fields(lengths_of(call), plan["heads"], call[BLOCKS].shape)
        yield from RECORD.check(call, "metadata", fields)
        yield from Chosen(call, Batch.of(call, plan["tokens"])).check()

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        tokens, key_heads = plan["tokens"], plan["key_heads"]
        chosen = Chosen(call, batch := Batch.of(call, tokens))
        q, rows = call.data("q").reshape(tokens * key_heads, -1, WIDTH), chosen.row * key_heads
        groups, sinks = [np.arange(len(rows))[:, None]], np.full(q.shape[1], -np.inf, np.float32)
        out, _ = attend(q, rows + chosen.head, groups, [chosen.listed], sinks, self._scale)
        out, poison = out.reshape(-1, plan["heads"], WIDTH), row_taint(call, (tokens,), q=(tokens,))
        return {"out": batch.write(out, tokens, poison)}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """For full lists, as far as the table reaches: the host has no lengths."""
        keys = min(plan["top_k"] * BLOCK, plan["table_width"] * plan["block_size"])
        read = min(2 * call[COUNTS].numel * keys * WIDTH, call["k"].nbytes)
        return Cost(4 * keys * call["q"].numel, 2 * (read + call["q"].nbytes))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        choices = self._draw_choices(rng, size, size.key_heads)
        parts = [(size.key_heads * WIDTH, dtype)] * 2
        table, caches = samples.paged_cache(
            rng, choices[KEY_LENGTHS], parts, block_size=size.block_size
        )
        k, v = (each.reshape(*each.shape[:2], -1, WIDTH) for each in caches)
        shape = choices[COUNTS].shape[1], size.heads, WIDTH
        q = samples.draw(rng, shape, dtype, query_spread(self._scale, WIDTH))
        metadata = RECORD.words(_fields(choices, size.heads, choices[BLOCKS].shape))
        return {"q": q, "k": k, "v": v, **choices, "blockTable": table, "metadata": metadata}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        slots = "q", OFFSETS, KEY_LENGTHS, "k", "v", "blockTable", BLOCKS, COUNTS
        return block_sparse_attention(*(inputs[x] for x in slots), scale=self._scale)[:1]
