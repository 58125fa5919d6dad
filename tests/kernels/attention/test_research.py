"""Gradients and variants, against dense attention that JAX differentiates by itself."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from sim_npu import kernels
from sim_npu.tensor import cache_to_nz

TABLE = np.int32([[5, 0, 3, 9, 1, 7], [5, 2, -1, -1, -1, -1], [-1] * 6])
LENGTHS = np.int32([[279, 280], [59, 60], [0, 0]])
PAGE = 48


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def capped(cap, scores, head, query, key):
    scores = cap * jnp.tanh(scores / cap) - 0.02 * head * (query - key)
    return jnp.where(query - key < 200, scores, -jnp.inf)


def attention(scores, seen, values):
    weights = jax.nn.softmax(scores, where=seen)
    lse = jax.nn.logsumexp(scores, axis=-1, where=seen | ~seen.any(-1, keepdims=True))
    return weights @ values, lse


def paged(q, q_rope, kv, kv_rope, bias, cap, scale):
    options = {"bias": bias, "score_fn": Partial(capped, cap), "return_lse": True}
    return kernels.mla_decode(q, q_rope, kv, kv_rope, TABLE, LENGTHS, scale=scale, **options)


def dense_paged(q, q_rope, kv, kv_rope, bias, cap, scale):
    key, query = jnp.arange(6 * PAGE), LENGTHS[:, :, None, None] - 1
    used = (key < LENGTHS.max(1)[:, None])[..., None]
    k, r = (jnp.where(used, x[TABLE].reshape(3, 6 * PAGE, -1), 0) for x in (kv, kv_rope))
    scores = scale * (jnp.einsum("bghc,btc->bght", q, k) + jnp.einsum("bghc,btc->bght", q_rope, r))
    scores += jnp.pad(bias, ((0, 0), (0, 0), (0, 6 * PAGE - bias.shape[-1])))[:, :, None]
    return attention(
        capped(cap, scores, jnp.arange(3)[:, None], query, key), key <= query, k[:, None]
    )


def paged_arguments():
    arrays = normal(
        0, (3, 2, 3, 20), (3, 2, 3, 4), (10, PAGE, 1, 20), (10, PAGE, 1, 4), (3, 2, 100)
    )
    for pool in arrays[2:4]:
        pool[4] = pool[7, 40:] = pool[2, 12:] = np.nan
    return [*arrays, np.float32(5), np.float32(0.6)]


ROW, FIRST = np.arange(300, dtype=np.int32) % 7, np.arange(300, dtype=np.int32) // 2


def prefill(q, q_rope, k, k_rope, v, bias, cap, scale):
    options = {"bias": kernels.DenseBias(bias, ROW, FIRST), "score_fn": Partial(capped, cap)}
    return kernels.mla_prefill(
        q, q_rope, k, k_rope, v, scale=scale, causal=True, return_lse=True, **options
    )


def dense_prefill(q, q_rope, k, k_rope, v, bias, cap, scale):
    key, query, column = (
        jnp.arange(330),
        jnp.arange(30, 330)[:, None],
        np.arange(330) - FIRST[:, None],
    )
    scores = jnp.einsum("thd,nhd->htn", q, jnp.repeat(k, 2, 1)) + jnp.einsum(
        "thd,nd->htn", q_rope, k_rope[:, 0]
    )
    scores = scale * scores + jnp.where(
        (column >= 0) & (column < 90), bias[ROW[:, None], column % 90], 0
    )
    scores = capped(cap, scores, jnp.arange(4)[:, None, None], query, key)
    out, lse = attention(scores, key <= query, jnp.repeat(v, 2, 1).swapaxes(0, 1))
    return out.swapaxes(0, 1), lse.T


def prefill_arguments():
    arrays = normal(1, (300, 4, 12), (300, 4, 4), (330, 2, 12), (330, 1, 4), (330, 2, 8), (7, 90))
    return [*arrays, np.float32(5), np.float32(0.6)]


@pytest.mark.parametrize(
    ("kernel", "dense", "arguments", "live"),
    [
        (paged, dense_paged, paged_arguments(), 2),
        (prefill, dense_prefill, prefill_arguments(), 300),
    ],
    ids=["decode", "prefill"],
)
def test_gradients_match_dense_autodiff_and_finite_differences(kernel, dense, arguments, live):
    weights = normal(2, *(result.shape for result in jax.eval_shape(kernel, *arguments)))

    def loss(function):
        def total(arguments):
            return sum(
                (w * x)[:live].sum() for w, x in zip(weights, function(*arguments), strict=True)
            )

        return jax.jit(jax.value_and_grad(total))

    value, gradients = loss(kernel)(arguments)
    with jax.enable_x64():
        exact, wide = loss(dense), [np.asarray(each, np.float64) for each in arguments]
        want, wanted = exact(wide)
        steps = [1e-5 * step.astype(np.float64) for step in normal(3, *(x.shape for x in wide))]
        up, down = (
            float(exact([x + s * d for x, d in zip(wide, steps, strict=True)])[0]) for s in (1, -1)
        )
    assert value == pytest.approx(float(want), rel=1e-4)
    for got, expected in zip(gradients, wanted, strict=True):
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, np.asarray(expected), rtol=1e-3, atol=2e-4)
    slope = sum((np.asarray(g) * step).sum() for g, step in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((up - down) / 2, rel=1e-3)


def test_gradient_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((length, 1, 16), jnp.bfloat16)
        loss = lambda x: kernels.mla_prefill(x, None, x, None, x, scale=1.0).sum().astype(float)  # noqa: E731
        return jax.jit(jax.grad(loss)).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1 << 16) < 16 * 4 * 10 * (1 << 16)


def test_sparse_attention_sees_only_the_selected_keys_and_reads_no_others():
    q, q_rope, kv, kv_rope, *_ = paged_arguments()
    selected = np.int32([[[279, -1, 3, 100], [0, 1, 2, 3]], [[-1, -1, 59, -1]] * 2, [[-1] * 4] * 2])
    out, lse = kernels.mla_sparse(
        q, q_rope, kv, kv_rope, TABLE, selected, scale=0.6, return_lse=True
    )
    for b, g in np.ndindex(2, 2):
        chosen = selected[b, g][selected[b, g] >= 0]
        k, r = (x[TABLE[b, chosen // PAGE], chosen % PAGE, 0].astype(float) for x in (kv, kv_rope))
        weights = np.exp(0.6 * (q[b, g] @ k.T + q_rope[b, g] @ r.T))
        np.testing.assert_allclose(out[b, g], weights @ k / weights.sum(1)[:, None], atol=1e-5)
        np.testing.assert_allclose(lse[b, g], np.log(weights.sum(1)), atol=1e-5)
    assert not out[2].any()
    pools = [
        kernels.Bits(jax.ShapeDtypeStruct((9999, 128, 1, n), "uint16"), jnp.bfloat16)
        for n in (20, 4)
    ]
    program = jax.jit(lambda a, b: kernels.mla_sparse(q, q_rope, a, b, TABLE, selected, scale=0.6))
    assert program.lower(*pools).compile().memory_analysis().temp_size_in_bytes < 1 << 20


def test_cache_writes_in_both_layouts_under_scan():
    rows, slots = normal(4, (3, 2, 32))[0], np.int32([[17, -1], [0, 31], [32, 5]])
    want = np.zeros((32, 32), jnp.bfloat16)
    want[[17, 0, 31, 5]] = rows.reshape(6, 32)[[0, 2, 3, 5]]
    want = want.reshape(2, 16, 1, 32)
    got, _ = jax.lax.scan(
        lambda cache, step: (kernels.write_cache(cache, *step), None),
        np.zeros_like(want),
        (slots, rows),
    )
    np.testing.assert_array_equal(got, want, strict=True)
    empty = kernels.Bits(np.zeros((2, 2, 16, 16), np.uint16), jnp.bfloat16)
    nz = kernels.write_cache(empty, slots.ravel(), rows.reshape(6, 32), layout="nz")
    np.testing.assert_array_equal(nz.array, cache_to_nz(want).view(np.uint16))


def test_the_training_example_learns():
    losses = runpy.run_path(str(Path(__file__).parents[3] / "examples/train_mla.py"))["train"]()
    assert losses[-20:].mean() < 0.1 * losses[:20].mean()
