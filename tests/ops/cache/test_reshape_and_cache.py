"""ReshapeAndCache: its copies, its refusals and its findings."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import ReshapeAndCache
from sim_npu.reference import cache as oracle

SMALL = {"heads": 2, "key_width": 32, "value_width": 32, "block_size": 16, "blocks": 4}


def sample(mode, dtype="float16", seed=0, **sizes):
    params = ReshapeAndCache(**ReshapeAndCache.modes[mode])
    sizes = SMALL | {"lengths": [5, 3]} | sizes
    return params, testing.make_inputs(params, dtype=dtype, seed=seed, **sizes)


def indexed(mode, **indices):
    """Eight tokens and 64 slots; with compression, sequences of 5 and 3 tokens and two heads."""
    params, inputs = sample(mode)
    usual = {"slots": [0, 14, 30, 40], "wins": [2, 5, 0, 3], "offsetIndex": [3, 0, 1, -1]}
    if not params.compresses:
        usual = {"slots": range(8)}
    return params, inputs | {k: np.int32(v) for k, v in (usual | indices).items() if k in inputs}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("mode", ReshapeAndCache.modes)
def test_every_mode_matches_the_reference(mode, seed):
    rng = np.random.default_rng(seed)
    sizes = {"lengths": [*rng.integers(0, 40, 3), 1], "heads": int(rng.integers(1, 4))}
    check(*sample(mode, ["float16", "bfloat16"][seed % 2], seed, blocks=1 + seed, **sizes))


@pytest.mark.parametrize("mode", ["plain", "key-only", "nz", "window"])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_every_bit_pattern_is_copied(device, mode, dtype):
    params, inputs = sample(mode, "bfloat16")
    rng = np.random.default_rng(0)
    for slot in ["key", "keyCache"] if mode == "nz" else ["key", "value", "keyCache", "valueCache"]:
        if slot in inputs:
            shape = (4, 2, 16, 32) if (mode, dtype, slot) == ("nz", "int8", "keyCache") else None
            data = rng.bytes(inputs[slot].size * np.dtype(dtype).itemsize)
            inputs[slot] = np.frombuffer(data, dtype).reshape(shape or inputs[slot].shape)
    slots = ("key", "value", "keyCache", "valueCache", "slots", "wins", "seqLen")
    expected = oracle.reshape_and_cache(*map(inputs.get, slots), nz=mode == "nz")
    outputs = testing.launch(params, inputs, device)
    assert [x.tobytes() for x in outputs] == [x.tobytes() for x in expected]


def test_the_mean_is_summed_in_float32_in_order(device):
    params, inputs = indexed("average", wins=[4, 0, 0, 0], offsetIndex=[0, -1, -1, -1])
    inputs["key"][:5, 0] = np.float16([2**15, 2**-10, -(2**15), 1, 7])[:, None]
    cache, _ = testing.launch(params, inputs, device)
    assert cache[0, :2, 0, 0].tolist() == [0.25, 7]


def test_a_separate_output_gets_only_the_addressed_rows(device):
    params, inputs = indexed("key-only")
    key, cache, slots = testing.to_device(params, inputs, device)
    (out,) = npu.Operation(params, device)(key, cache, slots, out=device.zeros(cache.desc))
    np.testing.assert_array_equal(out.numpy()[0, :8], inputs["key"])
    assert not out.numpy().reshape(64, -1)[8:].any()
    np.testing.assert_array_equal(cache.numpy(), inputs["keyCache"])


FINDINGS = [
    ("plain", "slots", [*range(7), 63], [*range(7), 64], "cache.slot-range", "7 leads to slot 64"),
    ("nz", "slots", [-9, *range(7)], [99, *range(7)], "cache.slot-range", "slots 0 to 63"),
    ("key-only", "slots", [-1, -1, *range(6)], [9, 9, *range(6)], "cache.repeated-slot", "0 and 1"),
    ("window", "slots", [0, 14, 30, 61], [0, 14, 30, 62], "cache.slot-range", "3 leads to slot 64"),
    ("window", "slots", [0, 14, -1, 40], [-1, 14, 30, 40], "cache-write.negative-slot", "is -1"),
    ("average", "slots", [0, 14, 30, 40], [0, 14, -1, 40], "cache-write.negative-slot", "is -1"),
    ("average", "slots", [0, 4, 30, 40], [0, 3, 30, 40], "cache.repeated-slot", "0 and 1.*slot 3"),
    ("window", "wins", [2, 5, 3, 3], [2, 5, 4, 3], "cache-write.window-range", "1, head 0.*4 in 3"),
    ("window", "wins", [0, 5, 0, 3], [-1, 5, 0, 3], "cache-write.window-range", "window of -1"),
    ("average", "wins", [2, 5, 0, 9], [3, 5, 0, 3], "cache-write.window-range", "3 at offset 3"),
    ("average", "offsetIndex", [5, 0, 9, 3], [-2, 0, 1, 3], "cache-write.window-range", "set -2"),
    ("window", "seqLen", [5, 3], [5, 8], "cache-write.token-overrun", "8 rows.*own 13"),
    ("average", "seqLen", [5, 3], [5, 2], "cache-write.surplus-rows", "8 rows.*own 7"),
    ("average", "seqLen", [8, 0], [9, -1], "cache-write.negative-length", "1 has length -1"),
]


@pytest.mark.parametrize(("mode", "slot", "good", "bad", "rule", "message"), FINDINGS)
def test_finding_and_its_silent_twin(device, mode, slot, good, bad, rule, message):
    check(*indexed(mode, **{slot: good}), device)
    params, inputs = indexed(mode, **{slot: bad})
    tensors = testing.to_device(params, inputs, device)
    warns = rule in ("cache.repeated-slot", "cache-write.surplus-rows")
    with found(rule, "warning" if warns else "error", message):
        npu.Operation(params, device)(*tensors)
    np.testing.assert_array_equal(tensors[len(params.sources)].numpy(), inputs["keyCache"])
    if warns:
        check(params, inputs, npu.Device())
    else:
        testing.launch(params, inputs, npu.Device(sanitize="off"))


@pytest.mark.parametrize("slot", ["slots", "wins", "seqLen", "offsetIndex"])
def test_an_index_that_was_never_written_is_found(device, slot):
    params, inputs = indexed("average")
    inputs[slot] = device.empty(npu.TensorDesc("int32", inputs[slot].shape))
    with found("memory.poisoned-index", match=slot):
        testing.launch(params, inputs, device)


def test_poison_follows_the_rows_into_a_mean(device):
    params, inputs = indexed("average")
    key = device.empty(npu.TensorDesc("float16", (8, 2, 32)))
    device.copy(key, inputs["key"][:4])
    tensors = testing.to_device(params, inputs | {"key": key}, device)
    cache, _ = npu.Operation(params, device)(*tensors)
    poisoned = cache.buffer.shadow.read(64, np.arange(64)) & 1
    assert np.flatnonzero(poisoned).tolist() == [3, 14, 30, 31, 32, 40, 41, 42]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"rsv": [1]}, "reserved"),
        ({"compress_type": 3}, "compress-type"),
        ({"kv_cache_cfg": -1}, "cache-config"),
        ({"kv_cache_cfg": 1, "compress_type": 1}, "compressed-layout"),
    ],
)
def test_refused_at_creation(device, options, rule):
    with refused("PARAM", "create", f"cache-write.{rule}"):
        npu.Operation(ReshapeAndCache(**options), device)


def widths(width):
    sources = dict.fromkeys(["key", "value"], (8, 2, width))
    return sources | dict.fromkeys(["keyCache", "valueCache"], (4, 16, 1, width))


REFUSALS = [
    ("plain", {"key": (8, 64)}, "DIM_NUM", "infer_shape", "rank"),
    ("key-only", {"slots": (7,)}, "DIM", "infer_shape", "key-only"),
    ("nz", {"value": (8, 1, 64)}, "DIM", "infer_shape", "sources"),
    ("plain", {"valueCache": (4, 8, 2, 32)}, "DIM", "infer_shape", "blocks"),
    ("plain", {"keyCache": (4, 16, 1, 64)}, "DIM", "infer_shape", "row"),
    ("window", {"keyCache": (4, 16, 2, 32)}, "DIM", "infer_shape", "head-row"),
    ("window", widths(48), "DIM", "infer_shape", "head-width"),
    ("nz", {"valueCache": (4, 4, 32, 16)}, "DIM", "infer_shape", "block-size"),
    ("nz", {"keyCache": (4, 2, 16, 32)}, "DIM", "infer_shape", "strip"),
    ("nz", {"keyCache": (4, 3, 16, 16)}, "DIM", "infer_shape", "strip-count"),
    ("plain", {"valueCacheOut": (8, 8, 2, 32)}, "DIM", "setup", "output"),
    ("nz", {"valueCache": (5, 4, 16, 16)}, "RT_FAIL", "setup", "nz-blocks"),
    ("plain", {"slots": (9,)}, "RT_FAIL", "setup", "slot-count"),
    ("window", {"seqLen": (2, 1)}, "RT_FAIL", "setup", "lengths"),
    ("average", {"offsetIndex": (2, 2)}, "RT_FAIL", "setup", "entries"),
    ("average", widths(16416), "RT_FAIL", "setup", "averaged-width"),
    ("nz", {"key": (8, 8, 8), "value": (8, 8, 8)}, "PARAM", "execute", "head-bytes"),
]


@pytest.mark.parametrize(("mode", "shapes", "status", "phase", "rule"), REFUSALS)
def test_refusal(device, mode, shapes, status, phase, rule):
    params, inputs = sample(mode)
    op = npu.Operation(params, device)
    descs = dict(
        zip(inputs, (t.desc for t in testing.to_device(params, inputs, device)), strict=True)
    )
    descs = {slot: replace(d, shape=shapes.get(slot, d.shape)) for slot, d in descs.items()}
    outputs = {slot.name: descs[slot.in_place] for slot in op.signature.outputs}
    out = [device.zeros(replace(d, shape=shapes.get(s, d.shape))) for s, d in outputs.items()]
    with refused(status, phase, f"cache-write.{rule}"):
        op(*map(device.zeros, descs.values()), out=out)
