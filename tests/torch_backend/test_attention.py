"""Fused infer attention through `torch_npu`: the layouts that back ends use, capture, and bugs."""

import importlib
import threading

import numpy as np
import pytest
from helpers import SCALE, found, refused

import sim_npu as npu
from sim_npu import testing
from tests.torch_backend.conversions import to_torch

torch = pytest.importorskip("torch")

V1 = {
    "attenMask": "atten_mask",
    "queryRope": "query_rope",
    "keyRope": "key_rope",
    "blockTable": "block_table",
    "actualSeqLengths": "actual_seq_lengths",
    "actualSeqLengthsKv": "actual_seq_lengths_kv",
}
V2 = V1 | {
    "actualSeqLengths": "actual_seq_qlen",
    "actualSeqLengthsKv": "actual_seq_kvlen",
    "dequantScaleQuery": "dequant_scale_query",
    "dequantScaleKey": "dequant_scale_key",
    "dequantScaleValue": "dequant_scale_value",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}
PAGED = {"num_key_value_heads": 1, "block_size": 128}
INT8 = PAGED | {"query_quant_mode": 3}
LSE, CAUSAL = {"softmax_lse_flag": True}, {"sparse_mode": 3}
WINDOW = {"sparse_mode": 4, "pre_tokens": 70, "next_tokens": 0}
DECODE = {"lengths": [600, 0, 129, 5]}
SPEC = DECODE | {"q_lengths": [2, 1, 2, 2]}
PROMPTS = {"lengths": [70, 9, 30]}


def on_device(array):
    return to_torch(array).npu()


class Attention:
    """One call's arguments, with the operator's reference for them."""

    def __init__(self, version, layout, options, sizes):
        options = {"num_heads": 4, "scale": SCALE, "input_layout": layout} | options
        self.params = npu.ops.FusedInferAttentionScore(**options)
        self.arrays = testing.make_inputs(self.params, **sizes)
        self.name = "npu_fused_infer_attention_score" + "_v2" * (version is V2)
        self.module = importlib.import_module("torch_npu")
        self.op = getattr(self.module, self.name)
        given = {k: x.tolist() if "Seq" in k else on_device(x) for k, x in self.arrays.items()}
        if self.arrays["value"] is self.arrays["key"]:
            given["value"] = given["key"]
        self.kwargs = {version.get(k, k): x for k, x in (given | options).items()}

    def __call__(self, **changes):
        return self.op(**self.kwargs | changes)

    def check(self, results, **changes):
        arrays = self.arrays | {name: np.int32(x) for name, x in changes.items()}
        expected = testing.reference(self.params, arrays)
        got = [x.float().cpu().numpy() for x in results[: len(expected)]]
        for comparison in testing.compare_outputs(self.params, arrays, got, expected):
            assert comparison.passed, comparison


def decode(version=V2):
    return Attention(version, "BNSD_NBSD", PAGED, DECODE)


def spec():
    return Attention(V2, "TND_NTD", PAGED | CAUSAL, SPEC)


@pytest.mark.parametrize(
    ("version", "layout", "options", "sizes", "shape"),
    [
        (V2, "BNSD_NBSD", PAGED, DECODE, (4, 4, 1, 512)),
        (V2, "BSND_NBSD", PAGED, DECODE | {"cache": "nz"}, (4, 4, 1, 512)),
        (V2, "BSND_NBSD", INT8, DECODE, (4, 4, 1, 512)),
        (V2, "TND_NTD", PAGED | CAUSAL, SPEC, (4, 7, 512)),
        (V2, "TND_NTD", INT8 | CAUSAL | LSE, SPEC, (4, 7, 512)),
        (V1, "BNSD", PAGED | LSE, DECODE, (4, 4, 1, 512)),
        (V2, "BNSD", PAGED | CAUSAL, SPEC | {"cache": "nz"}, (4, 4, 2, 512)),
        (V1, "BSND", PAGED, DECODE | {"cache": "merged"}, (4, 1, 4, 512)),
        (V1, "TND", PAGED | CAUSAL, SPEC | {"cache": "nz"}, (7, 4, 512)),
        (V1, "TND", PAGED | WINDOW | LSE, SPEC, (7, 4, 512)),
        (V1, "TND", CAUSAL | LSE, PROMPTS, (109, 4, 128)),
        (V2, "TND", LSE, {"lengths": [70, 0, 30], "q_lengths": [3, 4, 50]}, (57, 4, 128)),
        (V1, "TND", CAUSAL | LSE, PROMPTS | {"width": 192}, (109, 4, 128)),
        (V1, "BSND", CAUSAL, {"lengths": [70], "q_lengths": 9, "width": 192}, (1, 9, 4, 128)),
    ],
)
def test_the_layouts_that_back_ends_use(version, layout, options, sizes, shape):
    call = Attention(version, layout, options, sizes)
    out, lse = call()
    assert (out.shape, out.dtype, lse.dtype) == (shape, torch.bfloat16, torch.float32)
    assert call.params.softmax_lse_flag or lse.shape == (0,)
    call.check([out, lse])
    infer = getattr(call.module, f"_{call.name}_infer_output")
    takes = {argument.name for argument in infer.default._schema.arguments}
    blanks = infer(**{name: x for name, x in call.kwargs.items() if name in takes})
    assert [(x.shape, x.dtype) for x in blanks] == [(x.shape, x.dtype) for x in (out, lse)]


@pytest.mark.parametrize("where", ["cpu", "npu"])
def test_lengths_may_be_tensors(where):
    call = decode()
    call.check(call(actual_seq_kvlen=torch.tensor(DECODE["lengths"], device=where)))


def test_out_leaves_an_unrequested_lse_alone():
    call = decode(V1)
    workspace = getattr(call.module, f"_{call.name}_get_max_workspace")(**call.kwargs)
    assert (workspace.ndim, workspace.dtype) == (1, torch.bfloat16)
    out = [torch.empty(4, 4, 1, 512, dtype=torch.bfloat16, device="npu"), torch.arange(3).npu()]
    results = call.op.out(**call.kwargs, workspace=workspace, out=out)
    assert [x.data_ptr() for x in results] == [x.data_ptr() for x in out]
    assert out[1].tolist() == [0, 1, 2]
    call.check(out)


def test_a_padded_batch_raises_nothing_and_comes_out_defined(device):
    call = decode()
    query, table = torch.empty_like(call.kwargs["query"]), call.kwargs["block_table"]
    query[0], query[2:] = call.kwargs["query"][0], call.kwargs["query"][2:]
    table[table < 0] = 2**30
    out, lse = call(query=query, return_softmax_lse=True)
    call.check([out])
    assert not out[:, 1].any() and lse[1].isposinf().all() and not device.findings


def test_a_replay_waits_for_its_update():
    call, graph, updates = decode(), torch.npu.NPUGraph(), torch.npu.Stream()
    call.kwargs["query"] = torch.cat([call.kwargs["query"]] * 2, -1)[..., :512]
    out = list(call())
    with torch.npu.graph(graph):
        stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        call.op.out(**call.kwargs, out=out)
        handle = torch.npu.graph_task_group_end(stream)
    for lengths in ([300, 0, 128, 1], [513, 0, 0, 4]):
        graph.replay()
        with torch.npu.stream(updates):
            torch.npu.graph_task_update_begin(updates, handle)
            call.op.out(**call.kwargs | {"actual_seq_kvlen": lengths}, out=out)
            torch.npu.graph_task_update_end(updates)
            event.record(updates)
        call.check(out, actualSeqLengthsKv=lengths)


def test_a_graph_is_updated_from_another_thread():
    call, graph = decode(V1), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out = call(actual_seq_lengths_kv=[0] * 4)
    for lengths in ([300, 0, 128, 1], torch.tensor([513, 0, 0, 4])):
        thread = threading.Thread(target=graph.update, args=([{"actual_seq_lengths_kv": lengths}],))
        thread.start()
        graph.replay()
        thread.join()
        call.check(out, actualSeqLengthsKv=list(map(int, lengths)))


def tiling(rule, match, phase="setup"):
    return refused("TILING_ERROR", phase, f"fused-attention.{rule}", match)


def test_lengths_that_stop_short_of_the_padded_rows():
    with tiling("query-total", "last entry of 6 for 7 rows.*cover padded rows"):
        spec()(actual_seq_qlen=[2, 3, 5, 6])


def test_more_query_lengths_than_key_lengths():
    with tiling("length-counts", "21 query lengths and 20 key lengths", "infer_shape"):
        spec()(actual_seq_qlen=[7] * 21, actual_seq_kvlen=[1] * 20)


def test_twenty_heads():
    with tiling("latent-heads", "got 20. Pad .* to 32 heads", "infer_shape"):
        Attention(V2, "BNSD_NBSD", PAGED | {"num_heads": 20}, DECODE)()


@pytest.mark.parametrize("name", ["key", "value", "key_rope"])
def test_a_strided_key(name):
    call = decode()
    with tiling("contiguous-keys", rf"{name}: expected a contiguous .*\.contiguous\(\)"):
        call(**{name: torch.cat([call.kwargs[name]] * 2, -1).chunk(2, -1)[0]})


def test_a_narrow_table():
    call = decode()
    with tiling("table-width", "got 4, but request 0 has length 600 and needs 5 pages.*Widen"):
        call(block_table=call.kwargs["block_table"][:, :4])


def test_a_slot_that_was_never_written():
    call = decode()
    cache, page = torch.empty_like(call.kwargs["key"]), call.arrays["blockTable"][3, 0]
    cache[page, 0, :5] = call.kwargs["key"][page, 0, :5]
    lengths = [0, 0, 0, 5]
    call.check(call(key=cache, value=cache, actual_seq_kvlen=lengths), actualSeqLengthsKv=lengths)
    with found("cache.unwritten-slot", match="sequence 3, position 5 .*test_attention.py"):
        call(key=cache, value=cache, actual_seq_kvlen=[0, 0, 0, 6])


def test_an_nz_page_read_as_nd():
    call = decode()
    page = int(call.arrays["blockTable"][3, 0])
    latents, rope = (call.kwargs[name].transpose(1, 2) for name in ("key", "key_rope"))
    rows = torch.ones(5, 1, 1, 576, dtype=torch.bfloat16, device="npu")
    gamma, angles = rows[0, 0, 0, :512], rows[..., :64].contiguous()
    slots = torch.arange(5, device="npu") + 128 * page
    call.module.npu_kv_rmsnorm_rope_cache(
        rows, gamma, angles, angles, slots, rope, latents, cache_mode="PA_NZ"
    )
    with found("cache.layout", match="sequence 3.*written as NZ and is read as ND"):
        call()
    key, key_rope = (x.view(len(x), 1, -1, 128, 16) for x in (latents, rope))
    out, _ = call(key=key, value=key, key_rope=key_rope, actual_seq_kvlen=[0, 0, 0, 5])
    assert (out[:, 3] == 1).all()


def test_keys_that_have_left_the_window_need_not_be_written():
    call = Attention(V1, "TND", PAGED | WINDOW | LSE, SPEC)
    cache, table = torch.empty_like(call.kwargs["key"]), call.arrays["blockTable"]
    for page, first in [(table[0, 4], 16), (table[2, 0], 57), (table[2, 1], 0), (table[3, 0], 0)]:
        cache[page, 0, first:] = call.kwargs["key"][page, 0, first:]
    call.check(call(key=cache, value=cache))
    with found("cache.unwritten-slot", match="sequence 0, position 527"):
        call(key=cache, value=cache, pre_tokens=71)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sparse_mode": 9}, "sparse mode 9"),
        ({"input_layout": "NSD"}, "NSD"),
        ({"out_dtype": 5}, "out_dtype"),
        ({"quant_scale_p": torch.ones(4)}, "quant_scale_p"),
    ],
)
def test_what_is_not_modelled_is_named(change, named):
    with pytest.raises(npu.UnsupportedError, match=named):
        decode()(**change)


def test_what_only_the_wrapper_can_refuse():
    call = decode()
    with refused("PARAM_INVALID", "setup", "fused-attention.layout", "'bnsd'"):
        call(input_layout="bnsd")
    with refused("PARAM_INVALID", "setup", "fused-attention.outputs"):
        call.op.out(**call.kwargs, out=[call.kwargs["query"]])
    with tiling("length-size", "actual_seq_kvlen"):
        call(actual_seq_kvlen=[2**40])
    with tiling("int8-offsets", "dequant_offset_key"):
        Attention(V2, "BSND_NBSD", INT8, DECODE)(dequant_offset_key=torch.ones(1).npu())


def test_context_parallel_decode_with_drafts_has_a_mask_of_its_own():
    call = Attention(V1, "BSND", PAGED | LSE, SPEC | {"masked": True})
    call.check(list(call()))


def test_surplus_key_lengths_are_ignored_and_too_few_are_refused():
    call = Attention(V2, "TND_NTD", PAGED | CAUSAL, SPEC)
    lengths = list(call.kwargs["actual_seq_kvlen"])
    call.check(list(call(actual_seq_kvlen=[*lengths, 0, 5])))
    with pytest.raises(npu.LaunchError, match="key lengths"):
        call(actual_seq_kvlen=lengths[:-1])
