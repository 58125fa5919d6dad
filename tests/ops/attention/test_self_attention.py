import tracemalloc

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.ops.attention import prefix_encoder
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


@pytest.mark.parametrize("seed", range(3))
def test_a_prefix_encoder_matches_its_reference_at_any_sizes(seed):
    rng = np.random.default_rng(seed)
    kv_heads, width = [(1, 64), (3, 128), (2, 80)][seed]
    params = prefix(head_num=kv_heads * int(rng.integers(1, 3)), kv_head_num=kv_heads)
    sizes = {"lengths": rng.integers(1, 300, 3), "cached": rng.integers(0, 300, 3), "width": width}
    inputs = testing.make_inputs(params, dtype="bfloat16", block_size=16 << seed, **sizes)
    check(params, inputs | {"value": inputs["value"][..., : width - 16 * (seed % 2)].copy()})


def test_a_shared_prefix_is_not_copied_for_every_sequence_at_once(monkeypatch):
    monkeypatch.setattr(prefix_encoder, "_STEP_KEYS", 1000)
    lengths = np.resize([2, 0, 1, 3, 0], 120)
    inputs = testing.make_inputs(prefix(), dtype="float16", lengths=lengths, cached=0)
    shared = testing.make_inputs(prefix(), dtype="float16", lengths=[1], cached=400)
    inputs |= {name: shared[name] for name in ("key", "value")}
    inputs["blockTables"] = shared["blockTables"].repeat(len(lengths), 0)
    inputs["kvSeqLen"] = 401 - np.arange(len(lengths), dtype=np.int32)
    check(prefix(), inputs)
    tracemalloc.start()
    testing.launch(prefix(), inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 << 20  # The copies alone come to 30 MiB.


@pytest.mark.parametrize(
    ("dtype", "above", "rule"),
    [
        ("float16", 0, "self-attention.mask-pattern"),
        ("float16", 1, "attention.mask-convention"),
        ("bfloat16", 0, "self-attention.mask-pattern"),
    ],
)
def test_a_wrong_compressed_mask_is_reported_and_applied(dtype, above, rule):
    inputs = testing.make_inputs(params := prefix(), dtype=dtype, lengths=[140, 5])
    wrong = inputs | {"mask": np.triu(np.full_like(inputs["mask"], above), 1)}
    with found(rule, "warning"):
        check(params, wrong)
    (out,) = check(params, wrong, npu.Device())
    assert np.abs(out.astype(float) - params.reference(inputs)[0]).max() > 0.5


def test_a_bfloat16_mask_of_minus_infinity_is_reported():
    inputs = testing.make_inputs(prefix(), dtype="bfloat16")
    with found("attention.mask-convention", "warning"):
        check(prefix(), inputs | {"mask": np.triu(np.full_like(inputs["mask"], -np.inf), 1)})


@pytest.mark.parametrize(
    ("slot", "value", "rule", "severity"),
    [
        ("seqLen", [20, 25], "attention.token-overrun", "error"),
        ("seqLen", [20, 4], "attention.surplus-rows", "warning"),
        ("seqLen", [0, 0], "attention.surplus-rows", "warning"),
        ("blockTables", [[0], [1]], "paged.table-width", "error"),
        ("blockTables", [[0, -1], [999, 1]], "paged.block-id", "error"),
    ],
)
def test_a_prefix_encoders_findings(slot, value, rule, severity):
    inputs = testing.make_inputs(prefix(), dtype="float16") | {slot: np.array(value, np.int32)}
    with found(rule, severity):
        testing.launch(prefix(), inputs, npu.Device(sanitize="strict"))


def test_a_prefix_encoder_takes_the_parameters_that_it_implies():
    values = prefix().to_json()
    assert ops.from_json("SelfAttention", values | {"isTriuMask": 1, "kernelType": 1}) == prefix()
    with pytest.raises(npu.UnsupportedError, match="kernelType"):
        ops.from_json("SelfAttention", values | {"kernelType": 2})
