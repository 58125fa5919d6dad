"""The indexer over entries, and the later forms of sparse attention, from PyTorch."""

import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import found, refused
from tests.ops.limits import Limits, f16, i8, i32
from tests.torch_backend.conversions import agree, unwritten, upload

torch = pytest.importorskip("torch")
PAGED = {"layout_query": "TND", "layout_key": "PA_BSND", "scale_value": 0.07}
STEP = {"lengths": (100, 40), "q_lengths": 1}


def with_gaps(cache):
    return torch.stack([cache, torch.empty_like(cache)], 1)[:, 0]


def test_a_replay_of_the_indexer_needs_fresh_metadata():
    arrays, t = upload(params := ops.QuantLightningIndexerV2(topk=128))
    lengths = {"cu_seqlens_q": t["cuSeqlensQ"], "seqused_k": t["sequsedK"]}
    lengths |= {"cmp_residual_k": t["cmpResidualK"], "cmp_ratio": 4}
    key, scale = with_gaps(t["key"]), with_gaps(t["keyDequantScale"])
    operands = t["query"], key, t["weights"], t["queryDequantScale"], scale
    lasting, calls = torch.zeros_like(t["metadata"]), torch.ops._C_ascend

    def refill():
        lasting[:] = calls.npu_quant_lightning_indexer_v2_metadata(32, 1, 128, 128, 2, **lengths)

    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        chosen, values = calls.npu_quant_lightning_indexer_v2(
            *operands, 128, 2, block_table=t["blockTable"], metadata=lasting, **lengths
        )
    assert (values.shape, values.dtype) == ((0,), torch.bfloat16)
    with found("metadata.unfilled"):
        graph.replay()
    refill()
    arrays["sequsedK"] -= 7
    t["sequsedK"] -= 7
    with found("metadata.stale"):
        graph.replay()
    refill()
    graph.replay()
    agree(params, arrays, chosen)


def attend(call, t, **options):
    return call(
        *(t["query"], t["key"], t.get("value", t["key"]), t["sparseIndices"], 0.07),
        block_table=t["blockTable"],
        actual_seq_lengths_query=t["actualSeqLengthsQuery"],
        actual_seq_lengths_kv=t["actualSeqLengthsKey"],
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
        **options,
    )


def test_only_the_plugins_attention_does_without_rotary_inputs():
    arrays, t = upload(params := ops.SparseFlashAttention(**PAGED), **STEP)
    call = torch.ops._C_ascend.npu_sparse_flash_attention
    plain = {name: x for name, x in arrays.items() if "Rope" not in name}
    agree(params, plain, attend(call, t)[0])
    with refused("PARAM_INVALID", "infer_shape", "sparse-attention.rotary-pair"):
        attend(call, t, key_rope=t["keyRope"])
    with refused("PARAM_INVALID", "infer_shape", "sparse-attention.rotary-inputs"):
        attend(torch.ops.npu.npu_sparse_flash_attention, t)


def test_a_value_that_is_not_read_may_be_left_out():
    arrays, t = upload(params := ops.SparseFlashAttention(**PAGED), **STEP)
    call, t["value"] = torch.ops.npu.npu_sparse_flash_attention, None
    rotary = {"query_rope": t["queryRope"], "key_rope": t["keyRope"]}
    agree(params, arrays, attend(call, t, **rotary)[0])
    with pytest.raises(npu.UnsupportedError, match="with a value"):
        attend(call, t, **rotary, sparse_block_size=8)


def test_padding_may_attend_to_what_padding_wrote():
    """While vLLM captures the pieces of a graph, attention runs on their unwritten results."""
    t = upload(ops.SparseFlashAttention(**PAGED), **STEP)[1]
    t["key"] = t["value"] = torch.empty_like(t["key"])
    call = torch.ops._C_ascend.npu_sparse_flash_attention
    assert unwritten(attend(call, t | {"query": torch.empty_like(t["query"])})[0]).all()
    t["query"][0] = torch.empty_like(t["query"][0])
    with found("cache.unwritten-slot", match="sequence 1"):
        attend(call, t)


def test_a_pool_that_is_only_lent_may_be_uninitialised():
    t = upload(ops.PoolKeyIndexer(topk=8, pool_size=4), lengths=(1, 5), q_lengths=1)[1]

    def spoiled_rows(request, query):
        key = t["key"].clone()
        key[int(t["blockTable"][request, 0])] = torch.empty_like(key[0])
        chosen, _ = torch.ops.cann_ops_transformer.pool_key_indexer(
            *(query, key, t["weights"], t["poolTailK"]),
            actual_seq_q=t["actualSeqLengthsQuery"],
            actual_seq_k=t["actualSeqLengthsKey"],
            block_table=t["blockTable"],
            layout_q="TND",
            layout_k="PA_BBND",
            topk=8,
            pool_size=4,
        )
        return unwritten(chosen).any(axis=1).tolist()

    assert spoiled_rows(0, t["query"]) == [True, False]
    assert spoiled_rows(1, torch.empty_like(t["query"])) == [True, True]
    with found("cache.unwritten-slot", match="sequence 1"):
        spoiled_rows(1, t["query"])


def attend_int8(t, **options):
    call = torch.ops._C_ascend.npu_kv_quant_sparse_flash_attention_vllm
    return attend(call, t, key_quant_mode=2, value_quant_mode=2, return_softmax_lse=True, **options)


def test_int8_rows_without_a_rotary_part_are_those_with_zeros():
    t = upload(ops.KvQuantSparseFlashAttentionVllm(**PAGED, rope_head_dim=0), **STEP)[1]
    latents = torch.randn(*t["key"].shape[:-1], 512).half().npu()
    codes, scales = torch.ops.npu.npu_dynamic_block_quant(
        latents.view(-1, 1, 512), dst_type=torch.int8
    )

    def with_zeros(width):
        parts = codes, codes.new_zeros(len(codes), 1, 2 * width), scales.view(torch.int8)
        key = torch.cat(parts, -1).view(*latents.shape[:-1], -1)
        query = torch.nn.functional.pad(t["query"], (0, width))
        return attend_int8(t | {"query": query, "key": key, "value": key}, rope_head_dim=width)

    assert all(map(torch.equal, with_zeros(0), with_zeros(64)))
    half = t | {"key": latents, "value": latents}
    want = attend(torch.ops._C_ascend.npu_sparse_flash_attention, half)[0]
    testing.assert_close(with_zeros(0)[0], want, tolerance=0.1)


def test_int8_rows_that_select_nothing_or_belong_to_no_request():
    t = upload(ops.KvQuantSparseFlashAttentionVllm(**PAGED), **STEP, top_k=64)[1]
    t["query"] = torch.cat([t["query"], torch.empty_like(t["query"])])
    t["sparseIndices"] = torch.full((4, 1, 64), -1, dtype=torch.int32, device="npu")
    out, peaks, sums = attend_int8(t)
    assert not out.any() and not unwritten(out)[2:].any()
    assert sums[0, :, 0].tolist() == [64, 40, 0, 0]
    assert peaks[0, :, 0].tolist() == pytest.approx([-2e38, -2e38, 0, 0])


@pytest.mark.parametrize("option", [{"row_block_size": 128}, {"col_block_size": 64}])
def test_other_blocks_of_scales_are_refused_by_name(option):
    with pytest.raises(npu.UnsupportedError, match=next(iter(option))):
        torch.ops.npu.npu_dynamic_block_quant(torch.ones(2, 128).half().npu(), **option)


limits = Limits()


@limits(
    ("heads", 96, 129, "sparse-attention.heads"),
    ("heads", 128, 256, "sparse-attention.heads"),
    ("rope", 0, 32, "sparse-attention.row-layout"),
    ("row", 528, 656, "sparse-attention.shapes", {"rope": 0}),
)
def int8_attention(heads=16, rope=64, row=None):
    cache = i8(8, 128, 1, row or 528 + 2 * rope)
    inputs = [f16(4, heads, 512 + rope), cache, cache, i32(4, 1, 64), i32(2, 4), i32(2), i32(2)]
    return ops.KvQuantSparseFlashAttentionVllm(**PAGED, rope_head_dim=rope), inputs


test_limit = limits.as_test()
