"""Rotary embeddings."""

import itertools
import math
from collections.abc import Sequence

import numpy as np


def interleave_rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Rotates neighbouring channels as complex numbers; real parts first, then imaginary ones."""
    pairs = np.ascontiguousarray(x, float).view(complex)
    first, second = np.split(cos.astype(float) + 1j * sin.astype(float), 2, axis=-1)
    return np.concatenate([(pairs * first).real, (pairs * second).imag], axis=-1)


def rope(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, blocks: int, lengths: Sequence[int] | None
) -> np.ndarray:
    """Rotates the heads of `x`, `[tokens, width]` or `[a, b, c, d]`, each cut into `blocks`.

    Positions restart with each of `lengths`, if given. With float16 tables the two products are
    rounded to float16, since no tolerance covers that where they cancel.
    """
    tokens, size = math.prod(x.shape[: x.ndim // 2]), cos.shape[1]
    rows = [position for length in lengths or [tokens] for position in range(length)]
    column, step = np.arange(size), size // blocks
    sign = np.where(column // step % 2, 1, -1)
    heads = x.astype(float).reshape(tokens, -1, size)
    terms = [
        heads * cos[rows, None].astype(float),
        heads[..., column - sign * step] * sign * sin[rows, None].astype(float),
    ]
    if cos.dtype == np.float16:
        terms = [term.astype(np.float16).astype(float) for term in terms]
    return (terms[0] + terms[1]).reshape(x.shape)


def rotary_mul(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, rotary_mode: str) -> np.ndarray:
    """As a product with the matrix that turns each pair by a right angle."""
    quarter, half = np.array([[0, 1], [-1, 0]]), np.eye(x.shape[-1] // 2)
    turn = np.kron(quarter, half) if rotary_mode == "half" else np.kron(half, quarter)
    return x * cos + x @ turn * sin


def apply_rotary(
    query: np.ndarray, key: np.ndarray, cos: np.ndarray, sin: np.ndarray, dtype: np.dtype
) -> list[np.ndarray]:
    cos, sin = (table.reshape(-1, table.shape[-1]).astype(dtype) for table in (cos, sin))
    return [rope(x.reshape(len(cos), -1), cos, sin, 2, None).reshape(x.shape) for x in (query, key)]


def rotary_embedding(
    query: np.ndarray,
    key: np.ndarray,
    positions: np.ndarray,
    table: np.ndarray,
    is_neox_style: bool,
    dtype: np.dtype,
) -> list[np.ndarray]:
    size = table.shape[1]
    column = np.arange(size) % (size // 2) if is_neox_style else np.arange(size) // 2
    cos, sin = (table[positions.ravel()][:, column + at].astype(dtype) for at in (0, size // 2))
    blocks = 2 if is_neox_style else size
    return [
        rope(x.reshape(len(x), -1), cos, sin, blocks, None).reshape(x.shape) for x in (query, key)
    ]


def mrope(
    query: np.ndarray,
    key: np.ndarray,
    positions: np.ndarray,
    table: np.ndarray,
    head_size: int,
    mrope_section: Sequence[int],
    rotary_mode: str,
    cache_mode: str,
) -> list[np.ndarray]:
    """One frequency at a time, as a complex product."""
    results = [x.reshape(len(x), -1, head_size).copy() for x in (query, key)]
    count = table.shape[1] // 2
    for f in range(count):
        if not any(mrope_section):
            at = positions
        elif cache_mode == "interleave":
            at = positions[f % 3 if f < 3 * mrope_section[1] else 0]
        else:
            at = positions[sum(f >= end for end in itertools.accumulate(mrope_section))]
        turn = (table[at, f] + 1j * table[at, count + f])[:, None]
        a, b = (f, f + count) if rotary_mode == "half" else (2 * f, 2 * f + 1)
        for x in results:
            turned = (x[..., a] + 1j * x[..., b]) * turn
            x[..., a], x[..., b] = turned.real, turned.imag
    return [x.reshape(len(x), -1) for x in results]


def partial_rotary(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, partial_slice: Sequence[int], negate_sin: bool
) -> np.ndarray:
    before, part, after = np.split(x, partial_slice, axis=-1)
    part = rotary_mul(part, cos, sin * (-1) ** negate_sin, "interleave")
    return np.concatenate([before, part, after], axis=-1)
