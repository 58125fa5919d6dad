"""Products with int4 weights: their roundings, their poison and their limits."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.reference import int4
from tests.helpers import check, found
from tests.ops.limits import Limits, bf16, f32, i8, i32, i64
from tests.ops.test_poison_survives import launched, rows_of

W4A8 = ops.GroupedMatmulW4A8(group_list_type=1, output_dtype="float16")


def test_the_first_value_is_in_the_lowest_bits():
    values = np.array([[1, 2, 3, 4, 5, 6, 7, -8, -1, 0, 0, 0, 0, 0, 0, 0]], np.int32)
    (words,) = check(ops.ConvertWeightToInt4Pack(), {"weight": values})
    assert words.view(np.uint32).tolist() == [[0x87654321, 0xF]]
    assert (int4.unpack(words) == values).all()


@pytest.mark.parametrize("stray", [8, -9])
def test_a_value_that_does_not_fit_keeps_its_low_bits(stray):
    weight, device = np.zeros((1, 16), np.int32), npu.Device()
    weight[0, 1] = stray
    (words,) = testing.launch(ops.ConvertWeightToInt4Pack(), [weight], device)
    (finding,) = device.findings
    assert (finding.rule, finding.severity) == ("quant.int4-range", "warning")
    assert words.tolist() == [[stray % 16 << 4, 0]] and f"position 1 is {stray}" in str(finding)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_float16_rounds_the_shifted_weight(dtype, transposed):
    """Rows of the identity pick out single weights, which must be right to the bit."""
    params = ops.WeightQuantBatchMatmul(
        int4=True, antiquant_group_size=32, transpose_weight=transposed
    )
    inputs = testing.make_inputs(params, dtype=dtype)
    inputs |= {"x": np.eye(80, dtype=inputs["x"].dtype)[[0, 31, 32, 63, 79]], "bias": None}
    weight = int4.unpack(inputs["weight"])
    weight = (weight.T if transposed else weight)[[0, 31, 32, 63, 79]]
    scale, offset = (inputs[f"antiquant{x}"][[0, 0, 1, 1, 2]] for x in ("Scale", "Offset"))
    once = ((weight + offset.astype(float)) * scale.astype(float)).astype(scale.dtype)
    twice = (weight.astype(scale.dtype) + offset) * scale
    (y,) = check(params, inputs)
    assert (once != twice).any() and (y == (twice if dtype == "float16" else once)).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_runs_of_scales_cross_the_blocks_of_a_large_weight(transposed):
    params = ops.GroupedMatmul(int4=True, transpose_weight=transposed, weight_count=2)
    check(params, testing.make_inputs(params, rows=2, k=480, n=1000, runs=12))


def exact_product(inputs):
    """`x @ w * scale * perTokenScale`, as the model means it."""
    scale = inputs["scale"].astype(np.int32).view(np.float32)
    weight = int4.unpack(inputs["weight"]) * scale.repeat(inputs["x"].shape[1] // len(scale[0]), 1)
    owner = np.arange(len(weight)).repeat(inputs["groupList"])
    return np.einsum("mk,mkn->mn", inputs["x"], weight[owner]) * inputs["perTokenScale"][:, None]


@pytest.mark.parametrize("seed", range(4))
def test_the_right_bias_gives_the_plain_product_and_none_that_with_x_less_8(seed):
    inputs = testing.make_inputs(W4A8, seed=seed)
    inputs["x"][0, :2] = -128, 127
    np.testing.assert_allclose(check_y(inputs), exact_product(inputs), atol=0.01)
    shifted = exact_product(inputs | {"x": inputs["x"] - 8.0})
    unbiased = check_y(inputs | {"bias": 0 * inputs["bias"]})
    np.testing.assert_allclose(unbiased, shifted, atol=0.01)


def check_y(inputs):
    y = testing.launch(W4A8, inputs, npu.Device(sanitize="strict"))[0]
    testing.assert_close(y, testing.reference(W4A8, inputs)[0], tolerance=2**-10)
    return y


def test_products_are_rounded_to_float16_and_summed_in_it():
    """A bias that cancels the exact result leaves only those roundings, here of about 1."""
    inputs = testing.make_inputs(W4A8, rows=3, runs=4)
    inputs |= {"groupList": np.ones(3, np.int64), "perTokenScale": np.ones(3, np.float32)}
    inputs["scale"] += 12 << 23
    inputs["bias"] = -exact_product(inputs | {"x": inputs["x"] - 8.0}).astype(np.float32)
    assert check_y(inputs).std() > 0.5


def test_a_scale_without_runs_is_read_out_of_bounds():
    inputs = testing.make_inputs(W4A8, runs=1)
    with found("grouped-matmul-w4a8.flat-scale", match=r"expected \[3, 1, 64\], got \[3, 64\]"):
        check_y(inputs | {"scale": inputs["scale"][:, 0]})


def test_a_list_of_totals_is_not_one_of_counts():
    with found("groups.invalid-list", match="valid as running totals"):
        check_y(testing.make_inputs(W4A8) | {"groupList": np.array([7, 14, 21])})


@pytest.mark.parametrize("params", [W4A8, ops.GroupedMatmulSwigluQuantV2(group_list_type=1)])
def test_poison_goes_row_by_row(params):
    inputs = testing.make_inputs(params) | {"groupList": np.array([4, 0, 15])}
    scales = "perTokenScale" if params is W4A8 else "xScale"
    y, other = launched(params, inputs, x=[2, 20], **{scales: [5, 20]})
    assert rows_of(y) == [2, 5]
    assert other.all() if params is W4A8 else rows_of(other) == rows_of(y)


limits = Limits()


@limits(("width", 8, 12, "int4-pack.shapes"), ("width", 8, 4, "int4-pack.shapes"))
def pack(width):
    return ops.ConvertWeightToInt4Pack(), [i32(3, width)]


@limits(("width", 8, 12, "quantize.whole-words"))
def quantize(width):
    return ops.Quantize(out_dtype="int4"), [bf16(3, width), f32(1)]


@limits(
    ("n", 65528, 65536, "weight-quant.extents"),
    ("k", 64, 68, "weight-quant.whole-words", {"transposed": True}),
)
def w4a16(k=64, n=48, transposed=False):
    params = ops.WeightQuantBatchMatmul(int4=True, transpose_weight=transposed)
    return params, [bf16(5, k), i32(n, k // 8) if transposed else i32(k, n // 8), bf16(n)]


@limits(
    ("n", 65528, 65536, "grouped-matmul.extents"),
    ("runs", 4, 5, "grouped-matmul.runs"),
    ("offsets", 4, 2, "grouped-matmul.antiquant-offset"),
    ("int4", True, False, "grouped-matmul.shapes"),
)
def grouped_w4a16(n=48, runs=4, offsets=None, int4=True):
    inputs = {"x": bf16(5, 64), "weight": i32(3, 64, n // 8) if int4 else i8(3, 64, n)}
    inputs |= {"antiquantScale": bf16(3, runs, n), "antiquantOffset": bf16(3, offsets or runs, n)}
    return ops.GroupedMatmul(int4=int4), inputs | {"groupList": i64(3)}


@limits(
    ("experts", 1024, 1025, "grouped-matmul-w4a8.experts"),
    ("k", 65535, 65536, "grouped-matmul-w4a8.extents"),
    ("n", 65528, 65536, "grouped-matmul-w4a8.extents"),
    ("runs", 4, 5, "grouped-matmul-w4a8.runs"),
    ("groups", 3, 2, "grouped-matmul-w4a8.group-count"),
    ("output_dtype", "float16", "int8", "grouped-matmul-w4a8.output-dtype"),
    ("group_list_type", 1, 3, "grouped-matmul-w4a8.list-type"),
)
def w4a8(experts=3, k=64, n=48, runs=1, groups=None, **options):
    tables = i64(experts, runs, n), f32(experts, n), f32(5, 1), i64(groups or experts)
    return ops.GroupedMatmulW4A8(**options), [i8(5, k), i32(experts, k, n // 8), *tables]


FUSED = "grouped-matmul-swiglu-quant-v2"


@limits(
    ("n", 10240, 10248, f"{FUSED}.extents"),
    ("k", 19999, 20000, f"{FUSED}.extents"),
    ("groups", 3, 4, f"{FUSED}.group-count"),
    ("swiglu_limit", 0.0, -0.001, f"{FUSED}.limit"),
    ("dequant_mode", 0, 2, f"{FUSED}.dequant-mode"),
    ("dequant_mode", 1, 0, f"{FUSED}.scale", {"runs": [2]}),
    ("runs", [4], [5], f"{FUSED}.runs", {"dequant_mode": 1}),
    ("quant_mode", 0, 1, f"{FUSED}.quant-mode"),
    ("group_list_type", 1, 2, f"{FUSED}.list-type"),
    ("transpose_weight", False, True, f"{FUSED}.transposed"),
    ("assisted", True, False, f"{FUSED}.assist-matrix"),
    ("smoothed", False, True, f"{FUSED}.smooth-scale"),
)
def fused(k=64, n=64, groups=2, runs=(), assisted=True, smoothed=False, **options):
    inputs = [i8(5, k), i32(3, k, n // 8), i64(3, *runs, n), assisted and f32(3, n), f32(5)]
    return ops.GroupedMatmulSwigluQuantV2(**options), [*inputs, i64(groups), smoothed and f32(3)]


test_limit = limits.as_test()
