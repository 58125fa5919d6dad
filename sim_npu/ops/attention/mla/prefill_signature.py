"""The slots and rules of prefill."""

from collections.abc import Iterator

import numpy as np

from sim_npu.gate import (
    Call,
    Rule,
    Signature,
    Slot,
    Stage,
    host_data,
    ranks,
    require,
    shaped,
    shapes,
)
from sim_npu.gate.rules import DIM, RANK, RT_FAIL
from sim_npu.ops.attention.mla.params import MAX_BATCH, MaskType, MlaParams, Mode
from sim_npu.tensor import DType

WIDTH, ROPE_WIDTH = 128, 64
FREE_MASK = 512


def signature(p: MlaParams) -> Signature:
    has_status = Mode.of(p).has_status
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
    if has_status:
        inputs.append(Slot("maskUseStatus", "any; never read", None, host=True))
    rules = (*_shape_rules(p), *_host_rules(p), *_planning_rules(p))
    outputs = (Slot("attenOut", "as query", rows_from=("query", "queryRope")),)
    return Signature(p.name, tuple(inputs), outputs, rules, checked=not has_status)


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
    yield require(
        "mla.batch-limit",
        f"at most {MAX_BATCH} sequences",
        lambda call: call.dim("qSeqLen", 0) > MAX_BATCH and f"{call.dim('qSeqLen', 0)}",
        "Split the batch.",
        status=DIM,
        slot="qSeqLen",
    )
    yield shapes("mla.prefill-lengths", "Give one length a sequence.", qSeqLen="B", kvSeqLen="B")
    yield shapes(
        "mla.prefill-query-shape",
        "Prefill is not absorbed: pass 128 plain and, separately, 64 rotary values a head.",
        query=f"T {heads} {WIDTH} | T {heads * WIDTH}",
        queryRope=f"T {heads} {ROPE_WIDTH} | T {heads * ROPE_WIDTH}",
    )
    batched = f"B * {kv_heads * WIDTH}"
    yield shapes(
        "mla.prefill-key-shape",
        "Pass kvHeadNum heads of 128 values; the causal mask takes only the batched form.",
        key=batched if p.mask_type == MaskType.CAUSAL_MASK else f"* {kv_heads} {WIDTH} | {batched}",
    )
    yield shaped(
        "mla.prefill-key-rope-shape",
        "keyRope",
        "key's shape with the last dim halved",
        lambda call: (*call["key"].shape[:2], call.dim("key", 2) // 2),
        "Repeat the rotary key for every head; it is not broadcast.",
    )
    yield shaped(
        "mla.prefill-value-shape",
        "value",
        "key's shape",
        lambda call: call["key"].shape,
        "Lay keys and values out alike.",
    )
    if free:
        fix = "The same mask serves any length."
        yield shapes("mla.prefill-mask-shape", fix, mask=f"{FREE_MASK} {FREE_MASK} | * * *")
    yield _same_rank("mla.prefill-output-rank", "attenOut", Stage.SETUP)
    yield shaped(
        "mla.prefill-output-shape",
        "attenOut",
        "query's shape",
        lambda call: call["query"].shape,
        "Allocate it from the descriptor that infer_shape returns.",
        stage=Stage.SETUP,
    )


def _same_rank(name: str, slot: str, stage: Stage) -> Rule:
    return require(
        name,
        "query's rank",
        lambda call: (
            call[slot].compare_shape(call["query"]) == RANK
            and f"{list(call[slot].shape)} beside {list(call['query'].shape)}"
        ),
        "Merge the heads into the last axis in both, or in neither.",
        status=RANK,
        stage=stage,
        slot=slot,
    )


def _first(call: Call, wrong: np.ndarray) -> str | None:
    """Describes the first sequence that is `wrong`."""
    if not wrong.any():
        return None
    b = wrong.argmax()
    return f"{call.host('qSeqLen')[b]} queries and {call.host('kvSeqLen')[b]} keys in sequence {b}"


def _host_rules(p: MlaParams) -> Iterator[Rule]:
    yield host_data("mla.host-lengths", "kvSeqLen")
    yield host_data("mla.host-query-lengths", "qSeqLen")
    if p.mask_type != MaskType.CAUSAL_MASK:
        yield require(
            "mla.prefill-equal-lengths",
            "as many keys as queries unless the mask is causal",
            lambda call: _first(call, call.host("qSeqLen") != call.host("kvSeqLen")),
            'For a cached prefix, set mask_type="causal_mask".',
            stage=Stage.HOST,
        )

    def mixed(call: Call) -> str | None:
        dtypes = [call[slot].dtype for slot in ("query", "key", "value")]
        fine = dtypes[0] in (DType.FLOAT16, DType.BF16) and len(set(dtypes)) == 1
        return None if fine else ", ".join(map(str, dtypes))

    text, fix = "query, key and value all float16 or all bf16", "Cast them."
    yield require("mla.prefill-dtypes", text, mixed, fix, status=RT_FAIL, stage=Stage.HOST)
    if p.mask_type not in (MaskType.MASK_FREE, MaskType.SWA_NORM):
        return

    def unusable(call: Call) -> str | None:
        keys = call.host("kvSeqLen")
        return _first(call, keys < 0) or (None if keys.any() else "only zeros")

    text, fix = "no negative length, and one above 0", "Skip the launch for an empty batch."
    yield require(
        "mla.prefill-masked-lengths", text, unusable, fix, status=RT_FAIL, stage=Stage.HOST
    )
    fix = "All sequences share one matrix."
    yield ranks("mla.prefill-mask-matrix", fix, status=RT_FAIL, stage=Stage.HOST, mask=2)
    if p.mask_type == MaskType.SWA_NORM:
        yield require(
            "mla.window-mask-size",
            "at least as many rows and columns as the longest sequence",
            lambda call: (
                min(call["mask"].shape) < call.host("kvSeqLen").max()
                and f"{list(call['mask'].shape)} for {call.host('kvSeqLen').max()} tokens"
            ),
            "Enlarge the mask.",
            status=RT_FAIL,
            stage=Stage.HOST,
            slot="mask",
        )


def _planning_rules(p: MlaParams) -> Iterator[Rule]:
    windowed = p.mask_type == MaskType.SWA_NORM
    if p.mask_type == MaskType.CAUSAL_MASK:
        yield require(
            "mla.prefill-head-groups",
            "a kvHeadNum that divides headNum",
            lambda _: p.head_num % p.kv_head_num != 0 and f"{p.kv_head_num} and {p.head_num}",
            "Give every key head the same number of query heads.",
            stage=Stage.PLAN,
        )
    if windowed:
        yield require(
            "mla.window-mask-shape",
            "no more rows than columns",
            lambda call: (
                call.host("qSeqLen").max() > 1
                and call.dim("mask", 0) > call.dim("mask", 1)
                and f"{list(call['mask'].shape)}"
            ),
            "Pass a square mask.",
            stage=Stage.PLAN,
            slot="mask",
        )
    yield require(
        "mla.window-and-mask",
        "a windowSize that is positive as int32 exactly when the mask is a sliding window",
        lambda _: (
            (0 < p.window_size < 2**31) != windowed
            and f"{p.window_size} with maskType {p.mask_type}"
        ),
        'Set both window_size and mask_type="swa_norm", or neither.',
        stage=Stage.PLAN,
    )

    def idle(call: Call) -> str | None:
        least = np.minimum(call.host("qSeqLen"), call.host("kvSeqLen"))
        return _first(call, least < 0) or (None if least.any() else "no such sequence")

    text = "no negative length, and a sequence with both queries and keys"
    fix = "Skip the launch for an empty batch."
    yield require("mla.prefill-work", text, idle, fix, stage=Stage.PLAN)
