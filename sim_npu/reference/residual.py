"""Learned residual connections: DeepSeek-V4's hyper-connections and Kimi's attention residuals."""

import numpy as np

from sim_npu.reference._numbers import Floats, rounded, sigmoid, softmax, wide
from sim_npu.reference.norm import rms_norm


def hf32(weight: np.ndarray) -> Floats:
    """As the device's fast float32 product sees it: with only ten bits of fraction, cut short."""
    fraction, exponent = np.frexp(wide(weight))
    return np.ldexp(np.trunc(fraction * 2**11), exponent - 11)


def hc_pre(
    x: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    base: np.ndarray,
    iterations: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Floats, Floats, Floats]:
    """Mixes n streams `[..., n, d]` into a layer's input, and says how to mix its output back.

    `weight` is `[n (n + 2), n d]`, `scale` is `[3]`, and `base` is `[n (n + 2)]`. Returns the input
    `[..., d]`, then `post` `[..., n]` and `comb` `[..., n, n]` for `hc_post`.
    """
    *tokens, n, d = x.shape
    flat = rms_norm(x.reshape(*tokens, n * d), np.ones(n * d), norm_eps)[0]
    logits = flat @ hf32(weight).T * wide(scale).repeat([n, n, n * n]) + wide(base)
    pre, post, comb = np.split(logits, [n, 2 * n], axis=-1)
    comb = softmax(comb.reshape(*tokens, n, n))[0] + hc_eps
    for axis in [-2] + [-1, -2] * (iterations - 1):
        comb = comb / (comb.sum(axis=axis, keepdims=True) + hc_eps)
    y = np.einsum("...i,...id->...d", sigmoid(pre) + hc_eps, wide(x))
    return y, 2 * sigmoid(post), comb


def hc_post(x: np.ndarray, residual: np.ndarray, post: np.ndarray, comb: np.ndarray) -> Floats:
    """The new streams `[..., n, d]`, from a layer's output `[..., d]` and the old streams."""
    written = np.einsum("...j,...d->...jd", wide(post), wide(x))
    return written + np.einsum("...ij,...id->...jd", wide(comb), wide(residual))


def attn_res_fwd(
    prefix: np.ndarray,
    addend: np.ndarray | None,
    bank: np.ndarray,
    proj_weight: np.ndarray,
    norm_weight: np.ndarray,
    norm_eps: float,
    valid: int,
    output_norm_weight: np.ndarray | None = None,
    output_norm_eps: float = 1e-5,
    write_index: int = -1,
    mix: bool = True,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each token attends to its running sum and its first `valid` rows of the bank `[T, cap, H]`.

    `prefix` and `addend` are `[T, H]`, `proj_weight` is `[1, H]` and the norm weights are `[H]`.
    Returns the normalised mixture, the sum, the mixture, and the bank with the sum in row
    `write_index`. The sum and the mixture are rounded to the dtype of `prefix` before their use.
    """
    raw = wide(prefix) if addend is None else rounded(wide(prefix) + wide(addend), prefix.dtype)
    mixed, new = raw.copy(), wide(bank)
    if mix and valid:
        for t, own in enumerate(raw):
            candidates = np.vstack([wide(bank[t, :valid]), own])
            scores = rms_norm(candidates, norm_weight, norm_eps)[0] @ wide(proj_weight[0])
            mixed[t] = rounded(softmax(scores)[0] @ candidates, prefix.dtype)
    if write_index >= 0:
        new[:, write_index] = raw
    if output_norm_weight is None:
        return mixed, raw, mixed, new
    return rms_norm(mixed, output_norm_weight, output_norm_eps)[0], raw, mixed, new
