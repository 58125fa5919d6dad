"""The references for the convolution and the delta rule, against transformers and themselves."""

from types import SimpleNamespace

import numpy as np
import pytest

from sim_npu.reference import linear_attention as reference


@pytest.fixture
def normal():
    return np.random.default_rng(0).standard_normal


def modeling(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def tensors(*arrays):
    torch = pytest.importorskip("torch")
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


def assert_close(got, want, atol=1e-12):
    np.testing.assert_allclose(got, np.asarray(want, float), atol=atol, rtol=0, strict=True)


def rule_inputs(normal, tokens, *, key_heads=2, channels=()):
    q, k = (reference.l2_normalize(normal((tokens, key_heads, 8))) for _ in range(2))
    g = -np.abs(normal((tokens, 4, *channels))) / 4
    return q, k, normal((tokens, 4, 6)), g, reference.write_strength(normal((tokens, 4)))


@pytest.mark.parametrize(("width", "activation"), [(2, None), (4, "silu")])
def test_the_convolutions_are_qwens(normal, width, activation):
    qwen, silu = modeling("qwen3_5"), bool(activation)
    x, weight, bias = normal((9, 5)), normal((width, 5)), normal(5)
    pool = normal((2, width - 1, 5))
    their_x, state, *filters = tensors(x.T[None], pool[1:].swapaxes(1, 2), weight.T, bias)

    y, _ = reference.conv_prefill(x, weight, bias, pool, [0, 9], [1], silu=silu)
    assert_close(y, qwen.causal_conv1d_fn(their_x, *filters, activation=activation)[0].T, 1e-5)
    y, new = reference.conv_update(x, weight, bias, pool, [0, 9], [1], silu=silu)
    assert_close(y, qwen.causal_conv1d_update(their_x, state, *filters, activation)[0].T, 1e-5)
    assert_close(new[1], state[0].T, 1e-6)


@pytest.mark.parametrize("cut", [1, 3, 7])
def test_a_prefill_in_two_calls_equals_one_and_never_reads_a_fresh_slot(normal, cut):
    x, weight, pool = normal((9, 5)), normal((4, 5)), np.full((3, 5, 5), np.nan)
    want, want_pool = reference.conv_prefill(x, weight, None, pool, [0, 9], [2])
    head, pool = reference.conv_prefill(x[:cut], weight, None, pool, [0, cut], [2], [False])
    tail, pool = reference.conv_prefill(x[cut:], weight, None, pool, [0, 9 - cut], [2], [True])
    assert np.isfinite(want).all()
    assert_close(np.vstack([head, tail]), want)
    assert_close(pool, want_pool)
    assert_close(pool[2, :3], x[-3:])
    assert np.isfinite(pool).sum() == x[-3:].size


def test_rejected_drafts_leave_no_trace_in_the_convolution(normal):
    x, weight = normal((12, 5)), normal((4, 5))
    want, _ = reference.conv_prefill(x, weight, None, np.zeros((1, 3, 5)), [0, 12])
    _, pool = reference.conv_prefill(x[:4], weight, None, np.full((1, 5, 5), np.nan), [0, 4])
    done, previous = 4, 1
    for length, good in [(3, 2), (3, 3), (1, 1), (3, 1), (2, 1)]:
        step = np.vstack([x[done : done + good], normal((length - good, 5))])
        y, pool = reference.conv_update(step, weight, None, pool, [0, length], None, [previous])
        assert_close(y[:good], want[done : done + good])
        done, previous = done + good, good


def test_an_update_clamps_its_count_and_keeps_the_last_rows_when_drafts_do_not_fit(normal):
    x, weight, pool = normal((4, 5)), normal((4, 5)), normal((1, 4, 5))
    y, new = reference.conv_update(x, weight, None, pool, [0, 4], None, [9])
    assert_close(y, reference.convolve(np.vstack([pool[0, 1:], x]), weight, None, True))
    assert_close(new[0], np.vstack([x[1:], pool[0, 3:]]))


@pytest.mark.parametrize("call", [reference.conv_prefill, reference.conv_update])
def test_the_convolutions_skip_padding(normal, call):
    x, pool = normal((5, 5)), normal((4, 3, 5))
    y, new = call(x, normal((4, 5)), None, pool, [0, 1, 2, 2, 3, 4], [0, -1, 1, 4, 2])
    assert np.flatnonzero(y.any(axis=1)).tolist() == [3]
    assert np.flatnonzero((new != pool).any(axis=(1, 2))).tolist() == [2]


@pytest.mark.parametrize(
    ("model", "function", "key_heads", "channels"),
    [
        ("qwen3_5", "torch_chunk_gated_delta_rule", 2, ()),
        ("kimi_linear", "chunk_kimi_delta_attention", 4, (8,)),
    ],
)
def test_the_delta_rule_is_that_of_transformers(normal, model, function, key_heads, channels):
    _, _, *rest = rule_inputs(normal, 140, channels=channels)
    raw, initial = normal((2, 140, key_heads, 8)), normal((2, 4, 6, 8))
    batched = [x.reshape(2, 70, *x.shape[1:]) for x in (*raw.repeat(4 // key_heads, 2), *rest)]
    *inputs, state = tensors(*batched, initial.swapaxes(2, 3))
    want, want_states = getattr(modeling(model), function)(
        *inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    q, k = reference.l2_normalize(raw)
    out, states = reference.delta_rule(q, k, *rest, [0, 70, 140], initial, scale=8**-0.5)
    assert_close(out, want.flatten(0, 1), 1e-5)
    assert_close(states, want_states.mT, 1e-5)


@pytest.mark.parametrize("bound", [None, -3.0])
def test_the_gates_are_glms(normal, bound):
    config = SimpleNamespace(
        hidden_size=5, linear_head_dim=8, linear_num_heads=4, linear_lower_bound=bound
    )
    gate = modeling("glm5_next").Glm5NextTextForgetGate(config).requires_grad_(False)
    a_log, dt_bias = normal(4), normal(32)
    gate.A_log.data, gate.dt_bias.data, x = tensors(a_log, dt_bias, normal((1, 3, 5)))
    raw, want = gate.f_b_proj(gate.f_a_proj(x)).numpy().reshape(3, 4, 8), gate(x)[0]
    assert_close(reference.log_decay(raw, a_log, dt_bias, bound), want, 1e-5)
    assert_close(reference.log_decay(raw[..., 0], a_log, dt_bias[::8], bound), want[..., 0], 1e-5)


def test_the_switches_at_zero():
    zeros = np.zeros((1, 4))
    assert_close(reference.l2_normalize(zeros, 0), zeros)
    assert_close(reference.write_strength(zeros), zeros + 0.5)
    assert_close(reference.write_strength(zeros, allow_neg_eigval=True), zeros + 1)


def test_the_delta_rule_in_two_calls_equals_one(normal):
    inputs = rule_inputs(normal, 9)
    want, want_states = reference.delta_rule(*inputs, [0, 9], scale=0.5)
    head, states = reference.delta_rule(*inputs, [0, 4], scale=0.5)
    tail, states = reference.delta_rule(*inputs, [4, 9], states, scale=0.5)
    assert_close(head + tail, want)
    assert_close(states, want_states)


@pytest.mark.parametrize(
    ("slots", "accepted", "first"),
    [([-1, 5, 2, 4], None, 5), ([-1, 5, 2, 4], [0, 2], 2), ([[0] * 4, [5, 2, 4, 1]], [0, 4], 1)],
)
def test_each_token_leaves_its_state_in_its_slot(normal, slots, accepted, first):
    inputs, pool = rule_inputs(normal, 4), normal((6, 4, 6, 8))
    out, new = reference.pooled_delta_rule(
        *inputs, [1, 1, 4], pool, np.array(slots), accepted, scale=0.5
    )
    want_pool = pool.copy()
    for end, slot in enumerate([5, 2, 4], 2):
        want, want_pool[[slot]] = reference.delta_rule(*inputs, [1, end], pool[[first]], scale=0.5)
        assert_close(out[:end], want[:end])
    assert_close(new, want_pool)
