import numpy as np
import pytest
from helpers import check, found, mla

import sim_npu as npu
from sim_npu import testing
from tests.cards import on_the_host

MASKS = ("undefined", "mask_free", "causal_mask", "swa_norm")
KEYS = ("key", "keyRope", "value")
halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def prefill(mask, heads=2, **params):
    defaults = {"kv_head_num": heads, "window_size": 200 if mask == "swa_norm" else 0}
    return mla(heads, calc_type="prefill", mask_type=mask, **defaults | params)


def make(params, lengths, **options):
    return testing.make_inputs(params, lengths=lengths, **options)


@halves
@pytest.mark.parametrize("mask", MASKS)
def test_every_mode_at_awkward_lengths(mask, dtype):
    params = prefill(mask)
    for lengths in ([1], [127], [128], [129], [701], [129, 1, 600, 127, 128]):
        check(params, make(params, lengths, dtype=dtype))


@halves
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads_with_cached_prefixes(kv_heads, dtype):
    params = prefill("causal_mask", 4, kv_head_num=kv_heads)
    check(params, make(params, [700, 129, 40], q_lengths=[316, 1, 40], dtype=dtype))


@pytest.mark.parametrize("window", [1, 128, 129, 5000])
def test_window_sizes(window):
    params = prefill("swa_norm", window_size=window)
    check(params, make(params, [400, 130]))


def test_key_layouts_and_query_ranks_agree():
    params, lengths = prefill("mask_free"), [150, 40, 150]
    inputs = make(params, lengths)
    (want,) = check(params, inputs)
    merged = {slot: inputs[slot].reshape(340, -1) for slot in ("query", "queryRope")}
    padded, batched = {}, {}
    for slot in KEYS:
        rows = inputs[slot]
        filler = np.full((110, *rows.shape[1:]), np.nan, rows.dtype)
        padded[slot] = np.concatenate([rows[:190], filler, rows[190:]])
        batched[slot] = np.concatenate([rows, filler[:2]]).reshape(3, 114, -1)
    for change in (merged, padded, batched):
        (got,) = check(params, inputs | change)
        np.testing.assert_allclose(
            got.astype(float).reshape(want.shape), want.astype(float), rtol=2**-7, atol=1e-5
        )


@halves
@pytest.mark.parametrize("mask", ["mask_free", "swa_norm"])
def test_arbitrary_masks_are_applied_as_given(mask, dtype):
    params, rng = prefill(mask), np.random.default_rng(0)
    inputs = make(params, [700, 130], dtype=dtype)
    shape = inputs["mask"].shape
    values = 3 * rng.standard_normal(shape) if dtype == "float16" else rng.random(shape) < 0.5
    check(params, inputs | {"mask": values.astype(inputs["mask"].dtype)})


@pytest.mark.parametrize("mask", MASKS)
def test_empty_sequences_own_no_rows(mask):
    params = prefill(mask)
    check(params, make(params, [0, 130, 0, 5, 0]))


def test_queries_without_keys_are_left_unwritten(device):
    params = prefill("causal_mask")
    inputs = make(params, [6, 0, 9], q_lengths=[6, 4, 9])
    out = device.tensor(np.full_like(inputs["query"], 7))
    npu.Operation(params, device)(*testing.to_device(params, inputs, device), out=[out])
    (want,) = testing.reference(params, inputs)
    want[6:10] = 7
    np.testing.assert_allclose(out.numpy().astype(float), want, rtol=2**-7, atol=1e-5)


def test_key_overrun_spoils_only_its_sequence():
    params = prefill("undefined")
    inputs = make(params, [20, 9])
    (want,) = check(params, inputs)
    inputs |= {slot: inputs[slot][:-1] for slot in KEYS}
    with found("attention.key-overrun", match="sequence 1 reads up to row 28 of 28"):
        check(params, inputs)
    (got,) = testing.launch(params, inputs, npu.Device(sanitize="warn"))
    np.testing.assert_array_equal(got[:20], want[:20])
    assert np.isnan(got[20:].astype(float)).all()


@pytest.mark.parametrize(
    ("rows", "rule", "severity"),
    [(28, "attention.token-overrun", "error"), (30, "attention.surplus-rows", "warning")],
)
def test_query_rows_must_add_up(rows, rule, severity):
    params = prefill("undefined")
    inputs = make(params, [20, 9])
    check(params, inputs)
    for slot in ("query", "queryRope"):
        inputs[slot] = np.resize(inputs[slot], (rows, *inputs[slot].shape[1:]))
    with found(rule, severity, match=f"has {rows} rows, but 2 sequences own 29"):
        check(params, inputs)


def test_ragged_keys_that_look_padded():
    params = prefill("causal_mask")
    keys = {slot: make(params, [20, 20])[slot] for slot in KEYS}
    check(params, make(params, [20, 9]) | keys)
    check(params, make(params, [9, 20]))
    with found("mla.padded-keys", "warning", match="sequence 1 is read from row 9, not from 20"):
        check(params, make(params, [9, 20]) | keys)


def test_an_unaligned_prefix_is_rounded_down():
    params = prefill("causal_mask")
    check(params, make(params, [138], q_lengths=[10]))
    inputs = make(params, [200], q_lengths=[10])
    with found("mla.unaligned-prefix", "warning", match="a prefix of 190"):
        check(params, inputs)
    check(params, inputs, npu.Device())


def test_fewer_keys_than_queries():
    params = prefill("causal_mask")
    check(params, make(params, [10], q_lengths=[10]))
    with found("mla.short-context", match="sequence 0 has 9 keys for 10 queries"):
        check(params, make(params, [9], q_lengths=[10]))


@pytest.mark.parametrize(("dtype", "hide"), [("float16", 1), ("bfloat16", -10000)])
def test_a_mask_in_the_other_convention(dtype, hide):
    params = prefill("mask_free")
    inputs = make(params, [20], dtype=dtype)
    check(params, inputs | {"mask": np.zeros_like(inputs["mask"])})
    inputs["mask"] = np.triu(np.full((512, 512), hide), 1).astype(dtype)
    with found("attention.mask-convention", "warning", match=r"at position \[0, 1\]"):
        check(params, inputs)
    if dtype == "bfloat16":  # Every query but the last has a score of +inf.
        (out,) = testing.launch(params, inputs, npu.Device())
        assert np.isnan(out.astype(float)).all(axis=(1, 2)).tolist() == [True] * 19 + [False]


@pytest.mark.parametrize("mask", ["causal_mask", "swa_norm"])
@on_the_host
def test_new_lengths_and_head_counts_compile_nothing(mask, compilations):
    check(prefill(mask), make(prefill(mask), [200]))
    with compilations() as seen:
        for heads, lengths in ((2, [129]), (4, [333]), (1, [77, 400, 3])):
            check(prefill(mask, heads), make(prefill(mask, heads), lengths))
    assert not seen


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2**-9), ("bfloat16", 2**-6)])
def test_prefill_reproduces_deepseek_attention(device, dtype, error):
    import deepseek

    layer, rng, lengths = deepseek.Layer(heads=4, yarn=True), np.random.default_rng(0), [300, 129]
    runs = [layer.forward(rng.standard_normal((n, layer.hidden_size))) for n in lengths]

    def joined(name):
        return np.concatenate([getattr(run, name) for run in runs])

    params = prefill("mask_free", 4, qk_scale=layer.scale)
    arrays = {
        "query": joined("query_nope"),
        "queryRope": joined("query_rope"),
        "key": joined("key_nope"),
        "keyRope": joined("key_rope")[:, None].repeat(4, axis=1),
        "value": joined("value"),
    }
    inputs = make(params, lengths, dtype=dtype) | {s: x.astype(dtype) for s, x in arrays.items()}
    (out,) = testing.launch(params, inputs, device)
    # Inputs are rounded to half too, so the error is a few units of that type's precision.
    difference = layer.project_values(out) - joined("output")
    assert np.linalg.norm(difference) < error * np.linalg.norm(joined("output"))
