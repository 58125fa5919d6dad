"""Prefill: the device's tiling and masks, translated into arguments for the dense kernel."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention.dense import attend_dense
from sim_npu.ops.attention.dense_masks import (
    MASK_CONVENTION,
    TILE,
    check_convention,
    folded_bias,
    mask_bias,
)
from sim_npu.ops.attention.mla.paged_checks import SHORT_CONTEXT
from sim_npu.ops.attention.mla.params import MaskType, MlaParams
from sim_npu.ops.attention.mla.prefill_signature import ROPE_WIDTH, WIDTH
from sim_npu.ops.attention.overflow import Scores, overflow_check
from sim_npu.ops.attention.sequences import KEY_OVERRUN, check_key_rows, check_tokens, written_rows
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys, more
from sim_npu.ops.define.protocol import Cost, Write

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


@dataclass(frozen=True)
class Plan:
    """One entry a sequence; no length is negative."""

    queries: np.ndarray
    keys: np.ndarray
    first_key: np.ndarray
    """The row of key 0, with keys viewed as `[rows, kv heads, width]`."""

    @property
    def live(self) -> np.ndarray:
        return (self.queries > 0) & (self.keys > 0)


def plan(call: Call) -> Plan:
    queries, keys = (call.host(slot).astype(np.int64) for slot in ("qSeqLen", "kvSeqLen"))
    padded = call.dim("key", 0) == len(keys) * keys.max()
    first_key = np.arange(len(keys)) * keys.max() if padded else np.cumsum(keys) - keys
    return Plan(queries, keys, first_key)


def _key_rows(p: MlaParams, call: Call) -> int:
    return call["key"].numel // (p.kv_head_num * WIDTH)


def sanitize(p: MlaParams, call: Call, plan: Plan) -> Iterator[Hazard]:
    yield from check_tokens(call, "query", plan.queries)
    ends = (plan.first_key + plan.keys) * plan.live
    yield from check_key_rows(call, "key", _key_rows(p, call), ends)
    slots = ("key", "keyRope", "value")
    yield from check_dense_keys(call, slots, _key_rows(p, call), plan.first_key, ends)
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
        for check, wrong in (
            (SHORT_CONTEXT, prefix < 0),
            (UNALIGNED_PREFIX, (prefix > 0) & (prefix % TILE != 0)),
        ):
            if (sequences := np.flatnonzero(wrong)).size:
                b = sequences[0]
                problem = (
                    f"{call.label('kvSeqLen')}: sequence {b} has {plan.keys[b]} keys for "
                    f"{plan.queries[b]} queries, a prefix of {prefix[b]}{more(sequences.size)}"
                )
                yield check.found(call, problem, sequences)
    else:
        yield from _scores(p, call, plan).check(call, SCORE_OVERFLOW)
    if "mask" in call:
        yield from check_convention(call, "mask")


def _visible(p: MlaParams, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the keys of its sequence that take part: from, and up to."""
    i, keys = ranks_within(plan.queries), np.repeat(plan.keys, plan.queries)
    start, stop = np.zeros_like(i), keys
    if p.mask_type == MaskType.CAUSAL_MASK:
        stop = i + 1 + np.repeat((plan.keys - plan.queries) // TILE * TILE, plan.queries)
    elif p.mask_type != MaskType.UNDEFINED:
        stop = (i // TILE + 1) * TILE
    if p.mask_type == MaskType.SWA_NORM:
        start = np.maximum(i // TILE + -p.window_size // TILE, 0) * TILE
    return start, np.clip(stop, 0, keys)


def _scores(p: MlaParams, call: Call, plan: Plan) -> Scores:
    def parts(slot: str, rows: int, heads: int) -> tuple[np.ndarray, np.ndarray]:
        plain = call.array(slot, (rows, heads, WIDTH))
        return plain, call.array(f"{slot}Rope", (rows, heads, ROPE_WIDTH))

    (start, stop), first = _visible(p, plan), plan.first_key.repeat(plan.queries)
    queries = parts("query", call.dim("query", 0), p.head_num)
    keys = parts("key", _key_rows(p, call), p.kv_head_num)
    return Scores(queries, keys, first + start, first + stop, p.qk_scale)


def compute(p: MlaParams, call: Call, plan: Plan, spoiled: Collection[int]) -> dict[str, Write]:
    i, scores = ranks_within(plan.queries), _scores(p, call, plan)
    owner = np.repeat(np.arange(len(plan.keys)), plan.queries)
    sound = plan.live[owner] & ~np.isin(owner, list(spoiled))
    first = plan.first_key[owner] * sound
    bias = None
    if p.mask_type == MaskType.MASK_FREE:
        bias = folded_bias(call, "mask", i, first)
    if p.mask_type == MaskType.SWA_NORM:
        bias = mask_bias(call.array("mask"), i, first)
    out, _ = attend_dense(
        *scores.queries,
        *scores.keys,
        call.array("value", scores.keys[0].shape),
        start=scores.start * sound,
        stop=scores.stop * sound,
        scale=p.qk_scale,
        bias=bias,
    )
    if p.mask_type != MaskType.CAUSAL_MASK:  # That kernel alone keeps its scores in float32.
        out[scores.overflows()] = np.nan
    tokens = call.dim("query", 0)
    return {"attenOut": written_rows(out, tokens, plan.queries, plan.keys > 0, spoiled)}


def cost(p: MlaParams, call: Call, plan: Plan) -> Cost:
    pairs = 0
    if plan.queries.sum() <= call.dim("query", 0):
        start, stop = _visible(p, plan)
        pairs = int(np.maximum(stop - start, 0).sum())
    moved = ("query", "queryRope", "key", "keyRope", "value", "attenOut")
    flops = 2 * p.head_num * (2 * WIDTH + ROPE_WIDTH) * pairs
    return Cost(flops, sum(call[slot].nbytes for slot in moved))
