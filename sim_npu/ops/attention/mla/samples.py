"""Valid inputs for every mode, with a peaked softmax, shuffled pages and NaN in unused rows."""

from collections.abc import Sequence

import numpy as np

from sim_npu.ops import masks
from sim_npu.ops.attention.mla.params import BLOCK_SIZE, MaskType, MlaParams
from sim_npu.ops.attention.prefill import draw_operands
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.samples import (
    edge_positions,
    emphasise,
    emphasise_edges,
    lengths_array,
    normal,
    paged_cache,
)
from sim_npu.tensor import cache_to_nz

_INT8_RMS = 73.6


def paged(
    p: MlaParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Sequence[int] = (300, 129, 17),
    q_lengths: int | Sequence[int] | None = None,
    blocks: int | None = None,
    table_width: int | None = None,
    shared_blocks: int = 0,
    block_size: int = BLOCK_SIZE,
    latent: int = 512,
    rope: int = 64,
) -> dict[str, np.ndarray]:
    mode, heads = p.mode, p.head_num
    keys = lengths_array(lengths, "lengths")
    if q_lengths is None:
        q_lengths = int(np.clip(keys.min(), 1, 2)) if mode.spec else 1
    queries = lengths_array(q_lengths, "q_lengths", len(keys))
    if not mode.spec and (queries != 1).any():
        raise ValueError('q_lengths other than 1 need calc_type "spec" or "spec_and_ring".')
    tokens, spread = int(queries.sum()), query_spread(p.qk_scale, latent + rope)
    table, (kv, kv_rope) = paged_cache(
        rng,
        keys,
        [(latent, np.dtype(np.int8) if mode.int8 else dtype), (rope, dtype)],
        block_size=block_size,
        blocks=blocks,
        table_width=table_width,
        shared_blocks=shared_blocks,
    )
    shape = (tokens, heads, latent)
    query = (
        rng.integers(-127, 128, shape, np.int8) if mode.int8 else normal(rng, shape, dtype, spread)
    )
    inputs = {
        "query": query,
        "queryRope": normal(rng, (tokens, heads, rope), dtype, spread),
        "kvCache": cache_to_nz(kv) if mode.nz else kv,
        "kvCacheRope": cache_to_nz(kv_rope) if mode.nz else kv_rope,
        "blockTables": table,
        "contextLens": keys,
    }
    owner = np.repeat(np.arange(len(keys)), queries)
    seen, exact = keys[owner] - (queries[owner] - 1 - ranks_within(queries)), slice(mode.int8, None)
    parts = [inputs["query"], inputs["queryRope"]][exact], [kv, kv_rope][exact]
    emphasise_edges(*parts, table[owner], seen, p.qk_scale)
    if p.mask_type == MaskType.SPEC:
        inputs["mask"] = masks.spec_mask(keys, queries, dtype)
    if p.mask_type == MaskType.MASK_FREE:
        inputs["mask"] = masks.mask_free_mask(queries, dtype)
    if mode.spec:
        inputs["qSeqlen"] = queries
    if mode.int8:
        qk, pv = rng.uniform(0.7, 1.3, (2, heads)).astype(np.float32)
        inputs["qkDescale"] = qk * np.float32(spread / _INT8_RMS**2)
        inputs["pvDescale"] = pv / np.float32(256)
    if mode.has_status:
        inputs["maskUseStatus"] = np.ones_like(keys)
        if heads == 128 or mode.int8:  # Elsewhere it is ignored, and zeros would draw a warning.
            inputs["maskUseStatus"][1::2] = 0
    return inputs


def prefill(
    p: MlaParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Sequence[int] = (300, 129, 17),
    q_lengths: int | Sequence[int] | None = None,
) -> dict[str, np.ndarray]:
    keys = lengths_array(lengths, "lengths")
    queries = keys if q_lengths is None else lengths_array(q_lengths, "q_lengths", len(keys))
    batch, longest = len(keys), int(keys.max())
    inputs = draw_operands(rng, dtype, (queries, keys), (p.head_num, p.kv_head_num), p.qk_scale)
    owner, pair = np.repeat(np.arange(batch), queries), ("key", "keyRope")
    seen = np.clip(ranks_within(queries) + 1 + (keys - queries)[owner], 0, keys[owner])
    at = (keys.cumsum() - keys)[owner, None] + edge_positions(seen, p.head_num, BLOCK_SIZE)
    if keys.all():
        heads = np.arange(at.shape[1]) * p.kv_head_num // p.head_num
        chosen = [inputs[name][at, heads] for name in pair]
        emphasise([inputs["query"], inputs["queryRope"]], chosen, seen, p.qk_scale)
    if p.mask_type == MaskType.CAUSAL_MASK:  # It takes only the batched shape, but reads it packed.
        for name in (*pair, "value"):
            rows = inputs[name].reshape(keys.sum(), -1)
            spare = np.full((-len(rows) % batch, rows.shape[1]), np.nan, dtype)
            inputs[name] = np.vstack([rows, spare]).reshape(batch, -1, rows.shape[1])
    inputs |= {"qSeqLen": queries, "kvSeqLen": keys}
    if p.mask_type == MaskType.MASK_FREE:
        inputs["mask"] = masks.prefill_mask(dtype)
    if p.mask_type == MaskType.SWA_NORM:
        inputs["mask"] = masks.window_mask(longest, p.window_size, dtype)
    if p.mode.has_status:
        inputs["maskUseStatus"] = np.ones(batch, np.int32)
    return inputs
