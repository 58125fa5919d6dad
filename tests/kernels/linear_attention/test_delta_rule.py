"""The linear attention kernels as a researcher uses them: plain JAX, under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu import kernels, testing
from sim_npu.reference import linear_attention as reference

TOKENS, KEY_HEADS, HEADS, DEPTH, WIDTH = 77, 2, 4, 16, 8


def problem(seed=0, *, channels=False):
    rng = np.random.default_rng(seed)
    q, k = reference.l2_normalize(rng.standard_normal((2, TOKENS, KEY_HEADS, DEPTH)))
    v, state = (
        rng.standard_normal((TOKENS, HEADS, WIDTH)),
        rng.standard_normal((HEADS, WIDTH, DEPTH)),
    )
    g = -rng.uniform(0, 0.1, (TOKENS, HEADS, DEPTH) if channels else (TOKENS, HEADS))
    return [x.astype(np.float32) for x in (q, k, v, g, rng.random((TOKENS, HEADS)), state)]


def check(*arrays):
    *tokens, state = (x.astype(float) for x in arrays)
    out, (last,) = reference.delta_rule(*tokens, [0, TOKENS], state[None], scale=1)
    testing.assert_close(kernels.delta_rule(*arrays, scale=1.0), (out, last))


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("strongest", [0.1, 5, 1e4, np.inf])
def test_chunks_give_the_recurrence_however_strong_some_decays_are(channels, strongest):
    q, k, v, g, beta, state = problem(channels=channels)
    g[np.random.default_rng(1).random(g.shape) < 0.2] = -strongest
    check(q, k, v, g, beta, state)


@pytest.mark.parametrize("strength", [1, 1.9])
def test_one_key_over_and_over_without_decay_is_stable(strength):
    q, k, v, g, beta, state = problem()
    check(q, k[:1] + 0 * k, v, 0 * g, 0 * beta + strength, state)


@pytest.mark.parametrize("channels", [False, True])
def test_steps_give_the_recurrence_too(channels):
    *tokens, state = problem(channels=channels)
    last, out = jax.lax.scan(
        lambda state, token: kernels.delta_rule_step(*token, state)[::-1],
        state[None],
        [x[:, None] for x in tokens],
    )
    *exact, first = (x.astype(float) for x in (*tokens, state))
    want = reference.delta_rule(*exact, [0, TOKENS], first[None], scale=DEPTH**-0.5)
    testing.assert_close((out[:, 0], last), want)


def test_a_batch_has_the_gradient_of_the_recurrence():
    batch = [np.stack(each) for each in zip(problem(1), problem(2), strict=True)]
    rng = np.random.default_rng(0)
    direction = [rng.standard_normal(x.shape) for x in batch]

    def exact(step):
        *tokens, state = (x + step * d for x, d in zip(batch, direction, strict=True))
        flat, offsets = map(np.concatenate, tokens), TOKENS * np.arange(3)
        return np.square(reference.delta_rule(*flat, offsets, state, scale=DEPTH**-0.5)[0]).sum()

    grads = jax.jit(jax.grad(lambda x: jnp.square(jax.vmap(kernels.delta_rule)(*x)[0]).sum()))(
        batch
    )
    slope = sum(np.vdot(grad, d) for grad, d in zip(grads, direction, strict=True))
    assert slope == pytest.approx((exact(1e-6) - exact(-1e-6)) / 2e-6, rel=1e-4)


def test_a_long_sequence_takes_little_more_memory_than_its_inputs():
    shapes = [jax.ShapeDtypeStruct((1 << 15, *x.shape[1:]), x.dtype) for x in problem()[:5]]
    memory = kernels.delta_rule.lower(*shapes).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes


def test_a_convolution_goes_on_from_its_history():
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in ((6, 5), (4, 5), (5,)))
    history, parts = None, []
    for part in np.split(x, 3):  # Each is shorter than the history.
        y, history = kernels.causal_conv1d(part, weight, bias, history)
        parts.append(y)
    want = reference.convolve(np.pad(x, ((3, 0), (0, 0))).astype(float), weight, bias, False)
    testing.assert_close((np.concatenate(parts), history), (want, x[-3:]))


def test_wrong_shapes_are_named():
    q, k, v, g, beta, state = problem()
    with pytest.raises(ValueError, match=r"state: expected shape \[4, 8, 16\], got \[4, 16, 8\]"):
        kernels.delta_rule(q, k, v, g, beta, state.mT)
    with pytest.raises(ValueError, match="multiple of the 2 key heads, got 3"):
        kernels.delta_rule(q, k, v[:, :3], g, beta)
    with pytest.raises(ValueError, match=r"weight: expected shape \[W, 4\], got \[4, 3\]"):
        kernels.causal_conv1d(g, np.ones((4, 3)))
