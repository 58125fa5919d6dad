"""The slots and rules of prefill."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, host_data, ranks, require, shapes
from sim_npu.gate.rules import INFERRED, RANK, RT_FAIL, shaped
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention import prefill
from sim_npu.ops.attention.mla.params import MaskType, MlaParams, batch_limit
from sim_npu.ops.attention.prefill import FOLD, ROPE_WIDTH, WIDTH, Lengths, first_wrong
from sim_npu.tensor import DType


def lengths(call: Call) -> Lengths:
    return call.host("qSeqLen").astype(np.int64), call.host("kvSeqLen").astype(np.int64)


def signature(p: MlaParams) -> Signature:
    inputs = [
        Slot("query", "[T, H, 128] or [T, H*128]"),
        Slot("queryRope", "[T, H, 64] or [T, H*64]"),
        Slot("key", "[rows, Hk, 128] or [B, any, Hk*128]"),
        Slot("keyRope", "[rows, Hk, 64] or [B, any, Hk*64]"),
        Slot("value", "as key"),
        Slot("qSeqLen", "[B]", DType.INT32, host=True),
        Slot("kvSeqLen", "[B]", DType.INT32, host=True),
    ]
    if p.mask_type == MaskType.MASK_FREE:
        inputs.append(Slot("mask", "[512, 512]"))
    if p.mask_type == MaskType.SWA_NORM:
        inputs.append(Slot("mask", "[R, C], max kvSeqLen <= R <= C"))
    if p.mode.has_status:
        inputs.append(Slot("maskUseStatus", "any; never read", None, host=True))
    rules = (*_shape_rules(p), *_host_rules(p), *_planning_rules(p))
    outputs = (Slot("attenOut", "as query", rows_from=("query", "queryRope")),)
    return Signature(p.name, tuple(inputs), outputs, rules, checked=not p.mode.has_status)


def _shape_rules(p: MlaParams) -> Iterator[Rule]:
    heads, kv_heads, free = p.head_num, p.kv_head_num, p.mask_type == MaskType.MASK_FREE
    yield ranks(
        "mla.prefill-ranks",
        "Tokens come first, packed sequence by sequence.",
        query=(2, 3),
        queryRope=(2, 3),
        key=3,
        keyRope=3,
        value=3,
        qSeqLen=1,
        kvSeqLen=1,
    )
    yield _same_rank("mla.prefill-rope-rank", "queryRope", Stage.DESCRIPTORS)
    if free:
        yield ranks("mla.prefill-mask-rank", "Pass the 512 x 512 triangle.", mask=(2, 3))
    yield batch_limit("qSeqLen")
    yield shapes("mla.prefill-lengths", "Give one length a sequence.", qSeqLen="B", kvSeqLen="B")
    fix = "Prefill is not absorbed: pass 128 plain and, separately, 64 rotary values a head."
    plain, rotary = (f"T {heads} {width} | T {heads * width}" for width in (WIDTH, ROPE_WIDTH))
    yield shapes("mla.prefill-query-shape", fix, query=plain, queryRope=rotary)
    fix = "Pass kvHeadNum heads of 128 values; the causal mask takes only the batched form."
    packed = f"* {kv_heads} {WIDTH} | " * (p.mask_type != MaskType.CAUSAL_MASK)
    yield shapes("mla.prefill-key-shape", fix, key=f"{packed}B * {kv_heads * WIDTH}")
    yield shaped(
        "mla.prefill-key-rope-shape",
        "keyRope",
        "key's shape with the last dim halved",
        lambda call: (*call["key"].shape[:2], call.dim("key", 2) // 2),
        "Repeat the rotary key for every head; it is not broadcast.",
    )
    yield _like("mla.prefill-value-shape", "value", "key", "Lay keys and values out alike.")
    if free:
        fix = "The same mask serves any length."
        yield shapes("mla.prefill-mask-shape", fix, mask=f"{FOLD} {FOLD} | * * *")
    yield _same_rank("mla.prefill-output-rank", "attenOut", Stage.SETUP)
    yield _like("mla.prefill-output-shape", "attenOut", "query", INFERRED, Stage.SETUP)


def _like(name: str, slot: str, other: str, fix: str, stage: Stage = Stage.DESCRIPTORS) -> Rule:
    return shaped(name, slot, f"{other}'s shape", lambda call: call[other].shape, fix, stage=stage)


def _same_rank(name: str, slot: str, stage: Stage) -> Rule:
    def got(call: Call) -> Problem:
        own, query = call[slot], call["query"]
        return own.compare_shape(query) == RANK and f"{list(own.shape)} beside {list(query.shape)}"

    fix = "Merge the heads into the last axis in both, or in neither."
    return require(name, "query's rank", got, fix, status=RANK, stage=stage, slot=slot)


def _host_rules(p: MlaParams) -> Iterator[Rule]:
    def unequal(call: Call) -> Problem:
        return first_wrong(lengths(call), np.not_equal(*lengths(call)))

    def mixed(call: Call) -> Problem:
        dtypes = [call[slot].dtype for slot in ("query", "key", "value")]
        fine = dtypes[0] in (DType.FLOAT16, DType.BF16) and len(set(dtypes)) == 1
        return not fine and ", ".join(map(str, dtypes))

    def unusable(call: Call) -> Problem:
        keys = call.host("kvSeqLen")
        return first_wrong(lengths(call), keys < 0) or (not keys.any() and "only zeros")

    def small(call: Call) -> Problem:
        shape, longest = call["mask"].shape, call.host("kvSeqLen").max()
        return min(shape) < longest and f"{list(shape)} for {longest} tokens"

    rule = partial(require, status=RT_FAIL, stage=Stage.HOST)
    yield host_data("mla.host-lengths", "kvSeqLen")
    yield host_data("mla.host-query-lengths", "qSeqLen")
    if p.mask_type != MaskType.CAUSAL_MASK:
        text = "as many keys as queries unless the mask is causal"
        fix = 'For a cached prefix, set mask_type="causal_mask".'
        yield require("mla.prefill-equal-lengths", text, unequal, fix, stage=Stage.HOST)
    text = "query, key and value all float16 or all bf16"
    yield rule("mla.prefill-dtypes", text, mixed, "Cast them.")
    if p.mask_type in (MaskType.MASK_FREE, MaskType.SWA_NORM):
        text = "no negative length, and one above 0"
        yield rule("mla.prefill-masked-lengths", text, unusable, prefill.SKIP_EMPTY)
        fix = "All sequences share one matrix."
        yield ranks("mla.prefill-mask-matrix", fix, status=RT_FAIL, stage=Stage.HOST, mask=2)
    if p.mask_type == MaskType.SWA_NORM:
        text = "at least as many rows and columns as the longest sequence"
        yield rule("mla.window-mask-size", text, small, "Enlarge the mask.", slot="mask")


def _planning_rules(p: MlaParams) -> Iterator[Rule]:
    def tall(call: Call) -> Problem:
        rows, columns = call["mask"].shape
        return call.host("qSeqLen").max() > 1 and rows > columns and f"{[rows, columns]}"

    rule, windowed = partial(require, stage=Stage.PLAN), p.mask_type == MaskType.SWA_NORM
    if p.mask_type == MaskType.CAUSAL_MASK:
        text, got = "a kvHeadNum that divides headNum", f"{p.kv_head_num} and {p.head_num}"
        fix = "Give every key head the same number of query heads."
        yield rule(
            "mla.prefill-head-groups", text, lambda _: p.head_num % p.kv_head_num != 0 and got, fix
        )
    if windowed:
        text, fix = "no more rows than columns", "Pass a square mask."
        yield rule("mla.window-mask-shape", text, tall, fix, slot="mask")
    text = "a windowSize that is positive as int32 exactly when the mask is a sliding window"
    fix = 'Set both window_size and mask_type="swa_norm", or neither.'
    apart = (0 < p.window_size < 2**31) != windowed
    window = f"{p.window_size} with maskType {p.mask_type}"
    yield rule("mla.window-and-mask", text, lambda _: apart and window, fix)
    yield prefill.work_rule("mla.prefill-work", lengths)
