"""The causal convolution and the gated delta rule, one request and one token at a time.

Tokens are packed: request b owns rows `offsets[b]` to `offsets[b + 1] - 1`. Output rows that no
request writes come out zero. No argument is changed, and no result is rounded.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np

from sim_npu.reference._numbers import Floats, Ints, sigmoid, wide


def convolve(z: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, silu: bool) -> Floats:
    """`[L, C]` from z `[W - 1 + L, C]`, which is a request's history and then its tokens.

    `weight` is `[W, C]`, and its last row meets the current token. `bias` is `[C]`.
    """
    width = len(weight)
    y = np.zeros((len(z) - width + 1, z.shape[1]))
    for t in range(len(y)):
        y[t] = (wide(weight) * wide(z[t : t + width])).sum(axis=0)
    if bias is not None:
        y += wide(bias)
    return y * sigmoid(y) if silu else y


def _served(
    offsets: Ints, slots: Ints | None, skipped: Collection[int], capacity: int
) -> Iterator[tuple[int, slice, int]]:
    """The number, rows and slot of each request that a convolution does not skip."""
    for b, (start, end) in enumerate(pairwise(offsets)):
        slot = b if slots is None else int(slots[b])
        if end > start and 0 <= slot < capacity and (slots is None or slot not in skipped):
            yield b, slice(start, end), slot


def conv_prefill(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    pool: np.ndarray,
    offsets: Ints,
    slots: Ints | None = None,
    has_history: Ints | None = None,
    *,
    silu: bool = True,
    skipped: Collection[int] = (0,),
) -> tuple[Floats, Floats]:
    """Convolves x `[T, C]`, and returns y `[T, C]` and the new pool `[N, R, C]`.

    A request starts from its slot's first W - 1 rows if `has_history[b]`, and otherwise from zeros.
    It leaves its last W - 1 inputs there. It is skipped if it is empty, or if its slot is outside
    the pool or among `skipped`. Without `slots`, request b has slot b, whatever `skipped` holds.
    """
    y, new, kept = np.zeros(x.shape), wide(pool), len(weight) - 1
    for b, rows, slot in _served(offsets, slots, skipped, len(pool)):
        resumes = has_history is not None and has_history[b]
        history = wide(pool[slot, :kept]) if resumes else np.zeros((kept, x.shape[1]))
        z = np.vstack([history, wide(x[rows])])
        y[rows], new[slot, :kept] = convolve(z, weight, bias, silu), z[-kept:]
    return y, new


def conv_update(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    pool: np.ndarray,
    offsets: Ints,
    slots: Ints | None = None,
    accepted: Ints | None = None,
    *,
    silu: bool = True,
    skipped: Collection[int] = (0,),
) -> tuple[Floats, Floats]:
    """As `conv_prefill`, but every request has a history.

    With `accepted`, the number of tokens that stood at the previous step, the history starts at
    row `accepted[b] - 1`. The slot then keeps every input that the next step may need, if they fit.
    """
    y, new, kept = np.zeros(x.shape), wide(pool), len(weight) - 1
    room = pool.shape[1]
    for b, rows, slot in _served(offsets, slots, skipped, len(pool)):
        first = 0 if accepted is None else np.clip(accepted[b] - 1, 0, room - kept)
        z = np.vstack([wide(pool[slot, first : first + kept]), wide(x[rows])])
        stored = z[1:] if accepted is not None and len(z) - 1 <= room else z[-kept:]
        y[rows], new[slot, : len(stored)] = convolve(z, weight, bias, silu), stored
    return y, new


def l2_normalize(x: np.ndarray, epsilon: float = 1e-6) -> Floats:
    """Queries or keys `[..., K]` at unit length. A zero row stays zero, even without an epsilon."""
    length = np.sqrt(np.square(wide(x)).sum(axis=-1, keepdims=True) + epsilon)
    return wide(x) / np.where(length == 0, 1, length)


def log_decay(
    g: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray | None = None,
    lower_bound: float | None = None,
) -> Floats:
    """The logarithm of each token's decay, from raw gates `[T, Hv]` or `[T, Hv, K]`.

    `a_log` is `[Hv]`, and `dt_bias` has a value for each gate of a token, in any shape. With a
    `lower_bound` this is Kimi's safe gate, which lies between that bound and zero.
    """
    rate = np.exp(wide(a_log)).reshape(-1, *[1] * (g.ndim - 2))
    biased = wide(g) if dt_bias is None else wide(g) + wide(dt_bias).reshape(g.shape[1:])
    if lower_bound is None:
        return -rate * np.logaddexp(0, biased)
    return lower_bound * sigmoid(rate * biased)


def write_strength(beta: np.ndarray, allow_neg_eigval: bool = False) -> Floats:
    """The rule's beta from its logits: up to 1, or up to 2 if a write may reverse the state."""
    return sigmoid(wide(beta)) * (2 if allow_neg_eigval else 1)


def _step(
    state: Floats,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
) -> tuple[Floats, Floats]:
    """One token's unscaled output `[Hv, V]`, and the state `[Hv, V, K]` after it."""
    q, k = (wide(x).repeat(len(v) // len(x), axis=0) for x in (q, k))
    state = state * np.exp(wide(g)).reshape(len(v), 1, -1)
    error = wide(v) - np.einsum("hvk,hk->hv", state, k)
    state = state + np.einsum("h,hv,hk->hvk", wide(beta), error, k)
    return np.einsum("hvk,hk->hv", state, q), state


def delta_rule(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
    offsets: Ints,
    initial: np.ndarray | None = None,
    *,
    scale: float,
) -> tuple[Floats, Floats]:
    """The output `[T, Hv, V]` and each request's final state `[B, Hv, V, K]`.

    q and k are `[T, Hk, K]`, v is `[T, Hv, V]` and beta `[T, Hv]`. g is each token's own log decay:
    `[T, Hv]`, or `[T, Hv, K]` to decay each key channel apart. `initial` defaults to zeros.
    """
    shape = (len(offsets) - 1, *v.shape[1:], k.shape[2])
    out, states = np.zeros(v.shape), np.zeros(shape) if initial is None else wide(initial)
    for b, (start, end) in enumerate(pairwise(offsets)):
        for t in range(start, end):
            out[t], states[b] = _step(states[b], q[t], k[t], v[t], g[t], beta[t])
    return scale * out, states


def pooled_delta_rule(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
    offsets: Ints,
    pool: np.ndarray,
    slots: np.ndarray,
    accepted: Ints | None = None,
    *,
    scale: float,
) -> tuple[Floats, Floats]:
    """As `delta_rule`, but over a pool `[N, Hv, V, K]`. Returns the output and the new pool.

    `slots` gives each token a slot: `[T]` by its row, or `[B, n]` by its place in its request. A
    request starts from the slot at place `accepted[b] - 1`, or else from its first, and each token
    leaves the state in its own. Empty requests are skipped, and `offsets` need not start at 0.
    """
    out, new = np.zeros(v.shape), wide(pool)
    for b, (start, end) in enumerate(pairwise(offsets)):
        if start == end:
            continue
        own = slots[start:end] if slots.ndim == 1 else slots[b]
        state = wide(pool[own[0 if accepted is None else accepted[b] - 1]])
        for t in range(start, end):
            out[t], state = _step(state, q[t], k[t], v[t], g[t], beta[t])
            new[own[t - start]] = state
    return scale * out, new
