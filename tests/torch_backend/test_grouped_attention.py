"""MHA and GQA: fused attention without rotary parts, paged decode, and attention for training."""

import importlib

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.ops.define.registry import find
from tests.helpers import check, found, refused
from tests.torch_backend.conversions import unwritten

torch = pytest.importorskip("torch")
calls = torch.ops.npu
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def fused(**options):
    heads = {"num_heads": 6, "num_key_value_heads": 2, "scale": 0.1, "input_layout": "TND"}
    return ops.FusedInferAttentionScore(**heads | {"softmax_lse_flag": True} | options)


@pytest.mark.parametrize("seed", range(8))
def test_mixed_batches_over_a_cache(seed):
    rng = np.random.default_rng(seed)
    width, window = (64, 80, 128, 256)[seed % 4], {"pre_tokens": 70, "next_tokens": 0}
    params = fused(
        block_size=(16, 128, 48)[seed % 3],
        has_sink=width == 128,
        **({"sparse_mode": 3}, {"sparse_mode": 4, **window}, {})[seed // 3],
    )
    lengths = rng.integers(0, 700, 5)
    queries = np.maximum(np.minimum(rng.choice([1, 1, 3, 40], 5), lengths), 1)
    check(
        params,
        testing.make_inputs(params, lengths=lengths, q_lengths=queries, width=width, rope=False),
    )


@pytest.mark.parametrize(("mode", "queries", "rank"), [(1, 9, 3), (2, 9, 2), (0, 9, 2), (0, 1, 2)])
def test_the_other_masks(mode, queries, rank):
    params = fused(input_layout="BNSD", sparse_mode=mode, pre_tokens=4)
    inputs = testing.make_inputs(params, q_lengths=queries, masked=True, rope=False)
    if inputs["attenMask"].ndim > rank:
        inputs["attenMask"] = inputs["attenMask"][:, 0] if queries == 1 else inputs["attenMask"][0]
    check(params, inputs)


def test_heads_of_256_may_lie_in_a_cache_with_its_heads_first():
    def launch(width):
        params = fused(block_size=128, sparse_mode=3)
        inputs = testing.make_inputs(params, lengths=[200, 3], width=width, rope=False)
        for name in ("key", "value"):
            inputs[name] = inputs[name].reshape(-1, 128, 2, width).transpose(0, 2, 1, 3).copy()
        check(params, inputs)

    launch(256)
    with refused("TILING_ERROR", "infer_shape", "fused-attention.widths"):
        launch(80)


def test_the_limits_of_packed_gqa():
    def launch(params, **sizes):
        check(params, testing.make_inputs(params, rope=False, **sizes))

    with refused("TILING_ERROR", "infer_shape", "fused-attention.widths"):
        launch(fused(inner_precise=1), width=80)
    with refused("TILING_ERROR", "infer_shape", "fused-attention.grouped-limits"):
        launch(fused(), width=80, masked=True)
    with refused("TILING_ERROR", "infer_shape", "fused-attention.grouped-limits"):
        launch(fused(), width=128, masked=True)
    with refused("TILING_ERROR", "infer_shape", "fused-attention.sink"):
        launch(fused(has_sink=True), width=80)


def test_no_queries_and_no_keys():
    some, none = (torch.ones(1, n, 2, 64).half().npu() for n in (3, 0))
    options = {"num_heads": 2, "input_layout": "BSND"}
    assert calls.npu_fused_infer_attention_score(none, some, some, **options)[0].shape == none.shape
    assert (calls.npu_fused_infer_attention_score(some, none, none, **options)[0] == 0 * some).all()


def test_a_serving_loop_compiles_little(compilations):
    params = ops.PagedAttention(head_num=4, kv_head_num=2, qk_scale=0.1)
    batches = [
        testing.make_inputs(params, lengths=range(n, 90 * n, 90), blocks=64) for n in range(1, 9)
    ]
    with compilations() as seen:
        for inputs in batches:
            check(params, inputs)
    assert len(seen) <= 2


def plain(q, k, v, hidden):
    """`[batch, rows, heads, width]`."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = 0.4 * torch.einsum("bqhd,bkhd->bhqk", q, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "SBH", "TND"])
def test_training_attention_and_its_gradients(layout):
    torch.manual_seed(0)
    shapes = (2, 140, 4, 24), (2, 150, 2, 24), (2, 150, 2, 8), (2, 140, 4, 8)
    *operands, weights = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    )
    move = {
        "BSND": lambda x: x,
        "BNSD": lambda x: x.transpose(1, 2),
        "SBH": lambda x: x.transpose(0, 1).flatten(2),
        "TND": lambda x: x.flatten(0, 1),
    }[layout]
    lengths = {"actual_seq_qlen": [140, 280], "actual_seq_kvlen": [150, 300]}
    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3, "scale": 0.4} | lengths
    got = calls.npu_fusion_attention(
        *(move(x).float().npu() for x in operands), 4, layout, **options
    )[0]
    want = move(plain(*operands, torch.ones(140, 150).triu(11) > 0))
    results = [
        (x, *torch.autograd.grad(x, operands, move(weights))) for x in (got.cpu().double(), want)
    ]
    torch.testing.assert_close(*results, atol=3e-5, rtol=0)


def test_training_attention_at_its_edges():
    x = torch.randn(9, 2, 16).npu()

    def attend(totals, **options):
        options |= {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}
        return calls.npu_fusion_attention(x, x, x, 2, "TND", **options)[0]

    assert unwritten(attend([2, 2, 6, 0])).all((1, 2)).tolist() == [False] * 6 + [True] * 3
    assert torch.equal(attend([9], sparse_mode=3), attend([9]))
    with refused("TILING_ERROR", "setup", "flash-attention.lengths"):
        attend([6, 3])
    with found("flash-attention.hidden-row", "warning", match="query 0 of sequence 0"):
        attend([9], atten_mask=TRIANGLE[:9, :9].logical_not().mT.npu())
    with found("fused-attention.mask-content"):
        attend([9], atten_mask=~TRIANGLE.npu(), sparse_mode=2)
    with pytest.raises(npu.UnsupportedError, match="dropout"):
        attend([9], keep_prob=0.9)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
def test_a_hidden_row_is_poison_that_padding_can_carry(layout, device):
    device.sanitizer.mode = "raise"
    x = torch.randn(1, 9, 2, 16, requires_grad=True)
    move = {"BSND": lambda x: x, "BNSD": lambda x: x.transpose(1, 2), "TND": lambda x: x[0]}[layout]
    mask = TRIANGLE[:9, :9] | (torch.arange(9) < 2)  # Two tokens of padding come first.
    lengths = {"actual_seq_qlen": [9], "actual_seq_kvlen": [9]}

    def attend(x, **options):
        return calls.npu_fusion_attention(x, x, x, 2, layout, scale=0.4, **lengths, **options)[0]

    first = attend(move(x).npu(), atten_mask=mask.npu())
    second = attend(first, atten_mask=mask.npu())
    want = x[:, 2:]
    for _ in range(2):
        want = plain(want, want, want, mask[2:, 2:])
    got = move(second.cpu()) if layout != "TND" else second.cpu()[None]
    assert got[:, :2].isnan().all()
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (got[:, 2:], want)]
    torch.testing.assert_close(*results, atol=3e-5, rtol=0)
    assert {each.rule for each in device.findings} == {"flash-attention.hidden-row"}
    with found("memory.poisoned-key", match="a row that FlashAttentionScore hid"):
        attend(first)


@pytest.mark.parametrize("layout", ["SBH", "BNSD"])
def test_a_row_is_hidden_head_by_head(layout):
    params = find("FlashAttentionScore")(head_num=4, input_layout=layout)
    inputs = testing.make_inputs(params)
    inputs["attenMask"][1, 2, 3] = True
    check(params, inputs)  # Its sink is always seen.
    del inputs["sink"]
    _, peaks, _ = check(params, inputs, npu.Device())
    assert np.argwhere(np.isnan(peaks).any(axis=3)).tolist() == [[1, 2, 3]]


def test_rotary_mistakes():
    import torch_npu

    query, key, table = (torch.randn(3, 64).half().npu() for _ in range(3))
    positions = torch.arange(3).npu()
    torch_npu._npu_rotary_embedding(positions, query, key, 64, table, True)
    torch_npu._npu_rotary_embedding(positions, query, key, 64, table.clone(), True)
    with found("wrapper.second-rotary-table"):
        torch_npu._npu_rotary_embedding(positions, query, key, 64, -table, True)
    npu.torch_backend.install(npu.Device(sanitize="strict"))
    torch_npu._npu_rotary_embedding(positions, query, key, 64, -table, True)
    with found("input.out-of-range", match="position 2 is 3"):
        torch_npu.npu_mrope(positions + 1, query, key, table, 64)
    with refused("PARAM_INVALID", "create", match="rotary_mode only support half or interleave"):
        torch_npu.npu_mrope(positions, query, key, table, 64, rotary_mode="interleaved")


def test_transformers_generates_and_trains_with_flash_attention(device):
    transformers = pytest.importorskip("transformers")
    transformers.utils.is_torch_npu_available.cache_clear()  # Another test may have asked too soon.
    importlib.reload(importlib.import_module("transformers.integrations.npu_flash_attention"))
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    cpu, model = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**sizes | heads), attn_implementation=kind, dtype=dtype
        )
        for kind, dtype in (("eager", torch.float32), ("flash_attention_2", torch.float16))
    )
    cpu.load_state_dict(model.state_dict())
    model.npu()
    ids, mask = torch.randint(1, 99, (2, 12)), (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with device.trace() as trace:
        tokens = model.generate(ids.npu(), attention_mask=mask.npu(), **options)
    assert "FlashAttentionScore" in trace.summary().operators
    assert torch.equal(tokens.cpu(), cpu.generate(ids, attention_mask=mask, **options))
    model(ids.npu(), labels=ids.npu()).loss.backward()
    cpu(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), cpu.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 0.02 * theirs.grad.norm()


def test_a_pool_of_interleaved_keys_and_values_is_used_in_place():
    import torch_npu

    torch.manual_seed(0)
    pool = torch.empty(200_000, 2, 128, 2, 64, dtype=torch.half, device="npu")  # 12 GiB.
    keys, values = pool.unbind(1)
    q, (k, v) = torch.randn(1, 1, 4, 64).half(), torch.randn(2, 1, 130, 2, 64).half()
    table, at = torch.tensor([[199_999, 3]], dtype=torch.int32), torch.arange(130)
    slots = table[0, at // 128] * 128 + at % 128
    calls.npu_scatter_pa_kv_cache(
        k[0].npu(), v[0].npu(), keys, values, slots.npu(), cache_mode="Norm"
    )

    def attend(length):
        return calls.npu_fused_infer_attention_score(
            *(q.npu(), keys.flatten(2), values.flatten(2)),
            num_heads=4,
            num_key_value_heads=2,
            scale=0.4,
            input_layout="BSND",
            block_table=table.npu(),
            block_size=128,
            actual_seq_lengths_kv=[length],
        )[0]

    out, want = q.npu(), plain(q.double(), k.double(), v.double(), torch.tensor(False))
    torch_npu._npu_paged_attention(
        q[0].npu(), keys, values, 2, 4, 0.4, table.npu(), torch.tensor([130]).int(), out[0]
    )
    for got in (attend(130), out):
        torch.testing.assert_close(got.cpu().double(), want, atol=2e-3, rtol=0)
    assert torch.equal(pool[3, 1, :2].cpu(), v[0, 128:])
    with found("cache.unwritten-slot", match="position 130"):
        attend(131)
