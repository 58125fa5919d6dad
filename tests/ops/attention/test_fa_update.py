"""FaUpdate: its numbers, its refusals, and the range of its unstabilised sum."""

import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import FaUpdate
from sim_npu.tensor.shadow import Mark


def with_row(*lse):
    inputs = testing.make_inputs(FaUpdate(sp=2), rows=5, width=8)
    inputs["lse"][:, 3] = lse
    return inputs


@pytest.mark.parametrize(("sp", "rows", "width"), [(1, 3, 8), (3, 300, 24), (16, 5, 512)])
def test_matches_the_reference_and_the_stable_merge(sp, rows, width):
    inputs = testing.make_inputs(FaUpdate(sp=sp), rows=rows, width=width)
    (out,) = check(FaUpdate(sp=sp), inputs)
    stable, _ = npu.kernels.merge_attention(inputs["localOut"], inputs["lse"])
    testing.assert_close(out, stable, tolerance=2e-6)


@pytest.mark.parametrize(
    ("lse", "fate", "value"),
    [
        ((89, 0), "overflows", np.nan),
        ((88.5, 88.5), "overflows", 0),
        ((-110, -120), "vanishes", np.nan),
        ((-np.inf, -np.inf), "vanishes", np.nan),
    ],
)
def test_a_sum_out_of_range_is_reproduced_with_a_warning(lse, fate, value):
    with found("fa-update.exp-range", "warning", f"row 3 .* {fate}"):
        testing.launch(FaUpdate(sp=2), with_row(*lse), npu.Device(sanitize="strict"))
    (out,) = check(FaUpdate(sp=2), with_row(*lse), npu.Device())
    np.testing.assert_array_equal(out[3], value)
    assert np.isfinite(np.delete(out, 3, axis=0)).all()


@pytest.mark.parametrize("lse", [(88, 0), (-87, -89), (0, -np.inf)])
def test_a_sum_within_range_is_silent(lse):
    (out,) = check(FaUpdate(sp=2), with_row(*lse))
    assert np.isfinite(out).all()


@pytest.mark.parametrize(
    ("params", "rule"),
    [
        ({"rsv": [1]}, "reserved"),
        ({"fa_update_type": 1}, "type"),
        ({"sp": 0}, "part-count"),
        ({"sp": 17}, "part-count"),
    ],
)
def test_creation(params, rule):
    with refused("PARAM", "create", f"fa-update.{rule}"):
        npu.Operation(FaUpdate(**params), npu.Device())


@pytest.mark.parametrize(
    ("lse", "local", "status", "rule"),
    [
        ((2, 5, 1), (2, 5, 8), "DIM_NUM", "ranks"),
        ((3, 5), (3, 5, 8), "DIM", "shapes"),
        ((2, 4), (2, 5, 8), "DIM", "shapes"),
        ((2, 5), (2, 5, 12), "DIM", "width"),
        ((2, 5), (2, 5, 520), "DIM", "width"),
    ],
)
def test_descriptors(lse, local, status, rule):
    with refused(status, "infer_shape", f"fa-update.{rule}"):
        testing.launch(FaUpdate(sp=2), [np.zeros(shape, np.float32) for shape in (lse, local)])


def test_only_two_axes_of_the_output_are_checked():
    device = npu.Device(sanitize="strict")
    op, inputs = npu.Operation(FaUpdate(sp=2), device), map(device.tensor, with_row(0, 0).values())
    lse, local = inputs

    def into(*shape):
        return op(lse, local, out=device.empty(npu.TensorDesc("float32", shape)))[0].numpy()

    np.testing.assert_array_equal(into(5, 8, 1)[..., 0], into(5, 8))
    with refused("DIM", "setup", "fa-update.output-shape"):
        into(8, 5)
    with found("tensor.output-shape", "warning"):
        into(5, 8, 2)


def test_poison_flows_row_by_row():
    device, inputs = npu.Device(sanitize="strict"), with_row(0, 0)
    local = device.empty(npu.TensorDesc("float32", (2, 5, 8)))
    local.buffer.write_rows(np.arange(9), inputs["localOut"].reshape(10, 8)[:9], Mark.WRITTEN)
    (out,) = npu.Operation(FaUpdate(sp=2), device)(device.tensor(inputs["lse"]), local)
    poisoned = out.buffer.shadow.read(32, np.arange(5)) & Mark.POISON
    assert np.flatnonzero(poisoned).tolist() == [4]
