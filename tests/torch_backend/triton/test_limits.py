"""The dtypes and block sizes that Triton-Ascend's compiler refuses."""

import pytest

import sim_npu as npu
from sim_npu.device.chips import find_chip
from tests.helpers import line_of

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

KIB = 256
"""Lanes of float32."""
TIGHT, REFUSED = "triton.tight-buffer", "triton.unified-buffer"


def check(kernel, chip="A2", multibuffer=True, pointer="*fp32", **constants):
    """Only the front end runs. Every parameter but the constants is a pointer."""
    from sim_npu.torch_backend.triton import dialect, limits
    from sim_npu.torch_backend.triton.compiler import reading

    types = {name: "constexpr" if name in constants else pointer for name in kernel.arg_names}
    text = dialect.emit(triton.compiler.ASTSource(kernel, types, constants))
    tree = reading.read(text, dialect.is_library)
    return limits.check(tree, kernel.__name__, find_chip(chip), multibuffer=multibuffer)


def verdict(kernel, **options):
    try:
        return " ".join(finding.rule for finding in check(kernel, **options))
    except npu.LaunchError as error:
        return error.rule


@triton.jit
def in_place(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N).to(tl.int64)
    values = tl.load(x + lanes, mask=lanes < 100, other=0.0)
    tl.store(out + lanes, tl.where(lanes % 2 == 0, tl.exp(values / 3), 0.0), mask=lanes < 100)


@triton.jit
def add(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    first = tl.load(x + lanes)
    second = tl.load(x + N + lanes)
    tl.store(out + lanes, first + second)


@triton.jit
def one_after_another(x, out, N: tl.constexpr):
    for part in tl.static_range(3):
        lanes = part * N + tl.arange(0, N)
        tl.store(out + lanes, tl.load(x + lanes))


@triton.jit
def accumulate(x, out, N: tl.constexpr, STEPS: tl.constexpr = 4):
    total = tl.zeros([N], tl.float32)
    for step in range(STEPS):
        total += tl.load(x + step * N + tl.arange(0, N))
    tl.store(out, tl.sum(total))


@triton.jit
def accumulate_once(x, out, N: tl.constexpr):
    accumulate(x, out, N, 1)


@triton.jit
def accumulate_while(x, out, N: tl.constexpr):
    total = tl.zeros([N], tl.float32)
    while tl.sum(total) < 1:
        total += tl.load(x + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), total)


@triton.jit
def either_branch(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    if tl.program_id(0) == 0:  # noqa: SIM108
        values = tl.load(x + lanes)
    else:
        values = tl.load(x + N + lanes)
    tl.store(out + lanes, values)


@triton.jit
def across_a_branch(x, out, N: tl.constexpr):
    kept = tl.load(x + N + tl.arange(0, N))
    if tl.program_id(0) == 0:
        in_place(x, out, N)
    tl.store(out + tl.arange(0, N), kept)


@triton.jit
def across_a_return(x, out, N: tl.constexpr):
    kept = tl.load(x + N + tl.arange(0, N))
    in_place(x, out, N)
    if tl.program_id(0) == 0:
        return
    tl.store(out + tl.arange(0, N), kept)


@triton.jit
def views(x, out, N: tl.constexpr):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, N // 4)[None, :]
    values = tl.load(x + tl.arange(0, N))
    tile = values.reshape(4, N // 4)
    tl.store(out, tl.sum(values))
    tl.store(out + rows * (N // 4) + columns, tile)


@triton.jit
def repeated(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    once, again = tl.load(x + lanes), tl.load(x + lanes)
    tl.store(out + lanes, once * 1 + again)


@triton.jit
def softmax(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), values - tl.log(tl.sum(tl.exp(values))))


@triton.jit
def unused(x, out, N: tl.constexpr):
    values, spare = tl.load(x + tl.arange(0, N)), tl.zeros([N], tl.float32)
    for step in range(4):
        spare += tl.load(x + step + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), values)


@triton.jit
def only_decides(x, out, N: tl.constexpr):
    if tl.max(tl.load(x + tl.arange(0, N))) > 0:
        tl.store(out, 1.0)


@pytest.mark.parametrize(
    ("kernel", "blocks"),
    [
        (in_place, 1),
        (add, 2),
        (one_after_another, 1),
        (accumulate_once, 1),
        (accumulate_while, 2),
        (either_branch, 1),
        (across_a_branch, 2),
        (across_a_return, 2),
        (views, 1),
        (repeated, 1),
        (softmax, 2),
        (unused, 1),
        (only_decides, 1),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_the_buffer_holds_the_blocks_that_are_needed_at_once(kernel, blocks):
    fitting = 192 * KIB // blocks
    assert verdict(kernel, N=fitting, multibuffer=False) == ""
    assert verdict(kernel, N=fitting + 4, multibuffer=False) == REFUSED


@pytest.mark.parametrize(("lanes", "rule"), [(48 * KIB, ""), (48 * KIB + 1, TIGHT)])
def test_double_buffering_leaves_half(lanes, rule):
    assert verdict(accumulate, N=lanes, STEPS=4) == rule


@triton.jit
def gated_norm(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    values, gate = tl.load(x + lanes).to(tl.float32), tl.load(x + N + lanes).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values))
    tl.store(out + lanes, normed * (gate * tl.sigmoid(gate)))


def test_without_a_loop_only_what_is_loaded_is_doubled():
    assert verdict(gated_norm, pointer="*bf16", N=64 * KIB) == ""
    assert verdict(gated_norm, pointer="*bf16", N=64 * KIB + 4) == REFUSED
    assert verdict(add, N=48 * KIB) == ""
    assert verdict(add, N=48 * KIB + 1) == TIGHT


def test_a_refusal_gives_each_block_with_its_line():
    with pytest.raises(npu.LaunchError) as error:
        check(add, N=100 * KIB)
    assert error.value.message.startswith(
        f"Triton kernel add holds at least 200 KiB at once at {line_of(add.fn, 'first + second')} "
        f"(100 KiB for f32[25600] from {line_of(add.fn, 'first =')}; "
        f"100 KiB for f32[25600] from {line_of(add.fn, 'second =')}), "
        "and the unified buffer has 192 KiB."
    )


@pytest.mark.parametrize(("chip", "rule"), [("A3", REFUSED), ("310P", "")])
def test_the_buffer_is_checked_where_its_size_is_known(chip, rule):
    assert verdict(add, N=1024 * KIB, chip=chip) == rule


@triton.jit
def outer(x, out, STORED: tl.constexpr):
    rows, columns = tl.arange(0, 256)[:, None], tl.arange(0, 256)[None, :]
    tall = tl.exp(tl.load(x + rows).broadcast_to(256, 256))
    if STORED:
        tl.store(out + rows * 256 + columns, tall * tl.load(x + columns))
    else:
        tl.store(out, tl.sum(tl.sum(tall, 1)))


def test_a_broadcast_takes_no_room_until_its_lanes_differ():
    assert [verdict(outer, STORED=each) for each in (False, True)] == ["", REFUSED]


@triton.jit
def widened(x, out, N: tl.constexpr, USED: tl.constexpr):
    values = tl.load(x + tl.arange(0, N)).to(tl.float32)
    tl.store(out + tl.arange(0, N), tl.exp(values) if USED else values)


@pytest.mark.parametrize(("used", "rule"), [(True, REFUSED), (False, TIGHT)])
def test_a_widened_block_counts_unless_it_is_only_narrowed_again(used, rule):
    assert verdict(widened, pointer="*bf16", N=1 << 16, USED=used) == rule


@triton.jit
def product(x, out, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    result = tl.dot(tl.load(x + tile), tl.load(x + N * N + tile))
    tl.store(out + tile, tl.exp(result))


@pytest.mark.parametrize(("size", "rule"), [(256, ""), (512, TIGHT)])
def test_a_kernel_with_a_dot_is_never_refused_for_its_size(size, rule):
    assert verdict(product, N=size) == rule


@triton.jit
def bare_product(x, out, M: tl.constexpr, K: tl.constexpr):
    rows, inner = tl.arange(0, M), tl.arange(0, K)
    left = tl.load(x + rows[:, None] * K + inner[None, :])
    right = tl.load(x + inner[:, None] * M + rows[None, :])
    tl.store(out + rows[:, None] * M + rows[None, :], tl.dot(left, right))


@pytest.mark.parametrize(
    ("rows", "inner", "rule"), [(256, 256, ""), (256, 272, TIGHT), (352, 16, ""), (368, 16, TIGHT)]
)
def test_tiles_that_no_buffer_of_a_cube_core_holds_draw_a_warning(rows, inner, rule):
    assert verdict(bare_product, M=rows, K=inner) == rule


def test_the_warning_gives_a_products_tiles_and_its_line():
    (finding,) = check(bare_product, M=512, K=1024)
    place = line_of(bare_product.fn, "tl.dot")
    assert f"tiles of 2048 KiB and 2048 KiB into one of 1024 KiB at {place}" in finding.message


@triton.jit
def through(x, out, DTYPE: tl.constexpr):
    values = tl.load(x + tl.arange(0, 8))
    values = values.to(DTYPE)
    tl.store(out + tl.arange(0, 8), (values.to(tl.float32) + 1))


@pytest.mark.parametrize(
    ("dtype", "rule"),
    [(tl.float64, "float64"), (tl.float8e4nv, "float8"), (tl.float8e5, "float8")],
    ids=str,
)
def test_a_missing_dtype_is_refused_at_its_line(dtype, rule):
    with pytest.raises(npu.LaunchError) as error:
        check(through, DTYPE=dtype)
    assert error.value.rule == f"triton.{rule}"
    assert f"has a {rule} value at {line_of(through.fn, 'to(DTYPE)')}." in error.value.message


@pytest.mark.parametrize("dtype", [tl.bfloat16, tl.uint16, tl.uint32, tl.uint64], ids=str)
def test_other_dtypes_pass(dtype):
    assert verdict(through, DTYPE=dtype) == ""


@triton.jit
def fill(out, AS_BITS: tl.constexpr):
    if AS_BITS:
        tl.store(out.to(tl.pointer_type(tl.float32)), tl.full([], 0.1, tl.float64).to(tl.float32))
    else:
        tl.store(out, 0.1)


@pytest.mark.parametrize(("as_bits", "rule"), [(True, ""), (False, "triton.float64")])
def test_a_pointer_or_a_folded_constant_is_no_value(as_bits, rule):
    assert verdict(fill, pointer="*fp64", AS_BITS=as_bits) == rule


@triton.jit
def count(x, out, CAST: tl.constexpr):
    positive = tl.load(x + tl.arange(0, 8)) > 0
    tl.store(out + tl.arange(0, 8), tl.cumsum(positive.to(tl.int32) if CAST else positive, 0))


@pytest.mark.parametrize(("cast", "rule"), [(True, ""), (False, "triton.boolean-cumsum")])
def test_booleans_must_be_cast_for_a_cumulative_sum(cast, rule):
    assert verdict(count, CAST=cast) == rule


@triton.jit
def reverse(x, out):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.gather(tl.load(x + lanes), 7 - lanes, 0))


def test_floats_may_be_gathered():
    assert verdict(reverse, pointer="*bf16") == ""


def test_a_gather_of_integers_is_an_error_that_can_be_passed_over(device):
    x = (1 << 40) + torch.arange(8, device="npu")
    out = torch.zeros_like(x)
    device.sanitizer.mode = "raise"
    with pytest.raises(npu.SanitizerError, match=r"triton\.integer-gather"):
        reverse[(1,)](x, out)
    device.sanitizer.mode = "warn"
    reverse[(1,)](x, out)
    assert out.tolist() == x.tolist()[::-1]


def test_a_launch_is_refused_before_it_stores_and_multibuffer_reaches_the_check():
    x, out = torch.ones(256 * KIB, device="npu"), torch.zeros(128 * KIB, device="npu")
    with pytest.raises(npu.LaunchError, match=REFUSED):
        add[(1,)](x, out, 128 * KIB)
    assert not out.any()
    with pytest.raises(npu.SanitizerError, match=TIGHT):
        add[(1,)](x, out, 64 * KIB)
    add[(1,)](x, out, 64 * KIB, multibuffer=False)
    assert out.sum().item() == 2 * 64 * KIB
