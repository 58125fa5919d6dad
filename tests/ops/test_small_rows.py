"""Partial rotations, limited activations, and norms that quantise or widen their results."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.ops.define.samples import draw, rotations
from tests.helpers import check, found
from tests.ops.limits import Limits, described, f16, i8, i32

Rotary, limits = ops.InplacePartialRotaryMul, Limits()


@pytest.mark.parametrize(
    ("dtype", "tokens", "bounds"), [("f4", 4, (3, 9)), ("f4", 1, (0, 6)), ("f2", 4, (6, 12))]
)
def test_only_the_slice_is_rotated(dtype, tokens, bounds):
    rng, params = np.random.default_rng(tokens), Rotary(partial_slice=bounds)
    x = draw(rng, (2, 4, 3, 12), dtype)
    (y,) = check(params, {"x": x, **rotations(rng, (2, tokens, 1), np.dtype(dtype), 6)})
    assert np.flatnonzero((x != y).any(axis=(0, 1, 2))).tolist() == [*range(*bounds)]


@pytest.mark.parametrize("bounds", [(-64, 0), (450, 514)])
def test_a_slice_outside_the_head(bounds):
    with found("partial-rotary.slice-range", match="within 0 to 512"):
        check(Rotary(partial_slice=bounds), testing.make_inputs(Rotary()))


def test_an_unknown_rotary_mode_does_nothing():
    params, inputs = Rotary(rotary_mode="interleaved"), testing.make_inputs(Rotary())
    with found("partial-rotary.unknown-mode", "warning"):
        check(params, inputs)
    np.testing.assert_array_equal(testing.launch(params, inputs)[0], inputs["x"])


def test_clipped_swiglu_by_hand():
    x = np.array([[9, -9, -9, 9]], np.float32)
    (y,) = check(ops.ClippedSwiGlu(alpha=0.0, limit=2.0, bias=0.5), {"x": x})
    assert y.tolist() == [[2 / 2 * (-2 + 0.5), -9 / 2 * (2 + 0.5)]]


def test_clipped_swiglu_along_another_axis():
    inputs = {"x": draw(np.random.default_rng(0), (3, 4, 6), np.float32, 5)}
    check(ops.ClippedSwiGlu(dim=1, interleaved=False), inputs)
    check(ops.ClippedSwiGlu(dim=1), inputs)
    with pytest.raises(npu.UnsupportedError, match=r"last axis.*dim=1"):
        check(ops.ClippedSwiGlu(dim=1), inputs | {"groupIndex": np.array([3])})


@pytest.mark.parametrize(("dtype", "twice"), [("float16", True), ("bfloat16", False)])
def test_a_norm_is_widened_after_it_is_rounded(dtype, twice):
    inputs = testing.make_inputs(params := ops.RmsNormCast(), dtype=dtype)
    y, wide = check(params, inputs)
    np.testing.assert_array_equal(y.astype(np.float32), wide)
    assert (np.mean(y != testing.reference(params, inputs)[0].astype(y.dtype)) > 0.1) == twice


def test_a_norm_is_quantised_before_it_is_rounded():
    inputs = testing.make_inputs(params := ops.RmsNormDynamicQuant(), dtype="bfloat16")
    for given in (inputs, {name: inputs[name] for name in ("x", "gamma")}):
        (y, scale), (codes, steps) = check(params, given), testing.reference(params, given)
        np.testing.assert_allclose(scale, steps, rtol=1e-5)
        assert np.mean(y != codes) < 0.002


def test_a_quantised_norm_without_an_axis_of_rows_is_not_modelled():
    inputs = testing.make_inputs(params := ops.RmsNormDynamicQuant())
    with pytest.raises(npu.UnsupportedError, match="got a rank of 1"):
        testing.launch(params, inputs | {"x": inputs["x"][0]})


def test_situ_without_a_scale_is_not_modelled():
    inputs = testing.make_inputs(params := ops.DequantSituQuant())
    with pytest.raises(npu.UnsupportedError, match="got no activationScale"):
        testing.launch(params, {name: inputs[name] for name in ("x", "weightScale")})


@limits(
    ("mode", "interleave", "half", "partial-rotary.mode"),
    ("x", (2, 1, 3), (2, 3), "partial-rotary.shapes"),
    ("table", (2, 1, 1), (1, 1, 1), "partial-rotary.shapes"),
    ("bounds", (0, 64), (0, 32), "partial-rotary.width"),
    ("bounds", (0, 64), (64,), "partial-rotary.slice"),
    ("x", (2, 3, 1), (2, 3, 3), "partial-rotary.float-tables"),
    ("dtype", "float16", "float", "partial-rotary.float-tables", {"width": 80}),
    ("width", 48, 40, "partial-rotary.float-tables"),
    ("table", (2, 1, 1), (2, 3, 1), "partial-rotary.float-tables", {"x": (2, 3, 1)}),
)
def partial_rotary(x=(2, 1, 3), table=(2, 1, 1), width=64, dtype="float", **options):
    params = Rotary(
        rotary_mode=options.get("mode", "interleave"),
        partial_slice=options.get("bounds", (0, width)),
    )
    return params, [f16(*x, 128), *[described(dtype, *table, width)] * 2]


@limits(
    ("table", (1, 1, 4), (1, 1, 1), "rotary-mul.broadcast"),
    ("mode", "half", "interleave", "rotary-mul.broadcast", {"table": (2, 3, 1)}),
    ("x", (999, 3, 999), (1000, 3, 4), "rotary-mul.batch-and-heads"),
    ("x", (2, 3, 999), (2, 3, 1000), "rotary-mul.batch-and-heads"),
    ("x", (9, 3, 111), (10, 3, 100), "rotary-mul.batch-and-heads", {"mode": "interleave"}),
    ("table", (4096, 1, 1), (1, 1, 1), "rotary-mul.batch-and-heads", {"x": (4096, 1, 64)}),
)
def rotary_mul(x=(2, 3, 4), table=(1, 3, 1), mode="half"):
    return ops.RotaryMul(rotary_mode=mode), [f16(*x, 64), f16(*table, 64), f16(*table, 64)]


@limits(("width", 16000, 16384, "rms-norm-cast.width"), ("eps", 0.0, -1.0, "rms-norm-cast.epsilon"))
def norm_and_cast(width=8, eps=1e-6):
    return ops.RmsNormCast(epsilon=eps), [f16(2, width), f16(width)]


@limits(
    ("eps", 1e-9, 0.0, "rms-norm-dynamic-quant.epsilon"),
    ("gamma", "float16", "float", "rms-norm-dynamic-quant.dtype"),
)
def norm_and_quantise(eps=1e-6, gamma="float16"):
    return ops.RmsNormDynamicQuant(epsilon=eps), [f16(2, 8), described(gamma, 8)]


@limits(
    ("mask", (1, 1), (0, 0), "add-rms-norm-dynamic-quant.mask"),
    ("mask", (1, 0), (0, 1), "add-rms-norm-dynamic-quant.smooth-scales"),
    ("lead", (1,) * 7, (), "add-rms-norm-dynamic-quant.rank"),
)
def add_norm_and_quantise(mask=(1, 0), lead=(2,)):
    x = f16(*lead, 8)
    return ops.AddRmsNormDynamicQuant(output_mask=mask), [x, x, f16(8), f16(8)]


@limits(
    ("indices", (5, 2), (5, 1, 2), "scatter-nd-sk.indices"),
    ("indices", (5, 3), (5, 4), "scatter-nd-sk.indices"),
    ("dtype", "int8", "uint8", "scatter-nd-sk.dtype"),
)
def scatter(indices=(5, 2), dtype="int8"):
    return ops.ScatterNdUpdateSk(), [i8(3, 4, 8), i32(*indices), described(dtype, 5, 8)]


test_limit = limits.as_test()
