"""LoRA's products: their results, what the device refuses, and what it leaves unchecked."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, found
from tests.ops.limits import Limits, bf16, described, f32, i64

SHRINK, EXPAND = ops.BgmvShrink(scale=0.5), ops.BgmvExpand(slice_offset=48)
RUN_SHRINK, RUN_EXPAND = ops.SgmvShrink(scale=0.5), ops.SgmvExpand(slice_offset=48)
ALL = [SHRINK, EXPAND, RUN_SHRINK, RUN_EXPAND]
each = pytest.mark.parametrize("params", ALL, ids=lambda params: params.name)
by_runs = pytest.mark.parametrize("params", ALL[2:], ids=lambda params: params.name)


def with_runs(params, indices, counts):
    return testing.make_inputs(params) | {"indices": np.array(indices), "seqLen": np.array(counts)}


def poisoned(params, arrays, **marked):
    """Which elements of the result are poison, if these elements of these inputs are."""
    op = npu.Operation(params, device := npu.Device(sanitize="strict"))
    tensors = dict(zip(arrays, testing.to_device(params, arrays, device), strict=True))
    for name, where in marked.items():
        at = np.arange(arrays[name].size).reshape(arrays[name].shape)[where].ravel()
        tensors[name].buffer.shadow.write(arrays[name].itemsize, at, Mark.POISON)
    (y,) = op(*tensors.values())
    marks = y.buffer.shadow.read(arrays["y"].itemsize, np.arange(arrays["y"].size))
    return (marks & Mark.POISON != 0).reshape(y.shape)


@each
@pytest.mark.parametrize("seed", range(4))
def test_random_batches_agree_with_the_reference(params, seed):
    rows, adapters = np.random.default_rng(seed).integers(1, (60, 9)).tolist()
    inputs = testing.make_inputs(params, seed=seed, rows=rows, adapters=adapters)
    check(params, inputs | {"weight": inputs["weight"][:, None]} if seed % 2 else inputs)


def test_a_shrink_replaces_and_an_expand_adds():
    weight, indices = np.ones((2, 16, 32), "f2") * [[[1]], [[3]]], np.array([1, -7, 0])
    inputs = {"x": np.ones((3, 32), "f2"), "weight": weight.astype("f2"), "indices": indices}
    (low,) = testing.launch(SHRINK, inputs | {"y": np.full((3, 16), 5, "f4")})
    assert low.tolist() == [[48] * 16, [5] * 16, [16] * 16]
    inputs |= {"x": low, "weight": np.ones((2, 32, 16), "f2"), "y": np.ones((3, 40), "f2")}
    (y,) = testing.launch(ops.BgmvExpand(slice_offset=3, slice_size=32), inputs)
    assert y.tolist() == [[1] * 3 + [value] * 32 + [1] * 5 for value in (769, 1, 257)]


def test_an_expand_rounds_once():
    """Rounded by itself, the product would leave a tie that goes down."""
    x, weight = np.zeros((1, 8), "f4"), np.ones((1, 16, 8), "f2")
    x[0, 0] = 1 + 2**-12
    inputs = {"x": x, "weight": weight, "indices": np.array([0]), "y": np.full((1, 16), 2048, "f2")}
    assert (testing.launch(ops.BgmvExpand(slice_size=16), inputs)[0] == 2050).all()


@each
def test_a_batch_without_adapters_is_left_as_it_is(params):
    inputs = testing.make_inputs(params)
    (y,) = check(params, inputs | {"indices": np.full_like(inputs["indices"], -1)})
    np.testing.assert_array_equal(y, inputs["y"])


@by_runs
def test_rows_after_the_last_run_are_left_as_they_are(params):
    inputs = with_runs(params, [2, 99, -1, 0], [2, 0, 1, 3])
    (y,) = check(params, inputs)
    assert np.flatnonzero((y != inputs["y"]).any(axis=1)).tolist() == [0, 1, 3, 4, 5]


@by_runs
def test_without_runs_no_row_changes(params):
    inputs = with_runs(params, np.int64([]), np.int64([]))
    for given in (inputs, {name: inputs[name] for name in ("x", "weight", "y")}):
        np.testing.assert_array_equal(check(params, given)[0], inputs["y"])
    with found("lora.runs", match="one for each of 0 counts, got 1"):
        testing.launch(params, with_runs(params, [0], np.int64([])))


@by_runs
def test_runs_after_the_last_row_are_padding(params):
    inputs = with_runs(params, [2, 1, 99, 0], [4, 2**62, 2**62, -5])
    (want,) = check(params, with_runs(params, [2, 1], [4, 5]))
    np.testing.assert_array_equal(testing.launch(params, inputs)[0], want)
    assert not poisoned(params, inputs, indices=np.s_[2:], seqLen=np.s_[2:]).any()


@by_runs
@pytest.mark.parametrize(
    ("indices", "counts", "match"),
    [([0], [4, 5], "one for each of 2 counts, got 1"), ([0, 1], [4, -1], "position 1 is -1")],
)
def test_broken_runs(params, indices, counts, match):
    with found("lora.runs", match=match):
        testing.launch(params, with_runs(params, indices, counts))


@by_runs
def test_a_result_needs_only_the_rows_that_have_an_adapter(params):
    inputs = with_runs(params, [1, -1], [4, 5])
    check(params, inputs | {"y": inputs["y"][:4]})
    with found("lora.runs", match=r"\(y\): expected at least 4 rows, got 3"):
        testing.launch(params, inputs | {"y": inputs["y"][:3]})


@each
@pytest.mark.parametrize(
    ("name", "change", "rule", "match"),
    [
        ("indices", lambda x: x.astype("i4"), "tensor.reinterpreted", "dtype int64, got int32"),
        ("indices", lambda x: 0 * x + 3, "input.out-of-range", "is 3, but the last adapter is 2"),
        ("indices", lambda x: 0 * x + 2**32, "input.out-of-range", "is 4294967296"),
        ("weight", lambda x: x.astype("f4"), "tensor.reinterpreted", r"\(weight\): expected dtype"),
        ("weight", lambda x: x.swapaxes(1, 2), "lora.weight-shape", r"expected \[adapters, "),
        ("weight", lambda x: np.stack([x, x], 1), "lora.weight-shape", r"got \[3, 2, "),
    ],
)
def test_what_the_device_does_not_check(params, name, change, rule, match):
    inputs = testing.make_inputs(params, dtype="float16")
    with found(rule, match=match):
        testing.launch(params, inputs | {name: change(inputs[name])})


@pytest.mark.parametrize(
    ("params", "name", "dtype"),
    [
        (SHRINK, "y", "float16"),
        (SHRINK, "weight", "bfloat16"),
        (EXPAND, "x", "float16"),
        (EXPAND, "y", "bfloat16"),
        (RUN_EXPAND, "seqLen", "int32"),
    ],
)
def test_other_dtypes_are_misread(params, name, dtype):
    inputs = testing.make_inputs(params, dtype="float16")
    with found("tensor.reinterpreted", match=rf"\({name}(Out)?\): expected dtype"):
        testing.launch(params, inputs | {name: inputs[name].astype(dtype)})


@pytest.mark.parametrize(
    ("params", "sizes", "rule"),
    [
        (SHRINK, {"hidden": 120}, "lora.alignment"),
        (ops.SgmvExpand(slice_size=56), {}, "lora.alignment"),
        *((EXPAND, {"rank": rank}, "lora.rank") for rank in (1, 4, 24, 48)),
        (ops.SgmvExpand(slice_size=128), {"rank": 128}, "lora.rank"),
    ],
)
def test_sizes_that_give_garbage(params, sizes, rule):
    with found(rule):
        testing.launch(params, testing.make_inputs(params, **sizes))


@pytest.mark.parametrize(("params", "rank"), [(SHRINK, 1), (EXPAND, 8), (EXPAND, 32), (EXPAND, 64)])
def test_other_ranks(params, rank):
    check(params, testing.make_inputs(params, rank=rank))


@by_runs
def test_poison_reaches_only_the_rows_that_use_it(params):
    inputs = with_runs(params, [0, -1, 1], [2, 3, 4])

    def rows(**marked):
        return np.flatnonzero(poisoned(params, inputs, **marked).any(axis=1)).tolist()

    assert rows(x=[1, 3, 8]) == [1, 8]
    assert rows(weight=0) == [0, 1]
    assert rows(weight=2) == []


def test_a_shrink_initialises_only_the_rows_that_it_writes():
    marks = poisoned(RUN_SHRINK, with_runs(RUN_SHRINK, [-1, 1], [2, 6]), y=np.s_[:])
    assert marks.all(axis=1).tolist() == marks.any(axis=1).tolist() == [1, 1, *[0] * 6, 1]


def test_an_expand_keeps_poison_in_its_columns():
    inputs = with_runs(RUN_EXPAND, [1], [9])
    want = np.zeros(inputs["y"].shape, bool)
    want[0, :48] = want[1, 64:80] = want[2, 48:112] = True
    want_y = want & (np.arange(9) < 2)[:, None]
    np.testing.assert_array_equal(poisoned(RUN_EXPAND, inputs, y=want_y, x=2), want)


limits = Limits()


@limits(
    ("hidden", 17, 16, "lora.narrowing"),
    ("dtype", "float16", "float", "lora.dtype"),
    ("x_axes", (), (1,), "lora.shapes"),
    ("y_axes", (), (1,), "lora.shapes"),
    ("stack", (3, 2), (3, 1, 1), "lora.weight-rank"),
    ("stack", (3,), (), "lora.weight-rank"),
    ("y_rows", 5, 6, "lora.shapes"),
    ("indices", (5,), (4,), "lora.indices"),
    ("indices", (5,), (5, 1), "lora.indices"),
)
def shrink(hidden=64, dtype="bf16", x_axes=(), y_axes=(), stack=(3,), y_rows=5, indices=(5,)):
    x, y = described(dtype, 5, *x_axes, hidden), f32(y_rows, *y_axes, 16)
    return ops.BgmvShrink(), [x, bf16(*stack, 16, hidden), i64(*indices), y]


@limits(
    ("size", 16, 15, "lora.widening"),
    ("offset", 0, -1, "lora.offset"),
    ("offset", 32, 33, "lora.slice"),
    ("dtype", "float16", "float", "lora.dtype"),
    ("stack", (3, 1), (), "lora.weight-rank"),
)
def expand(size=32, offset=0, dtype="bf16", stack=(3,)):
    inputs = [f32(5, 16), bf16(*stack, size, 16), i64(2), i64(2), described(dtype, 7, 64)]
    return ops.SgmvExpand(slice_offset=offset, slice_size=size), inputs


test_limit = limits.as_test()
