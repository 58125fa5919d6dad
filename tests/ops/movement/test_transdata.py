"""Transdata: the layout, round trips, refusals and findings."""

import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import Transdata
from sim_npu.tensor.shadow import Mark

TO_NZ = Transdata(transdata_type="nd_to_fractal_nz")


def to_nd(*crops):
    return Transdata(transdata_type="fractal_nz_to_nd", out_crops=crops)


def launch(params, shape, out=None):
    device = npu.Device(sanitize="strict")
    formats = ["nd", "fractal_nz"][:: 1 if params == TO_NZ else -1]
    x = device.zeros(npu.TensorDesc("float16", shape, formats[0]))
    y = out and device.empty(npu.TensorDesc("float16", out, formats[1]))
    return npu.Operation(params, device)(x, out=y)[0]


@pytest.mark.parametrize("dtype", ["float16", "bf16"])
@pytest.mark.parametrize("seed", range(8))
def test_any_bits_survive_a_round_trip(dtype, seed):
    rng = np.random.default_rng(seed)
    bits = rng.integers(0, 2**16, (rng.integers(1, 4), *rng.integers(1, 70, 2)), np.uint16)
    (nz,) = testing.launch(TO_NZ, [bits.view(npu.DType.of(dtype).numpy)])
    (back,) = testing.launch(to_nd(*bits.shape[1:]), [nz])
    np.testing.assert_array_equal(back.view(np.uint16), bits, strict=True)


@pytest.mark.parametrize("params", [TO_NZ, to_nd(17, 33), to_nd(32, 48)])
def test_matches_the_reference(params):
    check(params, testing.make_inputs(params))


def test_int8_has_strips_of_32_and_a_matrix_gains_a_batch_axis():
    x = np.random.default_rng(0).integers(1, 128, (19, 45), np.int8)
    (nz,) = check(TO_NZ, [x])
    assert nz.shape == (1, 2, 32, 32)
    assert nz[0, 1, 18, 12] == x[18, 44] and np.count_nonzero(nz) == x.size


@pytest.mark.parametrize(
    ("params", "shape", "out", "status", "phase", "rule"),
    [
        (Transdata(rsv=[1]), (1, 1, 16, 16), None, "PARAM", "create", "reserved"),
        (Transdata(), (1, 1, 16, 16), None, "PARAM", "infer_shape", "type"),
        (TO_NZ, (1, 2, 3, 4), None, "DIM", "infer_shape", "input-rank"),
        (to_nd(16, 16), (1, 16, 16), None, "DIM", "infer_shape", "input-rank"),
        (TO_NZ, (3, 4), (1, 16, 16), "DIM", "setup", "output-rank"),
        (to_nd(16, 16), (1, 1, 16, 16), (16, 16), "DIM", "setup", "output-rank"),
        (to_nd(16), (1, 1, 16, 16), None, "PARAM", "infer_shape", "crop-count"),
        (to_nd(16, 16), (1, 1, 32, 16), None, "PARAM", "infer_shape", "crops"),
        (to_nd(16, 17), (1, 1, 16, 16), None, "PARAM", "infer_shape", "crops"),
    ],
)
def test_refusals(params, shape, out, status, phase, rule):
    with refused(status, phase, f"transdata.{rule}"):
        launch(params, shape, out)


@pytest.mark.parametrize(("crops", "rule"), [((1,), "crop-count"), ((1, 1), "type")])
def test_setup_notices_a_bad_type_last(crops, rule):
    device = npu.Device()
    x = device.zeros(npu.TensorDesc("float16", (1, 1, 16, 16), "fractal_nz"))
    y = device.zeros(npu.TensorDesc("float16", (1, 1, 1)))
    with refused("PARAM", "setup", f"transdata.{rule}"):
        npu.Operation(Transdata(out_crops=crops), device).setup(npu.VariantPack([x], [y]))


@pytest.mark.parametrize(
    ("shape", "out", "rule", "severity"),
    [
        ((1, 2, 20, 16), None, "transdata.partial-tiles", "error"),
        ((1, 1, 32, 32), None, "transdata.partial-tiles", "error"),
        ((1, 2, 32, 16), (1, 30, 20), "transdata.output-extents", "warning"),
        ((1, 2, 32, 16), (1, 32, 32), "tensor.output-shape", "warning"),
        ((1, 2, 32, 16), (1, 20, 29), "tensor.overrun", "error"),
    ],
)
def test_findings(shape, out, rule, severity):
    assert not launch(to_nd(20, 30), (1, 2, 32, 16), (1, 20, 30)).numpy().any()
    with found(rule, severity):
        launch(to_nd(20, 30), shape, out)


def test_poison_moves_with_its_elements_and_spares_the_padding():
    device = npu.Device(sanitize="strict")
    x = device.empty(npu.TensorDesc("float16", (3, 20)))
    x.buffer.write_rows(np.arange(2), np.ones((2, 20), np.float16), Mark.WRITTEN)
    (y,) = npu.Operation(TO_NZ, device)(x)
    poisoned = (y.buffer.shadow.read(2, np.arange(y.desc.numel)) & Mark.POISON) != 0
    np.testing.assert_array_equal(poisoned, np.isnan(y.numpy()).ravel())
    assert poisoned.sum() == 20
