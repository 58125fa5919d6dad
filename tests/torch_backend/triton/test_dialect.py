"""What kernels compute: Triton-Ascend's dialect, and the interpreter's corrected arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


def rounded(values):
    return np.asarray(values, np.float64).astype(ml_dtypes.bfloat16).astype(np.float64)


def normal(*shape):
    return rounded(np.random.default_rng(shape).standard_normal(shape))


def on_npu(values, dtype=torch.bfloat16):
    return torch.tensor(np.asarray(values)).to(dtype).npu()


def host(tensor):
    return tensor.cpu().double().numpy()


@triton.jit
def apply(x, y, out, function: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, function(tl.load(x + lanes), tl.load(y + lanes)))


def applied(function, x, y, dtype=torch.bfloat16):
    out = torch.empty(len(x), device="npu")
    apply[(1,)](on_npu(x, dtype), on_npu(y, dtype), out, function, len(x))
    return host(out)


@triton.jit
def scaled(x, y):
    return x * 2.5 + y


@triton.jit
def selected(x, y):
    return tl.where(x < y, -x, tl.maximum(tl.abs(y), 0.5))


@triton.jit
def exponential(x, y):
    return tl.exp(x)


@triton.jit
def reduced(x, y):
    return x.sum().to(tl.float32) + tl.max(y, 0) + tl.argmin(y, 0)


@triton.jit
def scanned(x, y):
    return tl.cumsum(x, 0).to(tl.bfloat16)


@triton.jit
def through_integers(x, y):
    return (x * 64).to(tl.int32).to(tl.bfloat16)


@triton.jit
def through_float8(x, y):
    return (x * 256).to(tl.float8e4nv).to(tl.float32)


@triton.jit
def logical(x, y):
    return tl.where((x > 0 and y > 0) or not x > -1, min(x, y), max(x, y))


@triton.jit
def from_libdevice(x, y):
    return tl.extra.cann.libdevice.nearbyint(x * 4) + tl.extra.cann.libdevice.isnan(y)


@triton.jit
def descending(x, y):
    return tl.extra.cann.extension.sort(x[None, :], dim=1, descending=True).reshape(x.shape)


@triton.jit
def sliced(x, y):
    part = tl.extract_slice(y, offsets=(1,), sizes=(3,), strides=(2,))
    return tl.insert_slice(x, part, [4], [3], [1]) * tl.get_element(x, (5,))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (scaled, lambda x, y: rounded(rounded(x * 2.5) + y)),
        (selected, lambda x, y: np.where(x < y, -x, np.maximum(np.abs(y), 0.5))),
        (exponential, lambda x, y: rounded(np.exp(x))),
        (reduced, lambda x, y: np.full(len(x), rounded(x.sum()) + y.max() + y.argmin())),
        (scanned, lambda x, y: rounded(np.cumsum(x))),
        (through_integers, lambda x, y: rounded(np.trunc(x * 64))),
        (
            through_float8,
            lambda x, y: np.clip(x * 256, -448, 448).astype(ml_dtypes.float8_e4m3fn),
        ),
        (
            logical,
            lambda x, y: np.where((x > 0) & (y > 0) | (x <= -1), np.fmin(x, y), np.fmax(x, y)),
        ),
        (from_libdevice, lambda x, y: np.rint(x * 4)),
        (descending, lambda x, y: np.sort(x)[::-1]),
        (sliced, lambda x, y: rounded(np.r_[x[:4], y[1:6:2], x[7:]] * x[5])),
    ],
    ids=lambda value: value.__name__.strip("<>"),
)
def test_bfloat16_blocks_of_any_size_agree_with_float64(function, reference):
    x, y = normal(2, 300)
    np.testing.assert_array_equal(applied(function, x, y), reference(x, y).astype(np.float64))


def test_casts_round_to_nearest_even_or_towards_zero():
    @triton.jit
    def nearest(x, y):
        return x.to(tl.bfloat16)

    @triton.jit
    def truncated(x, y):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = [1 + 2**-8, 1 + 3 * 2**-8, -2 + 2**-9]
    assert applied(nearest, x, x, torch.float32).tolist() == [1, 1 + 2**-6, -2]
    assert applied(truncated, x, x, torch.float32).tolist() == [1, 1 + 2**-7, -2 + 2**-7]


def test_the_maximum_of_nothing_but_nan_is_no_exception():
    assert np.isnan(applied(reduced, [1, 1], [np.nan, np.nan])).all()


def test_block_pointers_and_dot():
    @triton.jit
    def product(a, b, out, M, K, N: tl.constexpr):
        left = tl.make_block_ptr(a, (M, K), (K, 1), (0, 0), (8, 12), (1, 0))
        right = tl.make_block_ptr(b, (K, N), (N, 1), (0, 0), (12, N), (1, 0))
        total = tl.zeros((8, N), tl.float32)
        for _ in range(0, K, 12):
            tile = tl.load(left, boundary_check=(0, 1), padding_option="zero")
            total += tl.dot(tile, tl.load(right, boundary_check=(0,)))
            left, right = tl.advance(left, (0, 12)), right.advance((12, 0))
        target = tl.make_block_ptr(out, (M, N), (N, 1), (0, 0), (8, N), (1, 0))
        tl.store(target, total.to(target.dtype.element_ty), boundary_check=(0,))

    a, b, out = normal(5, 40), normal(40, 6), torch.empty(5, 6, device="npu")
    product[(1,)](on_npu(a), on_npu(b), out, 5, 40, 6)
    np.testing.assert_allclose(host(out), a @ b, atol=1e-5)


def test_scalars_and_loop_counters_are_typed_as_the_compiler_types_them():
    @triton.jit
    def kernel(x, out, limit, wide: tl.int64):
        first = tl.load(x)
        tl.store(out + tl.arange(0, 2), 7, mask=(first < limit) & (tl.arange(0, 2) == 0))
        tl.store(out + 2, first.to(tl.bfloat16) * limit)
        tl.store(out + 3, (wide << 32) >> 32)
        for step in tl.range(4, 6, loop_unroll_factor=2):
            tl.store(out + step, step.to(tl.float32) / 2)

    out = torch.zeros(6, device="npu")
    kernel[(1,)](torch.ones(1, device="npu"), out, 1 + 2**-12, 3)
    assert out.tolist() == [7, 0, 1 + 2**-12, 3, 2, 2.5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_atomic_sums_with_lanes_that_share_an_address(dtype):
    @triton.jit
    def count(bins, values, flag):
        lanes = tl.arange(0, 6)
        tl.atomic_add(bins + lanes % 2, tl.load(values + lanes), mask=lanes < 5)
        tl.atomic_cas(flag, 0, tl.program_id(0) + 5)

    bins, flag = on_npu([0, 0], dtype), on_npu([0], torch.int32)
    count[(3,)](bins, on_npu(np.arange(6), dtype), flag)
    assert (bins.tolist(), flag.item()) == ([18, 12], 5)


def test_a_slice_outside_its_block_and_a_missing_function_are_refused():
    @triton.jit
    def bessel(x, y):
        return tl.extra.cann.libdevice.j0(x)

    with pytest.raises(ValueError, match=r"extract_slice: .* inside a block of shape \[4\]"):
        applied(sliced, *normal(2, 4))
    with pytest.raises(npu.UnsupportedError, match=r"libdevice\.j0"):
        applied(bessel, *normal(2, 4))


def test_autotuning_runs_the_first_configuration_once_and_takes_ascend_options():
    configs = [triton.Config({"N": n}, multibuffer=True) for n in (3, 5)]

    @triton.autotune(configs, key=["size"])
    @triton.heuristics({"STEP": lambda arguments: arguments["size"] * 2})
    @triton.jit
    def bump(out, size, N: tl.constexpr, STEP: tl.constexpr):
        tl.atomic_add(out + tl.program_id(0), N + STEP)

    out = torch.zeros(3, device="npu")
    bump[lambda meta: (triton.cdiv(meta["size"], meta["N"]),)](out, 6, multibuffer=False)
    assert out.tolist() == [15, 15, 0]


def test_a_warm_up_runs_nothing_and_can_be_launched():
    x, out = on_npu([2, 4]), torch.zeros(2, device="npu")
    compiled = apply.warmup(x, x, out, scaled, 2, grid=(1,))
    assert out.tolist() == [0, 0]
    compiled[(1, 1, 1)](x, x, out)
    assert out.tolist() == [7, 14]


def test_clients_can_work_out_cache_keys():
    from triton.language.extra.cann.extension import get_element

    @triton.jit
    def first(x, N: tl.constexpr):
        return get_element(x, (N,))

    binder = first.device_caches[triton.runtime.driver.active.get_current_device()][-1]
    assert binder(on_npu([1]), 0)[1] != binder(on_npu([1], torch.float32), 0)[1]
    assert first.cache_key != sliced.cache_key
