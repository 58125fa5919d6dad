"""The ATB wrappers, called as back ends call them, against the operators' float64 references."""

import numpy as np
import pytest

from sim_npu import LaunchError, SanitizerError, ops
from tests.helpers import SCALE, found, mla, refused
from tests.torch_backend.conversions import agree, upload

torch = pytest.importorskip("torch")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


@pytest.fixture
def atb(torch_npu):
    return torch_npu.atb


def decode(**params):
    arrays, t = upload(mla(**params), lengths=[130, 5])
    return arrays, t, [*list(t.values())[:6], 16, SCALE, 1]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_decode_takes_lengths_in_any_host_form(atb, kind):
    arrays, _, args = decode()
    args[5] = kind([130, 5])
    agree(mla(), arrays, atb.npu_multi_head_latent_attention(*args))


def test_decode_overloads(atb):
    arrays, t, args = decode(calc_type="ring")
    call, ring = atb.npu_multi_head_latent_attention, {"calc_type": "calc_type_ring"}
    agree(mla(calc_type="ring"), arrays, *call(*args, return_lse=True, **ring))
    workspace = atb._npu_multi_head_latent_attention_get_workspace(*args, True, **ring)
    assert workspace.dtype == torch.uint8 and workspace.numel()
    output, lse = torch.empty_like(t["query"]), t["query"].new_empty(2, 16, 1)
    call(*args, True, **ring, workspace=workspace, output=output, lse=lse)
    agree(mla(calc_type="ring"), arrays, output, lse)
    assert call(*args, output=output.zero_(), mask=lse, qseqlen=[9]) is output
    agree(mla(), arrays, output)
    assert call(*args, True)[1] is None


def test_speculative_int8_decode(atb):
    mode = {"calc_type": "spec", "cache_mode": "int8_nzcache"}
    arrays, t, args = decode(**mode)
    out = atb.npu_multi_head_latent_attention(
        *args,
        qseqlen=t["qSeqlen"],
        qk_descale=t["qkDescale"],
        pv_descale=t["pvDescale"],
        calc_type="calc_type_spec",
        cache_mode="int8_nzcache",
    )
    agree(mla(**mode), arrays, out)


def test_decode_mistakes(atb, device):
    _, t, args = decode()
    call = atb.npu_multi_head_latent_attention
    with refused("PARAM", "create", "wrapper.enum", match="calc_type_spec"):
        call(*args, calc_type="calc_type_prefill")
    with found("wrapper.device-lengths", "warning"):
        call(*args[:5], args[5].npu(), *args[6:])
    wide = t["query"].new_zeros(2, 16, 576)
    with found("wrapper.lost-output", "warning"):
        call(*args, output=wide[..., :512])
    device.sanitizer.mode = "raise"
    call(*args, output=wide[..., :512])
    assert not wide.any()


def test_a_ring_decode_needs_both_results_and_its_whole_workspace(atb):
    _, t, args = decode()
    call, ring = atb.npu_multi_head_latent_attention, {"calc_type": "calc_type_ring"}
    with refused("IN_TENSOR_NUM", "setup", "wrapper.ring-lse"):
        call(*args, **ring)
    workspace = atb._npu_multi_head_latent_attention_get_workspace(*args, True, **ring)
    output, lse = t["query"].new_zeros(2, 16, 512), t["query"].new_zeros(2, 16, 1)
    with refused("PARAM", "execute", "wrapper.workspace-size"):
        call(*args, True, **ring, workspace=workspace[1:], output=output, lse=lse)
    assert not output.any()
    for given in (workspace, workspace.new_empty(512)):  # What the device needs is not known.
        assert torch.equal(call(*args, True, **ring, workspace=given)[0], call(*args))


def test_ring(atb):
    shared = {"head_num": 2, "kv_head_num": 2, "qk_scale": SCALE}
    first = ops.RingMLA(**shared, calc_type="first_ring")
    arrays, t = upload(first, lengths=[20, 5])
    agree(first, arrays, *atb.npu_ring_mla(*t.values(), **shared, mask_type="mask_type_triu"))

    later = ops.RingMLA(**shared, mask_type="no_mask")
    arrays, t = upload(later, lengths=[20, 5])
    *args, out, lse = t.values()
    merge = {"pre_out": out, "prev_lse": lse, "output": out, "softmax_lse": lse}
    with found("wrapper.ignored-result", "warning", match="calc_type_default"):
        atb.npu_ring_mla(*args, **shared, **merge)
    with refused("PARAM", "setup", "wrapper.host-lengths", match=r"seqlen\.cpu\(\)"):
        atb.npu_ring_mla(*args[:6], args[6].npu(), **shared)
    atb.npu_ring_mla(*args, **shared, **merge, calc_type="calc_type_default")
    agree(later, arrays, out, lse)


@pytest.mark.parametrize("mode", ops.PagedCacheLoad.modes)
def test_paged_cache_load(atb, mode):
    params = ops.PagedCacheLoad(**ops.PagedCacheLoad.modes[mode])
    arrays, t = upload(params)
    args, options = list(t.values())[:4], {"cumsum": params.is_seq_lens_cumsum_mode}
    if params.nz:
        with refused("TENSOR_DIM", "setup", "wrapper.nz-outputs"):
            atb.npu_paged_cache_load(*args)
    else:
        with refused("DIM_NUM", "setup", "wrapper.seq-starts"):
            atb.npu_paged_cache_load(*args, **options)
        zeros = t["blockTables"].new_zeros(len(t["blockTables"]))
        options["seq_starts"] = t["seqStarts"] if params.has_seq_starts else zeros
        agree(params, arrays, *atb.npu_paged_cache_load(*args, **options))
    atb.npu_paged_cache_load(*args, **options, key=t["key"], value=t["value"])
    agree(params, arrays, t["key"], t["value"])


@pytest.mark.parametrize("mode", ["plain", "key-only", "nz"])
def test_reshape_and_cache(torch_npu, mode):
    params = ops.ReshapeAndCache(**ops.ReshapeAndCache.modes[mode])
    arrays, t = upload(params)
    call = getattr(torch_npu, "_npu_reshape_and_cache" + "_siso" * (mode == "key-only"))
    assert call(*t.values()) is None
    agree(params, arrays, *(t[f"{source}Cache"] for source in params.sources))
    with refused("INI_MATCH", "setup", match="^ReshapeAndCacheOperation setup failed! .*int32"):
        call(*(t | {"slots": t["slots"].long()}).values())
    with refused("PARAM", "setup", "wrapper.contiguous-output"):
        call(*(t | {"keyCache": t["keyCache"][..., :8]}).values())


def test_preprocess(atb):
    params = ops.MlaPreprocess(cache_mode="krope_ctkv")
    arrays, t = upload(params, tokens=2, heads=1, hidden=2048)
    names = {"deScale0": "descale0", "deScale1": "descale1"}
    snake = {
        names.get(slot) or "".join(f"_{c.lower()}" if c.isupper() else c for c in slot): tensor
        for slot, tensor in t.items()
    }
    snake["quant_mode"] = "per_tensor_quant_asymm"
    q, fresh, q_rope, _ = atb.npu_mla_preprocess(**snake)
    assert (~fresh.isnan().any(-1)).sum() == (t["slotmapping"] >= 0).sum()
    outputs = {"q_out0": q.zero_(), "kv_cache_out0": t["kvCache"]}
    outputs |= {"q_out1": q_rope.zero_(), "kv_cache_out1": t["kvCacheRope"]}
    atb.npu_mla_preprocess(**snake, **outputs)
    agree(params, arrays, *outputs.values())


def test_paged_attention_mla(torch_npu):
    params = ops.PagedAttention(**ops.PagedAttention.modes["mla"])
    arrays, t = upload(params)
    given = {
        "query": t["query"],
        "key_cache": t["keyCache"],
        "block_table": t["blockTables"],
        "context_lens": t["contextLens"],
        "out": t["query"].new_empty(2, 16, 512),
        "num_kv_heads": 1,
        "num_heads": 16,
        "scale_value": SCALE,
        "mla_vheadsize": 512,
    }
    torch_npu._npu_paged_attention_mla(**given)
    agree(params, arrays, given["out"])
    for change, status, reason in [
        ({"context_lens": t["contextLens"].npu()}, "INVALID_PARAM", r"context_lens\.cpu\(\)"),
        ({"mla_vheadsize": 0}, "IN_TENSOR_NUM", "value cache"),
        ({"num_heads": 8}, "RT_FAIL", "heads=16.*head_num=8"),
        ({"out": t["query"][..., :512]}, "INVALID_PARAM", "contiguous"),
    ]:
        with refused(status, "setup", match=f"^PagedAttentionOperation setup failed! .*{reason}"):
            torch_npu._npu_paged_attention_mla(**given | change)


def test_flash_attention(torch_npu):
    params = ops.SelfAttention(**ops.SelfAttention.modes["encoder"])
    arrays, t = upload(params)
    out = torch.empty_like(t["value"])
    torch_npu._npu_flash_attention(*t.values(), SCALE, 2, 2, out)
    agree(params, arrays, out)
    with found("self-attention.bool-mask"):
        torch_npu._npu_flash_attention(*(t | {"mask": t["mask"] != 0}).values(), SCALE, 2, 2, out)


def prefixed(dtype="bfloat16", **sizes):
    """A prefill over a paged cache, with the query and the output as `[tokens, hidden]`."""
    params = ops.SelfAttention(**ops.SelfAttention.modes["prefix"])
    arrays, t = upload(params, dtype=dtype, **sizes)
    names = ["query", "key_cache", "value_cache", "block_table", "mask", "seq_len", "context_lens"]
    given = dict(zip(names, t.values(), strict=True))
    given |= {"query": t["query"].flatten(1), "out": torch.empty_like(t["query"].flatten(1))}
    given |= {"num_heads": 4, "num_kv_heads": 2, "scale_value": params.qk_scale}
    return params, arrays, given


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_flash_attention_after_a_prefix(torch_npu, dtype):
    params, arrays, given = prefixed(dtype)
    merged = {name: given[name].flatten(2) for name in ("key_cache", "value_cache")}
    for space, changes in ((torch_npu, {}), (torch_npu.atb, merged), (torch.ops.atb, {})):
        space._npu_flash_attention_qlens(**given | changes | {"out": given["out"].zero_()})
        agree(params, arrays, given["out"].unflatten(1, (4, -1)))


def test_a_prefill_reads_only_the_rows_that_its_sequences_have(torch_npu):
    params, arrays, given = prefixed(lengths=[20], cached=128)
    pages, fresh = given["block_table"][0, :2].long(), {}
    for name in ("key_cache", "value_cache"):
        fresh[name] = torch.empty_like(given[name])
        fresh[name][pages[0]], fresh[name][pages[1], :20] = (
            given[name][pages[0]],
            given[name][pages[1], :20],
        )
    torch_npu._npu_flash_attention_qlens(**given | fresh)
    agree(params, arrays, given["out"].unflatten(1, (4, -1)))
    longer = {"context_lens": given["context_lens"] + 1}
    with pytest.raises(SanitizerError, match="unwritten-slot"):
        torch_npu._npu_flash_attention_qlens(**given | fresh | longer)


@pytest.mark.parametrize(
    ("name", "change", "match"),
    [
        ("seq_len", lambda x: x.npu(), "expected lengths on the host"),
        ("context_lens", lambda x: x.npu(), "expected lengths on the host"),
        ("context_lens", lambda x: x.long(), "int32"),
        ("context_lens", lambda x: x - 129, "20 queries and 19 keys in sequence 0"),
        ("block_table", lambda x: x.long(), "int32"),
        ("mask", lambda x: x != 0, "bool"),
        ("mask", lambda x: x.half(), "float16"),
        ("query", lambda x: x.float(), "float"),
        ("num_kv_heads", lambda _: 4, "kv_heads"),
        ("num_heads", lambda _: 6, "head_num=6.* Check the head counts"),
        ("context_lens", lambda x: x[:1], "both its lengths"),
        ("out", lambda x: x.repeat(1, 2)[:, ::2], "contiguous"),
        ("out", lambda x: x[1:], "output"),
    ],
)
def test_a_prefill_refuses(torch_npu, name, change, match):
    *_, given = prefixed()
    with pytest.raises(LaunchError, match=match):
        torch_npu._npu_flash_attention_qlens(**given | {name: change(given[name])})


def test_a_captured_prefill_keeps_its_lengths_and_reads_new_data(torch_npu):
    params, arrays, given = prefixed()
    query = given["query"].clone()
    given["query"].zero_()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        torch_npu._npu_flash_attention_qlens(**given)
    given["query"].copy_(query)
    graph.replay()
    agree(params, arrays, given["out"].unflatten(1, (4, -1)))
    given["context_lens"] -= 7
    with found("launch.stale-host-data", "warning"):
        graph.replay()
