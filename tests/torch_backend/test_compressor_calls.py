"""The compressor from PyTorch: caches with gaps, replays, findings, and padding that is none."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, to_torch, unwritten, upload

torch = pytest.importorskip("torch")
PARAMS, LISTING = ops.Compressor(coff=2), ops.CompressorMetadata(kv_block_size=2)
STEP = {"lengths": (21, 6, 8), "q_lengths": (7, 1, 1)}
"""The first request finishes two entries, the second none and the third one, in five rows."""


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="npu")


def changed(tensor, at, value):
    tensor = tensor.clone()
    tensor[at] = value
    return tensor


def compress(t, **changes):
    t = t | changes
    return torch.ops._C_ascend.compressor(*map(t.get, PARAMS.inputs), 64, 4, 2, 1e-6, 2, 1)


def spoiled_rows(tensor):
    return np.flatnonzero(unwritten(tensor).any(axis=1)).tolist()


@pytest.fixture
def step():
    return upload(PARAMS, **STEP)[1]


def test_a_cache_with_gaps_is_written_in_place_and_spare_rows_are_not():
    arrays, t = upload(PARAMS, **STEP)
    pool = torch.full((len(t["stateCache"]), 11, 512), 7.0, device="npu")
    cache = pool[:, 1:9].copy_(t["stateCache"])
    result = compress(t, stateCache=cache)
    agree(PARAMS, arrays, result, cache.contiguous())
    assert spoiled_rows(result) == [3, 4] and (pool[:, [0, 9, 10]] == 7).all()


def test_a_replay_sees_new_lengths(step):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        result = compress(step)
    arrays = testing.make_inputs(PARAMS, dtype="float16", **STEP)
    arrays |= {"cuSeqlens": np.int32([0, 2, 5, 9]), "startPos": np.int32([10, 1, 4])}
    for slot in ("cuSeqlens", "startPos"):
        step[slot].copy_(to_torch(arrays[slot]))
    graph.replay()
    agree(PARAMS, arrays, result, step["stateCache"])
    assert spoiled_rows(result) == [3, 4]


@pytest.mark.parametrize(
    ("slot", "change", "rule"),
    [
        ("cuSeqlens", lambda x: changed(x, 0, 1), "compressor.length"),
        ("cuSeqlens", lambda x: changed(x, 2, 6), "compressor.length"),
        ("cuSeqlens", lambda x: changed(x, 3, 10), "compressor.length"),
        ("seqused", lambda _: ints(7, 2, 1), "compressor.length"),
        ("startPos", lambda x: changed(x, 1, -1), "compressor.length"),
        ("startPos", lambda x: changed(x, 1, 24), "paged.table-width"),
        ("startPos", torch.empty_like, "memory.poisoned-index"),
        ("stateBlockTable", lambda x: changed(x, (0, 1), 99), "paged.block-id"),
        ("stateBlockTable", lambda x: changed(x, (0, 2), -1), "paged.block-id"),
        ("stateCache", torch.empty_like, "compressor.unwritten-state"),
        ("stateCache", lambda x: x.repeat(1, 1, 2)[..., :512], "wrapper.ignored-strides"),
    ],
)
def test_what_the_device_leaves_unchecked(step, slot, change, rule):
    with found(rule):
        compress(step, **{slot: change(step.get(slot))})


def test_page_0_is_read_with_a_warning_and_never_written(device):
    device.sanitizer.mode = "raise"
    arrays, t = upload(PARAMS, **STEP)
    arrays["stateBlockTable"][0, 1] = t["stateBlockTable"][0, 1] = 0
    arrays["stateCache"][0] = t["stateCache"][0] = 0.5
    agree(PARAMS, arrays, compress(t), t["stateCache"])
    (finding,) = device.findings
    assert finding.rule == "compressor.null-page" and "sequence 0, position 8" in finding.message
    assert (t["stateCache"][0] == 0.5).all()


def test_two_requests_may_not_write_one_row(step):
    table = changed(step["stateBlockTable"], 1, step["stateBlockTable"][2])
    with found("cache.repeated-slot", "warning", "sequences 1 and 2 both write row 7"):
        compress(step, stateBlockTable=table, startPos=ints(14, 7, 7))


def test_freed_pages_and_padded_requests_are_no_finding(step):
    want = compress(step)[:3]
    table = changed(step["stateBlockTable"], (0, 0), -5)  # It is before the oldest token.
    x = changed(step["x"], 7, torch.empty_like(step["x"][7]))
    result = compress(step, x=x, stateBlockTable=changed(table, 1, 0))
    assert torch.equal(result[:3], want) and spoiled_rows(result) == [3, 4]


def test_a_request_that_finishes_no_entry_reads_nothing(step):
    cache = torch.empty_like(step["stateCache"])
    result = compress(step, stateCache=cache, startPos=ints(0, 5, 6))
    assert spoiled_rows(result) == [1, 2, 3, 4]


def test_a_step_of_only_padding_writes_nothing(step):
    before = step["stateCache"].clone()
    result = compress(step, cuSeqlens=ints(0, 0, 0, 0), startPos=ints(-1, -1, -1))
    assert unwritten(result).all() and torch.equal(step["stateCache"], before)


def test_an_uninitialised_token_spoils_its_own_entries_and_is_found_when_it_is_read(step):
    x = changed(step["x"], 2, torch.empty_like(step["x"][2]))  # At position 16.
    assert spoiled_rows(compress(step, x=x)) == [1, 3, 4]
    with found("compressor.unwritten-state", match="sequence 0, position 16 "):
        compress(step, cuSeqlens=ints(0, 3, 3, 3), startPos=ints(21, 0, 0))


def test_what_only_pytorch_can_see_is_refused(step):
    cache = step["stateCache"]
    with refused("PARAM_INVALID", "setup", "wrapper.contiguous-input", "overlap"):
        compress(step, stateCache=cache.as_strided(cache.shape, (2048, 512, 1)))
    with refused("PARAM_INVALID", "setup", "wrapper.base-format"):
        compress(step, wkv=torch.ops.npu.npu_format_cast(step["wkv"], 29))
    with pytest.raises(npu.UnsupportedError, match="no tokens"):
        compress(step, x=step["x"][:0])


def test_a_key_pool_may_keep_only_the_latest_tokens_of_a_request():
    """vLLM-Ascend gives every column but the first the same page."""
    arrays, t = upload(params := ops.KeyPool(), lengths=[14], q_lengths=13, block_size=4)
    entries, cache = testing.reference(params, arrays)
    first, *_, last = arrays["stateBlockTable"][0].tolist()
    result = torch.ops.cann_ops_transformer.key_pool(
        *(t["x"], t["wkv"], t["wgate"], t["ape"], t["stateCache"]),
        *(ints([first, last, last, last]), t["startPos"]),
        norm_weight=t["normWeight"],
        norm_bias=t["normBias"],
        cu_seqlens=t["cuSeqlens"],
    )
    testing.assert_close(result[:3], entries[:3], tolerance=2**-10)
    testing.assert_close(t["stateCache"][last, :2], cache[last, :2])


def listed(t, rows=8):
    return torch.ops._C_ascend.compressor_metadata(*t.values(), 2, 2, 4, rows, 2)


def test_the_list_of_entries_fills_lasting_tensors_at_each_replay():
    arrays, t = upload(LISTING, q_lengths=(13, 2))
    outputs = [torch.empty_like(each) for each in listed(t)]
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        results = torch.ops._C_ascend.compressor_metadata_out(*t.values(), 2, 2, 4, 2, *outputs)
    arrays["startPos"] -= 9
    t["startPos"] -= 9
    graph.replay()
    agree(LISTING, arrays, *outputs)
    assert all(a is b for a, b in zip(results, outputs, strict=True))
    assert outputs[2][-1].tolist() == [-1, 1] and not any(unwritten(x).any() for x in outputs)


@pytest.mark.parametrize(
    ("rows", "change", "words"),
    [
        (3, lambda a: {}, "has 3 rows, which end before entry 9 of sequence 1"),
        (8, lambda a: {"startPos": np.int32([-1, 38])}, "sequence 0 starts at -1"),
        (8, lambda a: {"kvBlockTable": a["kvBlockTable"][:, :32]}, "before entry 64 of sequence 0"),
        (8, lambda a: {n: a[n][:252] for n in ("ropeCos", "ropeSin")}, "before entry 63"),
    ],
)
def test_an_entry_that_is_lost_draws_a_warning(device, rows, change, words):
    device.sanitizer.mode = "raise"
    params = ops.CompressorMetadata(kv_block_size=2, num_compressed_tokens=rows)
    arrays = testing.make_inputs(params, q_lengths=(13, 2))
    arrays |= change(arrays)
    agree(params, arrays, *listed({name: to_torch(x).npu() for name, x in arrays.items()}, rows))
    (finding,) = device.findings
    assert finding.rule == "compressor.lost-entry" and words in finding.message


def test_only_the_lengths_of_requests_that_count_are_looked_at():
    t = upload(LISTING, q_lengths=(13, 2))[1]
    longer = {n: torch.cat([t[n], torch.empty_like(t[n])]) for n in ("cuSeqlens", "startPos")}
    assert torch.equal(listed(t | longer)[2], listed(t)[2])
    with found("compressor.length", match="position 2 is 3, expected 13 or more"):
        listed(t | {"cuSeqlens": ints(0, 13, 3)})
