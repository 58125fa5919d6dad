"""RingMLA's slots, and its rules in the order in which the device applies them."""

from collections.abc import Iterator

import numpy as np

from sim_npu.gate import HALF, Call, Rule, Signature, Slot, Stage, host_data, ranks, require, shapes
from sim_npu.gate.rules import DIM, RT_FAIL
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.tensor import DType

WIDTH, ROPE_WIDTH = 128, 64
MASK_WIDTH = 512
MAX_HEADS = 128

_TABLE = tuple({**half, "length": dtype} for half in HALF for dtype in (DType.INT32, DType.UINT32))


def lengths(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's queries and keys. One row serves as both, and a third is ignored."""
    values, batch = call.host("seqLen").astype(np.int64), call.dim("seqLen", -1)
    queries, keys = values[:batch], values[batch : 2 * batch]
    return queries, keys if len(keys) == batch else queries


def signature(p: RingParams) -> Signature:
    inputs = [
        Slot("query", "[tokens, heads, 128]"),
        Slot("queryRope", "[tokens, heads, 64]"),
        Slot("key", "[keys, kv heads, 128]"),
        Slot("keyRope", "[keys, kv heads, 64]"),
        Slot("value", "[keys, kv heads, 128]"),
        Slot("mask", "[512, 512] or [batch, 512, 512]" if p.masked else "any shape; not read"),
        Slot("seqLen", "[batch], or [2, batch] with query lengths first", "length", host=True),
    ]
    if p.merges:
        inputs += [
            Slot("prevOut", "[tokens, heads, 128]"),
            Slot("prevLse", "[heads, tokens]", DType.FLOAT),
        ]
    outputs = (
        Slot("output", "[tokens, heads, 128]", may_alias=("prevOut",) * p.merges),
        Slot("softmaxLse", "[heads, tokens]", DType.FLOAT, may_alias=("prevLse",) * p.merges),
    )
    rules = (*_descriptor_rules(p), *_host_rules(p), *_planning_rules(p))
    return Signature(p.name, tuple(inputs), outputs, rules, _TABLE)


def _descriptor_rules(p: RingParams) -> Iterator[Rule]:
    fix = "Pack the sequences back to back as [tokens, heads, width]."
    yield ranks("ring.ranks", fix, query=3, queryRope=3, key=3, keyRope=3, value=3)
    if p.masked:
        yield ranks("ring.mask-rank", "Pass serving.prefill_mask(dtype).", mask=(2, 3))
    fix = "Pass one length a sequence, or query lengths stacked on key lengths."
    yield ranks("ring.lengths-rank", fix, seqLen=(1, 2))
    previous = "Pass the two outputs of the launch for the chunk before."
    if p.merges:
        yield ranks("ring.previous-ranks", previous, prevOut=3, prevLse=2)
    fix = "Split each head into 128 plain and 64 rotary columns."
    yield shapes("ring.query-shape", fix, query="T H 128", queryRope="T H 64")
    fix = "Expand the latent, and repeat the rotary key, for every key head."
    yield shapes("ring.key-shape", fix, key="N G 128", keyRope="N G 64")
    yield shapes("ring.value-shape", "Give it the heads of key.", value="* G 128")
    yield require(
        "ring.mask-batch",
        "one slice a sequence, if it has rank 3",
        lambda call: (
            call["mask"].rank == 3
            and call.dim("mask", 0) != call.dim("seqLen", -1)
            and f"{call.dim('mask', 0)} for {call.dim('seqLen', -1)} sequences"
        ),
        "Pass one matrix, which all sequences share.",
        status=DIM,
        slot="mask",
    )
    if p.merges:
        yield shapes("ring.previous-shapes", previous, prevOut="T H 128", prevLse="H T")
    fix = "Allocate them from the descriptors that infer_shape returns."
    yield shapes("ring.output-shapes", fix, stage=Stage.SETUP, output="T H 128", softmaxLse="H T")


def _first(call: Call, wrong: np.ndarray) -> str | None:
    """Describes the first sequence that is `wrong`."""
    if not wrong.any():
        return None
    b, (queries, keys) = wrong.argmax(), lengths(call)
    return f"{queries[b]} queries and {keys[b]} keys in sequence {b}"


def _longest(call: Call) -> tuple[int, int]:
    queries, keys = lengths(call)
    return int(queries.max()), int(keys.max())


def _mask_for_lengths(call: Call) -> str:
    queries, keys = _longest(call)
    return f"{list(call['mask'].shape)} for up to {queries} queries and {keys} keys"


def _host_rules(p: RingParams) -> Iterator[Rule]:
    yield host_data("ring.host-lengths", "seqLen")
    if not p.masked:
        return

    def unusable(call: Call) -> str | None:
        negative = _first(call, np.minimum(*lengths(call)) < 0)
        return negative or (None if all(_longest(call)) else "a row of zeros")

    def short(call: Call) -> str | None:
        queries, keys = lengths(call)
        return _first(call, (keys != 0) & (keys < queries))

    def small(call: Call) -> str | None:
        (rows, columns), (queries, keys) = call["mask"].shape[-2:], _longest(call)
        whole = rows >= queries and columns >= keys
        folded = columns in (128, MASK_WIDTH) and rows >= 128
        return None if whole or folded else _mask_for_lengths(call)

    for name, slot, text, got, fix in (
        (
            "ring.masked-lengths",
            "seqLen",
            "no negative length, some queries and some keys",
            unusable,
            "Skip the launch for an empty batch.",
        ),
        (
            "ring.masked-keys",
            "seqLen",
            "in each sequence no keys, or at least as many as queries",
            short,
            'Attend to earlier chunks with mask_type="no_mask".',
        ),
        (
            "ring.mask-size",
            "mask",
            "a matrix that covers the longest lengths, or has 128 or 512 columns and 128 rows "
            "or more",
            small,
            "Pass serving.prefill_mask(dtype).",
        ),
    ):
        yield require(name, text, got, fix, status=RT_FAIL, stage=Stage.HOST, slot=slot)


def _planning_rules(p: RingParams) -> Iterator[Rule]:
    yield require(
        "ring.max-heads",
        f"headNum <= {MAX_HEADS}",
        lambda _: p.head_num > MAX_HEADS and f"{p.head_num}",
        "Split the heads over several launches.",
        stage=Stage.PLAN,
    )
    if p.masked:
        yield require(
            "ring.mask-columns",
            f"{MASK_WIDTH} columns, or no fewer than the longest length",
            lambda call: (
                MASK_WIDTH != call.dim("mask", -1) < max(_longest(call)) and _mask_for_lengths(call)
            ),
            "Pass serving.prefill_mask(dtype).",
            stage=Stage.PLAN,
            slot="mask",
        )

    def idle(call: Call) -> str | None:
        least = np.minimum(*lengths(call))
        return _first(call, least < 0) or (None if least.any() else "no such sequence")

    text = "no negative length, and a sequence with both queries and keys"
    fix = "Skip the launch for an empty batch."
    yield require("ring.work", text, idle, fix, stage=Stage.PLAN, slot="seqLen")
