"""What kernels compute in Triton-Ascend's dialect."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

exp = tl.exp  # Modules bind such names before the dialect is installed.
SEVEN: tl.constexpr = 7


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
    """A function of two rows gives a tuple of rows."""
    lanes = tl.arange(0, N)
    rows = function(tl.load(x + lanes), tl.load(y + lanes))
    for row in tl.static_range(len(rows)):
        tl.store(out + row * N + lanes, rows[row])
    tl.store(out + 32 * N, len(rows))


def applied(function, x, y, dtype=torch.bfloat16):
    out = torch.zeros(33, len(x), device="npu")
    apply[(1,)](on_npu(x, dtype), on_npu(y, dtype), out, function, len(x))
    return host(out)[: int(out[32, 0])]


def assert_rows(got, *rows, rtol=0.0):
    wanted = np.stack([np.broadcast_to(row, got.shape[1:]) for row in rows]).astype(np.float64)
    np.testing.assert_allclose(got, wanted, rtol=rtol, strict=True)


def test_bfloat16_blocks_of_any_size_agree_with_float64():
    @triton.jit
    def function(x, y):
        return (
            x * 2.5 + y,
            tl.where(x < y, -x, tl.maximum(tl.abs(y), 0.5)),
            exp(x),
            tl.sqrt_rn(x * x) + y.floor(),
            x.sum().to(tl.float32) + tl.max(y, 0) + tl.argmin(y, 0),
            tl.cumsum(x, 0).to(tl.bfloat16),
            (x * 64).to(tl.int32).to(tl.bfloat16),
            tl.div_rn(x, y),
        )

    x, y = normal(2, 300)
    assert_rows(
        applied(function, x, y),
        rounded(rounded(x * 2.5) + y),
        np.where(x < y, -x, np.maximum(np.abs(y), 0.5)),
        rounded(np.exp(x)),
        rounded(rounded(np.sqrt(rounded(x * x))) + np.floor(y)),
        rounded(x.sum()) + y.max() + y.argmin(),
        rounded(np.cumsum(x)),
        rounded(np.trunc(x * 64)),
        rounded(x / y),
    )


def test_constants_and_bfloat16_are_promoted_as_in_triton_3_6():
    @triton.jit
    def function(x, y):
        small = (x * 8).to(tl.int8)
        tl.static_assert(tl.cumsum(x).dtype == tl.float32)
        tl.static_assert(tl.max(x, 0, return_indices=True)[0].dtype == tl.float32)
        tl.static_assert(tl.maximum(x, -3.4028235e38).dtype == tl.float32)
        return tl.maximum(x, y) * 1.001, x > 0.999, small < 300, tl.minimum(small, 200) * 100

    x, y = np.array([1, -3, 0.5]), np.array([0, 2, 0.25])
    product = np.float32([1, 2, 0.5]) * np.float32(1.001)
    assert_rows(applied(function, x, y), product, [1, 0, 0], 1, x * 800)


@triton.jit
def three(x):
    return x, x + 1, 2


def test_what_later_front_ends_refuse_still_compiles():
    @triton.jit
    def function(x, y):
        first, second = three(x)
        column = second[:, None, :] + tl.program_id(0)[:, None]
        return first, tl.sum(column, 1), tl.cdiv(SEVEN, 2).to(tl.float32) + y

    assert_rows(applied(function, [1, 2, 3], [0, 0, 1]), [1, 2, 3], [2, 3, 4], [4, 4, 5])


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_logical_operators_take_numbers_and_not_flips_bits():
    @triton.jit
    def function(x, y):
        return x and y, x or y, not x, not x > 0, (x * 0.5).logical_and(y)

    x, y = np.array([0, 2, -1, 4, 0]), np.array([0, 1, 0, 4, 6])
    both = (x != 0) & (y != 0)
    assert_rows(applied(function, x, y, torch.int32), both, (x | y) != 0, ~x, x <= 0, both)


@pytest.mark.filterwarnings("ignore:builtin m")
def test_pythons_min_and_max_work_lane_by_lane():
    @triton.jit
    def function(x, y):
        return min(x, y), max(x, y, 0.5)

    x, y = normal(2, 20)
    assert_rows(applied(function, x, y), np.fmin(x, y), np.fmax(x, y).clip(0.5))


def test_an_unsigned_index_is_never_negative():
    @triton.jit
    def kernel(table, indices, out):
        last, lanes = tl.load(indices + 3), tl.arange(0, 4)
        block, at = tl.load(table + tl.arange(0, 256)), tl.load(indices + lanes)
        counts = tl.histogram(at, 256).to(tl.float32)
        window = tl.make_block_ptr(table, [256], [1], [last], [4], [0])
        tl.store(out + lanes, tl.gather(block, at, 0))
        tl.store(out + 4 + lanes, tl.load(table + at))
        tl.store(out + 8 + lanes, tl.extra.cann.extension.extract_slice(block, [last], [4], [1]))
        tl.store(out + 12 + lanes, tl.load(window))
        tl.store(out + 16 + lanes, tl.extra.cann.extension.get_element(block, [last]))
        tl.store(out + 20 + lanes, tl.sum(counts * block))

    indices, out = [0, 127, 128, 252], torch.zeros(6, 4, device="npu")
    kernel[(1,)](on_npu(range(256), torch.float32), on_npu(indices, torch.uint8), out)
    assert_rows(host(out), indices, indices, range(252, 256), range(252, 256), 252, sum(indices))


def test_a_loaded_boolean_is_int8_but_negates_as_a_boolean():
    @triton.jit
    def kernel(flags, out, count):
        lanes = tl.arange(0, 3)
        loaded = tl.load(flags + lanes)
        for _ in range(count):
            tl.store(out + lanes, loaded + loaded)
        tl.store(out + 3 + lanes, not loaded)
        tl.store(out + 6 + lanes, ~loaded)
        tl.store(out + 9 + lanes, ~(loaded & (lanes < 2)))
        tl.store(flags + lanes, loaded + loaded)

    flags, out = on_npu([1, 0, 1], torch.bool), torch.zeros(4, 3, device="npu")
    kernel[(1,)](flags, out, 2)
    assert out.tolist() == [[2, 0, 2], [0, 1, 0], [0, 1, 0], [-2, -1, -1]]
    assert flags.cpu().view(torch.uint8).tolist() == [1, 0, 1]


def test_division_truncates_and_cdiv_takes_floats():
    @triton.jit
    def function(x, y):
        return x // y, x % y, (x * 1.5) % y, tl.cdiv(x * 1.5, y), tl.cdiv(x * x, 5), tl.ceil(x)

    x, y = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
    got = applied(function, x, y, torch.int32)
    assert_rows(got, np.trunc(x / y), np.fmod(x, y), np.fmod(x * 1.5, y), [6, -5, -5, 6], 10, x)


def test_casts_round_wrap_or_saturate():
    @triton.jit
    def function(x, y):
        whole = y.to(tl.int32)
        return (
            x.to(tl.bfloat16),
            x.to(tl.bfloat16, fp_downcast_rounding="rtz"),
            tl.cast(whole, tl.int8, overflow_mode="trunc"),
            tl.extra.cann.extension.cast(whole, tl.int8, overflow_mode="saturate"),
            y.cast(tl.uint8, overflow_mode="saturate"),
            whole.to(tl.uint8).to(tl.int8, overflow_mode="saturate"),
        )

    got = applied(function, [1 + 2**-8, 1 + 3 * 2**-8, -2 + 2**-9], [300, -300, 5.5], torch.float32)
    floats = [1, 1 + 2**-6, -2], [1, 1 + 2**-7, -2 + 2**-7]
    assert_rows(got, *floats, [44, -44, 5], [127, -128, 5], [255, 0, 5], [44, 127, 5])


def test_extremes_pass_over_nan_unless_told_otherwise():
    @triton.jit
    def function(x, y):
        told = tl.max(x, 0, propagate_nan=True), x.min(propagate_nan=tl.PropagateNan.ALL)
        return tl.max(x), tl.min(x, propagate_nan=tl.PropagateNan.NONE), told[0], told[1], y.max()

    assert_rows(applied(function, [1, np.nan, 3], [np.nan] * 3), 3, 1, np.nan, np.nan, np.nan)


def test_slices_with_constant_and_computed_offsets():
    @triton.jit
    def function(x, y):
        at = tl.program_id(0) + 4
        part = tl.extract_slice(y, offsets=(1,), sizes=(3,), strides=(2,))
        corner = tl.extra.ascend.extension.extract_slice(x.reshape(2, 5), (1, 2), (1, 3), (1, 1))
        return tl.insert_slice(x, part, [at], [3], [1]), x.get_element((at,)), tl.max(corner)

    x, y = normal(2, 10)
    assert_rows(applied(function, x, y), np.r_[x[:4], y[1:6:2], x[7:]], x[4], x[7:].max())


def test_a_slice_at_a_computed_offset_may_be_larger_than_its_block():
    @triton.jit
    def kernel(out):
        lanes = tl.arange(0, 12)
        for at in range(0, 4, 12):
            part = tl.extract_slice(tl.arange(1, 5), (at,), (12,), (1,))
            tl.store(out + at + lanes, part, mask=at + lanes < 4)

    kernel[(1,)](out := torch.zeros(4, device="npu"))
    assert out.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.uint8])
def test_blocks_of_any_size_are_sorted_flipped_and_joined(dtype):
    @triton.jit
    def function(x, y):
        rows = x.reshape(2, 6)
        return (
            tl.sort(x),
            tl.extra.cann.extension.sort(rows, dim=0, descending=True).reshape(12),
            tl.flip(rows).reshape(12),
            rows.flip(0).reshape(12),
            tl.cat(tl.topk(x, 6), tl.topk(y, 6), can_reorder=True),
        )

    x, y = host(on_npu(np.trunc(normal(2, 12) * 40).astype(int), dtype))
    rows, best = x.reshape(2, 6), np.r_[np.sort(x)[:5:-1], np.sort(y)[:5:-1]]
    wanted = np.sort(x), np.sort(rows, 0)[::-1], rows[:, ::-1], rows[::-1], best
    assert_rows(applied(function, x, y, dtype), *map(np.ravel, wanted))


def test_a_histogram_of_int64_leaves_out_what_has_no_bin():
    @triton.jit
    def function(x, y):
        return (tl.histogram(x, 5),)

    x = [0, 3, 3, 2**32 + 1, 4]
    assert_rows(applied(function, x, x, torch.int64), [1, 0, 0, 2, 1])


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_libdevice_agrees_with_scipy(dtype, rtol):
    @triton.jit
    def function(x, y):
        return (
            tl.extra.cann.libdevice.nearbyint(y * 4),
            tl.extra.libdevice.round(y * 4),
            tl.extra.libdevice.atan2(x, y),
            tl.extra.libdevice.lgamma(y),
            tl.extra.libdevice.gamma(y),
            tl.extra.libdevice.erfinv(x),
            tl.extra.libdevice.cyl_bessel_i0(y),
            tl.extra.libdevice.pow(y, 0.3),
            tl.extra.libdevice.ldexp(x, tl.arange(0, 8)),
            tl.extra.libdevice.fast_expf(x),
            tl.extra.libdevice.relu(x),
            tl.extra.libdevice.signbit(x),
            tl.extra.libdevice.isinf(1 / x),
            tl.extra.libdevice.isnan(x / x),
            tl.math.tanh(x),
        )

    x = rounded([-0.0, 1e-6, -0.01, 0.3, 0.5, -0.9, 0.996, 1])
    y = np.array([0.125, 0.375, 0.625, 1.5, 3, 4.25, 7, 12])
    special = scipy.special
    assert_rows(
        applied(function, x, y, dtype),
        *(np.rint(y * 4), np.floor(y * 4 + 0.5), np.arctan2(x, y), special.gammaln(y)),
        *(special.gamma(y), special.erfinv(x), special.i0(y), y**0.3, x * 2 ** np.arange(8)),
        *(np.exp(x), np.maximum(x, 0), np.signbit(x), x == 0, x == 0, np.tanh(x)),
        rtol=rtol,
    )


def test_the_inverse_error_function_is_nan_beyond_one():
    @triton.jit
    def function(x, y):
        return (tl.extra.libdevice.erfinv(x),)

    x = [-3, -1, 1.01, np.inf, np.nan]
    assert_rows(applied(function, x, x), [np.nan, -np.inf, np.nan, np.nan, np.nan])


def test_a_sigmoid_of_bfloat16_is_computed_in_float32():
    @triton.jit
    def function(x, y):
        return tl.sigmoid(x), y.sigmoid()

    x, y = normal(2, 50)
    assert_rows(applied(function, x, y), *scipy.special.expit([x, y]), rtol=1e-6)


def test_libdevice_gives_floats_for_powers_of_integers_and_keeps_int64_exact():
    @triton.jit
    def function(x, y):
        return tl.extra.libdevice.pow(0.5, x), tl.extra.libdevice.abs(y) - 2**60

    got = applied(function, [0, 1, 3], [-(2**60) - 1, 2**60, 2**60 + 3], torch.int64)
    assert_rows(got, [1, 0.5, 0.125], [1, 0, 3])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_nextafter_takes_one_step_in_its_own_type(dtype):
    @triton.jit
    def function(x, y):
        return (tl.extra.libdevice.nextafter(x, y),)

    x, y = np.array([[1, 1, -2, -2, 0, 3, 1], [2, 0, 0, -3, -1, 3, np.nan]], dtype)
    assert_rows(applied(function, x, y, getattr(torch, dtype)), np.nextafter(x, y))


@triton.jit
def next_tile(pointer, axis: tl.constexpr):
    tile = tl.load(pointer, boundary_check=(0, 1), padding_option="zero")
    return tile, pointer.advance((12, 0)) if axis == 0 else tl.advance(pointer, (0, 12))


def test_block_pointers_pass_through_loops_branches_and_calls():
    @triton.jit
    def product(a, b, out, M, K, N: tl.constexpr):
        left = tl.make_block_ptr(a, (M, K), (K, 1), (0, 0), (8, 12), (1, 0))
        right = tl.make_block_ptr(b, (K, N), (N, 1), (0, 0), (12, N), (1, 0))
        total = tl.zeros((8, N), tl.float32)
        for _ in range(0, K, 12):
            x, left = next_tile(left, 1)
            y, right = next_tile(right, 0)
            total = tl.dot(x, y, total, input_precision="hf32")
        target = tl.make_block_ptr(out, (M, N), (N, 1), (-3, 0), (8, N), (1, 0))
        if M > 2:
            target = tl.advance(target, (3, 0))
        tl.store(target, total.to(target.dtype.element_ty), boundary_check=(0,))

    a, b, out = normal(5, 40), normal(40, 6), torch.empty(5, 6, device="npu")
    product[(1,)](on_npu(a), on_npu(b), out, 5, 40, 6)
    np.testing.assert_allclose(host(out), a @ b, atol=1e-5)


def test_masked_lanes_are_zero_unless_nan_is_asked_for():
    @triton.jit
    def kernel(x, out):
        lanes = tl.arange(0, 4)
        pointer = tl.make_block_ptr(x, 2, 1, -1, 4, 0)
        tl.store(out + lanes, tl.load(pointer, boundary_check=(0,), padding_option="nan"))
        tl.store(out + 4 + lanes, tl.load(x + lanes, lanes < 2))
        tl.store(out + 8 + lanes, tl.load(x + lanes, lanes < 2, care_padding=False), lanes < 2)

    out = torch.ones(3, 4, device="npu")
    kernel[(1,)](on_npu([5, 6]), out)
    assert_rows(host(out), [np.nan, 5, 6, np.nan], [5, 6, 0, 0], [5, 6, 1, 1])


@triton.jit
def tile_of(descriptor, row):
    return descriptor.load([row, 0])


def test_tensor_descriptors_pad_loads_and_clip_stores():
    @triton.jit
    def kernel(x, out, rows):
        source = tl.make_tensor_descriptor(x, [rows, 6], [8, 1], [2, 8])
        target = tl.make_tensor_descriptor(out, [rows, 7], [8, 1], [2, 8])
        for row in range(0, source.shape[0], source.block_shape[0]):
            tl.store_tensor_descriptor(target, [row, 0], tile_of(source, row) + 1)
        target.atomic_add([0, 0], tl.load_tensor_descriptor(source, [4, 0]))

    x, out = normal(5, 8), torch.full((6, 8), 9.0, device="npu")
    kernel[(1,)](on_npu(x, torch.float32), out, 5)
    wanted = np.full((6, 8), 9.0)
    wanted[:5, :7] = np.pad(x[:, :6], [(0, 0), (0, 1)]) + 1
    wanted[0, :6] += x[4, :6]
    assert_rows(host(out), *wanted)


def test_index_select_reads_tiles_and_stops_at_the_edge():
    @triton.jit
    def kernel(x, picks, out, width):
        index = tl.load(picks + tl.arange(0, 3))
        tiles = tl.extra.cann.extension.index_select_simd(
            x, 1, index, (2, 5, width), (0, -1, 4), (2, -1, 4)
        )
        tl.store(out + tl.arange(0, 24), tiles.reshape(24))

    x, out = normal(2, 5, 7), torch.empty(2, 3, 4, device="npu")
    kernel[(1,)](on_npu(x), on_npu([4, 0, 2], torch.int32), out, 7)
    np.testing.assert_array_equal(host(out), np.pad(x[:, [4, 0, 2], 4:], [(0, 0), (0, 0), (0, 1)]))


def test_a_scaled_product_multiplies_runs_by_powers_of_two():
    @triton.jit
    def block(x, M: tl.constexpr, N: tl.constexpr):
        return tl.load(x + tl.arange(0, M * N)).reshape(M, N)

    @triton.jit
    def kernel(a, left, b, right, out):
        x, y = block(a, 3, 64), block(b, 64, 5)
        product = tl.dot_scaled(x, block(left, 3, 2), "bf16", y, block(right, 5, 2), "bf16")
        tl.store(out + tl.arange(0, 15), product.reshape(15))

    a, b, out = normal(3, 64), normal(64, 5), torch.empty(3, 5, device="npu")
    left, right = np.rint(normal(3, 2) * 2), np.rint(normal(5, 2))
    kernel[(1,)](on_npu(a), on_npu(left, torch.int8), on_npu(b), on_npu(right, torch.int8), out)
    wanted = (a * 2 ** left.repeat(32, 1)) @ (b * 2 ** right.repeat(32, 1).T)
    np.testing.assert_allclose(host(out), wanted, atol=1e-4)


def test_hints_scopes_and_parallel_loops_change_no_result():
    @triton.jit
    def kernel(out, stop):
        with tl.extra.cann.extension.scope(core_mode="vector"):
            ones = tl.full((2,), 1, tl.int32)
            tl.compile_hint(ones, "any", [1, 2])
            tl.multibuffer(ones, 2)
        for at in tl.extra.cann.extension.parallel(1, stop, 2, bind_sub_block=True):
            tl.store(out + at, tl.sum(ones) * at)
        while stop:
            stop -= 1
            tl.store(out, tl.load(out) + 1)

    out = torch.zeros(5, device="npu")
    kernel[(1,)](out, 4)
    assert out.tolist() == [4, 2, 0, 6, 0]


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_atomic_operations_of_narrow_types_with_lanes_that_share_an_address(dtype):
    @triton.jit
    def count(bins, values, flag):
        lanes = tl.arange(0, 6)
        x = tl.load(values + lanes)
        tl.atomic_add(bins + lanes % 2, x, mask=lanes < 5)
        tl.atomic_max(bins + 2 + lanes % 2, -x - 1)
        tl.atomic_min(bins + 4 + lanes % 2, -x, mask=lanes < 5)
        tl.atomic_cas(flag, 0, tl.program_id(0) + 5)

    bins, flag = on_npu([0, 0, -9, -9, -1, 0], dtype), on_npu([0], torch.int32)
    count[(3,)](bins, on_npu(np.arange(6), dtype), flag)
    assert (bins.tolist(), flag.item()) == ([18, 12, -1, -2, -4, -3], 5)
