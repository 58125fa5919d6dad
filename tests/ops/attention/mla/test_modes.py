"""Every paged mode against the float64 oracle, and the properties that tie the modes together."""

import numpy as np
import pytest
from helpers import check, mla

import sim_npu as npu
from sim_npu import testing
from sim_npu.tensor import cache_to_nz

CACHES = ["krope_ctkv", "nzcache", "int8_nzcache"]
LENGTHS = [1, 127, 128, 129, 701]
SIZES = {"blocks": 16, "shared_blocks": 1}
MODES = {
    "decode": {},
    "ring": {"calc_type": "ring"},
    "spec": {"calc_type": "spec"},
    "spec-mask": {"calc_type": "spec", "mask_type": "spec"},
    "spec-free": {"calc_type": "spec", "mask_type": "mask_free"},
    "spec-ring": {"calc_type": "spec_and_ring", "mask_use_status_type": "batch_mask"},
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_matches_the_oracle(mode, cache, dtype):
    params = mla(cache_mode=cache, **MODES[mode])
    queries, lengths = [1, 3, 3, 4, 2] if "spec" in mode else 1, LENGTHS
    if "spec" in mode and cache == "int8_nzcache":  # There the counts must be equal.
        queries, lengths = 3, np.maximum(LENGTHS, 3)
    inputs = testing.make_inputs(params, dtype=dtype, lengths=lengths, q_lengths=queries, **SIZES)
    check(params, inputs)


@pytest.mark.parametrize("cache", ["krope_ctkv", "int8_nzcache"])
def test_128_heads_honour_the_status_and_never_read_the_mask(cache):
    mask = "mask_free" if cache == "krope_ctkv" else "undefined"
    params = mla(128, cache_mode=cache, mask_type=mask, **MODES["spec-ring"])
    inputs = testing.make_inputs(params, lengths=[3, 129, 701, 2], q_lengths=3, **SIZES)
    assert inputs["maskUseStatus"].tolist() == [1, 0, 1, 0]
    check(params, inputs)


@pytest.mark.parametrize("kind", ["spec", "mask_free"])
def test_a_mask_is_a_bias_read_as_flat_memory(kind):
    params = mla(calc_type="spec", mask_type=kind)
    inputs = testing.make_inputs(params, lengths=[4, 130, 257, 701], q_lengths=4, **SIZES)
    mask = inputs["mask"]
    inputs["mask"] = np.random.default_rng(1).normal(0, 4, mask.size + 128).astype(mask.dtype)
    check(params, inputs)


def test_nz_equals_nd():
    inputs = testing.make_inputs(mla(), lengths=LENGTHS, **SIZES)
    nz = inputs | {slot: cache_to_nz(inputs[slot]) for slot in ("kvCache", "kvCacheRope")}
    device = npu.Device(backend="loop")  # A Hopper GPU would give the two different kernels.
    np.testing.assert_array_equal(
        testing.launch(mla(cache_mode="nzcache"), nz, device), testing.launch(mla(), inputs, device)
    )


@pytest.mark.parametrize("seed", range(3))
def test_page_order_does_not_matter(seed):
    inputs = testing.make_inputs(mla(), seed=seed, lengths=LENGTHS, **SIZES)
    order = np.random.default_rng(seed).permutation(16)
    moved = inputs | {slot: inputs[slot][order] for slot in ("kvCache", "kvCacheRope")}
    moved["blockTables"] = np.argsort(order).astype(np.int32)[inputs["blockTables"]]
    np.testing.assert_array_equal(testing.launch(mla(), moved), testing.launch(mla(), inputs))


@pytest.mark.parametrize("seed", range(4))
def test_ring_results_over_any_split_merge_to_the_whole(seed):
    params, rng = mla(calc_type="ring"), np.random.default_rng(seed)
    inputs = testing.make_inputs(params, dtype="float16", seed=seed, lengths=[640], blocks=16)
    shares = np.split(rng.permutation(640), np.sort(rng.choice(639, 4, replace=False)) + 1)
    split = {slot: np.repeat(inputs[slot], 5, 0) for slot in ("query", "queryRope")}
    table, page = np.zeros((5, 5), np.int32), iter(range(16))
    for slot in ("kvCache", "kvCacheRope"):
        split[slot] = np.full_like(inputs[slot], np.nan)
    for b, share in enumerate(shares):
        for p, start in enumerate(range(0, len(share), 128)):
            table[b, p], keys = next(page), share[start : start + 128]
            for slot in ("kvCache", "kvCacheRope"):
                rows = inputs[slot][inputs["blockTables"][0, keys // 128], keys % 128]
                split[slot][table[b, p], : len(keys)] = rows
    split |= {"blockTables": table, "contextLens": np.int32([len(share) for share in shares])}
    out, lse = (each.astype(np.float64) for each in testing.launch(params, split))
    total = np.logaddexp.reduce(lse, axis=0, keepdims=True)
    merged = (np.exp(lse - total) * out).sum(axis=0, keepdims=True)
    # Each lse is rounded to float16, by up to 2^-8, and that scales values of up to 4.
    testing.assert_close((merged, total), testing.reference(params, inputs), tolerance=2**-6)


@pytest.mark.parametrize(("heads", "kind"), [(16, "spec"), (16, "mask_free"), (128, "undefined")])
def test_causal_multi_token_equals_token_by_token(heads, kind):
    params = mla(heads, calc_type="spec", mask_type=kind)
    inputs = testing.make_inputs(params, lengths=[4, 129, 130, 701], q_lengths=4, **SIZES)
    single = dict(list(inputs.items())[:4]) | {
        "blockTables": np.repeat(inputs["blockTables"], 4, 0),
        "contextLens": (inputs["contextLens"][:, None] + np.int32([-3, -2, -1, 0])).ravel(),
    }
    testing.assert_close(testing.launch(params, inputs), testing.launch(mla(heads), single))
