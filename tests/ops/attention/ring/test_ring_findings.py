"""Each of RingMLA's findings, triggered by one change to inputs that are otherwise silent."""

import numpy as np
import pytest
from helpers import SCALE, check, found

import sim_npu as npu
from sim_npu import testing
from sim_npu.serving import prefill_mask
from sim_npu.tensor.shadow import Mark

KEYS = ("key", "keyRope", "value")
TRIANGLE = prefill_mask("float16")


def ring(**params):
    return npu.ops.RingMLA(**{"head_num": 2, "qk_scale": SCALE} | params)


def sample(dtype="float16", **sizes):
    return testing.make_inputs(ring(), dtype=dtype, **{"lengths": [5, 9]} | sizes)


def strict():
    return npu.Device(sanitize="strict")


def lengths(*rows):
    return {"seqLen": np.array(rows, np.int32)}


def mask_with(row, column, value):
    mask = TRIANGLE.copy()
    mask[row, column] = value
    return mask


def huge(value):
    return {slot: np.full((14, 2, 128), value, np.float16) for slot in ("query", "key")}


def values(rows):
    return {"value": np.ones((rows, 2, 128), np.float16)}


CASES = [
    ({"head_num": 4}, {}, "ring.head-count", "error", "2 heads, but headNum means 4"),
    ({"kv_head_num": 1}, {}, "ring.head-count", "error", "2 heads, but kvHeadNum means 1"),
    ({"qk_scale": np.nan}, {}, "ring.nonfinite-scale", "warning", "nan"),
    ({}, lengths([5, 14], [5, 0]), "attention.token-overrun", "error", "14 rows.*own 19"),
    ({}, lengths([5, 8], [5, 9]), "attention.surplus-rows", "warning", "14 rows.*own 13"),
    ({}, lengths([5, 9], [5, 10]), "attention.key-overrun", "error", "1 reads up to row 14"),
    ({}, values(13), "attention.key-overrun", "error", r"\(value\): sequence 1"),
    ({}, values(15), "ring.surplus-keys", "warning", r"\(value\): has 15 rows"),
    ({"mask_type": 0}, lengths([5, 9], [5, 8]), "ring.surplus-keys", "warning", "own 13"),
    ({}, lengths([0, 14], [0, 14]), "ring.no-queries", "error", "sequence 0"),
    ({}, {"mask": TRIANGLE[:9, :9]}, "ring.mask-overread", "error", "2052 of the 81"),
    ({}, {"mask": TRIANGLE[:128, :128]}, "ring.mask-misread", "warning", "rows of 128"),
    ({}, {"mask": np.stack([TRIANGLE, TRIANGLE.T])}, "ring.mask-misread", "warning", "slice 1"),
    ({}, {"mask": TRIANGLE / -10000 + 0}, "attention.mask-convention", "warning", "has 1 at"),
    ({}, {"mask": mask_with(3, 8, 0)}, "ring.mask-pattern", "warning", r"0 at \[3, 8\]"),
    ({}, {"mask": mask_with(8, 2, -1)}, "ring.mask-pattern", "warning", r"-1 at \[8, 2\]"),
    ({}, huge(23), "ring.score-overflow", "warning", "float16 ends at 65504"),
]


@pytest.mark.parametrize(("params", "change", "rule", "severity", "match"), CASES)
def test_finding(params, change, rule, severity, match):
    with found(rule, severity, match):
        testing.launch(ring(**params), sample() | change, strict())


@pytest.mark.parametrize(
    ("params", "change"),
    [
        ({}, {}),
        ({"kv_head_num": 2}, {}),
        ({"mask_type": 0}, lengths([5, 9], [14, 0])),
        ({"mask_type": 0}, {"mask": np.ones(1, np.float16)}),
        ({}, {"mask": TRIANGLE[:9]}),
        ({}, {"mask": np.stack([TRIANGLE, TRIANGLE])}),
        ({}, {"mask": mask_with(3, 9, 0)}),
        ({}, huge(22)),
    ],
)
def test_silent_twin(params, change):
    check(ring(**params), sample() | change)


def test_an_added_mask_in_bfloat16_is_the_wrong_convention():
    inputs = sample("bfloat16")
    with found("attention.mask-convention", "warning"):
        testing.launch(ring(), inputs | {"mask": TRIANGLE.astype(inputs["mask"].dtype)}, strict())


@pytest.mark.parametrize("mask", [TRIANGLE[:128, :128], mask_with(2, slice(None), -np.inf)])
def test_a_wrong_mask_gives_the_devices_wrong_result(mask):
    check(ring(), sample() | {"mask": mask}, npu.Device(sanitize="off"))


def test_an_overrun_spoils_only_its_sequence():
    inputs = sample()
    got, lse = testing.launch(
        ring(), inputs | {"value": inputs["value"][:13]}, npu.Device(sanitize="warn")
    )
    np.testing.assert_array_equal(got[:5], check(ring(), inputs)[0][:5])
    assert np.isnan(got[5:]).all() and np.isnan(lse[:, 5:]).all()


def written_up_to(device, array, rows):
    tensor = device.empty(npu.TensorDesc(array.dtype, array.shape))
    tensor.buffer.write_rows(np.arange(rows), array[:rows], Mark.WRITTEN)
    return tensor


@pytest.mark.parametrize("slot", KEYS)
def test_poisoned_keys_matter_only_in_tiles_that_are_read(slot):
    device, inputs = strict(), sample(lengths=[140], q_lengths=[9])
    out, _ = testing.launch(
        ring(), inputs | {slot: written_up_to(device, inputs[slot], 128)}, device
    )
    assert np.isfinite(out).all()
    with found("memory.poisoned-key", match=f"{slot}.*position 127"):
        testing.launch(ring(), inputs | {slot: written_up_to(device, inputs[slot], 127)}, device)


@pytest.mark.parametrize(("slot", "rows"), [("query", 12), ("prevOut", 12), ("prevLse", 1)])
def test_poison_flows_to_the_output(slot, rows):
    device, inputs = strict(), sample()
    tensors = testing.to_device(
        ring(), inputs | {slot: written_up_to(device, inputs[slot], rows)}, device
    )
    out, _ = npu.Operation(ring(), device)(*tensors)
    where = "0, position 0" if slot == "prevLse" else "1, position 7"
    with found("memory.poisoned-key", match=f"sequence {where}"):
        testing.launch(ring(), inputs | {"value": out}, device)
