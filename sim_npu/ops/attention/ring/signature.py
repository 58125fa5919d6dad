"""RingMLA's slots, and its rules in the order in which the device applies them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sim_npu.gate import HALF, Call, Rule, Signature, Slot, Stage, host_data, ranks, require, shapes
from sim_npu.gate.rules import DIM, RT_FAIL
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.prefill import FOLD, SKIP_EMPTY, Lengths, first_wrong, work_rule
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.ops.attention.sequences import misfit_slices
from sim_npu.tensor import DType

STANDARD_MASK = "Pass serving.prefill_mask(dtype)."
MAX_HEADS = 128

_TABLE = tuple({**half, "length": dtype} for half in HALF for dtype in (DType.INT32, DType.UINT32))


def lengths(call: Call) -> Lengths:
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
        yield ranks("ring.mask-rank", STANDARD_MASK, mask=(2, 3))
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
    text, fix = (
        "one slice a sequence, if it has rank 3",
        "Pass one matrix, which all sequences share.",
    )
    yield require(
        "ring.mask-batch", text, misfit_slices("seqLen", -1), fix, status=DIM, slot="mask"
    )
    if p.merges:
        yield shapes("ring.previous-shapes", previous, prevOut="T H 128", prevLse="H T")
    fix = "Allocate them from the descriptors that infer_shape returns."
    yield shapes("ring.output-shapes", fix, stage=Stage.SETUP, output="T H 128", softmaxLse="H T")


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

    def unusable(call: Call) -> Problem:
        negative = first_wrong(lengths(call), np.minimum(*lengths(call)) < 0)
        return negative or (not all(_longest(call)) and "a row of zeros")

    def short(call: Call) -> Problem:
        queries, keys = lengths(call)
        return first_wrong(lengths(call), (keys != 0) & (keys < queries))

    def small(call: Call) -> Problem:
        (rows, columns), (queries, keys) = call["mask"].shape[-2:], _longest(call)
        whole = rows >= queries and columns >= keys
        folded = columns in (128, FOLD) and rows >= 128
        return None if whole or folded else _mask_for_lengths(call)

    rule = partial(require, status=RT_FAIL, stage=Stage.HOST)
    text = "no negative length, some queries and some keys"
    yield rule("ring.masked-lengths", text, unusable, SKIP_EMPTY, slot="seqLen")
    text = "in each sequence no keys, or at least as many as queries"
    fix = 'Attend to earlier chunks with mask_type="no_mask".'
    yield rule("ring.masked-keys", text, short, fix, slot="seqLen")
    folded = "has 128 or 512 columns and 128 rows or more"
    text = f"a matrix that covers the longest lengths, or {folded}"
    yield rule("ring.mask-size", text, small, STANDARD_MASK, slot="mask")


def _planning_rules(p: RingParams) -> Iterator[Rule]:
    def narrow(call: Call) -> Problem:
        return FOLD != call.dim("mask", -1) < max(_longest(call)) and _mask_for_lengths(call)

    rule = partial(require, stage=Stage.PLAN)
    text, fix = f"headNum <= {MAX_HEADS}", "Split the heads over several launches."
    yield rule("ring.max-heads", text, lambda _: p.head_num > MAX_HEADS and f"{p.head_num}", fix)
    if p.masked:
        text = f"{FOLD} columns, or no fewer than the longest length"
        yield rule("ring.mask-columns", text, narrow, STANDARD_MASK, slot="mask")
    yield work_rule("ring.work", lengths, "seqLen")
