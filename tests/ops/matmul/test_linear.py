"""Linear: values in every layout, rounding points, refusals and findings."""

import jax
import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.kernels import Bits
from sim_npu.kernels import matmul as kernel
from sim_npu.tensor import to_nz
from tests.helpers import check, found, refused

PLAIN = {"has_bias": False}
EINSUM = {"has_bias": False, "matmul_type": "ein_sum"}
NZ = "fractal_nz"


def operation(params, device=None):
    return npu.Operation(npu.ops.Linear(**params), device or npu.Device(sanitize="strict"))


def desc(*shape, dtype="float16", format="nd"):
    return npu.TensorDesc(dtype, shape, format=format)


@pytest.mark.parametrize(
    ("params", "sizes"),
    [
        (PLAIN, {"m": 9}),
        ({"transpose_a": True, "transpose_b": False}, {"batch": 2, "dtype": "float16"}),
        ({}, {"nz": True}),
        (EINSUM, {}),
        (EINSUM | {"transpose_b": False}, {"nz": True}),
    ],
)
def test_values_match_the_reference(params, sizes):
    linear = npu.ops.Linear(**params)
    check(linear, testing.make_inputs(linear, **sizes))


def test_a_batch_shares_a_weight_and_its_bias():
    linear = npu.ops.Linear()
    inputs = testing.make_inputs(linear, m=6, nz=True)
    check(linear, inputs | {"x": inputs["x"].reshape(2, 3, -1)})


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("nz", [False, True])
def test_ragged_weights_of_several_blocks_are_exact_on_whole_numbers(monkeypatch, transpose_b, nz):
    monkeypatch.setattr(kernel, "_BLOCK_VALUES", 1)
    rng, device = np.random.default_rng(0), npu.Device(sanitize="strict")
    x, weight = (rng.integers(-4, 5, s).astype(np.float16) for s in [(2, 3, 21), (2, 21, 75)])
    matrices = weight.swapaxes(1, 2) if transpose_b else weight
    stored = device.tensor(to_nz(matrices) if nz else matrices)
    tensor = npu.Tensor(desc(*matrices.shape, format=NZ if nz else "nd"), stored.buffer)
    (out,) = operation(PLAIN | {"transpose_b": transpose_b}, device)(device.tensor(x), tensor)
    np.testing.assert_array_equal(out.numpy(), x @ weight, strict=True)


@pytest.mark.parametrize(("bias_type", "expected"), [(np.float16, 0), (np.float32, 1)])
def test_only_a_half_bias_is_added_to_the_rounded_product(bias_type, expected):
    inputs = [np.float16([[2048, 1]]), np.float16([[1, 1]]), np.array([-2048], bias_type)]
    assert check(npu.ops.Linear(), inputs)[0].item() == expected


def test_float32_keeps_its_precision():
    x, weight = np.float32([[1 + 2**-20]]), np.float32([[2]])
    assert check(npu.ops.Linear(**PLAIN), [x, weight])[0].item() == 2 + 2**-19


@pytest.mark.parametrize("shape", [(7168, 16384), (1, 1024, 7168, 16)])
def test_a_weight_is_never_copied_whole(shape):
    x, weight = (
        Bits(jax.ShapeDtypeStruct(s, np.uint16), jax.numpy.bfloat16) for s in [(8, 1, 16384), shape]
    )
    program = kernel.linear.lower(x, weight, None, columns=7168, transposed=True).compile()
    assert program.memory_analysis().temp_size_in_bytes < 7168 * 16384 * 2 // 8


@pytest.mark.parametrize(
    ("params", "rule"),
    [
        ({"rsv": [1]}, "reserved"),
        ({"matmul_type": 2}, "type"),
        ({"matmul_type": 1}, "einsum-options"),
        ({"out_data_type": 0}, "output-type"),
        ({"quant_mode": 1}, "quant-mode"),
        ({"en_accum": True}, "accum-bias"),
        (PLAIN | {"en_accum": True, "out_data_type": "bf16"}, "accum-type"),
        ({"out_data_type": "float16", "quant_mode": "per_token"}, "token-bias"),
    ],
)
def test_creation_refusals(params, rule):
    with refused("INVALID_PARAM", "create", f"linear.{rule}"):
        operation(params)


@pytest.mark.parametrize("params", [{"en_accum": True}, {"out_data_type": "acl_bf16"}])
def test_accumulation_and_int8_are_unsupported(params):
    with pytest.raises(npu.UnsupportedError, match="floats without enAccum"):
        operation(PLAIN | params)


@pytest.mark.parametrize(
    ("params", "descs", "status", "rule"),
    [
        (PLAIN, [desc(8), desc(4, 8)], "DIM_NUM", "input-rank"),
        (EINSUM, [desc(2, 1, 8), desc(1, 4, 8, format=NZ)], "DIM_NUM", "weight-rank"),
        (PLAIN, [desc(2, 8), desc(1, 4, 8)], "DIM_NUM", "batched-weight"),
        (PLAIN, [desc(3, 2, 8), desc(1, 4, 8)], "DIM", "batch"),
        (PLAIN | {"transpose_a": True}, [desc(3, 8, 2), desc(4, 8)], "DIM", "batch"),
        (PLAIN, [desc(2, 8), desc(8, 4)], "DIM", "inner-size"),
        (PLAIN, [desc(2, 32), desc(1, 1, 16, 32, format=NZ)], "DIM", "nz-tiles"),
        ({}, [desc(2, 8), desc(4, 8), desc(1, 1, 4)], "DIM_NUM", "bias-rank"),
        ({}, [desc(3, 2, 8), desc(3, 4, 8), desc(4)], "DIM", "bias-shape"),
    ],
)
def test_shape_refusals(params, descs, status, rule):
    with refused(status, "infer_shape", f"linear.{rule}"):
        operation(params).infer_shape(descs)


@pytest.mark.parametrize(
    ("params", "dtype", "shapes", "status", "rule"),
    [
        (PLAIN, "float16", [(2, 8), (4, 8), (8,)], "DIM_NUM", "output-rank"),
        (PLAIN, "float16", [(2, 8), (4, 8), (4, 2)], "DIM", "output-shape"),
        (PLAIN, "float", [(1, 2, 8), (4, 8), (1, 2, 4)], "RT_FAIL", "float32-rank"),
        (PLAIN | {"transpose_b": False}, "float", [(2, 2)] * 3, "PARAM", "float32-transposes"),
        (EINSUM, "float16", [(2, 32), (1, 2, 16, 16), (7, 16)], "HOST_MEMORY", "einsum-rank"),
    ],
)
def test_setup_refusals(params, dtype, shapes, status, rule):
    device = npu.Device()
    *inputs, out = (
        device.empty(desc(*s, dtype=dtype, format=NZ if len(s) == 4 else "nd")) for s in shapes
    )
    with refused(status, "setup", f"linear.{rule}"):
        operation(params, device).setup(npu.VariantPack(inputs, [out]))


@pytest.mark.parametrize(
    ("params", "x", "weight", "rule"),
    [
        (EINSUM, (2, 3, 16), (1, 1, 16, 16), "shared-einsum-weight"),
        (PLAIN, (2, 21), (19, 21), "unpadded-weight"),
    ],
)
def test_reading_past_an_nz_weight_is_found(params, x, weight, rule):
    device = npu.Device()
    weight = device.tensor(np.ones(weight, np.float16), format=NZ)
    with found(f"linear.{rule}"):
        operation(params, device)(device.tensor(np.ones(x, np.float16)), weight)
