"""Operations that the generated kernels do not reach, against PyTorch or plain Python."""

import itertools

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def apply(inputs, outputs, function: tl.constexpr, N: tl.constexpr):
    results = function(*[tl.load(each + tl.arange(0, N)) for each in inputs])
    for n in tl.static_range(len(results)):
        tl.store(outputs[n] + tl.arange(0, results[n].numel), tl.ravel(results[n]))


def check(function, inputs, wanted, rtol=0, atol=0):
    """`function` takes the inputs as rows, and gives a tuple of blocks."""
    outputs = tuple(torch.zeros(x.shape, dtype=x.dtype).npu() for x in wanted)
    apply[(1,)](tuple(x.flatten().npu() for x in inputs), outputs, function, inputs[0].numel())
    torch.testing.assert_close([x.cpu() for x in outputs], wanted, rtol=rtol, atol=atol)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def philox(seed, counter):
    """The first word of Philox-4x32-10, from Salmon and others' paper of 2011."""
    words, keys = (counter, 0, 0, 0), divmod(seed, 2**32)[::-1]
    for _ in range(10):
        (a, b), (c, d) = divmod(0xCD9E8D57 * words[2], 2**32), divmod(0xD2511F53 * words[0], 2**32)
        words = a ^ words[1] ^ keys[0], b, c ^ words[3] ^ keys[1], d
        keys = (keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32
    return words[0]


def test_random_numbers_are_philoxs():
    @triton.jit
    def draw(counters):
        return tl.randint(2**40 + 7, counters).to(tl.uint32), tl.rand(2**40 + 7, counters)

    assert philox(0, 0) == 0x6627E8D5  # The authors' own test vector.
    bits = torch.tensor([philox(2**40 + 7, n) for n in range(40)])
    uniform = torch.minimum(bits, 2**32 - 1 - bits) / 2**31
    check(draw, [torch.arange(40, dtype=torch.int32)], [bits, uniform], atol=2e-7)


@pytest.mark.parametrize("bits", [32, 64])
def test_unsigned_integers_divide_shift_and_compare_past_the_sign_bit(bits):
    @triton.jit
    def unsigned(x, y):
        kind: tl.constexpr = tl.uint32 if x.dtype == tl.int32 else tl.uint64
        x, y = x.to(kind), y.to(kind)
        return x // y, x % y, x >> 3, x < y, tl.maximum(x, y), x.to(tl.float32)

    def held(numbers):
        signed = [(n + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) for n in numbers]
        return torch.tensor(signed, dtype=getattr(torch, f"int{bits}"))

    pairs = [*itertools.product([1, 7, 2 ** (bits - 1), 2**bits - 3, 2**bits - 1], repeat=2)]
    rows = [(x // y, x % y, x >> 3, x < y, max(x, y)) for x, y in pairs]
    wanted = [*map(held, zip(*rows, strict=True)), torch.tensor([float(x) for x, _ in pairs])]
    check(unsigned, [*map(held, zip(*pairs, strict=True))], wanted)


def test_clamp_passes_over_nan_by_default():
    @triton.jit
    def clamped(x):
        return (tl.clamp(x, -1.0, 2.0),)

    x = torch.tensor([-3.0, 0.5, torch.inf, torch.nan])
    check(clamped, [x], [torch.tensor([-1.0, 0.5, 2.0, -1.0])])


@triton.jit
def order(x, y):
    if x < y:
        return x, y
    return y, x


@triton.jit
def exchange(x0, x1, y0, y1):
    return x1 + y0, x0 - y1


def test_a_mapped_function_may_branch_and_take_several_lanes():
    @triton.jit
    def mapped(x, y):
        low, high = tl.map_elementwise(order, x.reshape(4, 8), y.reshape(4, 8))
        return low, high, tl.map_elementwise(exchange, x, y, pack=2)[0]

    x, y = normal(2, 32)
    packed = torch.stack([x[1::2] + y[::2], x[::2] - y[1::2]], 1).flatten()
    check(mapped, [x, y], [torch.minimum(x, y), torch.maximum(x, y), packed])


@triton.jit
def welford(mean, spread, count, other_mean, other_spread, other_count):
    step, total = other_mean - mean, count + other_count
    share = other_count / total
    return mean + step * share, spread + other_spread + step * step * count * share, total


@triton.jit
def restart(total, started, x, starts):
    if starts:
        return x, starts
    return total + x, started


def test_combining_functions_take_mixed_tuples_and_may_return_early():
    @triton.jit
    def combined(x, starts):
        rows = x.reshape(20, 2)
        mean, spread, _ = tl.reduce((rows, rows * 0, rows * 0 + 1), 0, welford)
        return mean, spread, tl.associative_scan((x, starts != 0), 0, restart)[0]

    x, starts = normal(20, 2), torch.arange(40) % 8 == 0
    wanted = [x.mean(0), 19 * x.var(0), x.reshape(5, 8).cumsum(1)]
    check(combined, [x, starts], wanted, atol=1e-5)


def test_lanes_are_picked_and_reordered():
    @triton.jit
    def picked(x):
        rows = x.reshape(4, 16)
        value, position = tl.max(rows, 1, return_indices=True)
        return value, position, tl.topk(rows, 4), tl.flip(rows, 0), tl.cat(x, -x, can_reorder=True)

    x = normal(4, 16)
    check(picked, [x], [*x.max(1), x.topk(4).values, x.flip(0), torch.cat([x, -x])])


def test_the_librarys_functions_that_are_made_of_others():
    @triton.jit
    def library(x):
        bits = (x * 100).to(tl.int32).reshape(3, 20)
        return tl.softmax(x), tl.sigmoid(x), tl.xor_sum(bits, 0), tl.reduce_or(bits, 0)

    x = normal(60)
    a, b, c = (x * 100).int().reshape(3, 20)
    check(library, [x], [x.softmax(0), x.sigmoid(), a ^ b ^ c, a | b | c], rtol=1e-6)


def test_a_histogram_counts_only_the_lanes_that_its_mask_lets_through():
    @triton.jit
    def counted(x):
        return (tl.histogram(x, 256, mask=x % 3 != 0),)

    x = (torch.arange(512) ** 2).to(torch.uint8)
    check(counted, [x], [x[x % 3 != 0].bincount(minlength=256)])


def test_a_product_of_float16_is_rounded_once():
    @triton.jit
    def product(x, y):
        return (tl.dot(x.reshape(1, 64), y.reshape(64, 1), out_dtype=tl.float16),)

    x = torch.tensor([2048.0, *[1.0] * 62, 0.0], dtype=torch.float16)
    check(product, [x, torch.ones_like(x)], [torch.tensor([2110.0])])


def test_scalars_are_joined_split_and_reshaped():
    @triton.jit
    def scalars(x):
        first, second = tl.split(x)
        return tl.join(second, first), tl.reshape(tl.sum(x, keep_dims=True), ()) + x

    check(scalars, [torch.tensor([1, 5])], [torch.tensor([5, 1]), torch.tensor([7, 11])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_long_rows_give_their_extremes_and_the_first_lane_that_has_each(dtype):
    @triton.jit
    def extremes(x):
        rows = x.reshape(3, 160, 1)
        most, first = tl.max(rows, 1, return_indices=True)
        return most, first, tl.min(rows, 1), tl.argmin(rows, 1), tl.sum(rows.to(tl.int32), 1)

    x = normal(3, 160).clamp(-1, 1).mul(4).round().to(dtype)
    x[1, -1], x[2, :70] = 5, 0
    check(extremes, [x], [*x.max(1), *x.min(1), x.long().sum(1)])


def test_nan_has_the_same_effect_on_a_long_row_as_on_a_short_one():
    @triton.jit
    def extremes(x):
        kept = tl.max(x, 0, keep_dims=True, propagate_nan=True)
        return tl.max(x, 0, keep_dims=True), kept != kept, tl.argmax(x, 0, keep_dims=True)

    for size in (100, 256):
        x = -torch.arange(size).float()
        x[40] = torch.nan
        check(extremes, [x], [torch.tensor([each]) for each in (0.0, True, 41)])


@pytest.mark.parametrize("size", [48, 80])
def test_a_slice_may_overhang_its_block_if_those_lanes_are_discarded(size):
    @triton.jit
    def copy(x, out, SIZE: tl.constexpr):
        block = tl.load(x + tl.arange(0, 64))
        for start in range(-5, 64, SIZE):
            at = start + tl.arange(0, SIZE)
            part = tl.extract_slice(block, [start], [SIZE], [1])
            tl.store(out + at, part, mask=(at >= 0) & (at < 64))

    x, out = normal(64), torch.zeros(64).npu()
    copy[(1,)](x.npu(), out, size)
    assert torch.equal(out.cpu(), x)


def test_a_kernel_that_is_too_long_to_optimise_gives_the_same_numbers():
    @triton.jit
    def unrolled(x, out, STEPS: tl.constexpr):
        lanes, total = tl.arange(0, 128), tl.zeros([128], tl.float32)
        for step in tl.static_range(STEPS):
            row = tl.load(x + step * 128 + lanes)
            total = total * 0.5 + tl.exp(row - tl.max(row))
            tl.store(out + step * 128 + lanes, total)

    x = torch.randn(80, 128, generator=torch.Generator().manual_seed(0))
    unrolled[(1,)](x.npu(), out := torch.empty_like(x, device="npu"), len(x))
    steps = torch.arange(len(x), dtype=torch.float64)
    want = (0.5 ** (steps[:, None] - steps)).tril() @ (x - x.amax(1, keepdim=True)).double().exp()
    torch.testing.assert_close(out.cpu(), want.float())
