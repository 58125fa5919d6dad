"""An accelerator's routes: their numbers on any machine, and the programs lowered for CUDA."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels import Bits, mla_prefill, mla_sparse
from sim_npu.kernels.attention import parallel_grouped, parallel_prefill
from sim_npu.kernels.attention.grouped import grouped_decode
from sim_npu.kernels.attention.listed import Listed, attend_listed
from sim_npu.kernels.attention.sparse import index_scores
from sim_npu.kernels.core import products, programs
from sim_npu.kernels.experts import expert_product
from sim_npu.kernels.matmul import linear
from tests.cards import as_on_a_card
from tests.kernels.attention import test_prefill as prefill
from tests.kernels.attention import test_research as research
from tests.kernels.attention.test_grouped import RUNS, Case

BF16 = jnp.bfloat16


@pytest.fixture(scope="class")
def small_steps():
    """Takes the accelerator's routes, inside `jit` too, with steps that small inputs outgrow."""
    with pytest.MonkeyPatch.context() as patch, as_on_a_card(), programs._target(True):
        patch.setattr(parallel_prefill, "_MOST_SCORES", 1 << 16)
        patch.setattr(parallel_grouped, "_MOST_TILES", 16)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("small_steps")
class TestPrefill:
    """Every test of the CPU's route."""

    def test_gradients(self):
        research.test_gradients_match_dense_autodiff_and_finite_differences(
            research.prefill, research.dense_prefill, research.prefill_arguments(), 300
        )
        research.test_gradient_memory_is_linear_in_the_length()

    def test_new_runs_and_a_new_scale_compile_nothing(self, compilations):
        arrays, stop = prefill.operands(40, 50), np.arange(40)
        mla_prefill(*arrays, scale=1.0, stop=stop)
        with compilations() as seen:
            mla_prefill(*arrays, scale=0.5, stop=stop[::-1])
        assert not seen

    @pytest.mark.parametrize("dtypes", [(BF16, np.float16, BF16), (BF16, BF16, np.float32)])
    def test_mixed_types_lose_no_digits(self, dtypes):
        q, _, k, _, v = prefill.operands(70, 70)
        q, k, v = (x.astype(dtype) for x, dtype in zip((q, k, v), dtypes, strict=True))
        want = prefill.oracle(q, None, k, None, v, [0] * 70, [70] * 70)
        prefill.assert_matches(prefill.kernel(q, None, k, None, v), want, BF16)

    @pytest.mark.parametrize("dtype", [BF16, np.float16])
    def test_weights_keep_the_digits_and_the_range_that_half_precision_lacks(self, dtype):
        q, k = np.ones((70, 2, 1), dtype), np.float32([0, -0.5, *[-26] * 62]).astype(dtype)
        k, v = k.reshape(-1, 1, 1), np.full((64, 1, 1), 3e4, dtype)
        v[:2, 0, 0] = -0.703125, 1  # These nearly cancel, and leave the others' tiny weights.
        want = prefill.oracle(q, None, k, None, v, [0] * 70, [64] * 70)[0]
        got = np.asarray(prefill.kernel(q, None, k, None, v)[0], float)
        np.testing.assert_allclose(got, want, rtol=prefill.ROUNDING[dtype])


for name, test in vars(prefill).items():
    if name.startswith("test_"):
        setattr(TestPrefill, name, staticmethod(test))


@pytest.mark.usefixtures("small_steps")
class TestGrouped:
    @pytest.mark.parametrize(
        ("layout", "dtype", "int8"),
        [
            ("rows", np.float32, False),
            ("heads", BF16, False),
            ("nz", np.float16, False),
            ("rows", BF16, True),
            ("nz", np.float16, True),
        ],
    )
    def test_sequences_that_span_large_and_small_steps(self, layout, dtype, int8):
        Case([*RUNS, (50, 7000), (0, 1)], dtype, int8=int8).check(layout)

    def test_a_bad_key_reaches_only_its_own_sequence_and_heads(self):
        case = Case([*RUNS, (50, 7000), (0, 1)], np.float32)
        case.pools[0][case.table[6, 3], 0, 0, 0] = np.nan
        with np.errstate(invalid="ignore"):
            assert np.isnan(case.expected()[1]).sum() == 3
            case.check()

    def test_new_runs_compile_nothing_and_may_all_be_empty(self, compilations):
        (case := Case(RUNS, np.float32)).check()
        case.stop = case.start
        with compilations() as seen:
            case.check()
        assert not seen


def test_steps_of_their_real_sizes():
    arrays = prefill.operands(1100, 2300, heads=2, dtype=BF16)
    want = prefill.oracle(*arrays, np.zeros(1100, int), np.arange(1201, 2301))
    with as_on_a_card():
        prefill.assert_matches(prefill.kernel(*arrays, causal=True), want, BF16)
        Case([(0, 90_000), *RUNS], BF16).check()


def bits(*shape, dtype=BF16):
    return Bits(jax.ShapeDtypeStruct(shape, jnp.uint16), dtype)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def lowered(platform, function, *arguments):
    program = jax.jit(lambda *own: function(*own)).trace(*arguments)
    return program.lower(lowering_platforms=(platform,)).as_text()


def causal(q, k, v):
    return mla_prefill(q, None, k, None, v, scale=0.1, causal=True)


def prefill_of(heads, dtype=BF16):
    return causal, *(bits(2048, heads, width, dtype=dtype) for width in (192, 192, 128))


def gradient_of(heads):
    x = jax.ShapeDtypeStruct((2048, heads, 128), BF16)
    return jax.grad(lambda *own: causal(*own).sum().astype(jnp.float32)), x, x, x


def grouped_of(batch, dtype=BF16):
    q, pool = bits(batch, 32, 128, dtype=dtype), bits(99, 128, 1024, dtype=dtype)
    return grouped_decode, q, pool, pool, ints(batch, 2), ints(batch), ints(batch), 0.1


def products_in(text):
    """The element type of each product's factors, and the size of its result."""
    found = re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>.* -> tensor<([\dx]*)x\w+>", text)
    return [(kind, math.prod(map(int, shape.split("x")))) for kind, shape in found]


@pytest.mark.parametrize("problem", [prefill_of, gradient_of, grouped_of])
def test_on_cuda_more_heads_or_sequences_make_larger_products_and_not_more_steps(problem):
    def growth(platform):
        few, many = (products_in(lowered(platform, *problem(count))) for count in (2, 8))
        return {large / small for (_, small), (_, large) in zip(few, many, strict=True)}

    assert (growth("cuda"), growth("cpu")) == ({4}, {1})


def test_a_step_of_prefill_is_bounded_for_any_number_of_heads():
    for heads in (1, 128, 1000):
        sizes = [size for _, size in products_in(lowered("cuda", *prefill_of(heads)))]
        assert 4 * max(sizes) <= 256 << 20


def every_kernel(dtype):
    half = partial(bits, dtype=dtype)
    part = Listed(half(9, 128, 1, 64), None, ints(4, 128), ints(4, 1), ints(4, 1), (128,))
    pools = half(9, 128, 1, 64), half(9, 128, 1, 16)
    sparse = half(2, 16, 64), half(2, 16, 16), *pools, ints(2, 4), ints(2, 200)
    expert = partial(expert_product, antiquant=None, transposed=False, dtype=dtype)
    dense = partial(linear, bias=None, columns=96, transposed=True)
    return {
        "prefill": prefill_of(2, dtype),
        "grouped": grouped_of(2, dtype),
        "sparse": (partial(mla_sparse, scale=0.1), *sparse),
        "scores": (index_scores, half(4, 8, 64), half(4, 8), None, half(300, 64), None),
        "listed": (attend_listed, half(4, 1, 16, 64), [part], np.zeros(16, np.float32), 0.1, 4),
        "linear": (dense, half(16, 1, 64), half(96, 64)),
        "linear, one row": (dense, half(1, 1, 64), half(96, 64)),
        "expert": (expert, half(16, 64), half(64, 96)),
        "expert, one row": (expert, half(1, 64), half(64, 96)),
    }


@pytest.mark.parametrize("name", every_kernel(BF16))
@pytest.mark.parametrize(("dtype", "kind"), [(BF16, "bf16"), (jnp.float16, "f16")])
def test_on_cuda_factors_stay_half_whatever_the_hosts_cpu(name, dtype, kind, monkeypatch, request):
    request.addfinalizer(jax.clear_caches)
    texts = []
    for native in (False, True):
        monkeypatch.setattr(products, "_native", native)
        jax.clear_caches()
        texts.append(lowered("cuda", *every_kernel(dtype)[name]))
    assert texts[0] == texts[1]
    assert {found for found, _ in products_in(texts[0])} == {kind}
