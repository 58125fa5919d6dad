import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, refused

MatMul = ops.TransposeBatchMatMul
SWAPPED = MatMul(perm_x1=(1, 0, 2))
OPERATORS = [
    ops.AclRmsNorm(epsilon=2.0),
    ops.AddRmsNorm(),
    ops.DynamicQuant(),
    ops.InterleaveRope(),
    MatMul(),
    SWAPPED,
    MatMul(batch_split_factor=2),
]


@pytest.mark.parametrize("params", OPERATORS, ids=repr)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_matches_the_reference(params, dtype):
    for seed in range(3):
        check(params, testing.make_inputs(params, dtype=dtype, seed=seed))


@pytest.mark.parametrize(
    ("params", "slots"),
    [
        (ops.AclRmsNorm(), ["gamma"]),
        (ops.AddRmsNorm(), ["x1", "x2", "gamma"]),
        (SWAPPED, ["x1", "x2"]),
    ],
)
def test_float32(params, slots):
    inputs = testing.make_inputs(params)
    check(params, inputs | {name: inputs[name].astype("f4") * 1.001 for name in slots})


@pytest.mark.parametrize("params", OPERATORS, ids=repr)
def test_poison_reaches_exactly_the_results_that_a_nan_reaches(params):
    inputs, device = testing.make_inputs(params), npu.Device(sanitize="strict")
    x = next(iter(inputs.values()))
    x.reshape(-1, x.shape[-1])[4] = np.nan
    tensors = testing.to_device(params, inputs, device)
    tensors[0].buffer.shadow.write(2 * x.shape[-1], np.array([4]), Mark.POISON)
    outputs = npu.Operation(params, device)(*tensors)
    for output, want in zip(outputs, testing.reference(params, inputs), strict=True):
        marks = output.buffer.shadow.read(output.desc.nbytes // want.size, np.arange(want.size))
        np.testing.assert_array_equal(marks == Mark.POISON, np.isnan(want).ravel())


@pytest.mark.parametrize(
    ("params", "shapes", "rule"),
    [
        (ops.AclRmsNorm(), [(4, 8), (1, 4, 8)], "acl-rms-norm.gamma-shape"),
        (ops.AddRmsNorm(), [(4, 8), (8,), (8,)], "add-rms-norm.residual-shape"),
        (ops.DynamicQuant(), [(8,)], "dynamic-quant.rank"),
        (ops.InterleaveRope(), [(2, 4, 3, 64)] * 3, "interleave-rope.shapes"),
        (MatMul(), [(5, 3, 16), (3, 16, 16), (), ()], "batch-matmul.shapes"),
        (MatMul(), [(3, 5, 24), (3, 24, 16), (), ()], "batch-matmul.alignment"),
        (MatMul(), [(3, 5, 16), (3, 16, 65536), (), ()], "batch-matmul.extents"),
        (SWAPPED, [(5, 128, 512), (128, 512, 128), (), ()], "batch-matmul.row-length"),
        (MatMul(batch_split_factor=3), [(3, 5, 16), (3, 16, 16), (), ()], "batch-matmul.split"),
    ],
)
def test_refusals(params, shapes, rule):
    with refused("PARAM_INVALID", "infer_shape", rule):
        npu.Operation(params, npu.Device()).infer_shape(npu.TensorDesc("bf16", s) for s in shapes)


@pytest.mark.parametrize("options", [{"perm_y": (0, 1, 2)}, {"batch_split_factor": 0}])
def test_refused_attributes(options):
    with refused("PARAM_INVALID", "create"):
        npu.Operation(MatMul(**options), npu.Device())
