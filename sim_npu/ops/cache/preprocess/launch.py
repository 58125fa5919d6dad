"""Running MlaPreprocess: which bytes the kernel reads, and where its rows go."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels.preprocess import Projection, mla_preprocess
from sim_npu.ops.cache.preprocess.params import (
    NZ_BLOCK,
    PreprocessParams,
    int8_weights,
    on_fixed_route,
)
from sim_npu.ops.cache.slots import Cache
from sim_npu.ops.define.params import float32
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Cost, Taint, Write
from sim_npu.ops.define.rows import map_rows, written
from sim_npu.ops.define.values import is_nonzero
from sim_npu.ops.widths import COMPRESSED, FIXED_EPSILON, HEAD, LATENT, PLAIN, QUERY_RANK, ROPE
from sim_npu.tensor import DType, Format, nz_shape
from sim_npu.tensor.buffer import POISON, Data


@dataclass(frozen=True)
class Plan:
    reads: Mapping[str, tuple[int, ...]]
    """The inputs that the kernel reads, each in the shape it assumes, whatever was declared."""
    epsilon: float


def plan(p: PreprocessParams, call: Call) -> Plan:
    (tokens, hidden), heads = call["input"].shape, call.dim("wuk", 0)
    weight, absorb = call["wdqkv"].dtype, (heads, PLAIN, LATENT)
    reads: dict[str, tuple[int, ...]] = {
        "input": (tokens, hidden),
        "wdqkv": nz_shape((COMPRESSED, hidden), weight),
        "gamma1": (QUERY_RANK,),
        "wuq": nz_shape((HEAD * heads, QUERY_RANK), weight),
        "gamma2": (LATENT,),
        "cos": (tokens, ROPE),
        "sin": (tokens, ROPE),
        "wuk": absorb if call["wuk"].format is Format.ND else nz_shape(absorb, call["wuk"].dtype),
        "slotmapping": (tokens,),
    }
    if int8_weights(call):
        for k, (rows, columns) in enumerate([(COMPRESSED, hidden), (HEAD * heads, QUERY_RANK)]):
            reads |= {f"gamma{k}": (columns,), f"beta{k}": (columns,), f"deScale{k}": (rows,)}
            if not p.per_token:
                reads |= {f"quantScale{k}": (1,), f"quantOffset{k}": (1,), f"bias{k}": (rows,)}
    if p.int8_cache:
        reads |= {"ctkvScale": (1,), "qNopeScale": (heads,)}
    return Plan(reads, FIXED_EPSILON if on_fixed_route(call) else float32(p.epsilon))


def caches(p: PreprocessParams, call: Call) -> list[Cache]:
    """The cache outputs as the device sees them: flat memory, with rows of the mode's widths."""
    widths = {"kvCacheOut0": p.query_width} | ({} if p.fused else {"kvCacheOut1": ROPE})
    found = []
    for slot, width in widths.items():
        rows, size = call[slot].numel // width, NZ_BLOCK if p.nz else call.dim("kvCache", 1)
        if not p.nz and rows % size:  # Blocks mean nothing to ND rows, so a part of one counts.
            size = rows
        found.append(Cache(slot, rows // size, size, width, call[slot].dtype.numpy, p.nz))
    return found


def scale(call: Call, plan: Plan, slot: str, read: Callable[..., Data] = Call.nearest) -> Data:
    """A scale's values, of the type that the kernel reads them as."""
    (count,) = plan.reads[slot]
    if call[slot].dtype is DType.INT64:  # The low half of each element is a float32.
        return read(call, slot, (count, 2), np.float32)[:, 0]
    dtype = np.float32 if slot.startswith("deScale") else call["input"].dtype.numpy
    return read(call, slot, (count,), dtype)


def zero_tokens(call: Call, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that are all zeros after the first norm, and those that are after either.

    These follow from zeros in the inputs, so the projections need not run.
    """

    def nonzero(slot: str) -> Data:
        return is_nonzero(call.nearest(slot, dtype=np.float16))

    first = np.zeros(call.dim("input", 0), bool)
    if not nonzero("beta0").any():
        first = ~np.asarray((nonzero("input") & nonzero("gamma0")).any(axis=1))
    live = nonzero("gamma1") & is_nonzero(scale(call, plan, "deScale0")[LATENT + ROPE :])
    return first, first | (not (live.any() or nonzero("beta1").any()))


def compute(p: PreprocessParams, call: Call, plan: Plan) -> Mapping[str, Write]:
    q, q_rope, latent, k_rope, _ = run(call, plan, call.data("cos"), call.data("sin"))
    slots, xp = call.array("slotmapping"), q.__array_namespace__()
    keyless, queryless = zero_tokens(call, plan) if p.per_token else (None, None)

    def poisoned(rows: Data, zero: np.ndarray | None, *sources: str) -> tuple[Any, Any]:
        found = taint(call, "input", *sources)
        if zero is None or not zero.any():
            return rows, found
        where = zero.reshape(-1, *[1] * (rows.ndim - 1))
        rows = xp.where(where, np.uint8(POISON), rows.view(np.uint8)).view(rows.dtype)
        return rows, found.join(zero) if found else Taint(zero, f"a token of zeros in {p.name}")

    if p.fused:
        (cache,) = caches(p, call)
        q, latent = xp.concatenate([q, q_rope], axis=-1), xp.hstack([latent, k_rope])
        return {
            "qOut0": written(*poisoned(q, queryless, "cos", "sin")),
            "kvCacheOut0": cache.write(slots, *poisoned(latent, keyless, "cos", "sin")),
        }
    cache, rope_cache = caches(p, call)
    return {
        "qOut0": written(*poisoned(q, queryless)),
        "kvCacheOut0": cache.write(slots, *poisoned(latent, keyless)),
        "qOut1": written(*poisoned(q_rope, queryless, "cos", "sin")),
        "kvCacheOut1": rope_cache.write(slots, *poisoned(k_rope, keyless, "cos", "sin")),
    }


def run(call: Call, plan: Plan, cos: Data, sin: Data) -> list[Data]:
    """The kernel's results, for the launch's own tokens."""
    kernel = partial(mla_preprocess, **_constants(call, plan))
    return map_rows(kernel, [call.data("input"), cos, sin], fewest=4)


def _constants(call: Call, plan: Plan) -> dict[str, Any]:
    """The kernel's arguments that do not go by token. Weights stay where they are."""

    def read(slot: str) -> Any:
        if slot not in plan.reads:
            return None
        if "Scale" in slot:
            return scale(call, plan, slot, Call.data).astype(np.float32)
        return call.bits(slot, plan.reads[slot])

    parts = ("gamma", "beta", "deScale", "quantScale", "quantOffset", "bias")
    return {
        "down": Projection(read("wdqkv"), *(read(f"{part}0") for part in parts)),
        "up": Projection(read("wuq"), *(read(f"{part}1") for part in parts)),
        "latent_gamma": read("gamma2"),
        "absorb": read("wuk"),
        "epsilon": plan.epsilon,
        "q_scale": read("qNopeScale"),
        "latent_scale": read("ctkvScale"),
    }


def cost(p: PreprocessParams, call: Call, plan: Plan) -> Cost:
    (tokens, hidden), heads = call["input"].shape, call.dim("wuk", 0)
    products = COMPRESSED * hidden + heads * (HEAD * QUERY_RANK + PLAIN * LATENT)
    row = p.query_width * call["kvCache"].dtype.numpy.itemsize + (0 if p.fused else 2 * ROPE)
    read = sum(call[slot].nbytes for slot in plan.reads)
    return Cost(2 * tokens * products, read + tokens * (heads + 1) * row)
