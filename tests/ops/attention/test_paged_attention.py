import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check, found, refused


def paged(**changes):
    return ops.PagedAttention(**ops.PagedAttention.modes["mla"] | changes)


@pytest.mark.parametrize("seed", range(4))
def test_any_heads_widths_and_block_size(seed):
    params = paged(head_num=5, mla_v_head_size=40, qk_scale=2.0)
    lengths = np.random.default_rng(seed).integers(1, 700, 3)
    sizes = {"lengths": lengths, "width": 56, "block_size": 48, "blocks": 50}
    check(params, testing.make_inputs(params, seed=seed, **sizes))


def test_an_empty_request_owns_no_row():
    inputs = testing.make_inputs(paged(), dtype="float16", lengths=[0, 130, 5, 0])
    with found("paged-attention.shifted-rows", "warning", match="sequence 1 uses row 0"):
        check(paged(), inputs)
    (out,) = check(paged(), inputs, npu.Device())
    assert out[:2].any() and not out[2:].any()
    check(paged(), inputs | {"contextLens": np.zeros(4, np.int32)})
    check(paged(), testing.make_inputs(paged(), dtype="float16", lengths=[130, 5, 0, 0]))


@pytest.mark.parametrize(
    ("slot", "value", "rule"),
    [
        ("contextLens", [130, -1], "attention.negative-length"),
        ("contextLens", [257, 5], "paged.table-width"),
        ("contextLens", [130, 129], "paged.block-id"),
        ("blockTables", [[0, 1]], "paged-attention.missing-rows"),
    ],
)
def test_findings(slot, value, rule):
    with found(rule):
        testing.launch(paged(), testing.make_inputs(paged()) | {slot: np.array(value, np.int32)})


@pytest.mark.parametrize(
    ("changes", "sizes", "status", "phase", "rule"),
    [
        ({"kv_head_num": 2}, {}, "PARAM", "create", "kv-heads"),
        ({"mla_v_head_size": 577}, {}, "PARAM", "create", "value-width"),
        ({}, {"width": 256}, "DIM", "infer_shape", "width"),
        ({}, {"width": 592}, "DIM", "infer_shape", "width"),
        ({"head_num": 64}, {"block_size": 256}, "DIM", "infer_shape", "block-size"),
        ({}, {"block_size": 24}, "PARAM", "execute", "block-alignment"),
    ],
)
def test_rules(changes, sizes, status, phase, rule):
    with refused(status, phase, f"paged-attention.{rule}"):
        testing.launch(paged(**changes), testing.make_inputs(paged(**changes), **sizes))


@pytest.mark.parametrize("changes", [{"maskType": 1}, {"quantType": 2}])
def test_other_configurations_are_unsupported(changes):
    assert ops.from_json("PagedAttention", paged().to_json() | {"maskType": 0}) == paged()
    with pytest.raises(npu.UnsupportedError, match=next(iter(changes))):
        ops.from_json("PagedAttention", paged().to_json() | changes)
