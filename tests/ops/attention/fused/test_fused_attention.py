"""Fused infer attention against its oracle, and each of its rules and findings."""

import dataclasses

import numpy as np
import pytest
from helpers import SCALE, check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops.attention.fused.layouts import Layout

PAGED = {"num_key_value_heads": 1, "block_size": 128}
INT8 = PAGED | {"query_quant_mode": 3}
SIZES = {"lengths": [600, 0, 129, 5], "q_lengths": [2, 1, 0, 2]}
SHORT = {"lengths": [40, 0, 3], "q_lengths": [5, 2, 7]}


def fused(layout, **options):
    defaults = {"num_heads": 4, "scale": SCALE, "softmax_lse_flag": True}
    return npu.ops.FusedInferAttentionScore(input_layout=layout, **defaults | options)


def upload(params, inputs, device):
    slots = params.signature().inputs
    tensors = testing.to_device(params, inputs, device)
    return {slot.name: tensor for slot, tensor in zip(slots, tensors, strict=True)}


@pytest.mark.parametrize("layout", [each for each in Layout if each is not Layout.NSD], ids=str)
def test_every_layout_under_random_windows(layout):
    rng = np.random.default_rng(layout)
    for mode in (0, 3, 4):
        back, ahead = rng.integers(-1, 8, 2).tolist()
        options = {"sparse_mode": mode, "pre_tokens": back, "next_tokens": ahead}
        params = fused(layout, num_key_value_heads=2, **options)
        lengths, q_lengths = rng.integers(0, 9, (2, 3)) + np.array([1, 0, 0])
        sizes = {"lengths": lengths, "q_lengths": q_lengths, "width": 192, "masked": True}
        check(params, testing.make_inputs(params, dtype="float16", **sizes))


@pytest.mark.parametrize(
    ("params", "sizes"),
    [
        (fused("BSH_NBSD", **PAGED, pre_tokens=0, next_tokens=550), SIZES | {"masked": True}),
        (fused("BSH", **INT8, sparse_mode=4, pre_tokens=80, next_tokens=0), SIZES),
        (fused("BNSD", num_key_value_heads=1), SHORT | {"width": 512}),
        *(
            (fused("TND", num_key_value_heads=2, block_size=16, sparse_mode=3), sizes)
            for sizes in (SHORT | {"width": 128, "cache": c} for c in ("nd", "merged", "nz"))
        ),
    ],
)
def test_values_need_not_be_the_keys(params, sizes):
    inputs = testing.make_inputs(params, **sizes)
    device = npu.Device(sanitize="raise" if sizes.get("masked") else "strict")  # That one warns.
    check(params, inputs | {"value": inputs["value"][..., ::-1].copy()}, device)


@pytest.mark.parametrize("lengths", [None, [2], [3, 0, 1, 99]])
def test_a_list_is_absent_shared_or_cut(lengths):
    params = fused("BSND")
    inputs = testing.make_inputs(params, lengths=[4, 4, 4], q_lengths=1)
    given = None if lengths is None else np.int32(lengths)
    _, lse = check(
        params, inputs | {"actualSeqLengthsKv": given, "actualSeqLengths": np.int32([7])}
    )
    assert np.isposinf(lse[1]).all() == (lengths == [3, 0, 1, 99])


def test_known_answer():
    """Equal scores average the visible values, whatever the oracle thinks."""
    params = fused("BSND", num_heads=1, sparse_mode=4, pre_tokens=1, next_tokens=0)
    inputs = testing.make_inputs(params, dtype="float16", lengths=[5], q_lengths=2, width=192)
    inputs["query"][:] = 0
    inputs["value"][0] = np.arange(5)[:, None, None]
    out, lse = testing.launch(params, inputs)
    assert out[0, :, 0, 0].tolist() == [2.5, 3.5]
    np.testing.assert_allclose(lse.ravel(), np.log([2, 2]), rtol=1e-6)


SPEC, PREFILL = fused("TND", **PAGED, sparse_mode=3), fused("TND")
DECODE, QUANT, BATCHED = fused("BSND", **PAGED), fused("BSND", **INT8), fused("BSND")


def ints(*values):
    return lambda _: np.int32(values)


def cast(dtype):
    return lambda x: np.zeros(x.shape, dtype)


def cut(width):
    return lambda x: x[..., :width]


def drop(_):
    return None


def wide(x):
    return np.concatenate([x] * 4, -1)


NO_ROPE = {"queryRope": drop, "keyRope": drop}
LATENT = dict.fromkeys(("query", "key", "value"), wide)
REFUSALS = [
    ("layout", DECODE, {"input_layout": 99}),
    ("head-count", DECODE, {"num_heads": 0}),
    ("head-groups", DECODE, {"num_key_value_heads": 3}),
    ("sparse-mode", DECODE, {"sparse_mode": 5}),
    ("inner-precise", DECODE, {"inner_precise": 4}),
    ("query-rank", DECODE, {"input_layout": "TND"}),
    ("value-rank", BATCHED, {"value": lambda x: x[0]}),
    ("dtypes", DECODE, {"key": cast("float16")}),
    ("rope-dtype", QUANT, {"keyRope": cast("float16")}),
    ("mask-dtype", SPEC, {"attenMask": cast("float16")}),
    ("index-dtype", DECODE, {"blockTable": cast("int64")}),
    ("rope-pair", DECODE, {"keyRope": drop}),
    ("query-heads", DECODE, {"num_heads": 8}),
    ("value-heads", DECODE, {"value": lambda x: x.swapaxes(1, 2)}),
    ("key-shape", DECODE, {"key": lambda x: x[1:]}),
    ("key-width", DECODE, {"key": cut(128)}),
    ("query-rope", DECODE, {"queryRope": cut(32)}),
    ("key-rope", DECODE, {"keyRope": lambda x: x[1:]}),
    ("nz-strips", QUANT, {"keyRope": lambda x: x.reshape(-1, 1, 2, 128, 32)}),
    ("rope-widths", DECODE, {"value": cut(128)}),
    ("latent-kv-heads", PREFILL, LATENT),
    ("latent-heads", fused("BSND", **PAGED, num_heads=256), {}),
    ("latent-layout", fused("NTD_TND", **PAGED), {}),
    ("expanded-layout", PREFILL, {"input_layout": "TND_NTD"}),
    ("widths", PREFILL, NO_ROPE | {"value": cut(64)}),
    ("widths", BATCHED, NO_ROPE | {"value": cut(24)}),
    ("int8", QUANT, {"query_quant_mode": 0}),
    ("int8", fused("BNSD", **INT8), {}),
    ("int8-scales", QUANT, {"dequantScaleQuery": lambda x: x[..., None]}),
    ("int8-scales", QUANT, {"dequantScaleValue": drop}),
    ("int8-scales", DECODE, {"dequantScaleQuery": lambda _: np.ones((3, 2, 4), np.float32)}),
    ("table-rank", DECODE, {"blockTable": np.ravel}),
    ("block-size", DECODE, {"block_size": 64}),
    ("block-size", fused("BSND", **INT8 | {"block_size": 48}), {}),
    ("compressed-mask", SPEC, {"attenMask": drop}),
    ("compressed-mask", SPEC, {"attenMask": cut(512)}),
    ("mask-rank", SPEC, {"sparse_mode": 0}),
    ("mask-size", DECODE, {"attenMask": lambda _: np.zeros((1, 2, 39), bool)}),
    ("paged-lengths", DECODE, {"actualSeqLengthsKv": drop}),
    ("host-lengths", DECODE, {"actualSeqLengthsKv": npu.Device().tensor}),
    ("length-counts", PREFILL, {"actualSeqLengths": drop}),
    ("query-lengths", SPEC, {"actualSeqLengths": ints(4, 2, 6)}),
    ("query-total", SPEC, {"actualSeqLengths": ints(2, 2, 2)}),
    ("key-lengths", SPEC, {"actualSeqLengthsKv": ints(1, -1, 1)}),
    ("key-total", PREFILL, {"actualSeqLengthsKv": ints(1, 2, 3)}),
    ("query-length-count", DECODE, {"actualSeqLengths": ints(1, 1)}),
    ("query-length-range", DECODE, {"actualSeqLengths": ints(2, 4, 6)}),
    ("key-length-count", DECODE, {"actualSeqLengthsKv": ints(1, 1)}),
    ("key-length-range", BATCHED, {"actualSeqLengthsKv": ints(41)}),
    ("table-rows", DECODE, {"blockTable": lambda x: x[1:]}),
    ("table-width", DECODE, {"actualSeqLengthsKv": ints(129)}),
]


@pytest.mark.parametrize(("rule", "params", "changes"), REFUSALS, ids=[r[0] for r in REFUSALS])
def test_refusal(rule, params, changes):
    inputs = testing.make_inputs(params, lengths=[40, 0, 3], q_lengths=2)
    inputs |= {slot: bend(inputs.get(slot)) for slot, bend in changes.items() if callable(bend)}
    params = dataclasses.replace(params, **{k: x for k, x in changes.items() if not callable(x)})
    with pytest.raises(npu.LaunchError) as caught:
        testing.launch(params, inputs)
    assert caught.value.rule == f"fused-attention.{rule}"


def test_an_output_in_the_query_layout_is_refused():
    params, device = fused("TND_NTD", **PAGED, softmax_lse_flag=False), npu.Device()
    inputs = upload(params, testing.make_inputs(params), device)
    with refused("PARAM_INVALID", "setup", "fused-attention.outputs"):
        npu.Operation(params, device)(**inputs, out=device.empty(inputs["query"].desc))


def test_a_mask_that_is_not_the_triangle():
    params = fused("TND", sparse_mode=3)
    inputs = testing.make_inputs(params, **SHORT)
    check(params, inputs | {"attenMask": -inputs["attenMask"]})
    with found("fused-attention.mask-content", "error", r"\[0, 0\] is not zero"):
        check(params, inputs | {"attenMask": 1 - inputs["attenMask"]})


def test_bsnd_takes_a_cache_with_a_head_axis_only_for_latents():
    def launch(layout, **sizes):
        params = fused(layout, **PAGED)
        check(params, testing.make_inputs(params, **SHORT | sizes))

    launch("BSND", q_lengths=2, masked=True)  # As context-parallel decode does.
    launch("BSND", rope=False, cache="merged")
    with refused("TILING_ERROR", "infer_shape", "fused-attention.cache-layout"):
        launch("BSND", rope=False, cache="nd")


def test_a_scale_without_int8():
    inputs = testing.make_inputs(PREFILL, **SHORT) | {"dequantScaleKey": np.float32([2])}
    with found("fused-attention.ignored-scale", "warning"):
        check(PREFILL, inputs)


def test_a_stray_page_spoils_only_its_request():
    inputs = testing.make_inputs(SPEC, **SIZES)
    expected, _ = testing.reference(SPEC, inputs)
    inputs["blockTable"][0, 1] = 1000
    device = npu.Device(sanitize="warn")
    out, lse = testing.launch(SPEC, inputs, device)
    assert [finding.rule for finding in device.findings] == ["paged.block-id"]
    assert np.isnan(out[:2]).all() and np.isnan(lse[:2]).all()
    np.testing.assert_allclose(out[2:].astype(float), expected[2:], atol=2**-6)


def test_keys_that_were_never_written():
    params, device = fused("BNSD"), npu.Device()
    inputs = upload(params, testing.make_inputs(params, **SHORT), device)
    with found("memory.poisoned-key", match=r"\(value\): sequence 0, position 0"):
        npu.Operation(params, device)(**inputs | {"value": device.empty(inputs["value"].desc)})


def test_poison_follows_a_query_unless_it_sees_no_key():
    params, device = fused("TND"), npu.Device()
    op = npu.Operation(params, device)
    inputs = upload(params, testing.make_inputs(params, lengths=[0, 4], q_lengths=2), device)
    out, _ = op(**inputs | {"query": device.empty(inputs["query"].desc)})
    with found("memory.poisoned-key", match="sequence 0, position 2"):
        op(**inputs | {"value": out, "actualSeqLengthsKv": npu.host_tensor([4, 4])})
