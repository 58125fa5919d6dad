"""Each of RingMLA's refusals, from one change to a launch that is accepted."""

import numpy as np
import pytest
from helpers import refused

import sim_npu as npu
from sim_npu import testing


def ring(**params):
    return npu.ops.RingMLA(**{"head_num": 2} | params)


@pytest.mark.parametrize(
    ("params", "rule"),
    [
        ({"rsv": [0, 1]}, "reserved"),
        ({"calc_type": 2}, "calc-type"),
        ({"head_num": 0}, "heads"),
        ({"kv_head_num": -1}, "kv-heads"),
        ({"kv_head_num": 4}, "kv-heads"),
        ({"mask_type": 2}, "mask-type"),
        ({"input_layout": "type_bnsd"}, "input-layout"),
        ({"kernel_type": "kerneltype_default"}, "kernel-type"),
    ],
)
def test_creation(params, rule):
    with refused("PARAM", "create", f"ring.{rule}"):
        npu.Operation(ring(**params), npu.Device())


def test_json_skips_the_reserved_bytes():
    assert npu.ops.from_json("RingMLAOperation", {"headNum": 2, "rsv": [1]}) == ring()


@pytest.mark.parametrize(
    ("params", "change", "status", "phase", "rule"),
    [
        ({}, {"value": (14, 256)}, "DIM_NUM", "infer_shape", "ranks"),
        ({}, {"mask": (512,)}, "DIM_NUM", "infer_shape", "mask-rank"),
        ({}, {"seqLen": [[[5, 9]]]}, "DIM_NUM", "infer_shape", "lengths-rank"),
        ({}, {"prevLse": (2, 14, 1)}, "DIM_NUM", "infer_shape", "previous-ranks"),
        ({}, {"queryRope": (14, 1, 64)}, "DIM", "infer_shape", "query-shape"),
        ({}, {"keyRope": (14, 1, 64)}, "DIM", "infer_shape", "key-shape"),
        ({}, {"value": (14, 2, 64)}, "DIM", "infer_shape", "value-shape"),
        ({"mask_type": 0}, {"mask": (1, 4, 4)}, "DIM", "infer_shape", "mask-batch"),
        ({}, {"prevLse": (14, 2)}, "DIM", "infer_shape", "previous-shapes"),
        ({}, {"seqLen": [5, -1]}, "RT_FAIL", "setup", "masked-lengths"),
        ({}, {"seqLen": [[5, 9], [0, 0]]}, "RT_FAIL", "setup", "masked-lengths"),
        ({}, {"seqLen": [[5, 9], [6, 8]]}, "RT_FAIL", "setup", "masked-keys"),
        ({}, {"mask": (8, 512)}, "RT_FAIL", "setup", "mask-size"),
        ({"head_num": 129}, {}, "PARAM", "execute", "max-heads"),
        ({}, {"mask": (128, 128), "seqLen": [129]}, "PARAM", "execute", "mask-columns"),
        ({}, {"seqLen": [[5, 0], [0, 9]]}, "PARAM", "execute", "work"),
        ({"mask_type": 0}, {"seqLen": [5, -1]}, "PARAM", "execute", "work"),
    ],
)
def test_launch(params, change, status, phase, rule):
    inputs = testing.make_inputs(ring(), lengths=[5, 9])
    for slot, new in change.items():
        inputs[slot] = (np.array if slot == "seqLen" else np.zeros)(new, inputs[slot].dtype)
    with refused(status, phase, f"ring.{rule}"):
        testing.launch(ring(**params), inputs)


def test_setup_wants_host_lengths_and_heads_first_in_the_lse():
    device, inputs = npu.Device(), testing.make_inputs(ring(), lengths=[5, 9])
    op, tensors = npu.Operation(ring(), device), testing.to_device(ring(), inputs, device)
    with refused("DIM", "setup", "ring.output-shapes"):
        op(*tensors, out=[tensors[7], device.tensor(inputs["prevLse"].T)])
    tensors[6] = device.tensor(inputs["seqLen"])
    with refused("PARAM", "setup", "ring.host-lengths"):
        op(*tensors)
