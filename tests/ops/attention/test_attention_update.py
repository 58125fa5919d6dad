import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import AttentionUpdate
from tests.helpers import check, refused


@pytest.mark.parametrize(("sp", "dtype"), [(1, "float16"), (3, "bfloat16"), (16, "float16")])
@pytest.mark.parametrize("update_type", [0, 1])
def test_matches_the_reference(sp, dtype, update_type):
    params = AttentionUpdate(sp=sp, update_type=update_type)
    assert len(check(params, testing.make_inputs(params, dtype=dtype))) == 1 + update_type


def test_merged_shares_are_attention_over_all_keys():
    rng = np.random.default_rng(0)
    scores, values = 200 + 3 * rng.standard_normal((5, 3, 7)), rng.standard_normal((3, 7, 128))
    weights = np.exp(scores)
    lses = np.log(weights.sum(-1)).T
    outs = np.einsum("rpk,pkd->prd", weights / weights.sum(-1, keepdims=True), values)
    inputs = [part.astype(np.float32) for part in (*lses, *outs)]
    out, lse = testing.launch(AttentionUpdate(sp=3, update_type=1), inputs)
    total = weights.sum((1, 2))
    expected = np.einsum("rpk,pkd->rd", weights, values) / total[:, None]
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_allclose(lse, np.log(total), rtol=1e-6)


def test_an_infinite_lse_is_an_empty_part():
    lses = np.array([[np.inf, -np.inf, np.inf], [2, 3, -np.inf]], np.float32)
    outs = np.full((2, 3, 128), [[[5]], [[7]]], np.float32)
    out, lse = testing.launch(AttentionUpdate(sp=2, update_type=1), [*lses, *outs])
    np.testing.assert_array_equal(out[:, 0], [7, 7, np.nan])
    np.testing.assert_array_equal(lse, [2, 3, -np.inf])


def test_poison_follows_only_the_parts_that_count():
    device = npu.Device()
    lses = map(device.tensor, np.array([[0, 0], [np.inf, 0]], np.float32))
    desc = npu.TensorDesc("float16", (2, 128))
    op = npu.Operation(AttentionUpdate(sp=2), device)
    (out,) = op(*lses, device.zeros(desc), device.empty(desc))
    marks = out.buffer.shadow.read(256, np.arange(2)) & npu.tensor.shadow.Mark.POISON
    assert (marks != 0).tolist() == [False, True]


@pytest.mark.parametrize("values", [{"sp": 0}, {"sp": 17}, {"update_type": 2}])
def test_bad_attributes(values):
    with refused("ACLNN_ERR_PARAM_INVALID", "create"):
        npu.Operation(AttentionUpdate(**values), npu.Device())


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({1: ("float16", [4])}, "lse-dtype"),
        ({3: ("bf16", [4, 8])}, "part-dtype"),
        ({3: ("float16", [4, 8], "fractal_nz")}, "format"),
        ({0: ("float", [4, 1])}, "ranks"),
        ({1: ("float", [5])}, "shapes"),
        ({3: ("float16", [4, 16])}, "shapes"),
        (dict.fromkeys((2, 3), ("float16", [4, 12])), "width"),
        (dict.fromkeys((2, 3), ("float16", [4, 520])), "width"),
    ],
)
def test_bad_descriptors(changes, rule):
    descs = dict(enumerate([("float", [4])] * 2 + [("float16", [4, 8])] * 2)) | changes
    op = npu.Operation(AttentionUpdate(sp=2), npu.Device())
    status = "TILING_ERROR" if rule == "width" else "PARAM_INVALID"
    with refused(status, "infer_shape", f"attention-update.{rule}"):
        op.infer_shape([npu.TensorDesc(*desc) for desc in descs.values()])
