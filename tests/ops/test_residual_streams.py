"""Hyper-connections and attention residuals."""

import numpy as np
import pytest

from sim_npu import ops, testing
from tests.helpers import check
from tests.ops.limits import Limits, bf16, described, f16, f32
from tests.ops.test_poison_survives import launched, rows_of

limits = Limits()


def test_a_tokens_bits_do_not_depend_on_the_batch():
    inputs = testing.make_inputs(params := ops.HcPre(), rows=70)
    whole = check(params, inputs)
    order = np.random.default_rng(0).permutation(70)
    for tokens in (order, order[:13], order[:1], order[:6].reshape(2, 3), np.full(70, 9)):
        for got, want in zip(
            check(params, inputs | {"x": inputs["x"][tokens]}), whole, strict=True
        ):
            assert got.tobytes() == want[tokens].tobytes()


def test_the_last_13_bits_of_a_weight_change_nothing():
    inputs = testing.make_inputs(params := ops.HcPre())
    raised = inputs | {"hcFn": (inputs["hcFn"].view(np.uint32) | 0x1FFF).view(np.float32)}
    np.testing.assert_array_equal(check(params, inputs)[1], check(params, raised)[1])


def test_one_sinkhorn_step_normalises_only_the_columns():
    (*_, once), (*_, often) = (
        check(params, testing.make_inputs(params))
        for params in (ops.HcPre(hc_sinkhorn_iters=1), ops.HcPre())
    )
    np.testing.assert_allclose([once.sum(1), often.sum(1), often.sum(2)], 1, atol=1e-3)
    assert np.abs(once.sum(2) - 1).max() > 0.1


def test_a_stream_goes_from_its_row_of_comb_to_a_column():
    inputs = testing.make_inputs(params := ops.HcPost(), streams=3)
    inputs = {name: array.astype(np.float32) for name, array in inputs.items()}
    inputs["post"][:], inputs["comb"][:] = 0, np.eye(3, k=1)
    (out,) = check(params, inputs)
    np.testing.assert_array_equal(out[:, :, 1:], inputs["residual"][:, :, :2])


@pytest.mark.parametrize("absent", ["addend", "outputNormWeight"])
@pytest.mark.parametrize("mix", [True, False])
def test_attention_residual_without_its_options(absent, mix):
    params = ops.AttnRes(num_valid_blocks=2, return_materialized=True, mix=mix)
    inputs = testing.make_inputs(params)
    inputs["blockResidual"][:, 2] = np.nan
    output, raw, mixture = check(params, {name: inputs[name] for name in inputs if name != absent})
    assert (mixture == raw).all() != mix
    assert (output == mixture).all() == (absent == "outputNormWeight")


def test_a_token_spoils_its_own_rows_and_the_bank_does_not_spoil_the_sum():
    arrays = testing.make_inputs(params := ops.AttnRes(num_valid_blocks=2, block_write_idx=2))
    output, raw, bank = launched(params, arrays, addend=[1], blockResidual=[3])
    assert (rows_of(output), rows_of(raw)) == ([1, 3], [1])
    assert np.argwhere(bank.any(axis=2)).tolist() == [[1, 2], [3, 0], [3, 1]]


@limits(
    ("streams", 4, 2, "hc-pre.shapes"),
    ("mult", 4, 2, "hc-pre.streams"),
    ("lead", (2, 3), (), "hc-pre.rank"),
    ("lead", (2,), (1, 2, 3), "hc-pre.rank"),
    ("mixes", 24, 25, "hc-pre.shapes"),
    ("dtype", "bf16", "float16", "hc-pre.dtype"),
)
def hc_pre(lead=(2,), streams=4, mult=4, mixes=24, dtype="bf16"):
    x = described(dtype, *lead, streams, 8)
    return ops.HcPre(hc_mult=mult), [x, f32(mixes, streams * 8), f32(3), f32(mixes)]


@limits(
    ("lead", (1, 2), (2,), "hc-post.shapes"),
    ("columns", 7, 6, "hc-post.shapes"),
    ("residual", "float16", "bf16", "hc-post.dtype"),
    ("comb", "bf16", "float", "hc-post.dtype"),
)
def hc_post(lead=(1, 2), columns=7, residual="float16", comb="bf16"):
    streams, mixing = described(residual, *lead, 7, 8), described(comb, *lead, 7, columns)
    return ops.HcPost(), [f16(*lead, 8), streams, bf16(*lead, 7), mixing]


@limits(
    ("num_valid_blocks", 3, 4, "attn-res.valid-blocks"),
    ("num_valid_blocks", 0, -1, "attn-res.valid-blocks"),
    ("num_valid_blocks", 0, 1, "attn-res.valid-blocks", {"capacity": 0}),
    ("block_write_idx", 2, 3, "attn-res.write-index"),
    ("block_write_idx", -1, -2, "attn-res.write-index"),
    ("block_write_idx", 2, 1, "attn-res.write-index", {"num_valid_blocks": 2}),
    ("norm_eps", 1e-9, 0.0, "attn-res.epsilon"),
    ("output_norm_eps", 1.0, float("inf"), "attn-res.epsilon"),
    ("dtype", "bf16", "float16", "attn-res.dtype"),
)
def attention_residual(capacity=3, dtype="bf16", **options):
    shapes = (2, 8), (2, 8), (2, capacity, 8), (1, 8), (8,)
    return ops.AttnRes(**options), [described(dtype, *shape) for shape in shapes]


test_limit = limits.as_test()
