"""What the case tables leave out: rounding points, findings, poison, aliasing and JSON."""

import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.ops.define.registry import from_options
from sim_npu.tensor.shadow import Mark

NORM = ops.RmsNorm(layer_type="norm", epsilon=1e-6)
ROPE = ops.Rope(rotary_coeff=2)
POSITIONS = ops.Rope(rotary_coeff=2, cos_format=1)


@pytest.fixture
def device():
    return npu.Device(sanitize="strict")


def inputs_of(params, **sizes):
    return dict(testing.make_inputs(params, dtype="float16", **sizes))


def with_poison(device, array, rows):
    """`array` on the device, of which only some `rows` were never written."""
    tensor = device.empty(npu.TensorDesc(array.dtype, array.shape))
    kept = np.delete(np.arange(len(array)), rows)
    tensor.buffer.write_rows(kept, array[kept])
    return tensor


def poisoned(tensor):
    marks = tensor.buffer.shadow.read(2, np.arange(tensor.desc.numel))
    return ((marks & Mark.POISON) != 0).reshape(tensor.shape)


def poisoned_rows(tensor):
    return np.flatnonzero(poisoned(tensor).any(axis=1)).tolist()


def test_norm_json_nests_the_selected_group():
    params = ops.RmsNorm(layer_type="RMS_NORM_NORM", epsilon=0.5, model_type="GEMMA_MODEL")
    values = params.to_json()
    assert list(values) == ["layerType", "normParam"]
    assert ops.from_json("RmsNorm", values | {"preNormParam": {"epsilon": 0}}) == params
    assert from_options("RmsNorm", values) == params
    assert ops.from_json("RmsNorm", {"layerType": 1, "epsilon": 0.5}).epsilon == 1e-5
    other = ops.RmsNorm(layer_type="prenorm", has_bias=True, rsv=(0, 1))
    assert ops.from_json("RmsNorm", other.to_json()) == other
    with refused("PARAM", "create", "param.type"):
        ops.from_json("RmsNorm", {"layerType": 1, "normParam": [1]})


@pytest.mark.parametrize("mode", [{"layer_type": 2}, {"quant_type": "int8"}, {"rstd": True}])
def test_other_norm_modes_are_unsupported_after_their_creation_rules(mode, device):
    with pytest.raises(npu.UnsupportedError):
        npu.Operation(ops.RmsNorm(**{"layer_type": 1} | mode), device)
    with refused("PARAM", "create", "rms-norm.epsilon"):
        npu.Operation(ops.RmsNorm(**{"layer_type": 1, "epsilon": 1e-39} | mode), device)


def test_norm_epsilon_counts():
    check(ops.RmsNorm(layer_type="norm", epsilon=4.0), inputs_of(NORM))


def test_the_high_performance_norm_rounds_twice():
    inputs = inputs_of(NORM)
    (unit,) = check(NORM, inputs | {"gamma": np.ones(48, np.float16)})
    (y,) = check(ops.RmsNorm(layer_type="norm", epsilon=1e-6, precision_mode=1), inputs)
    np.testing.assert_array_equal(y, unit * inputs["gamma"])
    assert (y != check(NORM, inputs)[0]).any()


def test_a_bias_of_another_layer_type_is_reported():
    with found("rms-norm.ignored-bias", "warning"):
        check(ops.RmsNorm(layer_type="norm", has_bias=True), inputs_of(NORM))


def test_float16_tables_round_each_product():
    inputs = inputs_of(ROPE)
    k, cos, sin = inputs["k"], inputs["cos"], inputs["sin"]
    expected = k * cos + np.hstack([-k[:, 16:], k[:, :16]]) * sin
    np.testing.assert_array_equal(check(ROPE, inputs)[1], expected)


def test_positions_restart_with_each_sequence():
    check(POSITIONS, inputs_of(POSITIONS, lengths=[3, 0, 1, 5]))


@pytest.mark.parametrize(
    ("lengths", "rule"),
    [([4, 3], "lengths"), ([4, 1], "lengths"), ([4, 4, -2], "lengths"), ([5, 1], "short-tables")],
)
def test_lengths_matter_only_with_position_tables(lengths, rule):
    seqlen = {"seqlen": np.array(lengths, np.int32)}
    check(ROPE, inputs_of(ROPE) | seqlen)
    with found(f"rope.{rule}"):
        check(POSITIONS, inputs_of(POSITIONS) | seqlen)


def test_pairs_in_odd_heads_are_reported():
    params = ops.Rope(rotary_coeff=17)
    with found("rope.odd-head-size"):
        check(params, inputs_of(params, heads=16, kv_heads=16))


def test_unwritten_lengths_are_reported(device):
    *tensors, seqlen = testing.to_device(POSITIONS, inputs_of(POSITIONS), device)
    with found("memory.poisoned-index"):
        npu.Operation(POSITIONS, device)(*tensors, device.empty(seqlen.desc))


@pytest.mark.parametrize("params", [NORM, ROPE], ids=lambda params: params.name)
def test_outputs_may_be_the_inputs(params, device):
    inputs = inputs_of(params)
    expected, tensors = check(params, inputs), testing.to_device(params, inputs, device)
    npu.Operation(params, device)(*tensors, out=tensors[: len(expected)])
    for tensor, want in zip(tensors, expected, strict=False):
        np.testing.assert_array_equal(tensor.numpy(), want)


def test_poison_follows_rows_through_norm_and_rope(device):
    x, gamma = inputs_of(NORM).values()
    (y,) = npu.Operation(NORM, device)(with_poison(device, x, [3]), device.tensor(gamma))
    assert poisoned_rows(y) == [3]
    inputs = inputs_of(POSITIONS)
    _, k, _, sin, seqlen = testing.to_device(POSITIONS, inputs, device)
    q, cos = with_poison(device, inputs["q"], [2]), with_poison(device, inputs["cos"], [1])
    outputs = npu.Operation(POSITIONS, device)(q, k, cos, sin, seqlen)
    assert list(map(poisoned_rows, outputs)) == [[1, 2, 5], [1, 5]]


@pytest.mark.parametrize("seed", range(12))
def test_copies_move_bits_and_poison_alike(seed, device):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 6, rng.integers(1, 5)).tolist())
    x = rng.integers(1 << 16, size=shape, dtype=np.uint16).view(np.float16)
    tensor, axis = with_poison(device, x, [1]), int(rng.integers(x.ndim))
    marks, perm = poisoned(tensor), rng.permutation(x.ndim)
    cut = int(rng.integers(1, shape[axis]))
    split = ops.Split(split_dim=axis, split_sizes=(cut, shape[axis] - cut))
    parts = npu.Operation(split, device)(tensor)
    for part, want in zip(parts, np.split(marks, [cut], axis), strict=True):
        np.testing.assert_array_equal(poisoned(part), want)
    (joined,) = npu.Operation(ops.Concat(concat_dim=axis), device)(*parts)
    (turned,) = npu.Operation(ops.Transpose(perm=perm), device)(joined)
    assert turned.numpy().tobytes() == tensor.numpy().transpose(perm).tobytes()
    np.testing.assert_array_equal(poisoned(turned), marks.transpose(perm))
