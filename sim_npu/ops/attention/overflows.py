"""Finding the rows of attention that are lost when float16 scores are kept in float16.

Only queries whose norm allows an overflow are multiplied out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sim_npu.kernels.core.bits import rounded
from sim_npu.ops.attention.arrays import padded_indices
from sim_npu.tensor.buffer import Data

_SAFE = 65000.0
"""No rounding takes a smaller score beyond float16."""
_QUERIES = 128

Parts = list[Data]
"""`[rows, heads, width]` each: the plain part and the rotary one."""


def lost_rows(
    queries: Parts, keys: Parts, start: np.ndarray, stop: np.ndarray, scale: float
) -> np.ndarray:
    """Flags `[tokens, heads]`, for queries that read the rows of keys from `start` to `stop`."""
    heads, width = queries[0].shape[1], sum(part.shape[2] for part in queries)
    lost = np.zeros((len(start), heads), bool)
    limit = _SAFE / max(abs(scale), 1)  # The product is rounded before it is scaled.
    if not isinstance(queries[0], np.ndarray):
        able = np.asarray(_able(queries, keys, limit))[: len(lost)]
        for t in _tiles(able.any(axis=1)):
            rows = (padded_indices(each, _QUERIES) for each in (t, start[t], stop[t]))
            lost[t] = able[t] & np.asarray(_lost(queries, keys, *rows, scale))[: len(t)]
    elif not _largest(queries) * _largest(keys) * width < limit:
        for head in range(heads):
            q, k = _head(queries, head)[: len(lost)], _head(keys, head * keys[0].shape[1] // heads)
            bounds = np.linalg.norm(q, axis=1) * np.linalg.norm(k, axis=1).max()
            for t in _tiles(bounds >= limit):
                with np.errstate(over="ignore", invalid="ignore"):
                    scores = (q[t] @ k.T).astype(np.float16) * np.float16(scale)
                    lost[t, head] = _overflow(scores, start[t], stop[t])
    return lost


def _tiles(suspects: Data) -> list[np.ndarray]:
    rows = np.flatnonzero(suspects)
    return [rows[top : top + _QUERIES] for top in range(0, len(rows), _QUERIES)]


def _largest(parts: Parts) -> float:
    """The largest magnitude, from the bits, which is much faster."""
    return float(max((part.view(np.uint16) & 0x7FFF).max() for part in parts).view(np.float16))


def _head(parts: Parts, head: Any) -> Data:
    """One head's parts side by side, in float32, with 0 for what is not finite."""
    xp = parts[0].__array_namespace__()
    joined = xp.hstack([part[:, head] for part in parts], dtype=np.float32)
    return xp.nan_to_num(joined, posinf=0, neginf=0)


def _overflow(scores: Data, start: Data, stop: Data) -> Data:
    j = np.arange(scores.shape[1])
    seen = (start[:, None] <= j) & (j < stop[:, None])
    peaks = scores.max(axis=1, where=seen, initial=-np.inf)
    return ~scores.__array_namespace__().isfinite(peaks) & seen.any(axis=1)


def _head_pairs(queries: Parts, keys: Parts) -> tuple[jax.Array, jax.Array]:
    heads = jnp.arange(queries[0].shape[1])
    return heads, heads * keys[0].shape[1] // len(heads)


@jax.jit
def _able(queries: Parts, keys: Parts, limit: float) -> jax.Array:
    """Flags `[rows, heads]`. Each part is reduced as it lies, so that no keys are gathered."""

    def norms(parts: Parts) -> jax.Array:
        finite = (jnp.where(jnp.isfinite(part), part, 0).astype(jnp.float32) for part in parts)
        return jnp.sqrt(sum(jnp.square(part).sum(axis=2) for part in finite))

    return norms(queries) * norms(keys).max(axis=0)[_head_pairs(queries, keys)[1]] >= limit


@jax.jit
def _lost(queries: Parts, keys: Parts, t: Data, start: Data, stop: Data, scale: float) -> jax.Array:
    def of_head(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        q, k = _head([part[t] for part in queries], pair[0]), _head(keys, pair[1])
        products = rounded(jnp.matmul(q, k.T, precision="highest"), jnp.float16)
        scores = products * rounded(jnp.float32(scale), jnp.float16)
        return _overflow(rounded(scores, jnp.float16), start, stop)

    return lax.map(of_head, _head_pairs(queries, keys)).T
