"""`merge_attention` against one softmax over all the keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels import Bits, merge_attention


def attend(scores, values):
    peak = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total @ values, (peak + np.log(total))[..., 0]


def shares(seed, offset=0.0):
    """Three parts as float32, and the float64 result over all their keys."""
    rng = np.random.default_rng(seed)
    scores, values = 3 * rng.standard_normal((5, 2, 30)) + offset, rng.standard_normal((30, 8))
    cuts = np.sort(rng.choice(np.arange(1, 30), 2, replace=False))
    parts = map(attend, np.split(scores, cuts, axis=-1), np.split(values, cuts))
    outs, lses = (np.array(side, np.float32) for side in zip(*parts, strict=True))
    return outs, lses, attend(scores, values)


@pytest.mark.parametrize("offset", [0, 200, -200])
@pytest.mark.parametrize("seed", range(3))
def test_any_split_at_any_magnitude_equals_one_pass(seed, offset):
    outs, lses, expected = shares(seed, offset)
    for got, want in zip(merge_attention(outs, lses), expected, strict=True):
        np.testing.assert_allclose(np.asarray(got, float), want, atol=5e-5, strict=True)


def test_a_part_without_keys_counts_for_nothing():
    outs, lses, _ = shares(0)
    outs[1:], lses[1:], lses[0, 0] = np.nan, -np.inf, -np.inf
    out, lse = merge_attention(outs, lses)
    np.testing.assert_array_equal(out[1:], outs[0, 1:])
    np.testing.assert_array_equal(out[0], 0)
    np.testing.assert_array_equal(lse, lses[0])


def test_gradients_are_the_softmax_and_zero_for_empty_parts():
    outs, lses, _ = shares(1)
    outs[2], lses[2], lses[:, 0] = np.nan, -np.inf, -np.inf

    def loss(outs, lses):
        out, lse = merge_attention(outs, lses)
        return out.sum() + lse[1:].sum()

    d_outs, d_lses = map(np.asarray, jax.grad(loss, (0, 1))(outs, lses))
    weights = np.exp(lses[:2, 1:] - np.logaddexp(*lses[:2, 1:].astype(float)))
    sums = outs[:2, 1:].sum(axis=-1)
    np.testing.assert_allclose(d_outs[:2, 1:, :, 0], weights, atol=1e-5)
    expected = weights * (1 + sums - (weights * sums).sum(axis=0))
    np.testing.assert_allclose(d_lses[:2, 1:], expected, atol=1e-5)
    for gradient in (d_outs, d_lses):
        assert not gradient[2].any() and not gradient[:, 0].any()


def test_the_output_keeps_its_dtype_and_bits_stay_bits():
    outs, lses, _ = shares(2)
    outs = outs.astype(jnp.bfloat16)
    out, lse = merge_attention(outs, lses)
    bits, _ = merge_attention(Bits(outs.view(np.uint16), outs.dtype), lses)
    assert (out.dtype, lse.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(bits.array, np.asarray(out).view(np.uint16))


def test_shapes_must_agree():
    with pytest.raises(ValueError, match=r"lses: expected shape \[2, 3\], got \[2, 3, 1\]"):
        merge_attention(np.ones((2, 3, 4)), np.ones((2, 3, 1)))
