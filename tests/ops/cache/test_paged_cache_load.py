"""PagedCacheLoad: its copies, its refusals and its findings."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import PagedCacheLoad
from sim_npu.reference import cache as oracle

SMALL = {"heads": 2, "key_width": 32, "value_width": 16, "block_size": 16}


def sample(mode, **indices):
    """Sequences of 20 and 4 tokens, a table 3 wide, and 8 blocks with no NaN in them."""
    params = PagedCacheLoad(**PagedCacheLoad.modes[mode])
    inputs = testing.make_inputs(params, dtype="float16", lengths=[20, 4], blocks=8, **SMALL)
    for slot in ("keyCache", "valueCache"):
        inputs[slot] = np.float16(np.random.default_rng(0).standard_normal(inputs[slot].shape))
    usual = {"blockTables": [[5, 2, 7], [1, 0, 3]], "seqStarts": [16, 32]}
    return params, inputs | {k: np.int32(v) for k, v in (usual | indices).items() if k in inputs}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("mode", PagedCacheLoad.modes)
def test_every_mode_matches_the_reference(mode, seed):
    params = PagedCacheLoad(**PagedCacheLoad.modes[mode])
    lengths = [0, *np.random.default_rng(seed).integers(1, 70, 3), 16]
    dtype = ["float16", "bfloat16"][seed % 2]
    check(params, testing.make_inputs(params, dtype=dtype, seed=seed, lengths=lengths, **SMALL))


def test_int8_keys_and_half_values_are_copied_bit_for_bit(device):
    params, inputs = sample("nz")
    rng = np.random.default_rng(0)
    inputs["keyCache"] = rng.integers(-128, 128, (8, 2, 16, 32), np.int8)
    inputs["key"] = np.zeros((24, 64), np.int8)
    inputs["valueCache"] = rng.integers(0, 2**16, (8, 2, 16, 16), np.uint16).view(np.float16)
    expected = oracle.paged_cache_load(*inputs.values(), nz=True)
    outputs = testing.launch(params, inputs, device)
    assert [x.tobytes() for x in outputs] == [x.tobytes() for x in expected]


def test_a_first_total_shifts_the_rows_and_the_others_are_kept(device):
    params, inputs = sample("nd-totals", contextLens=[3, 5, 6])
    key, _ = check(params, inputs, device)
    expected = inputs["key"].copy()
    expected[3:6] = inputs["keyCache"][[5, 5, 1], [0, 1, 0]]
    np.testing.assert_array_equal(key, expected)


def table(*first_row, width=3):
    return np.pad([first_row, [1, 0, 3]], [(0, 0), (0, width - 3)])


FINDINGS = [
    ("nd", "contextLens", [20, 3], [20, 5], "cache-load.row-overrun", "24 rows.*1 needs 25"),
    ("nd-totals", "contextLens", [1, 20, 24], [1, 21, 25], "cache-load.row-overrun", "needs 25"),
    ("nz", "contextLens", [20, 0], [20, -1], "cache-load.negative", "1 has length -1"),
    ("nd-totals", "contextLens", [0, 9, 9], [0, 9, 4], "cache-load.negative", "length -5"),
    ("nd-totals", "contextLens", [0, 9, 12], [-1, 9, 12], "cache-load.negative", "row -1"),
    ("nd-starts", "seqStarts", [0, 0], [0, -16], "cache-load.negative", "1 starts at -16"),
    (
        "nd-starts",
        "seqStarts",
        [16, 32],
        [32, 32],
        "paged.table-width",
        "20 from position 32",
    ),
    ("nz", "blockTables", [[5, 2], [1, 0]], [[5], [1]], "paged.table-width", "sequence 0"),
    ("nd", "blockTables", table(5, 7, 8), table(5, 8, 7), "paged.block-id", "8 at position 1"),
    ("nd-starts", "blockTables", table(-1, 2, 7), table(5, 2, -1), "paged.block-id", "id -1 at"),
    ("nd-starts", "seqStarts", [16, 32], [16, 37], "cache-load.start-remainder", "37.*from 32"),
    (
        *("nz", "blockTables", table(5, 2, 7, width=10223), table(5, 2, 7, width=10224)),
        *("cache-load.wide-table", "10224 wide"),
    ),
]


@pytest.mark.parametrize(("mode", "slot", "good", "bad", "rule", "message"), FINDINGS)
def test_finding_and_its_silent_twin(device, mode, slot, good, bad, rule, message):
    check(*sample(mode, **{slot: good}), device)
    params, inputs = sample(mode, **{slot: bad})
    warns = rule == "cache-load.start-remainder"
    with found(rule, "warning" if warns else "error", message):
        testing.launch(params, inputs, device)
    if warns:
        check(params, inputs, npu.Device())
    else:
        testing.launch(params, inputs, npu.Device(sanitize="off"))


def test_only_the_sequence_at_fault_is_undefined():
    expected, _ = check(*sample("nd"))
    params, inputs = sample("nd", blockTables=table(5, 99, 7))
    key, _ = testing.launch(params, inputs, npu.Device(sanitize="warn"))
    assert np.isnan(key[:20]).all()
    np.testing.assert_array_equal(key[20:], expected[20:])


@pytest.mark.parametrize("slot", ["blockTables", "contextLens", "seqStarts"])
def test_an_index_that_was_never_written_is_found_if_it_is_used(device, slot):
    params, inputs = sample("nd-starts")
    inputs[slot] = device.empty(npu.TensorDesc("int32", inputs[slot].shape))
    with found("memory.poisoned-index", match=slot):
        testing.launch(params, inputs, device)
    if slot == "seqStarts":
        check(replace(params, has_seq_starts=False), inputs, device)


@pytest.mark.parametrize(
    ("shape", "rule", "severity"),
    [
        ((23, 64), "tensor.overrun", "error"),
        ((25, 64), "tensor.output-shape", "warning"),
        ((24, 64, 1), "cache-load.output-rank", "warning"),
    ],
)
def test_an_output_unlike_its_input_is_found(device, shape, rule, severity):
    params, inputs = sample("nz")
    op, tensors = npu.Operation(params, device), testing.to_device(params, inputs, device)
    op(*tensors, out=[device.zeros(tensors[4].desc), tensors[5]])
    with found(rule, severity, "keyOut"):
        op(*tensors, out=[device.zeros(npu.TensorDesc("float16", shape)), tensors[5]])


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"rsv": [1]}, "reserved"),
        ({"kv_cache_cfg": 2}, "cache-config"),
        ({"has_seq_starts": True}, "nz-options"),
        ({"is_seq_lens_cumsum_mode": True}, "nz-options"),
    ],
)
def test_refused_at_creation(device, options, rule):
    with refused("PARAM", "create", f"cache-load.{rule}"):
        npu.Operation(PagedCacheLoad(**options), device)


HUGE = {"keyCache": (1, 2**24, 2, 32), "valueCache": (1, 2**24, 2, 16)}
REFUSALS = [
    ("nd", {"keyOut": (24, 1, 64)}, "DIM", "setup", "output"),
    ("nz", {"valueCache": (7, 2, 16, 16)}, "DIM", "infer_shape", "blocks"),
    ("nz", {"value": (23, 32)}, "DIM", "infer_shape", "tokens"),
    ("nd", {"valueCache": (8, 16, 1, 32)}, "DIM", "infer_shape", "block-shape"),
    ("nd", {"keyCache": (8,), "valueCache": (8,)}, "DIM", "infer_shape", "block-shape"),
    ("nz", {"keyCache": (8, 4), "valueCache": (8, 2)}, "DIM", "infer_shape", "block-size"),
    ("nd-totals", {"contextLens": (2,)}, "DIM", "infer_shape", "lengths"),
    ("nz", {"key": (24, 2, 32)}, "DIM_NUM", "infer_shape", "rank"),
    ("nd", {"seqStarts": ()}, "DIM_NUM", "infer_shape", "starts-rank"),
    ("nz", {"keyCache": (8, 2, 16, 32)}, "DIM", "infer_shape", "strip"),
    ("nz", {"keyCache": (8, 4609, 16, 16)}, "DIM", "infer_shape", "strip-count"),
    ("nd", {"valueCache": (8, 16, 2, 6)}, "DIM", "infer_shape", "token-bytes"),
    ("nd-starts", {"seqStarts": (0,)}, "DIM", "infer_shape", "starts"),
    ("nz", {"key": (24, 48)}, "RT_FAIL", "setup", "row"),
    ("nd", HUGE, "PARAM", "execute", "block-bytes"),
]


@pytest.mark.parametrize(("mode", "shapes", "status", "phase", "rule"), REFUSALS)
def test_refusal(device, mode, shapes, status, phase, rule):
    params, inputs = sample(mode)
    op, tensors = npu.Operation(params, device), testing.to_device(params, inputs, device)
    *tensors, key, value = (
        device.zeros(replace(tensor.desc, shape=shapes.get(slot, tensor.shape)))
        for slot, tensor in zip(op.signature.slots, tensors + tensors[4:6], strict=True)
    )
    with refused(status, phase, f"cache-load.{rule}"):
        op(*tensors, out=[key, value])


def test_unused_starts_may_be_an_empty_vector(device):
    check(*sample("nd", seqStarts=[]), device)
