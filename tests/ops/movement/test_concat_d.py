import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import ConcatD
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, refused


@pytest.mark.parametrize("axis", range(-3, 3))
@pytest.mark.parametrize("n", [1, 5])
def test_matches_the_reference(n, axis):
    params = ConcatD(n=n, concat_dim=axis)
    check(params, testing.make_inputs(params, seed=n))


def test_wide_integers_survive_and_empty_inputs_are_skipped():
    big, empty = np.array([2**62 + 1]), npu.Tensor(npu.TensorDesc("int64", [0]))
    (out,) = testing.launch(ConcatD(n=3), [empty, big, -big])
    assert out.tolist() == [2**62 + 1, -(2**62) - 1]


@pytest.mark.parametrize("axis", range(3))
def test_poison_lands_where_its_input_does(axis):
    device, desc = npu.Device(), npu.TensorDesc("float16", (2, 3, 32))
    op = npu.Operation(ConcatD(n=2, concat_dim=axis), device)
    (out,) = op(device.zeros(desc), device.empty(desc))
    marks = out.buffer.shadow.read(64, np.arange(12)) & Mark.POISON
    assert (marks != 0).tolist() == np.isnan(out.numpy()).reshape(12, -1).all(1).tolist()


@pytest.mark.parametrize(
    ("axis", "second", "rule"),
    [
        (0, ("float", [2, 4]), "dtype"),
        (0, ("float16", [2, 4], "fractal_nz"), "format"),
        (2, ("float16", [2, 4]), "axis"),
        (-3, ("float16", [2, 4]), "axis"),
        (0, ("float16", [2, 5]), "shapes"),
        (1, ("float16", [2]), "shapes"),
    ],
)
def test_bad_descriptors(axis, second, rule):
    op = npu.Operation(ConcatD(n=2, concat_dim=axis), npu.Device())
    with refused("ACLNN_ERR_PARAM_INVALID", "infer_shape", f"concat-d.{rule}"):
        op.infer_shape([npu.TensorDesc("float16", [2, 4]), npu.TensorDesc(*second)])


def test_the_output_must_be_the_inferred_one():
    device = npu.Device()
    with refused("ACLNN_ERR_PARAM_INVALID", "setup", "concat-d.output"):
        npu.Operation(ConcatD(), device)(device.tensor([1, 2]), out=device.tensor([1.0, 2.0]))
