"""Fused infer attention, translated into arguments for the paged or the dense kernel."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits, Int8
from sim_npu.kernels.core.bits import from_bits
from sim_npu.ops.attention.arrays import filled, jit_on_card
from sim_npu.ops.attention.biases import Bias, Biases, narrowed, packed
from sim_npu.ops.attention.dense import DenseBias, attend_dense
from sim_npu.ops.attention.fused.checks import poisoned_rows, values_are_keys
from sim_npu.ops.attention.fused.layouts import from_tokens, to_tokens
from sim_npu.ops.attention.fused.lengths import Plan
from sim_npu.ops.attention.fused.params import (
    CACHE_SCALES,
    HEAD_WIDTH,
    KEYS,
    LATENT,
    ROPE,
    SCALES,
    FusedParams,
    has_int8_cache,
    is_int8,
)
from sim_npu.ops.attention.paged import attend_grouped, attend_paged
from sim_npu.ops.cache.tables import compacted, ranks_within
from sim_npu.ops.define.indexing import put
from sim_npu.ops.define.protocol import Cost, Taint, Write
from sim_npu.ops.define.rows import as_operand, to_numpy, written
from sim_npu.tensor.buffer import Data

_INT8_TILE = 512
_DECODED_ROWS = 8
"""A request with at most this many queries is cheaper a query at a time than as a padded tile."""


def compute(p: FusedParams, call: Call, plan: Plan, spoiled: Collection[int]) -> dict[str, Write]:
    if spoiled:
        undefined = np.isin(plan.owner, list(spoiled))
        plan = replace(plan, start=plan.start * ~undefined, stop=plan.stop * ~undefined)
    adjacent = call
    if "blockTable" in call:
        adjacent = compacted(call, KEYS, "blockTable", -(-plan.reach[1] // p.block_size))
    out, lse = _route(p, call)(p, adjacent, plan)
    out, total = _with_sinks(out, lse, call.data("learnableSink")) if p.has_sink else (out, lse)
    out = out.astype(call["attentionOut"].dtype.numpy, copy=False)
    if spoiled:
        out = filled(out.copy(), undefined, np.nan)
    poison = None
    for slot in ("query", "queryRope") if call.may_hold_poison else ():
        if found := poisoned_rows(p, call, slot):
            # A row that sees no key is 0, whatever its query holds.
            rows = found.rows & np.asarray(lse != -np.inf)
            poison = poison.join(rows) if poison else Taint(rows, found.origin)

    def write(result: Data, axes: str) -> Write:
        data = from_tokens(result, axes, len(plan.rows))
        if poison is None or not poison.rows.any():
            return data
        rows = from_tokens(poison.rows[..., None], axes, len(plan.rows)).ravel()
        return written(data, Taint(rows, poison.origin))

    writes = {"attentionOut": write(out, p.layout.out_axes)}
    if p.softmax_lse_flag:
        total = lse.__array_namespace__().where(lse == -np.inf, np.float32(np.inf), total)
        if spoiled:
            total = filled(total, undefined, np.nan)
        writes["softmaxLse"] = write(total[..., None], p.layout.lse_axes)
    return writes


@jit_on_card
def _with_sinks(out: Data, lse: Data, sinks: Data) -> tuple[Data, Data]:
    xp = out.__array_namespace__()
    with np.errstate(invalid="ignore"):  # An uninitialised query gives NaN.
        total = xp.logaddexp(lse, sinks.astype(np.float32))
    return out * xp.exp(xp.where(lse == -np.inf, 0, lse - total))[..., None], total


def _route(p: FusedParams, call: Call) -> Any:
    if "blockTable" not in call:
        return _dense
    if "queryRope" in call:
        return _paged if p.latent(call) else _dense
    own_mask = "attenMask" in call and not p.compressed
    return _dense if own_mask else _grouped


def _tokens(p: FusedParams, call: Call, slot: str) -> Any:
    """An unpaged input as `[tokens, heads, width]`, or `None` if it is absent."""
    return to_tokens(call.data(slot), p.layout.axes, p.heads(slot)) if slot in call else None


def _hidden(p: FusedParams, call: Call, plan: Plan) -> Data | None:
    """`[rows, keys]`: what the caller's own mask hides, if there is one."""
    if p.compressed or "attenMask" not in call:
        return None
    mask = call.data("attenMask", p.mask_shape(call), np.uint8)
    return mask[plan.owner % len(mask), ranks_within(plan.rows), : max(plan.stop.max(), 1)] != 0


def _paged(p: FusedParams, call: Call, plan: Plan) -> tuple[Data, Data]:
    """Latent attention, which reads the pages where they lie."""
    nz = call["key"].rank == 5

    def pool(slot: str) -> Bits:
        shape = call[slot].shape
        return call.bits(slot, (shape[0], *(shape[2:] if nz else (p.block_size, 1, shape[-1]))))

    options: dict[str, Any] = {"scale": p.scale, "layout": "nz" if nz else "nd"}
    per_token = {"first_key": plan.start.astype(np.int32)} if plan.start.any() else {}
    if not values_are_keys(call):
        options["values"] = pool("value")
    if is_int8(call):  # The descales cover the rotary term too, so they are part of the scale.
        sq, sk, sv = map(call.data, SCALES)
        ones = np.ones(p.num_heads, np.float32)
        per_token["scale"] = np.float32(options.pop("scale")) * sk * sq.reshape(-1, p.num_heads)
        options["quant"] = Int8(ones, sv * ones, _INT8_TILE)
    if (hidden := _hidden(p, call, plan)) is not None:
        options["biases"] = _biases(hidden, plan)
    q, q_rope = (as_operand(_tokens(p, call, slot)) for slot in ("query", "queryRope"))
    caches = pool("key"), pool("keyRope"), call.array("blockTable")
    stays = call.on_card
    out, lse = attend_paged(
        q, q_rope, *caches, plan.rows, plan.stop, stays=stays, per_token=per_token, **options
    )
    return (from_bits(out), lse) if stays else (to_numpy(out), np.asarray(lse))


def _biases(hidden: Data, plan: Plan) -> Biases:
    if isinstance(hidden, np.ndarray):
        requests = zip(np.split(hidden, plan.rows.cumsum()[:-1]), plan.reach[1], strict=True)
        return packed([_bias(rows[:, :stop]) for rows, stop in requests], plan.rows)
    reads = jnp.arange(hidden.shape[1]) < plan.stop[:, None]
    rows = jnp.where(hidden & reads, np.float32(-np.inf), np.float32(0))
    return narrowed(Biases(np.zeros(len(plan.rows), np.int32), rows), plan.rows)


def _bias(hidden: np.ndarray) -> Bias:
    """It starts at the first hidden key, which keeps a speculative step's bias a few keys wide."""
    start = int(np.flatnonzero(hidden.any(axis=0)).min(initial=hidden.shape[1]))
    return Bias(start, np.where(hidden[:, start:], np.float32(-np.inf), np.float32(0)))


def _grouped(p: FusedParams, call: Call, plan: Plan) -> tuple[Data, Data]:
    """Short requests read the pages where they lie, and prompts go to the dense kernel."""
    short = (plan.rows <= _DECODED_ROWS)[plan.owner]
    if not (count := np.count_nonzero(short)):
        return _dense(p, call, plan)
    rows = slice(None) if count == len(short) else short
    steps: Any = None
    if has_int8_cache(call):
        steps = tuple(call.bits(slot, (p.kv_heads, 1, HEAD_WIDTH)) for slot in CACHE_SCALES)
    decoded = attend_grouped(
        _tokens(p, call, "query")[rows],
        call.bits("key"),
        call.bits("value"),
        call.array("blockTable")[plan.owner[rows]],
        plan.start[rows],
        plan.stop[rows],
        p.scale,
        np.dtype(np.float32) if p.has_sink else call["attentionOut"].dtype.numpy,
        steps,
    )
    if count == len(short):
        return decoded
    out, lse = _dense(p, call, replace(plan, start=plan.start * ~short, stop=plan.stop * ~short))
    at = np.flatnonzero(short)
    return put(out, at, decoded[0]), put(lse, at, decoded[1])


def _dense(p: FusedParams, call: Call, plan: Plan) -> tuple[Data, Data]:
    """Attention over expanded keys. If they are paged, only the pages in use are gathered."""
    first_key = plan.first_key
    if "blockTable" in call:
        table, counts = call.array("blockTable"), -(-plan.reach[1] // p.block_size)
        pages = table[np.arange(table.shape[1]) < counts[:, None]]
        first_key = (counts.cumsum() - counts) * p.block_size
        key, value, key_rope = (_gather(p, call, slot, pages) for slot in KEYS)
        if has_int8_cache(call):
            key, value = map(partial(_dequantised, call), (key, value), CACHE_SCALES)
    else:
        key, value, key_rope = (_tokens(p, call, slot) for slot in KEYS)
    first, bias = first_key[plan.owner], None
    if (hidden := _hidden(p, call, plan)) is not None:
        values = hidden.__array_namespace__().where(hidden, np.float16(-np.inf), np.float16(0))
        bias = DenseBias(values, np.arange(len(first)), first)
    q, q_rope = (_tokens(p, call, slot) for slot in ("query", "queryRope"))
    q = q.astype(np.float32) if p.has_sink else q  # The result is to be rounded once.
    operands, start, stop = (q, q_rope, key, key_rope, value), first + plan.start, first + plan.stop
    return attend_dense(*operands, start=start, stop=stop, scale=p.scale, bias=bias)


def _gather(p: FusedParams, call: Call, slot: str, pages: np.ndarray) -> Any:
    if slot not in call:
        return None
    desc = call[slot]
    rows = call.buffer(slot).data_rows(pages, desc.numel // desc.shape[0], desc.dtype.numpy)
    return to_tokens(rows.reshape(len(pages), *desc.shape[1:]), p.axes(call, slot), p.kv_heads)


def _dequantised(call: Call, codes: Data, slot: str) -> Data:
    steps = call.data(slot, codes.shape[1:])
    return (codes * steps.astype(np.float32)).astype(steps.dtype)


def cost(p: FusedParams, call: Call, plan: Plan) -> Cost:
    widths = sum(p.extents(call, slot).width for slot in KEYS[:2]) + ROPE * ("keyRope" in call)
    flops = 2 * p.num_heads * widths * int((plan.stop - plan.start).sum())
    shared = p.extents(call, "key").width == LATENT  # Latents are both keys and values.
    slots = [slot for slot in KEYS if slot in call and not (shared and slot == "value")]
    per_key = sum(p.kv_heads * p.extents(call, s).width * call[s].dtype.atb_size for s in slots)
    moved = sum(call[slot].nbytes for slot in ("query", "queryRope", "attentionOut"))
    return Cost(flops, per_key * int((plan.reach[1] - plan.reach[0]).sum()) + moved)
