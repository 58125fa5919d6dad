"""Each paged finding, triggered by one change to inputs that are otherwise silent."""

import logging

import numpy as np
import pytest
from helpers import check, found, mla, refused

import sim_npu as npu
from sim_npu import serving, testing
from sim_npu.tensor.shadow import Mark

SPEC = {"calc_type": "spec"}
MASKED = SPEC | {"mask_type": "spec"}
FREE = SPEC | {"mask_type": "mask_free"}
STATUS = {"calc_type": "spec_and_ring", "mask_use_status_type": "batch_mask"}
INT8 = {"cache_mode": "int8_nzcache"}
WIDE = {"head_num": 128}


def sample(options):
    params = mla(**options)
    return params, testing.make_inputs(params, dtype="float16", lengths=[130, 20], blocks=16)


def tree(mask):
    mask[3, 5] = -10000
    return mask


def blind(mask):
    mask[2] = -np.inf
    return mask


CASES = [
    ({}, "contextLens", [130, -2], "mla.negative-length", "error", "sequence 1 has -2"),
    (SPEC, "qSeqlen", [5, -1], "mla.negative-length", "error", "sequence 1 has length -1"),
    (SPEC, "qSeqlen", [0, 0], "mla.no-queries", "error", "every sequence"),
    (SPEC, "qSeqlen", [2, 4], "attention.token-overrun", "error", "4 rows.*own 6"),
    (SPEC, "qSeqlen", [2, 1], "attention.surplus-rows", "warning", "4 rows.*own 3"),
    (SPEC | WIDE, "contextLens", [130, 1], "mla.short-context", "error", "1 has 1 keys for 2"),
    (SPEC | WIDE, "contextLens", [0, 20], "mla.short-context", "error", "0 has 0 keys for 2"),
    (SPEC | WIDE, "qSeqlen", [1, 3], "mla.ragged-queries", "error", "sequence 1 has 3"),
    (STATUS | WIDE, "maskUseStatus", [1, 2], "mla.status-value", "error", "sequence 1 has 2"),
    (INT8, "qkDescale", lambda x: x[:8], "mla.descale-overread", "error", "8 for 16"),
    (INT8, "pvDescale", lambda x: np.tile(x, 2), "mla.descale-surplus", "warning", "32 for 16"),
    (MASKED, "mask", lambda x: x[:3], "mla.mask-overread", "error", "sequence 1.*position 409"),
    (FREE, "mask", lambda x: x[:20], "mla.mask-overread", "error", "sequence 1"),
    (MASKED, "mask", lambda x: np.tile(x, 2), "mla.mask-row-length", "warning", "260.*130"),
    (MASKED, "mask", blind, "mla.all-hidden", "error", "sequence 1, query 0"),
    (MASKED | WIDE, "mask", tree, "mla.ignored-mask", "warning", "1, query 1 has -10000.*ion 5"),
    (MASKED | INT8, "mask", tree, "mla.ignored-mask", "warning", "position 5"),
    (MASKED | STATUS, "maskUseStatus", [1, 0], "mla.ignored-status", "warning", "1 has status 0"),
    (STATUS, "maskUseStatus", [1, 0], "mla.ignored-status", "warning", "0 has status 1"),
    (
        SPEC | {"cache_mode": "nzcache"},
        "kvCache",
        lambda x: x.astype("bfloat16"),
        "tensor.reinterpreted",
        "error",
        "kvCache.*float16, got bf16",
    ),
    (STATUS, "contextLens", lambda x: x.astype(int), "tensor.reinterpreted", "error", "int64"),
]


@pytest.mark.parametrize(
    ("options", "slot", "change", "rule", "severity", "message"), CASES, ids=[c[3] for c in CASES]
)
def test_finding(device, options, slot, change, rule, severity, message):
    params, inputs = sample(options)
    check(params, inputs, device)
    inputs[slot] = change(inputs[slot]) if callable(change) else np.int32(change)
    with found(rule, severity, message):
        testing.launch(params, inputs, device)
    out, *_ = testing.launch(params, inputs, npu.Device(sanitize="off"))
    assert np.isnan(out).any() == (severity == "error")
    if severity == "warning" and rule != "mla.descale-surplus":
        check(params, inputs, npu.Device())


def test_more_than_16_queries_are_modelled_only_on_the_per_token_path():
    def launch(params, queries):
        check(params, testing.make_inputs(params, lengths=[130, 20], q_lengths=queries))

    launch(mla(**MASKED), 16)
    launch(mla(**SPEC | INT8), 17)
    with pytest.raises(npu.UnsupportedError, match="sequence 1 has 17 queries"):
        launch(mla(**MASKED), [16, 17])


def test_what_the_kernel_never_reads_may_be_anything(device):
    params, inputs = sample(MASKED | WIDE | {"cache_mode": "nzcache"})
    expected = check(params, inputs, device)
    for mask in (np.zeros((1, 1), np.float16), np.ones(3, np.float32), npu.host_tensor([1])):
        np.testing.assert_array_equal(testing.launch(params, inputs | {"mask": mask}), expected)


def test_a_status_without_host_data_is_all_ones_with_one_warning(caplog):
    params, inputs = sample(STATUS | INT8)
    device = npu.Device()
    inputs["maskUseStatus"] = np.int32([1, 1])
    expected = check(params, inputs)
    for status in (device.tensor([0, 0]), device.tensor([0, 0]), None):
        got = testing.launch(params, inputs | {"maskUseStatus": status}, device)
        np.testing.assert_array_equal(got[0], expected[0])
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == 1


def test_a_short_status_is_over_read(device):
    params, inputs = sample(STATUS | WIDE)
    inputs["maskUseStatus"] = npu.Tensor(npu.TensorDesc("int32", (2,)), host=np.int32([1]))
    with found("tensor.host-overread", match="2 int32 values"):
        testing.launch(params, inputs, device)


def test_spec_with_the_causal_mask_type_cannot_work(device):
    _, inputs = sample(STATUS)
    causal = {"mask_type": "causal_mask"}
    with found("mla.misread-query-lengths", match="maskUseStatus"):
        testing.launch(mla(**STATUS | causal), inputs, device)
    with refused("INVALID_PARAM", "setup", "mla.paged-causal"):
        testing.launch(mla(**STATUS | causal), inputs | {"maskUseStatus": device.tensor([1, 1])})
    del inputs["maskUseStatus"]
    with refused("OUT_OF_HOST_MEMORY", "setup", "mla.paged-causal"):
        testing.launch(mla(**SPEC | causal), inputs)


def test_a_planning_failure_passes_setup_and_fails_execute(device):
    params, inputs = sample(FREE)
    inputs["mask"] = serving.mask_free_mask([1, 2, 3], "float16")
    op, tensors = npu.Operation(params, device), testing.to_device(params, inputs, device)
    pack = npu.VariantPack(tensors, [device.zeros(tensors[0].desc)])
    op.setup(pack)
    with refused("INVALID_PARAM", "execute", "mla.mask-slabs", "3 for 2 sequences"):
        op.execute(pack)
    assert not pack.outputs[0].numpy().any()


def test_a_mask_that_is_never_read_may_be_uninitialised():
    params, arrays = sample(MASKED | WIDE)
    device = npu.Device(sanitize="strict")
    inputs = testing.to_device(params, arrays, device)
    inputs[6] = device.empty(inputs[6].desc)
    (out,) = npu.Operation(params, device)(*inputs)
    testing.assert_close(out, testing.reference(params, arrays)[0])


@pytest.mark.parametrize("lengths", [[130, 20], [0, 20]])
def test_an_uninitialised_query_poisons_the_rows_written_in_both_outputs(lengths):
    params, arrays = sample({"calc_type": "ring"})
    device = npu.Device(sanitize="strict")
    inputs = testing.to_device(params, arrays | {"contextLens": np.int32(lengths)}, device)
    inputs[0] = device.empty(inputs[0].desc)
    for out in npu.Operation(params, device)(*inputs):
        marks = out.buffer.shadow.read(out.desc.nbytes // 2, np.arange(2))
        assert (marks == Mark.POISON).tolist() == [length > 0 for length in lengths]
