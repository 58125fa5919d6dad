"""Launching the dense kernel in bounded memory, on a few shapes that it has compiled.

On the host each call of the kernel takes one head and a chunk of the queries, padded in NumPy. The
shapes therefore depend on neither the number of heads nor the number of sequences, and only
coarsely on length. A card takes everything in one call, padded to powers of two.
Padding costs no attention work: a padded query sees no key, and nobody sees a padded key.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.kernels import Bits, DenseBias, mla_prefill
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.kernels.core.threads import in_threads
from sim_npu.ops.attention.arrays import jit_on_card, padded_indices, padded_mask
from sim_npu.ops.define.rows import resized
from sim_npu.ops.define.values import is_nonzero
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data, bucket

_CHUNK = 2048
"""Queries per kernel call: enough that copying their keys is negligible beside attending them."""
_SHORT = 128
"""Prompts up to this length have a shape of their own, a quarter of the work of a whole tile."""
_MASK_WIDTH = 512
_BF16_FACTOR = -3e38
_HIDES = -1000.0
"""A float16 bias at or below this is taken to hide its key; -10000 and -inf are both in use."""

MASK_CONVENTION = Check(
    "attention.mask-convention",
    "warning",
    "A prefill mask follows the convention of the other half type.",
    "A float16 mask is added, so it hides with -10000; a bf16 one is multiplied by -3e38, so it "
    "hides with 1.",
)


def attend_dense(
    q: Data,
    q_rope: Data | None,
    k: Data,
    k_rope: Data | None,
    v: Data,
    *,
    start: np.ndarray,
    stop: np.ndarray,
    scale: float,
    bias: DenseBias | None = None,
) -> tuple[Data, Data]:
    """`kernels.mla_prefill` for arrays of any strides; `q` and `q_rope` may have more rows.

    start, stop: `[tokens]`, the rows of keys that each query sees. Other rows cannot affect it, so
    sequences need no further separation.
    Returns the output `[tokens, H, Dv]` in q's dtype and the float32 log-sum-exp `[tokens, H]`.
    They lie where `q` does.
    """
    start, stop = np.clip(start, 0, len(k)), np.clip(stop, 0, len(k))
    if not isinstance(q, np.ndarray):
        return _on_card([q, q_rope], [k, k_rope, v], start, stop, scale, bias)
    tokens, heads = len(start), q.shape[1]
    out = aligned_empty((tokens, heads, v.shape[2]), q.dtype)
    lse = np.empty((tokens, heads), np.float32)

    def attend_chunk(own: slice) -> None:
        low, high = start[own], stop[own]
        live = low < high
        if not live.any():
            out[own], lse[own] = 0, -np.inf
            return
        seen, count = slice(low[live].min(), high[live].max()), len(low)
        longest = max(count, seen.stop - seen.start)
        key_rows = _SHORT if longest <= _SHORT else bucket(longest, _CHUNK)
        rows = min(key_rows, _CHUNK)
        kernel = partial(
            mla_prefill,
            scale=np.float32(scale),
            start=padded_indices(low - seen.start, rows),
            stop=padded_indices((high - seen.start) * live, rows),
            bias=None if bias is None else _crop(bias, own, low, high, seen.start, rows),
            return_lse=True,
        )

        def attend_head(head: int) -> None:
            def cut(x: np.ndarray | None, part: slice, size: int) -> Any:
                return x if x is None else _padded(x[part, head * x.shape[1] // heads], size)

            queries = (cut(x, own, rows) for x in (q, q_rope))
            bits, sums = kernel(*queries, *(cut(x, seen, key_rows) for x in (k, k_rope, v)))
            out[own, head] = np.asarray(bits.array).view(q.dtype)[:count, 0]
            lse[own, head] = np.asarray(sums)[:count, 0]

        in_threads(attend_head, range(heads))

    for top in range(0, tokens, _CHUNK):
        attend_chunk(slice(top, min(top + _CHUNK, tokens)))
    return out, lse


def _on_card(
    queries: list[Data],
    keys: list[Data],
    start: np.ndarray,
    stop: np.ndarray,
    scale: float,
    bias: DenseBias | None,
) -> tuple[Data, Data]:
    rows, key_rows = (bucket(size, _SHORT, 2) for size in (len(start), stop.max(initial=0)))
    if bias is not None:
        row, first = (padded_indices(each, rows) for each in (bias.row, bias.first_key))
        bias = DenseBias(padded_mask(bias.values, _MASK_WIDTH), row, first, np.float32(bias.factor))
    results = mla_prefill(
        *resized(queries, rows),
        *resized(keys, key_rows),
        scale=np.float32(scale),
        start=padded_indices(start, rows),
        stop=padded_indices(stop, rows),
        bias=bias,
        return_lse=True,
    )
    out, lse = resized(results, len(start))
    return out, lse


def _padded(rows: np.ndarray, size: int) -> Bits:
    """`[n, width]` as one head, `[size, 1, width]`. The padding is never written, so it is free."""
    padded = aligned_empty((size, 1, rows.shape[1]), f"uint{8 * rows.itemsize}")
    padded[: len(rows), 0] = rows.view(padded.dtype)
    return Bits(padded, rows.dtype)


def _crop(
    bias: DenseBias, own: slice, start: np.ndarray, stop: np.ndarray, origin: int, size: int
) -> DenseBias:
    """The part of `bias` that the queries `own` read, for keys that are counted from `origin`.

    A mask is as large as the prompt squared, so it can be neither padded whole nor compiled for.
    """
    row, first_key, (height, width) = bias.row[own], bias.first_key[own], bias.values.shape
    reads = (start < stop) & (row >= 0) & (row < height)
    left = max((start - first_key).min(where=reads, initial=width), 0)
    right = (stop - first_key).max(where=reads, initial=left)
    used = np.unique(row[reads])
    part = bias.values.view(f"uint{8 * bias.values.itemsize}")[used, left:right]
    values = aligned_empty((size, bucket(part.shape[1], _MASK_WIDTH)), part.dtype)
    values[: len(used), : part.shape[1]] = part
    values[: len(used), part.shape[1] : right - left] = 0  # Keys that are seen beyond the mask.
    return DenseBias(
        Bits(values, bias.values.dtype),
        padded_indices(np.where(reads, np.searchsorted(used, row), -1), size),
        padded_indices(first_key + left - origin, size),
        np.float32(bias.factor),
    )


def mask_bias(mask: Data, row: np.ndarray, first_key: np.ndarray) -> DenseBias:
    """Each query adds its `row` of the mask to the keys from its `first_key` on."""
    factor = _BF16_FACTOR if DType.of(mask.dtype) is DType.BF16 else 1.0
    return DenseBias(mask, row, first_key, factor)


def check_convention(call: Call, slot: str) -> Iterator[Hazard]:
    """Finds a float16 mask of zeros and ones, or a bf16 mask that overflows when multiplied."""
    dtype, width = call[slot].dtype.numpy, call.dim(slot, -1)
    bits = call.data(slot, (call[slot].numel // width, width), np.uint16)
    one = np.ones((), dtype).view(np.uint16)
    largest = np.uint16(bits.max())  # As bits, negative values come last, in order of magnitude.
    if call[slot].dtype is DType.BF16:
        wrong = largest.view(dtype) < -1
    else:
        parts = bits if isinstance(bits, np.ndarray) else [bits]
        wrong = largest == one and all(((part == 0) | (part == one)).all() for part in parts)
    if wrong:
        row, column = divmod(int(bits.argmax()), width)
        problem = f"this {call[slot].dtype} mask has {float(largest.view(dtype)):g} at position"
        yield MASK_CONVENTION.found(call, f"{call.label(slot)}: {problem} [{row}, {column}]")


@jit_on_card
def _strays(mask: Data, reach: Data) -> Data:
    """The elements that are not as the causal triangle has them, within each row's `reach`."""
    (i, j), values = map(np.arange, mask.shape), mask.astype(np.float32)
    hides = values > 0 if DType.of(mask.dtype) is DType.BF16 else values <= _HIDES
    wrong = mask.__array_namespace__().where(j > i[:, None], ~hides, is_nonzero(mask))
    return wrong & (j < reach[:, None])


def check_triangle(call: Call, check: Check, width: int, reach: np.ndarray) -> Iterator[Hazard]:
    """Finds the first element of the mask that is read and is not as the causal triangle has it.

    The mask is read in rows of `width`, and `reach` counts what is read of each.
    """
    mask = call.data("mask", (len(reach), width))[:, : reach.max()]
    if (wrong := _strays(mask, reach)).any():
        row, column = divmod(int(wrong.argmax()), mask.shape[1])
        wanted = "hides a key" if column > row else "has 0"
        got = f"has {float(mask[row, column]):g} at [{row}, {column}]"
        problem = f"{call.label('mask')}: {got}, where the triangle {wanted}"
        yield next(check_convention(call, "mask"), None) or check.found(call, problem)
