"""The compressor, the key pool and the list of entries, on random steps and at their limits."""

import re
from itertools import pairwise

import numpy as np
import pytest

from sim_npu import ops, testing
from tests.helpers import check
from tests.ops.limits import Limits, f16, f32, i32

OVERLAPPED = ops.Compressor(coff=2)
POOLING = {"overlapped": OVERLAPPED, "plain": ops.Compressor(), "key pool": ops.KeyPool()}


@pytest.mark.parametrize("name", POOLING)
@pytest.mark.parametrize("packed", [True, False])
def test_random_steps_match_the_reference(name, packed):
    rng, params = np.random.default_rng(0), POOLING[name]
    for seed in range(6):
        alike = name == "key pool" and not packed
        counts = np.full(3, 5) if alike else [*rng.integers(0, 6, 2), 5]
        lengths = counts + rng.integers(0, 14, 3) * rng.integers(0, 2, 3)
        sizes = {"lengths": lengths, "q_lengths": counts, "packed": packed}
        check(params, testing.make_inputs(params, seed=seed, **sizes))


@pytest.mark.parametrize("name", POOLING)
def test_any_cut_into_steps_gives_the_same_entries(name, device):
    params = POOLING[name]
    whole = testing.make_inputs(params, lengths=[15], q_lengths=15)
    want, want_cache = testing.launch(params, whole, device)
    cache, entries = np.zeros_like(whole["stateCache"]), []
    for start, stop in pairwise([0, 1, 2, 7, 8, 9, 15]):
        step = {"x": whole["x"][start:stop], "stateCache": cache}
        step |= {"cuSeqlens": np.int32([0, stop - start]), "startPos": np.int32([start])}
        rows = slice(start // 4, start // 4 + (stop - start) // 4 + 1)
        step |= {slot: whole[slot][rows] for slot in ("ropeSin", "ropeCos") if slot in whole}
        result, cache = testing.launch(params, whole | step, device)
        entries += list(result[: stop // 4 - start // 4])
    testing.assert_close(np.stack(entries), want[:3])
    testing.assert_close(cache, want_cache)


def test_a_key_pool_without_a_norm():
    inputs = testing.make_inputs(params := ops.KeyPool())
    check(params, {n: x for n, x in inputs.items() if not n.startswith("norm")})


def test_new_lengths_compile_nothing(compilations, device):
    steps = [
        testing.make_inputs(OVERLAPPED, lengths=[n, 8], q_lengths=[n - 9, 1]) for n in (13, 17)
    ]
    testing.launch(OVERLAPPED, steps[0], device)
    with compilations() as seen:
        testing.launch(OVERLAPPED, steps[1], device)
    assert not [each for each in seen if re.search("states|compress", each["fun_name"])]


@pytest.mark.parametrize("form", [1, 2])
def test_random_lists_of_entries_match_the_reference(form):
    rng = np.random.default_rng(form)
    for seed in range(10):
        options = {"slot_mapping_format": form, "num_reqs_actual": int(rng.integers(1, 4))}
        params = ops.CompressorMetadata(kv_block_size=2, num_compressed_tokens=12, **options)
        counts = rng.integers(1, 13, 3)
        lengths = counts + rng.integers(0, 30, 3)
        inputs = testing.make_inputs(params, seed=seed, lengths=lengths, q_lengths=counts)
        inputs["kvBlockTable"][seed % 3] *= -(seed % 2)  # Padding has no page.
        check(params, inputs)


limits = Limits()


def operands(hidden, width, ratio):
    weight = f16(width, hidden)
    inputs = {"x": f16(10, hidden), "wkv": weight, "wgate": weight, "ape": f32(ratio, width)}
    inputs |= {"stateCache": f32(9, 8, 2 * width), "stateBlockTable": i32(2, 4)}
    return inputs | {"cuSeqlens": i32(3), "startPos": i32(2)}


@limits(
    ("hidden", 1024, 512, "compressor.hidden-size"),
    ("hidden", 1536, 1280, "compressor.hidden-size"),
    ("hidden", 10240, 10752, "compressor.hidden-size"),
    ("size", 512, 256, "compressor.head-dim"),
    ("size", 128, 64, "compressor.head-dim"),
    ("cmp_ratio", 2, 1, "compressor.ratio"),
    ("cmp_ratio", 8, 6, "compressor.ratio"),
    ("cmp_ratio", 128, 256, "compressor.ratio"),
    ("coff", 2, 3, "compressor.coff"),
    ("rope_head_dim", 64, 32, "compressor.rotary-width"),
    ("rotary_mode", 1, 0, "compressor.rotary-mode"),
    ("rotary_mode", 2, 3, "compressor.rotary-mode"),
    ("cache_mode", 1, 2, "compressor.cache-mode"),
    ("spare", 0, 1, "compressor.rotary-tables"),
    ("spare", 0, -1, "compressor.rotary-tables"),
    ("without", "startPos", "stateBlockTable", "compressor.block-table"),
    ("without", "startPos", "cuSeqlens", "compressor.layout"),
)
def compressor(hidden=1024, size=128, cmp_ratio=4, coff=1, spare=0, without="", **options):
    angles = f32(10 // cmp_ratio + 2 + spare, 64)
    inputs = operands(hidden, coff * size, cmp_ratio)
    inputs |= {"normWeight": f32(size), "ropeSin": angles, "ropeCos": angles, without: None}
    return ops.Compressor(cmp_ratio=cmp_ratio, coff=coff, **options), inputs


@limits(
    ("given", "normWeight normBias", "normWeight", "compressor.norm-pair"),
    ("given", "", "normBias", "compressor.norm-pair"),
    *(("given", "", slot, "compressor.reserved") for slot in ("cos", "sin", "seqused")),
)
def key_pool(given):
    return ops.KeyPool(), operands(1024, 128, 4) | dict.fromkeys(given.split(), f32(128))


@limits(
    ("slot_mapping_format", 1, 0, "compressor-metadata.slot-format"),
    ("slot_mapping_format", 2, 3, "compressor-metadata.slot-format"),
    ("kv_block_size", 1, 0, "compressor-metadata.counts"),
    ("compress_ratio", 1, 0, "compressor-metadata.counts"),
    ("num_reqs_actual", 1, 0, "compressor-metadata.counts"),
    ("num_compressed_tokens", 1, 0, "compressor-metadata.rows"),
    ("totals", 3, 2, "compressor-metadata.requests"),
    ("starts", 2, 1, "compressor-metadata.requests"),
    ("tables", 2, 1, "compressor-metadata.requests"),
    ("sines", 40, 41, "compressor-metadata.shapes"),
)
def listing(totals=4, starts=3, tables=3, sines=40, **options):
    inputs = [f32(40, 64), f32(sines, 64), i32(totals), i32(starts), i32(tables, 4)]
    return ops.CompressorMetadata(**options), inputs


test_limit = limits.as_test()
