"""Attention's routes for an accelerator, on the batches and masks that the plain samples lack."""

import jax
import numpy as np
import pytest
from helpers import SCALE, mla

from sim_npu import ops, testing
from sim_npu.ops.attention import overflows
from tests.cards import downloads, is_verdict, launching


def launch(params, inputs):
    """The outputs and the findings. Without a finding, no data may come to the host."""
    with launching(params, inputs, "warn") as (operation, tensors):
        device = operation.device
        with downloads() as seen:
            results = operation(*tensors)
            device.synchronize()
        assert device.findings or [each for each in seen if not is_verdict(each)] == []
        return [each.numpy() for each in results], device.findings


def check(params, inputs, rules=()):
    outputs, findings = launch(params, inputs)
    assert [each.rule for each in findings] == list(rules)
    expected = testing.reference(params, inputs)
    for comparison in testing.compare_outputs(params, inputs, outputs, expected):
        assert comparison.passed, comparison


def fused(layout, **options):
    options = {"num_heads": 4, "num_key_value_heads": 1, "block_size": 128} | options
    return ops.FusedInferAttentionScore(input_layout=layout, scale=SCALE, **options)


def flash(layout, **options):
    return ops.FlashAttentionScore(head_num=4, scale=0.125, input_layout=layout, **options)


RAGGED = {"lengths": [700, 129, 0, 257], "q_lengths": [3, 5, 1, 4]}
LONG = {"batch": 3, "rows": 300, "keys": 333}
CASES = {
    "several-calls": (mla(8), {"lengths": np.arange(260) % 7}),
    "spec": (mla(calc_type="spec", mask_type="spec"), RAGGED),
    "mask-free": (mla(calc_type="spec_and_ring", mask_type="mask_free"), RAGGED),
    "unread-mask": (
        mla(128, calc_type="spec", mask_type="mask_free"),
        {"lengths": [129, 20], "q_lengths": 4},
    ),
    "grouped": (ops.PagedAttention(head_num=6, kv_head_num=2), {"lengths": [9, 300, 1, 5, 4, 0]}),
    "latent-mask": (fused("BSH"), {"lengths": [600, 5], "q_lengths": 1, "masked": True}),
    "prompt-and-decode": (
        fused("TND", num_key_value_heads=2, sparse_mode=3, has_sink=True, softmax_lse_flag=True),
        {"lengths": [300, 140, 7], "q_lengths": [1, 130, 2]},
    ),
    "ring": (ops.RingMLA(head_num=2, qk_scale=SCALE), {"lengths": [600, 0, 9], "q_lengths": 9}),
    "flash-mask": (flash("BNSD", pre_tockens=150), LONG),
    "flash-packed": (
        flash("TND", sparse_mode=4, pre_tockens=40, next_tockens=0),
        LONG | {"rows": 500},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_uneven_batch_is_right_and_stays_on_the_card(name):
    params, sizes = CASES[name]
    check(params, testing.make_inputs(params, **sizes))


def test_a_wide_mask_is_cut_to_each_sequences_own_window():
    params, sizes = CASES["spec"]
    inputs = testing.make_inputs(params, **sizes)
    inputs["mask"][1, 100:690], inputs["mask"][3:8], inputs["mask"][-1, 0] = -10000, 0, 8
    check(params, inputs)


def test_large_scores_are_multiplied_out_on_the_card():
    params = ops.RingMLA(head_num=2, kv_head_num=1, qk_scale=SCALE, calc_type="first_ring")
    inputs = testing.make_inputs(params, dtype="float16", lengths=[5, 200])
    inputs["key"][5:], inputs["query"][:, 1] = 20, 25
    assert not launch(params, inputs)[1]
    inputs["query"][150, 1] = 26
    (out, _), (finding,) = launch(params, inputs)
    assert finding.rule == "ring.score-overflow"
    assert np.argwhere(np.isnan(out).any(axis=2)).tolist() == [[150, 1]]


def test_a_hidden_row_is_found_in_a_later_tile():
    params, sizes = CASES["flash-mask"]
    inputs = testing.make_inputs(params, **sizes)
    del inputs["sink"]
    inputs["attenMask"][..., np.arange(300), np.arange(300)] = False
    check(params, inputs)
    inputs["attenMask"][1, 2, 200] = True
    (out, *_), (finding,) = launch(params, inputs)
    assert "query 200 of sequence 1" in finding.message
    assert np.argwhere(np.isnan(out).any(axis=3)).tolist() == [[1, 2, 200]]


def test_subnormal_terms_are_rounded_and_not_flushed():
    params = ops.FaUpdate(sp=2)
    inputs = testing.make_inputs(params, rows=5, width=8)
    inputs["lse"][:] = [[-50, -87, -95, -102.3, -103.5], [-51, -89, -96, -103, -110]]
    check(params, inputs)


def test_looking_for_large_scores_does_not_copy_the_keys_for_each_head():
    def parts(rows, heads):
        return [jax.ShapeDtypeStruct((rows, heads, width), np.float16) for width in (128, 64)]

    queries, keys = parts(16, 128), parts(32768, 1)
    memory = overflows._able.lower(queries, keys, 1.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * memory.argument_size_in_bytes


def test_a_subnormal_number_in_a_mask_is_not_taken_for_zero():
    params = ops.RingMLA(head_num=2, qk_scale=SCALE, calc_type="first_ring", mask_type="triu")
    inputs = testing.make_inputs(params, dtype="bf16", lengths=[9])
    inputs["mask"].view(np.uint16)[8, 2] = 1
    assert [each.rule for each in launch(params, inputs)[1]] == ["ring.mask-pattern"]
