"""What MlaPreprocess accepts and then gets wrong."""

import math
from collections.abc import Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.preprocess.launch import Plan, caches, scale, zero_tokens
from sim_npu.ops.cache.preprocess.params import NZ_BLOCK, PreprocessParams, QuantMode
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, check_slots
from sim_npu.ops.define.poison import POISONED_INDEX, more
from sim_npu.ops.define.values import is_nonzero
from sim_npu.ops.widths import LATENT, PLAIN, ROPE

_RESHAPE = "The device checks no such shape and reads flat memory; `sim-npu explain` lists them."

UNKNOWN_QUANT_MODE = Check(
    "preprocess.unknown-quant-mode",
    "error",
    "quantMode is above 3, which creation lets through and no kernel implements.",
    "Use quantMode 0 or 1.",
)
OVERREAD = Check(
    "preprocess.overread",
    "error",
    "A weight, bias or scale has fewer elements than the kernel reads.",
    _RESHAPE,
)
SURPLUS = Check(
    "preprocess.surplus",
    "warning",
    "A weight, bias or scale has more elements than the kernel reads.",
    _RESHAPE,
)
TRANSPOSED_WUK = Check(
    "preprocess.transposed-wuk",
    "warning",
    "wuk is [heads, 512, 128], and is read as [heads, 128, 512] whatever transposeWuk says.",
    "Swap its last two axes.",
)
CACHE_SHAPE = Check(
    "preprocess.cache-shape",
    "warning",
    "A cache is not rank 4 with kvCache's blocks of the mode's rows, so slots land elsewhere.",
    "Allocate the caches block for block, in the shapes of this cacheMode.",
)
SCALE_BITS = Check(
    "preprocess.scale-bits",
    "warning",
    "With bf16 and quantMode 1, ctkvScale and qNopeScale must be float16 but are read as bf16.",
    "Store bf16 values and view them as float16, or use quantMode 0.",
)
ZERO_DIVISOR = Check(
    "preprocess.zero-divisor",
    "error",
    "A quantScale or ctkvScale is 0, and the kernel divides by it.",
    "Pass the value of one int8 step, such as the largest magnitude over 127.",
)
ZERO_FACTOR = Check(
    "preprocess.zero-factor",
    "warning",
    "A head's qNopeScale or a whole deScale is 0, which erases what it multiplies.",
    "Pass the scales from calibration. An int64 deScale holds the bits of a float32.",
)
ZERO_TOKEN = Check(
    "preprocess.zero-token",
    "warning",
    "With quantMode 1, a token is all zeros after a norm, so its scale is 0 and is divided by.",
    "Its results count as uninitialised. If it is padding, give it the slot -1.",
)
READING_CHECKS = (
    *(OVERREAD, SURPLUS, ZERO_DIVISOR, ZERO_FACTOR),
    *(POISONED_INDEX, SLOT_RANGE, REPEATED_SLOT),
)
"""Those that the fork shares."""
CHECKS = (UNKNOWN_QUANT_MODE, TRANSPOSED_WUK, CACHE_SHAPE, SCALE_BITS, ZERO_TOKEN, *READING_CHECKS)


def sanitize(p: PreprocessParams, call: Call, plan: Plan) -> Iterator[Hazard]:
    if not isinstance(p.quant_mode, QuantMode):
        yield UNKNOWN_QUANT_MODE.found(call, f"has quantMode {p.quant_mode}, which is undefined")
    yield from check_sizes(call, plan)
    yield from _cache_shapes(p, call)
    yield from check_scales(call, plan)
    slots = call.array("slotmapping")
    capacity = min(cache.capacity for cache in caches(p, call))
    yield from check_slots(call, "slotmapping", slots, capacity)
    if p.per_token and (tokens := np.flatnonzero(zero_tokens(call, plan)[1] & (slots != -1))).size:
        problem = f"token {tokens[0]} is all zeros once normalised{more(tokens.size, 'token')}"
        yield ZERO_TOKEN.found(call, f"{call.label('input')}: {problem}")


def check_sizes(call: Call, plan: Plan) -> Iterator[Hazard]:
    """Only the count matters: clients declare NZ weights in several shapes, all of them right."""
    for slot, shape in plan.reads.items():
        if (given := call[slot].numel) != (needed := math.prod(shape)):
            problem = (
                f"{call.label(slot)}: expected {needed} elements, {list(shape)}, got {given}, "
                f"{list(call[slot].shape)}"
            )
            yield (OVERREAD if given < needed else SURPLUS).found(call, problem)
    if call["wuk"].shape[1:] == (LATENT, PLAIN) and len(plan.reads["wuk"]) == 3:
        problem = f"expected {list(plan.reads['wuk'])}, got {list(call['wuk'].shape)}"
        yield TRANSPOSED_WUK.found(call, f"{call.label('wuk')}: {problem}")


def _cache_shapes(p: PreprocessParams, call: Call) -> Iterator[Hazard]:
    blocks, size = call.dim("kvCache", 0), NZ_BLOCK if p.nz else call.dim("kvCache", 1)
    widths = {"kvCache": p.query_width} | ({} if p.fused else {"kvCacheRope": ROPE})
    for slot, width in widths.items():
        if call[slot].rank != 4 or call[slot].numel != blocks * size * width:
            problem = (
                f"{call.label(slot)}: expected {call.signature.slots[slot].shape} with {blocks} "
                f"blocks of {size} tokens, got {list(call[slot].shape)}"
            )
            yield CACHE_SHAPE.found(call, problem)


def check_scales(call: Call, plan: Plan) -> Iterator[Hazard]:
    if "ctkvScale" in plan.reads and call["ctkvScale"].dtype is not call["input"].dtype:
        declared = call.array("ctkvScale", (1,))[0]
        read = np.asarray(scale(call, plan, "ctkvScale")).astype(np.float32)[0]
        problem = f"the float16 {declared:g} is read as the bf16 {read:g}, and qNopeScale likewise"
        yield SCALE_BITS.found(call, f"{call.label('ctkvScale')}: {problem}")
    for slot in ("quantScale0", "quantScale1", "ctkvScale"):
        if slot in plan.reads and not is_nonzero(scale(call, plan, slot)).any():
            yield ZERO_DIVISOR.found(call, f"{call.label(slot)}: is 0")
    for slot in ("deScale0", "deScale1"):  # One zero is just a pruned channel.
        if slot in plan.reads and not is_nonzero(scale(call, plan, slot)).any():
            yield ZERO_FACTOR.found(call, f"{call.label(slot)}: is 0 in every channel")
    if "qNopeScale" in plan.reads:
        heads = np.flatnonzero(~is_nonzero(scale(call, plan, "qNopeScale")))
        if heads.size:
            problem = f"is 0 for head {heads[0]}{more(heads.size, 'head')}"
            yield ZERO_FACTOR.found(call, f"{call.label('qNopeScale')}: {problem}")
