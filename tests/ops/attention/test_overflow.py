"""The prefill kernels keep float16 scores in float16, and lose the rows in which one overflows."""

import numpy as np
import pytest
from helpers import SCALE, check, mla

import sim_npu as npu
from sim_npu import testing
from sim_npu.reference.attention.ring import ring_mla


def sample(params, query, dtype="float16"):
    """In head 1, query 7 and the keys of its sequence have a dot product of 2560 * `query`."""
    inputs = testing.make_inputs(params, dtype=dtype, lengths=[5, 9])
    for slot, rows, value in (("query", 7, query), ("key", slice(5, None), 20)):
        inputs[slot].reshape(14, 2, 128)[rows, 1] = value
    return inputs


def lost(params, inputs, rule):
    device = npu.Device()
    outputs = testing.launch(params, inputs, device)
    assert [(each.rule, each.severity) for each in device.findings] == [(rule, "warning")]
    assert np.argwhere(np.isnan(outputs[0]).reshape(14, 2, 128).any(axis=2)).tolist() == [[7, 1]]
    return outputs


@pytest.mark.parametrize(("query", "scale"), [(26, SCALE), (-26, SCALE), (26, -SCALE), (13, 2.0)])
def test_the_ring_loses_the_rows_that_rounded_scores_do(query, scale):
    params = npu.ops.RingMLA(head_num=2, qk_scale=scale, calc_type="first_ring")
    inputs = sample(params, query)
    *operands, mask, lengths = inputs.values()
    expected = ring_mla(*operands, lengths, scale=scale, mask=mask)
    for got, want in zip(lost(params, inputs, "ring.score-overflow"), expected, strict=True):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


@pytest.mark.parametrize("mask", ["undefined", "mask_free"])
def test_prefill_loses_that_row_too(mask):
    params = mla(2, kv_head_num=2, calc_type="prefill", mask_type=mask)
    lost(params, sample(params, 26), "mla.score-overflow")
    check(params, sample(params, 25))
    check(params, sample(params, 26, "bfloat16"))


def test_causal_prefill_keeps_its_scores_in_float32():
    params = mla(2, kv_head_num=2, calc_type="prefill", mask_type="causal_mask")
    inputs = testing.make_inputs(params, dtype="float16", lengths=[9])
    inputs["query"][:], inputs["key"][:] = 26, 20
    check(params, inputs)
