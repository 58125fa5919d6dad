"""The paged kernel against dense float64 attention."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from sim_npu.kernels import Bits, Int8, mla_decode
from sim_npu.kernels.attention import backends
from sim_npu.kernels.core import shares, threads
from tests.cards import on_the_host

SCALE = 0.4  # Scores then spread over about +-6, so the softmax is peaked.
HEADS, WIDTH, ROPE = 3, 24, 8


@pytest.fixture(autouse=True, params=["loop", "xla"])
def backend(request):
    with backends.using(request.param):
        yield request.param


def bits(x):
    return Bits(x.view(f"uint{8 * x.itemsize}"), x.dtype)


class Problem:
    """Dense sequences, and the same keys in shuffled pages with garbage in all that is unused."""

    def __init__(self, lengths, *, page=16, dtype=np.float32, int8=False, columns=160, seed=0):
        rng = np.random.default_rng(seed)
        self.lengths = np.array(lengths, np.int32)
        batch, pages = len(lengths), len(lengths) * columns

        def normal(*shape):
            return rng.standard_normal(shape).astype(dtype)

        def latent(*shape):
            return rng.integers(-128, 128, shape, np.int8) if int8 else normal(*shape)

        self.q = latent(*self.lengths.shape, HEADS, WIDTH)
        self.q_rope = normal(*self.lengths.shape, HEADS, ROPE)
        self.keys = [(latent(n, WIDTH), normal(n, ROPE)) for n in map(np.max, self.lengths)]
        self.kv = np.full((pages, page, 1, WIDTH), 127 if int8 else np.nan, self.q.dtype)
        self.kv_rope = np.full((pages, page, 1, ROPE), np.inf, dtype)
        self.table = rng.integers(-(2**31), 2**31, (batch, columns), np.int32)
        for b, ids in enumerate(rng.permutation(pages).reshape(batch, columns)):
            column, row = np.divmod(np.arange(len(self.keys[b][0])), page)
            self.table[b, column] = ids[column]
            self.kv[ids[column], row, 0], self.kv_rope[ids[column], row, 0] = self.keys[b]

    @property
    def arguments(self):
        return self.q, self.q_rope, self.kv, self.kv_rope, self.table, self.lengths

    def oracle(self, bias=None, quant=None):
        out, lse = np.zeros(self.q.shape), np.full(self.q.shape[:-1], -np.inf)
        for index in np.ndindex(lse.shape):
            token, head, n = index[:-1], index[-1], self.lengths[index[:-1]]
            latent, rope = (x[:n].astype(float) for x in self.keys[index[0]])
            s = latent @ self.q[index].astype(float) * (quant.qk_descale[head] if quant else 1)
            s = SCALE * (s + rope @ self.q_rope[index].astype(float))
            s = s if bias is None else s + bias[token][:n]
            if not np.isfinite(s).any():
                continue
            lse[index] = np.logaddexp.reduce(s)
            if quant is None:
                out[index] = np.exp(s - lse[index]) @ latent
                continue
            for tile in (slice(j, j + quant.tile) for j in range(0, n, quant.tile)):
                top = s[tile].max()
                levels = np.rint((127 * np.exp(s[tile] - top)).astype(np.float16)).astype(float)
                part = np.exp(top - lse[index]) / 127 * levels @ latent[tile]
                out[index] += quant.pv_descale[head] * part
        return out, lse

    def check(self, got, tolerance=2e-5, **options):
        for actual, wanted, limit in zip(
            got, self.oracle(**options), (tolerance, 2e-5), strict=True
        ):
            actual = np.asarray(actual, np.float64)
            np.testing.assert_allclose(actual, wanted, rtol=limit, atol=limit, strict=True)


def decode(*arguments, **options):
    return mla_decode(*arguments, scale=SCALE, return_lse=True, **options)


def to_nz(pool, c):
    return np.ascontiguousarray(pool.reshape(*pool.shape[:2], -1, c).swapaxes(1, 2))


def test_any_lengths_match_the_oracle_with_one_compilation(caplog):
    edges = [1, 15, 16, 17, 128, 129, 256, 257, 384, 385, 640, 641, 1024, 1025, 2560, 0]
    random = np.random.default_rng(1).integers(0, 2561, 16)
    batches = [[0, 0, 0, 0], [0, 5, 0, 0], *np.reshape([*edges, *random], (-1, 4))]
    decode(*Problem(batches[0]).arguments)
    with jax.log_compiles():
        for seed, lengths in enumerate(batches):
            problem = Problem(lengths, seed=seed)
            problem.check(decode(*problem.arguments))
        mla_decode(*problem.arguments, scale=0.1)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2**-11), (bfloat16, 2**-8)])
def test_half_precision_is_rounded_once_and_bits_change_nothing(dtype, tolerance):
    problem = Problem([200, 3], dtype=dtype, page=7, columns=30)
    out, lse = decode(*map(jnp.asarray, problem.arguments))
    assert (out.dtype, lse.dtype) == (dtype, np.float32)
    problem.check((out, lse), tolerance)
    raw = mla_decode(*map(bits, problem.arguments[:4]), *problem.arguments[4:], scale=SCALE)
    assert raw.dtype == dtype
    np.testing.assert_array_equal(raw.array, np.asarray(out).view(np.uint16), strict=True)


def test_draft_tokens_see_their_own_lengths_in_an_nz_cache():
    problem = Problem([[1023, 1024, 1025], [0, 1, 2], [900, 5, 0]])
    q, q_rope, kv, kv_rope, *rest = problem.arguments
    problem.check(decode(q, q_rope, to_nz(kv, 8), to_nz(kv_rope, 4), *rest, layout="nz"))


def test_bias_covers_a_window_and_may_hide_whole_tiles():
    problem = Problem([[1300, 1300], [1500, 1500], [40, 40]])
    bias = np.random.default_rng(2).standard_normal((3, 2, 1100)).astype(np.float32)
    bias[0, 0] = bias[2, 1] = -np.inf
    starts = np.array([0, 300, -10], np.int32)
    dense = np.stack(
        [np.pad(x, [(0, 0), (10 + s, 500 - s)])[:, 10:] for x, s in zip(bias, starts, strict=True)]
    )
    got = decode(*problem.arguments[:5], problem.lengths[:, 0], bias=bias, bias_start=starts)
    problem.check(got, bias=dense)


@pytest.mark.parametrize("tile", [128, 512])
def test_int8_rounds_probabilities_tile_by_tile(tile):
    problem = Problem([[1700, 1701], [130, 0]], int8=True)
    quant = Int8(np.float32([2e-4, -1e-4, 3e-4]), np.float32([0.01, 0.02, -0.01]), tile)
    got = decode(bits(problem.q), *problem.arguments[1:], quant=quant)
    # A probability on a rounding boundary may fall on either side in float32.
    problem.check(got, 1e-3, quant=quant)
    other = problem.oracle(quant=Int8(quant.qk_descale, quant.pv_descale, 640 - tile))[0]
    assert np.abs(got[0] - other).max() > 3e-3


def test_stray_pages_and_overlong_sequences_give_nan():
    problem = Problem([40, 40, 2560, 40])
    wanted = problem.oracle()[0][3]
    problem.table[0, 2], problem.table[1, 0], problem.lengths[2] = len(problem.kv), -1, 2**31 - 1
    out, lse = map(np.asarray, decode(*problem.arguments))
    assert np.isnan(out[:3]).all() and np.isnan(lse[:3]).all()
    np.testing.assert_allclose(out[3], wanted, atol=2e-5)


@pytest.mark.parametrize("backend", ["loop"], indirect=True)
@on_the_host
def test_a_batch_run_in_shares_is_the_same_and_compiles_only_its_join(monkeypatch, compilations):
    problem = Problem([700, 0, 300, 900])
    whole = decode(*problem.arguments)
    monkeypatch.setattr(threads, "cores", lambda: 3)
    shares._select.clear_cache()
    with compilations() as seen:
        for least_work, count in ((1, 3), (1000 * (HEADS + 16), 2)):
            monkeypatch.setattr(shares, "_LEAST_WORK", least_work)
            assert len(set(shares._deal(np.array(problem.lengths), HEADS))) == count
            for a, b in zip(decode(*problem.arguments), whole, strict=True):
                np.testing.assert_array_equal(a, b, strict=True)
    assert [each["fun_name"] for each in seen] == ["jit(_select)"]
    problem.check(jax.jit(lambda: decode(*problem.arguments))())


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: lambda xs: jax.lax.map(f, xs)])
def test_works_under_jit_vmap_and_scan(transform):
    problems = [Problem(lengths, columns=12) for lengths in ([150, 0], [3, 129])]
    stacked = [np.stack(x) for x in zip(*(p.arguments for p in problems), strict=True)]
    out, lse = jax.jit(transform(lambda arguments: decode(*arguments)))(stacked)
    for index, problem in enumerate(problems):
        problem.check((out[index], lse[index]))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_the_pool_is_not_copied(dtype):
    def pool(width):
        shape = 2**16, 16, 1, width
        if dtype == bfloat16:
            return Bits(jax.ShapeDtypeStruct(shape, np.uint16), dtype)
        return jax.ShapeDtypeStruct(shape, dtype)

    q, q_rope, _, _, *rest = Problem([5], dtype=dtype, columns=4).arguments
    compiled = jax.jit(decode).lower(q, q_rope, pool(WIDTH), pool(ROPE), *rest).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 24))}, "q: expected shape [B, H, C] or [B, G, H, C], got [2, 24]"),
        ({"q": np.zeros((2, 3, 24), np.int8)}, "q: expected floating values, got int8"),
        ({"q": Bits(np.zeros((2, 3, 24), np.uint8), bfloat16)}, "to hold uint16, got uint8"),
        ({"q_rope": np.zeros((2, 4, 8))}, "q_rope: expected shape [2, 3, R], got [2, 4, 8]"),
        ({"kv": np.zeros((8, 16, 1, 32))}, "kv: expected shape [N, S, 1, 24]"),
        ({"kv_rope": np.zeros((7, 16, 1, 8))}, "kv_rope: expected shape [8, 16, 1, 8]"),
        ({"block_table": np.zeros((2, 0), np.int32)}, "No dimension may be 0"),
        ({"lengths": np.zeros(2)}, "lengths: expected integer values"),
        ({"bias": np.zeros((2, 1, 5))}, "bias: expected shape [2, W]"),
        ({"bias_start": np.zeros(2, np.int32)}, "without a bias"),
        ({"layout": "nz"}, "Is the layout really 'nz'?"),
        ({"layout": "NZ"}, "expected 'nd' or 'nz'"),
        ({"quant": Int8(np.ones(3), np.ones(3), 128)}, "q: expected int8 values"),
    ],
)
def test_mistakes_are_named(change, message):
    names = "q", "q_rope", "kv", "kv_rope", "block_table", "lengths"
    arguments = dict(zip(names, Problem([5, 6], columns=4).arguments, strict=True))
    with pytest.raises(ValueError, match=re.escape(message)):
        decode(**arguments | change)
