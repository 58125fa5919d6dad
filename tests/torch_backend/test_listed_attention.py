"""Shared-key and block-sparse attention as engines call them: on views of pools, and in graphs."""

import importlib
import tracemalloc

import pytest

import sim_npu as npu
from sim_npu import ops
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, unwritten, upload

torch = pytest.importorskip("torch")

OPTIONS = {"layout_q": "TND", "cmp_ratio": 4, "ori_win_left": 127}
SHARED = ops.SparseAttnSharedkv(**OPTIONS, softmax_scale=0.05)
BLOCKS = ops.GenericBlockSparseAttention()


def planned(t):
    nothing = torch.tensor([]).npu()
    return torch.ops._C_ascend.npu_sparse_attn_sharedkv_metadata(
        *(16, 1, 512, t["cuSeqlensQ"], t["cuSeqlensQ"], nothing, nothing, t["sequsedKv"]),
        **{"batch_size": 2, "max_seqlen_q": 2, "cmp_topk": 512, "device": "npu:0", **OPTIONS},
    )


def attend(t):
    return torch.ops._C_ascend.npu_sparse_attn_sharedkv(
        t["q"],
        ori_kv=t["oriKv"],
        cmp_kv=t["cmpKv"],
        cmp_sparse_indices=t["cmpSparseIndices"],
        ori_block_table=t["oriBlockTable"],
        cmp_block_table=t["cmpBlockTable"],
        cu_seqlens_q=t["cuSeqlensQ"],
        cu_seqlens_ori_kv=t["cuSeqlensQ"],
        cu_seqlens_cmp_kv=torch.tensor([], device="npu"),
        seqused_kv=t["sequsedKv"],
        sinks=t["sinks"],
        metadata=t["metadata"],
        softmax_scale=0.05,
        **OPTIONS,
    )


def apart(cache, gap):
    """A copy whose pages have so many uninitialised elements after them."""
    pool = cache.new_empty(len(cache), cache[0].numel() + gap)
    return pool[:, : cache[0].numel()].view(cache.shape).copy_(cache)


@pytest.mark.parametrize("gap", [128 * 512, 130], ids=["a page", "odd"])
def test_caches_with_gaps_between_their_pages(gap):
    arrays, t = upload(SHARED)
    t |= {slot: apart(t[slot], gap) for slot in ("oriKv", "cmpKv")}
    out, lse = attend(t | {"metadata": planned(t)})
    agree(SHARED, arrays, out)
    assert not unwritten(out).any() and (lse.shape, lse.dtype) == ((0,), torch.float32)


def test_a_pool_that_starts_at_an_odd_address_is_not_copied_whole():
    arrays, t = upload(SHARED)
    page, pages = t["oriKv"][0], 512
    pool = page.new_empty(8 + pages * page.numel())[8:].view(pages, *page.shape)
    pool[: len(t["oriKv"])] = t["oriKv"]
    tracemalloc.start()
    out, _ = attend(t | {"oriKv": pool})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pool.nbytes / 2
    agree(SHARED, arrays, out)


def test_a_replay_reads_lengths_afresh_and_finds_metadata_that_was_not_refilled():
    arrays, t = upload(SHARED, lengths=[40, 40], q_lengths=[1, 3])
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out, _ = attend(t)
    arrays["cuSeqlensQ"][1], arrays["sequsedKv"][:] = 2, [38, 39]
    arrays["cmpSparseIndices"] %= 9
    for slot in ("cuSeqlensQ", "sequsedKv", "cmpSparseIndices"):
        t[slot].copy_(torch.from_numpy(arrays[slot]))
    with found("metadata.stale", match=r"cu_seqlens_q = \[0, 1, 4]"):
        graph.replay()
        torch.npu.synchronize()
    t["metadata"].copy_(planned(t))
    graph.replay()
    agree(SHARED, arrays, out)


@pytest.mark.parametrize("spare", [0, 1], ids=["all rows", "a spare row"])
@pytest.mark.parametrize("block", [0, 1])
def test_padding_beside_a_request_attends_a_woken_block_0(sleeper, block, spare):
    arrays, t = upload(SHARED, lengths=[3, 3], q_lengths=[1, 1])
    page = t["oriKv"][int(arrays["oriBlockTable"][0, 0])]
    t["oriKv"] = sleeper.own(page.expand(3, *page.shape))
    sleeper.discard()
    t["oriKv"][2], t["oriBlockTable"][0], t["oriBlockTable"][1] = page, 2, block
    t["q"] = torch.cat([t["q"], t["q"][:spare]])
    t["cmpSparseIndices"] = torch.cat([t["cmpSparseIndices"], t["cmpSparseIndices"][:spare]])
    if block:
        with found("cache.unwritten-slot", match="sequence 1"):
            attend(t)
        return
    out, _ = attend(t)
    assert out[0].cpu().isfinite().all()
    with found("memory.discarded", match="put to sleep"):
        out[1].cpu()


def test_another_stream_may_write_only_the_slots_that_are_not_read():
    arrays, t = upload(SHARED)
    page, side = int(arrays["oriBlockTable"][0, 1]), torch.npu.Stream()
    torch.npu.synchronize()
    attend(t)
    with torch.npu.stream(side):
        t["oriKv"][page, 42].zero_()
        with pytest.raises(npu.SanitizerError, match="race"):
            t["oriKv"][page, 43].zero_()


@pytest.mark.parametrize("slot", ["q", "cmpKv", "cmpSparseIndices"])
def test_an_empty_tensor_is_refused(slot):
    t = upload(SHARED)[1]
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input"):
        attend(t | {slot: t[slot][:0]})


def test_metadata_needs_no_tensor():
    metadata = torch.ops._C_ascend.npu_sparse_attn_sharedkv_metadata(16, 1, 512, batch_size=2)
    assert (metadata.shape, metadata.dtype, metadata.device.type) == ((1024,), torch.int32, "npu")


def attend_blocks(t, **options):
    path = "cann_ops_transformer.ops.attention.generic_block_sparse_attention"
    calls, lists = importlib.import_module(path), (t["sparseBlockIdx"], t["sparseBlockCount"])
    lengths = {"cu_seqlens_q": t["cuSeqlensQ"], "seqused_kv": t["sequsedKv"]}
    metadata = calls.generic_block_sparse_attention_metadata(
        torch.empty_like(lists[0]), lists[1], 16, 2, 128, [1, 128], max_seqlen_q=2, **lengths
    )
    options |= {"metadata": metadata, "block_table": t["blockTable"], **lengths}
    return calls.generic_block_sparse_attention(t["q"], t["k"], t["v"], *lists, [1, 128], **options)


def test_keys_and_values_that_take_turns_in_a_pool_or_lie_differently():
    arrays, t = upload(BLOCKS)
    k, v = torch.stack([t["k"], t["v"]], dim=1).unbind(1)
    for caches in ({"k": k, "v": v}, {"v": v}):
        agree(BLOCKS, arrays, attend_blocks(t | caches)[0])


@pytest.mark.parametrize(
    ("name", "value"), [("quant_mode", 7), ("mask_mode", 0), ("return_softmax_lse", True)]
)
def test_other_kinds_of_block_sparse_attention_are_refused_by_name(name, value):
    with pytest.raises(npu.UnsupportedError, match=name):
        attend_blocks(upload(BLOCKS)[1], **{name: value})
