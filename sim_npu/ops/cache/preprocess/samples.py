"""Inputs for MlaPreprocess: a calibrated random layer, and what case tables ask for."""

import numbers
from typing import Any

import numpy as np

from sim_npu.ops.cache.preprocess.params import MAX_TOKENS, NZ_BLOCK, PreprocessParams
from sim_npu.ops.cache.slots import distinct_slots
from sim_npu.ops.define.protocol import Arrays, Case
from sim_npu.ops.define.samples import MAX_SAMPLE_TOKENS, normal
from sim_npu.ops.widths import COMPRESSED, FIXED_HIDDEN, HEAD, LATENT, PLAIN, QUERY_RANK, ROPE
from sim_npu.tensor import nz_shape, to_nz

_STEP = 1 / 28
"""One int8 step of a normalised activation: the range is then 4.5 standard deviations."""
_WEIGHT_SPREAD = 74.0
"""The standard deviation of a uniform int8."""
_CASE_SCALES = {
    "quantScale0": 2**-5,
    "quantScale1": 2**-5,
    "ctkvScale": 2**-5,
    "qNopeScale": 4.0,
    "deScale0": 2**-17,
    "deScale1": 2**-17,
}


def sample(
    p: PreprocessParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    tokens: int = 5,
    heads: int = 2,
    hidden: int = FIXED_HIDDEN,
    blocks: int | None = None,
    block_size: int = NZ_BLOCK,
    weights: str = "int8",
    wuk: str = "nd",
) -> Arrays:
    _within(8 * MAX_TOKENS, tokens=tokens, block_size=block_size)
    _within(2 * FIXED_HIDDEN, hidden=hidden)
    _within(512, heads=heads)
    needed = -(-tokens // block_size)
    blocks = needed + 1 if blocks is None else blocks
    _within(MAX_SAMPLE_TOKENS // block_size, blocks=blocks)
    if blocks < needed:
        raise ValueError(f"{tokens} tokens need {needed} blocks, got blocks={blocks}.")
    if weights not in ("int8", "float") or wuk not in ("nd", "nz"):
        raise ValueError(f"weights is int8 or float and wuk is nd or nz, got {weights} and {wuk}.")

    angles = np.tile(rng.uniform(-np.pi, np.pi, (tokens, ROPE // 2)), 2)
    absorb = normal(rng, (heads, PLAIN, LATENT), dtype, PLAIN**-0.5)
    arrays = {
        "input": normal(rng, (tokens, hidden), dtype),
        **_projection(p, rng, dtype, 0, (COMPRESSED, hidden), int8=weights == "int8"),
        **_projection(p, rng, dtype, 1, (HEAD * heads, QUERY_RANK), int8=weights == "int8"),
        "gamma2": rng.uniform(0.5, 1.5, LATENT).astype(dtype),
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
        "wuk": to_nz(absorb) if wuk == "nz" else absorb,
    }
    parts = {"kvCache": (p.query_width, np.dtype(np.int8) if p.int8_cache else dtype)}
    parts |= {} if p.fused else {"kvCacheRope": (ROPE, dtype)}
    for slot, (width, kind) in parts.items():
        rows = (blocks, block_size, width)
        shape = nz_shape(rows, kind) if p.nz else (blocks, block_size, 1, width)
        arrays[slot] = np.full(shape, kind.type(-128 if kind == np.int8 else np.nan))
    arrays["slotmapping"] = rng.choice(blocks * block_size, tokens, replace=False).astype(np.int32)
    if p.int8_cache:
        declared = np.dtype(np.float16) if p.per_token else dtype  # The kernel reads `dtype`.
        arrays["ctkvScale"] = np.array([_STEP], dtype).view(declared)
        arrays["qNopeScale"] = rng.uniform(12, 24, heads).astype(dtype).view(declared)
    return arrays


def _within(most: int, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or not 1 <= int(size) <= most:
            raise ValueError(f"{name} must be a whole number from 1 to {most}, got {size!r}.")


def _projection(
    p: PreprocessParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    k: int,
    shape: tuple[int, int],
    *,
    int8: bool,
) -> Arrays:
    """Projection `k`, scaled so that its results have a standard deviation near 1."""
    rows, columns = shape
    if int8:
        weight = rng.integers(-128, 128, nz_shape(shape, np.int8), np.int8)
    else:
        weight = normal(rng, nz_shape(shape, dtype), dtype, columns**-0.5)
    descale = rng.uniform(0.5, 1.5, rows) / (_WEIGHT_SPREAD * columns**0.5)
    norm = {
        f"gamma{k}": rng.uniform(0.5, 1.5, columns).astype(dtype),
        f"beta{k}": normal(rng, (columns,), dtype, 0.1),
    }
    name = ("wdqkv", "wuq")[k]
    if p.per_token:
        return norm | {name: weight, f"deScale{k}": descale.astype(np.float32)}
    return norm | {
        f"quantScale{k}": np.array([_STEP * (1 + k / 8)], dtype),
        f"quantOffset{k}": np.array([3 - 5 * k], np.int8),
        name: weight,
        f"deScale{k}": _stored(descale * _STEP, np.int64 if dtype == np.float16 else np.float32),
        f"bias{k}": rng.integers(-20_000, 20_000, rows, np.int32),
    }


def _stored(scales: np.ndarray, dtype: Any) -> np.ndarray:
    """Scales in a slot's dtype, where int64 means the bits of a float32."""
    if dtype == np.int64:
        return scales.astype(np.float32).view(np.uint32).astype(np.int64)
    return scales.astype(dtype)


def case_data(p: PreprocessParams, case: Case) -> Arrays:
    descs = case.descs
    arrays = {
        slot: _stored(np.full(descs[slot].shape, value), descs[slot].dtype.numpy)
        for slot, value in _CASE_SCALES.items()
        if case.kind(slot) == "customize"
    }
    if case.kind("slotmapping") == "customize":
        cache, tokens = descs["kvCache"].shape, descs["slotmapping"].numel
        capacity = cache[0] * cache[2 if p.nz else 1]
        arrays["slotmapping"] = distinct_slots(case.rng, tokens, capacity)
    for slot, output in (("kvCache", "kvCacheOut0"), ("kvCacheRope", "kvCacheOut1")):
        if case.kind(slot) and descs.get(output, descs[slot]) != descs[slot]:
            # The output is then fresh zeros, and the reference starts from this input.
            arrays[slot] = np.zeros(descs[slot].shape, descs[slot].dtype.numpy)
    return arrays
