"""What RingMLA accepts on the device and then gets wrong."""

import math
from collections.abc import Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention import sequences
from sim_npu.ops.attention.arrays import jit_on_card
from sim_npu.ops.attention.dense import MASK_CONVENTION, check_triangle
from sim_npu.ops.attention.prefill import FOLD, Prefill, overflow_check
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.ops.attention.ring.signature import STANDARD_MASK
from sim_npu.ops.attention.sequences import KEY_OVERRUN, SURPLUS_ROWS, TOKEN_OVERRUN
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys, more
from sim_npu.tensor.buffer import Data

HEAD_COUNT = Check(
    "ring.head-count",
    "error",
    "headNum or kvHeadNum is not the tensor's, and the device steps through rows by the parameter.",
    "Set head_num to the query's heads and kv_head_num to the key's.",
)
NONFINITE_SCALE = Check(
    "ring.nonfinite-scale",
    "warning",
    "qkScale is NaN or infinite, which creation lets through.",
    "Pass the softmax scale, such as 192 ** -0.5.",
)
NO_QUERIES = Check(
    "ring.no-queries",
    "error",
    "A sequence has no queries. ATB's planner then reads outside a table.",
    "Leave the sequence and its keys out of the batch.",
)
SURPLUS_KEYS = Check(
    "ring.surplus-keys",
    "warning",
    "The key or the value has rows that no sequence owns.",
    "Make the key lengths add up, or pass seqLen as [2, batch] if they differ from the queries'.",
)
MASK_OVERREAD = Check(
    "ring.mask-overread",
    "error",
    "The device reads the mask in rows of 512 whatever its shape, and runs past its end.",
    STANDARD_MASK,
)
MASK_MISREAD = Check(
    "ring.mask-misread",
    "warning",
    "The mask is not 512 wide, or its slices differ; the device reads one 512 x 512 matrix.",
    STANDARD_MASK,
)
MASK_PATTERN = Check(
    "ring.mask-pattern",
    "warning",
    "The mask is not the causal triangle, which the device assumes when it skips tiles.",
    f'{STANDARD_MASK} To hide nothing, use mask_type="no_mask".',
)
SCORE_OVERFLOW = overflow_check("ring.score-overflow")
CHECKS = (
    *(HEAD_COUNT, NONFINITE_SCALE, TOKEN_OVERRUN, SURPLUS_ROWS, NO_QUERIES),
    *(KEY_OVERRUN, SURPLUS_KEYS, POISONED_KEY),
    *(MASK_OVERREAD, MASK_MISREAD, MASK_CONVENTION, MASK_PATTERN, SCORE_OVERFLOW),
)


def sanitize(p: RingParams, call: Call, plan: Prefill) -> Iterator[Hazard]:
    for slot, name, heads in zip(("query", "key"), ("headNum", "kvHeadNum"), p.heads, strict=True):
        if call.dim(slot, 1) != heads:
            problem = f"has {call.dim(slot, 1)} heads, but {name} means {heads}"
            yield HEAD_COUNT.found(call, f"{call.label(slot)}: {problem}")
    if not math.isfinite(p.qk_scale):
        yield NONFINITE_SCALE.found(call, f"has a qkScale of {p.qk_scale}, so every output is NaN")
    yield from sequences.check_tokens(call, "query", plan.queries)
    if (idle := np.flatnonzero(plan.queries == 0)).size:
        problem = f"sequence {idle[0]} has no queries{more(idle.size)}"
        yield NO_QUERIES.found(call, f"{call.label('seqLen')}: {problem}")
    yield from _check_keys(call, plan)
    if p.masked:
        yield from _check_mask(call, plan)
    yield from plan.check_scores(call, SCORE_OVERFLOW)


def _check_keys(call: Call, plan: Prefill) -> Iterator[Hazard]:
    fewest, most = sorted(("key", "value"), key=lambda slot: call.dim(slot, 0))
    ends, owned = (plan.first_key + plan.keys) * plan.live, plan.keys.sum()
    yield from sequences.check_key_rows(call, fewest, call.dim(fewest, 0), ends)
    if call.dim(most, 0) > owned:
        slot = "key" if call.dim("key", 0) > owned else most
        problem = f"has {call.dim(slot, 0)} rows, but {len(ends)} sequences own {owned}"
        yield SURPLUS_KEYS.found(call, f"{call.label(slot)}: {problem}")
    read = (plan.first_key + plan.reach(plan.queries - 1)) * plan.live
    for slots in (("key", "keyRope"), ("value",)):
        yield from check_dense_keys(call, slots, call.dim(slots[0], 0), plan.first_key, read)


def _check_mask(call: Call, plan: Prefill) -> Iterator[Hazard]:
    """Reports the first thing wrong with the mask, since each one explains those after it."""
    label, desc = call.label("mask"), call["mask"]
    rows = np.minimum(plan.queries, FOLD) * plan.live
    columns = plan.reach(rows - 1)
    needed = ((rows - 1) * FOLD + columns) * plan.live
    if (beyond := np.flatnonzero(needed > desc.numel)).size:
        b = beyond[0]
        problem = (
            f"sequence {b} reads up to element {needed[b] - 1} of the {desc.numel} in "
            f"{list(desc.shape)}{more(beyond.size)}"
        )
        yield MASK_OVERREAD.found(call, f"{label}: {problem}", beyond)
        return
    if desc.shape[-1] != FOLD and rows.max() > 1:
        problem = f"has rows of {desc.shape[-1]}, which are read as rows of {FOLD}"
        yield MASK_MISREAD.found(call, f"{label}: {problem}")
        return
    if desc.rank == 3:
        slices = call.data("mask", dtype=np.uint16)[:, : rows.max()]
        if (other := np.flatnonzero(np.asarray(_differ(slices, rows, columns)))).size:
            problem = f"slice {other[0]} differs from slice 0, which every sequence reads"
            yield MASK_MISREAD.found(call, f"{label}: {problem}")
            return
    yield from check_triangle(call, MASK_PATTERN, FOLD, _reach(plan, rows))


@jit_on_card
def _differ(slices: Data, rows: Data, columns: Data) -> Data:
    """Which slices differ from the first, within their own leading rows and columns."""
    i, j = map(np.arange, slices.shape[1:])
    in_row = ((slices != slices[0]) & (j < columns[:, None, None])).any(axis=2)
    return (in_row & (i < rows[:, None])).any(axis=1)


def _reach(plan: Prefill, rows: np.ndarray) -> np.ndarray:
    """How many elements are read of each row of the mask."""
    i = np.arange(rows.max())
    reach = np.zeros_like(i)
    for b in np.flatnonzero(rows).tolist():
        reach[: rows[b]] = np.maximum(reach[: rows[b]], plan.reach(i[: rows[b]], b))
    return reach
