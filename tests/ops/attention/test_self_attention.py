import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check, found


def encoder(**changes):
    return ops.SelfAttention(**ops.SelfAttention.modes["encoder"] | changes)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("lead", [(), (3,), (3, 1)])
def test_any_mask_is_applied_to_each_sequence(dtype, lead):
    params = encoder(head_num=4, kv_head_num=2)
    inputs = testing.make_inputs(params, dtype=dtype, lengths=[33, 0, 7])
    check(params, inputs)
    hidden = np.random.default_rng(0).random((*lead, 40, 48)) < 0.5
    hidden[..., 0] = False
    mask = np.where(hidden, -np.inf if dtype == "float16" else 1, 0).astype(inputs["mask"].dtype)
    check(params, inputs | {"mask": mask})


@pytest.mark.parametrize(
    ("slot", "value", "rule", "severity"),
    [
        ("mask", np.zeros((8, 8), np.float16), "self-attention.mask-overread", "error"),
        ("mask", 1 - np.tri(20, dtype=np.float16), "attention.mask-convention", "warning"),
        ("seqLen", np.array([20, 25], np.int32), "attention.token-overrun", "error"),
        ("seqLen", np.array([20, -5], np.int32), "attention.negative-length", "error"),
    ],
)
def test_findings(slot, value, rule, severity):
    with found(rule, severity):
        check(encoder(), testing.make_inputs(encoder(), dtype="float16") | {slot: value})


@pytest.mark.parametrize("changes", [{"calcType": 1}, {"maskType": 2}, {"isTriuMask": 1}])
def test_other_modes_are_unsupported(changes):
    with pytest.raises(npu.UnsupportedError, match=next(iter(changes))):
        npu.Operation(ops.from_json("SelfAttention", encoder().to_json() | changes), npu.Device())


def test_a_mask_for_each_head_is_unsupported():
    inputs = testing.make_inputs(encoder(), dtype="float16")
    with pytest.raises(npu.UnsupportedError, match="all heads share"):
        testing.launch(encoder(), inputs | {"mask": np.zeros((2, 2, 20, 20), np.float16)})


def prefix(**changes):
    return ops.SelfAttention(**ops.SelfAttention.modes["prefix"] | changes)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_prefix_encoder_is_decode_at_each_new_token(dtype):
    sizes = {"lengths": [131, 0, 1, 20], "cached": [128, 7, 300, 0], "block_size": 32}
    inputs = testing.make_inputs(params := prefix(), dtype=dtype, **sizes)
    check(params, inputs)
    owner = np.repeat(np.arange(4), sizes["lengths"])
    seen = np.concatenate([np.arange(129, 260), [301], np.arange(1, 21)])
    steps = {"query": inputs["query"], "keyCache": inputs["key"], "valueCache": inputs["value"]}
    steps |= {"blockTables": inputs["blockTables"][owner], "contextLens": seen}
    decode = ops.PagedAttention(head_num=4, kv_head_num=2, qk_scale=params.qk_scale)
    np.testing.assert_allclose(params.reference(inputs)[0], decode.reference(steps)[0], atol=1e-12)
