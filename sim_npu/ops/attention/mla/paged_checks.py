"""What the paged modes accept and then get wrong, or do otherwise than the caller meant."""

import itertools
from collections.abc import Iterator

import numpy as np

from sim_npu.errors import Check, Hazard, UnsupportedError
from sim_npu.gate import Call
from sim_npu.ops.attention.mla.masks import HIDES, PagedMask, paged_mask
from sim_npu.ops.attention.mla.paged import Plan
from sim_npu.ops.attention.mla.params import MaskType, MlaParams
from sim_npu.ops.attention.sequences import SURPLUS_ROWS, TOKEN_OVERRUN, check_each, check_tokens
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, check_caches
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table
from sim_npu.ops.define.poison import POISONED_INDEX, more, taint

_MOST_TABLE_QUERIES = 16

MISREAD_LENGTHS = Check(
    "mla.misread-query-lengths",
    "error",
    "With a causal mask type, setup takes the host bytes of input 7 for the query lengths.",
    'Use mask_type="spec" or "mask_free" with a causal mask.',
)
NEGATIVE_LENGTH = Check(
    "mla.negative-length", "error", "A length is negative.", "Pad a batch with lengths of 0."
)
NO_QUERIES = Check(
    "mla.no-queries", "error", "Every query length is 0.", "Skip the launch for an empty batch."
)
SHORT_CONTEXT = Check(
    "mla.short-context",
    "error",
    "A causal sequence has fewer keys than queries.",
    "A context length includes the new tokens.",
)
STATUS_VALUE = Check(
    "mla.status-value",
    "error",
    "A maskUseStatus value is neither 0 nor 1.",
    "Use 1 for a causal sequence and 0 for one that sees every key.",
)
RAGGED_QUERIES = Check(
    "mla.ragged-queries",
    "error",
    "Query lengths differ with 128 heads or INT8, where the device mixes them up.",
    "The device reorders sequences but not their query counts; pad them to one count.",
)
DESCALE_OVERREAD = Check(
    "mla.descale-overread", "error", "A descale has too few values.", "Give one descale a head."
)
DESCALE_SURPLUS = Check(
    "mla.descale-surplus", "warning", "A descale has too many values.", "Give one descale a head."
)
MASK_OVERREAD = Check(
    "mla.mask-overread",
    "error",
    "The mask is smaller than what the kernel reads.",
    "A spec mask is [T, max contextLens]; a mask-free one is [max(128, 125 + 2q), 128].",
)
MASK_ROW_LENGTH = Check(
    "mla.mask-row-length",
    "warning",
    "The mask's rows are not as long as the kernel takes them to be, so it is misread.",
    "The kernel reads the mask as flat memory; cut it to exactly that width.",
)
ALL_HIDDEN = Check(
    "mla.all-hidden",
    "error",
    "A mask hides every key of a query with -inf.",
    "Leave each query at least one key, or hide with -10000.",
)
IGNORED_MASK = Check(
    "mla.ignored-mask",
    "warning",
    "With 128 heads or INT8 the mask is never read, and it is not the causal one.",
    "With 128 heads or an INT8 cache the device never reads the mask and is causal by itself.",
)
IGNORED_STATUS = Check(
    "mla.ignored-status",
    "warning",
    "Below 128 heads and without INT8, maskUseStatus is ignored, and it asks for another result.",
    "Only 128 heads or an INT8 cache honour it; put the difference into the mask instead.",
)
CHECKS = (
    *(MISREAD_LENGTHS, NEGATIVE_LENGTH, NO_QUERIES, TOKEN_OVERRUN, SURPLUS_ROWS, TABLE_WIDTH),
    *(BLOCK_ID, SHORT_CONTEXT, STATUS_VALUE, RAGGED_QUERIES, DESCALE_OVERREAD),
    *(DESCALE_SURPLUS, MASK_OVERREAD, MASK_ROW_LENGTH, ALL_HIDDEN, IGNORED_MASK, IGNORED_STATUS),
    *(POISONED_INDEX, UNWRITTEN_SLOT, WRONG_LAYOUT),
)


def sanitize(p: MlaParams, call: Call, plan: Plan) -> Iterator[Hazard]:
    if p.mask_type == MaskType.CAUSAL_MASK:
        slot = call.signature.inputs[7].name
        yield MISREAD_LENGTHS.found(call, f"{call.label(slot)}: is read as the query lengths")
    if plan.mode.spec:
        yield from _query_counts(call, plan)
    yield from check_tokens(call, "query", plan.queries)
    if not plan.per_token and (most := max(plan.queries.tolist())) > _MOST_TABLE_QUERIES:
        raise UnsupportedError(
            f"{call.signature.name} {call.label('qSeqlen')}: sequence {plan.queries.argmax()} has "
            f"{most} queries. How the device splits more than {_MOST_TABLE_QUERIES} between its "
            "cores, below 128 heads, is not modelled. Use prefill for them."
        )
    if plan.mode.int8:
        yield from _descales(p, call)
    attended = plan.keys * (plan.queries > 0) if plan.mode.spec else plan.keys.copy()
    table = call.array("blockTables")
    for hazard in itertools.chain(
        _sequences(call, plan, table, attended),
        check_caches(call, ("kvCache", "kvCacheRope"), table, attended, nz=plan.mode.nz),
    ):
        attended[list(hazard.spoils or ())] = 0  # Later checks leave a spoiled sequence alone.
        yield hazard
    if plan.mode.spec:
        yield from _masking(p, call, plan, np.flatnonzero(attended).tolist())


def _query_counts(call: Call, plan: Plan) -> Iterator[Hazard]:
    counts, label = plan.queries, call.label("qSeqlen")
    if (negative := np.flatnonzero(counts < 0)).size:
        b = negative[0]
        yield NEGATIVE_LENGTH.found(call, f"{label}: sequence {b} has length {counts[b]}")
    if not counts.any():
        yield NO_QUERIES.found(call, f"{label}: every sequence has length 0")
    if plan.per_token and (other := np.flatnonzero(counts != counts[0])).size:
        b = other[0]
        problem = f"{label}: sequence {b} has {counts[b]} queries and sequence 0 has {counts[0]}"
        yield RAGGED_QUERIES.found(call, problem)


def _descales(p: MlaParams, call: Call) -> Iterator[Hazard]:
    for slot in ("qkDescale", "pvDescale"):
        if (count := call[slot].numel) != p.head_num:
            check = DESCALE_OVERREAD if count < p.head_num else DESCALE_SURPLUS
            yield check.found(call, f"{call.label(slot)}: has {count} for {p.head_num} heads")


def _sequences(call: Call, plan: Plan, table: np.ndarray, attended: np.ndarray) -> Iterator[Hazard]:
    keys, counts, status = plan.keys, plan.queries, plan.status
    yield from check_each(
        NEGATIVE_LENGTH, call, "contextLens", keys < 0, lambda b: f"has {keys[b]}"
    )
    cache = call["kvCache"].shape
    block_size = cache[2 if plan.mode.nz else 1]
    yield from check_table(call, "blockTables", table, attended, cache[0], block_size)
    if plan.per_token and plan.mode.spec:
        short = plan.causal & (keys >= 0) & (keys < counts) & (counts > 1)
        yield from check_each(
            SHORT_CONTEXT,
            call,
            "contextLens",
            short,
            lambda b: f"has {keys[b]} keys for {counts[b]} queries",
        )
        wrong = (status != 0) & (status != 1)
        yield from check_each(
            STATUS_VALUE, call, "maskUseStatus", wrong, lambda b: f"has {status[b]}"
        )


def _masking(p: MlaParams, call: Call, plan: Plan, live: list[int]) -> Iterator[Hazard]:
    mask = None
    # A mask that the kernel never reads may be anything, so look at it only if that is safe.
    buffer = call.tensors["mask"].buffer if "mask" in call else None
    whole = buffer is not None and buffer.nbytes >= call["mask"].nbytes
    if whole and call["mask"].dtype == call["queryRope"].dtype:
        mask = paged_mask(p.mask_type, call, plan.keys, plan.queries, live)
        yield from (_mask_reads if plan.reads_mask else _ignored_mask)(call, plan, mask, live)
    if plan.reads_mask and plan.status.size:
        yield from _ignored_status(call, plan, mask, live)


def _mask_reads(call: Call, plan: Plan, mask: PagedMask, live: list[int]) -> Iterator[Hazard]:
    label, shape = call.label("mask"), call["mask"].shape
    if beyond := mask.beyond:
        b = beyond[0]
        problem = (
            f"{label}: sequence {b}, with {plan.keys[b]} keys and {plan.queries[b]} queries, reads "
            f"up to position {mask.reach(b) - 1} of {list(shape)}{more(len(beyond))}"
        )
        yield MASK_OVERREAD.found(call, problem, beyond)
    width = shape[-1]
    if len(shape) > 1 and width != mask.row_length and any(mask.reach(b) > width for b in live):
        problem = f"{label}: has rows of {width}, but the kernel takes rows of {mask.row_length}"
        yield MASK_ROW_LENGTH.found(call, problem)
    blind = {
        b: np.isneginf(values).all(axis=1)
        for b in filter(mask.may_blind, live)
        if (values := mask.bias(b).values).shape[1] == plan.keys[b]
    }
    if sequences := [b for b, queries in blind.items() if queries.any()]:
        b = sequences[0]
        problem = f"{label}: sequence {b}, query {blind[b].argmax()} has -inf for every key"
        yield ALL_HIDDEN.found(call, problem + more(len(sequences)), sequences)


def _ignored_mask(call: Call, plan: Plan, mask: PagedMask, live: list[int]) -> Iterator[Hazard]:
    """An all-zero mask is a placeholder, and a status of 0 disowns the mask: neither is lost."""
    if call.dim("mask", -1) != mask.row_length and call["mask"].rank > 1:
        return  # What the caller meant by such a mask is not known.
    if taint(call, "mask", rows=1):
        return  # Memory that was never written is a placeholder too.
    for b in filter(mask.may_be_acausal, live):
        if not mask.is_biased(b) or (b < plan.status.size and plan.status[b] == 0):
            continue
        (start, values), keys, count = mask.bias(b), plan.keys[b], plan.queries[b]
        first = max(min(start, keys - count), 0)
        meant = np.zeros((count, keys - first), np.float32)
        meant[:, start - first : start - first + values.shape[1]] = values
        future = np.arange(first, keys) > keys - count + np.arange(count)[:, None]
        if (lost := np.argwhere(np.where(future, ~(meant <= HIDES), meant != 0))).size:
            i, j = lost[0]
            yield IGNORED_MASK.found(
                call,
                f"{call.label('mask')}: sequence {b}, query {i} has {meant[i, j]:g} for the key at "
                f"position {first + j}, which is {'hidden' if future[i, j] else 'seen'} regardless",
            )
            return


def _ignored_status(
    call: Call, plan: Plan, mask: PagedMask | None, live: list[int]
) -> Iterator[Hazard]:
    """All ones ask for nothing; otherwise each status should agree with its sequence's mask."""
    if plan.status.all():
        return
    for b in live:
        if b >= plan.status.size:
            break
        status, masked = plan.status[b], mask is not None and mask.is_biased(b)
        if masked if status == 0 else not masked and plan.queries[b] > 1:
            effect = "its mask is applied" if status == 0 else "nothing masks it"
            problem = f"sequence {b} has status {status}, but {effect}"
            yield IGNORED_STATUS.found(call, f"{call.label('maskUseStatus')}: {problem}")
            return
