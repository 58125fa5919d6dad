"""What the device does not check in fused infer attention."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention.fused.layouts import to_tokens
from sim_npu.ops.attention.fused.lengths import Plan
from sim_npu.ops.attention.fused.params import KEYS, MASK_SIZE, SCALES, FusedParams
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, Cache
from sim_npu.ops.cache.tables import BLOCK_ID, check_table
from sim_npu.ops.define.poison import POISONED_INDEX, POISONED_KEY, more, taint, uninitialised
from sim_npu.ops.define.protocol import Taint
from sim_npu.tensor import DType

MASK_CONTENT = Check(
    "fused-attention.mask-content",
    "error",
    "The compressed mask is not the causal triangle. The device cuts its tiles from it all the "
    "same, so what a query sees depends on the tiling.",
    "In sparse modes 2 to 4 the mask must be non-zero exactly above the diagonal.",
)
IGNORED_SCALE = Check(
    "fused-attention.ignored-scale",
    "warning",
    "A key or value scale comes with a cache that is not int8, and is not applied.",
    "Leave it out.",
)
CHECKS = (
    *(MASK_CONTENT, IGNORED_SCALE, BLOCK_ID, POISONED_INDEX),
    *(UNWRITTEN_SLOT, WRONG_LAYOUT, POISONED_KEY),
)


@functools.cache
def triangle() -> np.ndarray:
    """The compressed mask, read-only."""
    mask = np.arange(MASK_SIZE) > np.arange(MASK_SIZE)[:, None]
    mask.flags.writeable = False
    return mask


def values_are_keys(call: Call) -> bool:
    key, value = call.buffer("key"), call.buffer("value")
    return key.root is value.root and key.offset == value.offset and call["key"] == call["value"]


def poisoned_rows(p: FusedParams, call: Call, slot: str) -> Taint | None:
    """Which `[tokens, heads]` of a query-like or an unpaged key-like input hold poison."""
    if slot not in call:
        return None
    size, axes = p.extents(call, slot), p.layout.axes
    found = taint(call, slot, rows=call[slot].numel // size.width)
    if found is None:
        return None
    rows = found.rows.reshape(size._replace(width=1).shape(axes))
    return Taint(to_tokens(rows, axes, size.heads)[..., 0], found.origin)


def sanitize(p: FusedParams, call: Call, plan: Plan) -> Iterator[Hazard]:
    if p.compressed:
        yield from check_triangle(call)
    for slot in SCALES:
        if slot in call and call["key"].dtype is not DType.INT8:
            yield IGNORED_SCALE.found(call, f"{call.label(slot)}: the key is {call['key'].dtype}")
    call.followed.update(KEYS)
    slots = [s for s in KEYS if s in call and not (s == "value" and values_are_keys(call))]
    yield from (_check_pages if "blockTable" in call else _check_rows)(p, call, plan, slots)


@jax.jit
def _is_triangle(mask: jax.Array) -> jax.Array:
    j = jnp.arange(MASK_SIZE)
    return ((mask != 0) == (j > j[:, None])).all()


def check_triangle(call: Call) -> Iterator[Hazard]:
    if call.on_card and _is_triangle(call.data("attenMask", (MASK_SIZE, MASK_SIZE), np.uint8)):
        return
    mask = call.array("attenMask", (MASK_SIZE, MASK_SIZE), np.uint8)
    if np.array_equal(mask.view(np.uint64), triangle().view(np.uint64)):  # The quick way.
        return
    if (wrong := (mask != 0) != triangle()).any():
        row, column = divmod(int(wrong.argmax()), MASK_SIZE)
        problem = f"position [{row}, {column}] is {'not ' * bool(mask[row, column])}zero"
        yield MASK_CONTENT.found(call, f"{call.label('attenMask')}: {problem}")


def _check_pages(p: FusedParams, call: Call, plan: Plan, slots: list[str]) -> Iterator[Hazard]:
    table, starts, stops = call.array("blockTable"), plan.reach[0], plan.reach[1].copy()
    for hazard in check_table(call, "blockTable", table, stops, call.dim("key", 0), p.block_size):
        stops[list(hazard.spoils or ())] = 0
        yield hazard
    for slot in slots:
        size, desc = p.extents(call, slot), call[slot]
        apart = size.heads if desc.rank == 4 else 1  # There each head has a page to itself.
        width, nz = size.heads * size.width // apart, desc.rank == 5
        cache = Cache(slot, size.batch * apart, size.rows, width, desc.dtype.numpy, nz)
        for head in range(apart):
            for hazard in cache.check_reads(call, table * apart + head, stops, starts=starts):
                stops[list(hazard.spoils or ())] = 0  # One finding a request says it all.
                yield hazard


def _check_rows(p: FusedParams, call: Call, plan: Plan, slots: list[str]) -> Iterator[Hazard]:
    starts, stops = (plan.first_key + bound for bound in plan.reach)
    for slot in slots:
        if (found := poisoned_rows(p, call, slot)) is None:
            continue
        rows = np.flatnonzero(found.rows.any(axis=1))
        first = rows.searchsorted(starts)
        if (wrong := np.flatnonzero(first < rows.searchsorted(stops))).size:
            b = wrong[0]
            problem = (
                f"{call.label(slot)}: sequence {b}, position {rows[first[b]] - plan.first_key[b]} "
                f"is {uninitialised(found.origin)}{more(wrong.size)}"
            )
            yield POISONED_KEY.found(call, problem, wrong)
