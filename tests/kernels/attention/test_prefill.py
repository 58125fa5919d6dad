import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from sim_npu.kernels import Bits, DenseBias, mla_prefill
from sim_npu.ops.attention.dense import attend_dense

SCALE = 0.7  # Scores spread by 3 or more, so the softmax is peaked.
BF16 = ml_dtypes.bfloat16
ROUNDING = {np.float32: 2e-5, np.float16: 2**-10, BF16: 2**-7}


def operands(tokens, rows, *, heads=4, key_heads=2, rope_heads=2, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(tokens, heads, 20), (tokens, heads, 6), (rows, key_heads, 20)]
    shapes += [(rows, rope_heads, 6), (rows, key_heads, 9)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def oracle(q, q_rope, k, k_rope, v, start, stop, bias=None):
    """Float64, one query at a time, touching only the rows that it sees."""
    heads = q.shape[1]
    q, q_rope, k, k_rope, v = (
        x if x is None else np.repeat(x.astype(np.float64), heads // x.shape[1], axis=1)
        for x in (q, q_rope, k, k_rope, v)
    )
    out, lse = np.zeros((len(start), heads, v.shape[2])), np.full((len(start), heads), -np.inf)
    for t in range(len(start)):
        j = np.arange(max(start[t], 0), min(stop[t], len(k)))
        if not j.size:
            continue
        scores = SCALE * (q[t] * k[j]).sum(-1)
        if q_rope is not None:
            scores += SCALE * (q_rope[t] * k_rope[j]).sum(-1)
        if bias is not None and 0 <= bias.row[t] < len(bias.values):
            column = j - bias.first_key[t]
            inside = (column >= 0) & (column < bias.values.shape[1])
            added = bias.values[bias.row[t], column[inside]].astype(np.float64)
            scores[inside] += bias.factor * added[:, None]
        lse[t] = np.logaddexp.reduce(scores)
        out[t] = np.einsum("jh,jhd->hd", np.exp(scores - lse[t]), v[j])
    return out, lse


def assert_matches(got, want, dtype=np.float32):
    assert (got[0].dtype, got[1].dtype) == (dtype, np.float32)
    for a, b, error in zip(got, want, (ROUNDING[dtype], 2e-5), strict=True):
        a = np.asarray(a).astype(np.float64)
        np.testing.assert_allclose(a, b, rtol=error, atol=error, equal_nan=False, strict=True)


def kernel(*arrays, **options):
    return mla_prefill(*arrays, scale=SCALE, return_lse=True, **options)


def launcher(*arrays, **options):
    return attend_dense(*arrays, scale=SCALE, **options)


both = pytest.mark.parametrize("attend", [kernel, launcher])


def packed(lengths):
    """The ranges of a causal batch."""
    stop = np.arange(1, sum(lengths) + 1)
    return {"start": np.repeat(np.cumsum(lengths) - lengths, lengths), "stop": stop}


@pytest.mark.parametrize(
    ("tokens", "rows", "dtype"), [(1, 1, np.float32), (300, 700, BF16), (300, 257, np.float16)]
)
def test_causal_is_aligned_bottom_right(tokens, rows, dtype):
    arrays = operands(tokens, rows, rope_heads=1, dtype=dtype)
    want = oracle(*arrays, np.zeros(tokens, int), np.arange(tokens) + rows - tokens + 1)
    assert_matches(kernel(*arrays, causal=True), want, dtype)


@pytest.mark.usefixtures("either_route")
def test_bits_without_a_rotary_part_see_every_key():
    q, _, k, _, v = operands(5, 260, dtype=BF16)
    bits = [x if x is None else Bits(x.view(np.uint16), BF16) for x in (q, None, k, None, v)]
    out, lse = kernel(*bits)
    want = oracle(q, None, k, None, v, [0] * 5, [260] * 5)
    assert_matches((np.asarray(out.array).view(out.dtype), lse), want, BF16)


@both
@pytest.mark.parametrize("seed", range(4))
def test_random_ranges_and_biases_with_nan_in_unseen_rows(attend, seed):
    rng, (tokens, rows) = np.random.default_rng(seed), (270, 900)
    arrays = operands(tokens, rows, seed=seed)
    start = rng.choice(rng.integers(-50, rows, 3), tokens) + rng.integers(0, 20, tokens)
    stop = start + rng.integers(-20, 100 * (seed + 1), tokens)
    j = np.arange(rows)
    for x in arrays[2:]:
        x[~((start[:, None] <= j) & (j < stop[:, None])).any(axis=0)] = np.nan
    mask = rng.standard_normal((40, 70)).astype(np.float16)
    bias = DenseBias(mask, rng.integers(-2, 43, tokens), start + rng.integers(-30, 30, tokens), -2)
    got = attend(*arrays, start=start, stop=stop, bias=bias)
    assert_matches(got, oracle(*arrays, start, stop, bias))


@both
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_reaches_only_the_queries_that_see_it(attend, poison):
    arrays, ranges = operands(30, 30), packed([10, 10, 10])
    want = oracle(*arrays, **ranges)
    arrays[4][14, 1, 3] = poison
    out, lse = map(np.asarray, attend(*arrays, **ranges))
    hit = np.zeros((30, 4), bool)
    hit[14:20, 2:] = True
    assert np.isnan(out[hit]).all()
    assert_matches((out[~hit], lse[~hit]), [x[~hit] for x in want])


def test_a_bias_that_overflows_is_infinite():
    arrays = operands(3, 2)
    bias = DenseBias(
        np.array([[0, 1], [0, 2], [0, -2]], BF16), np.arange(3), np.zeros(3, int), -3e38
    )
    out = np.asarray(kernel(*arrays, bias=bias)[0])
    np.testing.assert_allclose(out[:2], np.tile(arrays[4][0].repeat(2, axis=0), (2, 1, 1)), 1e-6)
    assert np.isnan(out[2]).all()


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_traced_windows_under_vmap_and_scan(over):
    arrays, stop, windows = operands(270, 270), np.arange(1, 271), np.array([1, 40, 999])
    results = jax.jit(over(lambda w: kernel(*arrays, causal=True, start=stop - w)))(windows)
    for i, window in enumerate(windows):
        assert_matches([x[i] for x in results], oracle(*arrays, stop - window, stop))


def test_memory_is_linear_in_length():
    x = jax.ShapeDtypeStruct((20480, 4, 128), jnp.bfloat16)
    program = jax.jit(lambda q, k, v: kernel(q, None, k, None, v, causal=True)).lower(x, x, x)
    assert program.compile().memory_analysis().temp_size_in_bytes < 10 * x.size * x.dtype.itemsize


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.zeros((5, 3, 20))}, "k: expected a number of heads that divides 4, got 3"),
        ({"v": np.zeros((4, 2, 9))}, r"v: expected shape \[5, 2, Dv\], got \[4, 2, 9\]"),
        ({"k_rope": None}, "Pass both or neither"),
        ({"stop": np.zeros(3)}, "stop: expected integer values"),
        ({"bias": DenseBias(np.zeros((2, 2)), np.arange(2), np.arange(3))}, "bias.row: expected"),
    ],
)
def test_misfits_are_named(change, message):
    arrays = dict(zip(("q", "q_rope", "k", "k_rope", "v"), operands(3, 5), strict=True))
    with pytest.raises(ValueError, match=message):
        mla_prefill(**arrays | change, scale=SCALE)


def test_launcher_takes_many_sequences_over_several_chunks_and_surplus_rows():
    lengths = [1, 2] * 600 + [500] + [3] * 100
    arrays, ranges = operands(2610, 2600, heads=2), packed(lengths)
    mask = np.random.default_rng(0).standard_normal((500, 500)).astype(np.float16)
    bias = DenseBias(mask, ranges["stop"] - 1 - ranges["start"], ranges["start"])
    assert_matches(launcher(*arrays, **ranges, bias=bias), oracle(*arrays, **ranges, bias=bias))


def test_launcher_without_any_visible_key():
    nothing = np.zeros(3, int)
    out, lse = launcher(*operands(3, 5), start=nothing, stop=nothing)
    assert (out == 0).all()
    assert (lse == -np.inf).all()
