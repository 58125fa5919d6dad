"""Prefill: where each sequence finds its keys, and what the device then gets wrong."""

from collections.abc import Collection, Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention import sequences
from sim_npu.ops.attention.dense import MASK_CONVENTION, check_convention
from sim_npu.ops.attention.mla.paged_checks import SHORT_CONTEXT
from sim_npu.ops.attention.mla.params import MaskType, MlaParams
from sim_npu.ops.attention.mla.prefill_signature import lengths
from sim_npu.ops.attention.prefill import TILE, WIDTH, Prefill, overflow_check
from sim_npu.ops.attention.sequences import KEY_OVERRUN, check_each
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys
from sim_npu.ops.define.protocol import Write

PADDED_KEYS = Check(
    "mla.padded-keys",
    "warning",
    "Ragged keys have the batched shape, which the device reads as packed and not as padded.",
    "The device reads this shape as packed rows: put the sequences back to back, padding last.",
)
UNALIGNED_PREFIX = Check(
    "mla.unaligned-prefix",
    "warning",
    "A causal sequence's cached prefix is no multiple of 128, and the device rounds it down.",
    "Chunk the prompt at multiples of 128.",
)
SCORE_OVERFLOW = overflow_check("mla.score-overflow")
CHECKS = (KEY_OVERRUN, POISONED_KEY, PADDED_KEYS, UNALIGNED_PREFIX, MASK_CONVENTION, SCORE_OVERFLOW)


def plan(p: MlaParams, call: Call) -> Prefill:
    queries, keys = lengths(call)
    padded = call.dim("key", 0) == len(keys) * keys.max()
    first_key = np.arange(len(keys)) * keys.max() if padded else np.cumsum(keys) - keys
    heads = p.head_num, p.kv_head_num
    return Prefill(queries, keys, first_key, heads, p.qk_scale, p.mask_kind, p.window_size)


def sanitize(p: MlaParams, call: Call, plan: Prefill) -> Iterator[Hazard]:
    yield from sequences.check_tokens(call, "query", plan.queries)
    rows = call["key"].numel // (p.kv_head_num * WIDTH)
    ends = (plan.first_key + plan.keys) * plan.live
    yield from sequences.check_key_rows(call, "key", rows, ends)
    yield from check_dense_keys(call, ("key", "keyRope", "value"), rows, plan.first_key, ends)
    batch, stride, _ = call["key"].shape
    batched = call["key"].shape[1:] != (p.kv_head_num, WIDTH)
    if batched and stride >= plan.keys.max():  # With less room, the rows can only be packed.
        shifted = np.flatnonzero(plan.live & (plan.first_key != np.arange(batch) * stride))
        if shifted.size:
            b = shifted[0]
            problem = f"sequence {b} is read from row {plan.first_key[b]}, not from {b * stride}"
            yield PADDED_KEYS.found(call, f"{call.label('key')}: {problem}")
    if p.mask_type == MaskType.CAUSAL_MASK:
        prefix = (plan.keys - plan.queries) * plan.live

        def lengths_of(b: int) -> str:
            return f"has {plan.keys[b]} keys for {plan.queries[b]} queries, a prefix of {prefix[b]}"

        yield from check_each(SHORT_CONTEXT, call, "kvSeqLen", prefix < 0, lengths_of)
        unaligned = (prefix > 0) & (prefix % TILE != 0)
        yield from check_each(UNALIGNED_PREFIX, call, "kvSeqLen", unaligned, lengths_of)
    yield from plan.check_scores(call, SCORE_OVERFLOW)
    if "mask" in call:
        yield from check_convention(call, "mask")


def compute(p: MlaParams, call: Call, plan: Prefill, spoiled: Collection[int]) -> dict[str, Write]:
    out, _ = plan.attend(call, spoiled)
    return {"attenOut": sequences.written_rows(call, out, plan.queries, plan.keys > 0, spoiled)}
