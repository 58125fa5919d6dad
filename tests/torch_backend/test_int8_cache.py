"""The int8 cache of grouped-query attention, and caches with their heads first."""

import tracemalloc

import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check, found
from tests.ops.limits import Limits, bf16, described, host, i8, i32
from tests.torch_backend.conversions import unwritten

torch = pytest.importorskip("torch")
calls = torch.ops.npu
HEADS, KEY_HEADS, WIDTH, PAGE = 4, 2, 128, 128
TABLE = [[3, 0], [1, 4]]
OPTIONS = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "scale": 0.1}
OPTIONS |= {"input_layout": "BNSD", "block_size": PAGE, "inner_precise": 1}


class Layer:
    """Two requests, with 200 and 130 tokens written. The rest of the cache is uninitialised."""

    def __init__(self, pages=5):
        torch.manual_seed(0)
        self.query = torch.randn(2, HEADS, 1, WIDTH).bfloat16().npu()
        self.codes = torch.randint(-128, 128, (2, 2, 200, KEY_HEADS, WIDTH), dtype=torch.int8)
        self.steps = (0.01 + torch.rand(2, KEY_HEADS, 1, WIDTH) / 32).bfloat16()
        self.table = torch.tensor(TABLE, dtype=torch.int32).npu()
        self.scales = self.steps.npu()
        self.write(self.allocate(pages, KEY_HEADS, WIDTH // 32, PAGE, 32))

    def allocate(self, *shape):
        return [torch.empty(shape, dtype=torch.int8, device="npu") for _ in range(2)]

    def write(self, caches, namespace=calls, **options):
        slots = (torch.tensor(TABLE)[..., None] * PAGE + torch.arange(PAGE)).flatten(1)[:, :200]
        slots[1, 130:], self.caches = -1, caches
        rows = self.codes.flatten(1, 2).npu()
        namespace.npu_scatter_pa_kv_cache(*rows, *caches, slots.flatten().npu(), **options)

    def arguments(self, lengths, **changes):
        given = dict(zip(("query", "key", "value"), (self.query, *self.caches), strict=True))
        given |= {"key_antiquant_scale": self.scales[0], "value_antiquant_scale": self.scales[1]}
        given |= {"block_table": self.table, "actual_seq_lengths_kv": lengths}
        return given | OPTIONS | changes

    def attend(self, lengths, **changes):
        return calls.npu_fused_infer_attention_score(**self.arguments(lengths, **changes))[0]

    def assert_attended(self, out, lengths):
        for b, length in enumerate(lengths):
            codes = self.codes[:, b, :length].transpose(1, 2)
            keys, values = (codes * self.steps).double().repeat_interleave(HEADS // KEY_HEADS, 1)
            weights = (0.1 * self.query[b].cpu().double() @ keys.mT).softmax(-1)
            torch.testing.assert_close(
                out[b].cpu().double(), weights @ values, rtol=2**-8, atol=1e-5
            )


def test_each_channel_lies_in_its_strip():
    layer = Layer()
    for cache, codes in zip(layer.caches, layer.codes, strict=True):
        assert torch.equal(cache[0, :, :, 5].flatten(1).cpu(), codes[0, PAGE + 5])
        assert (~unwritten(cache)).sum() == 330 * KEY_HEADS * WIDTH


def test_both_versions_attend_the_rounded_products():
    layer, lengths = Layer(), [200, 129]
    layer.assert_attended(layer.attend(lengths), lengths)
    names = {"num_heads": "num_query_heads", "scale": "softmax_scale"}
    names |= {f"{side}_antiquant_scale": f"dequant_scale_{side}" for side in ("key", "value")}
    names["actual_seq_lengths_kv"] = "actual_seq_kvlen"
    given = {names.get(name, name): x for name, x in layer.arguments(lengths).items()}
    layer.assert_attended(calls.npu_fused_infer_attention_score_v2(**given)[0], lengths)


def test_a_captured_decode_takes_new_lengths():
    """The query's lengths are running totals, and the second request starts as padding."""
    layer, graph = Layer(), torch.npu.NPUGraph()
    given = layer.arguments([1, 0], actual_seq_lengths=[1, 2])
    workspace = calls._npu_fused_infer_attention_score_get_max_workspace(**given)
    out = [torch.empty_like(layer.query), layer.query.new_empty(1)]
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        calls.npu_fused_infer_attention_score.out(**given, workspace=workspace, out=out)
    for lengths in ([128, 0], [200, 130]):
        graph.update([{"actual_seq_lengths_kv": lengths}])
        graph.replay()
        layer.assert_attended(out[0], lengths)


def test_no_pool_is_copied():
    layer = Layer(pages=1024)
    layer.attend([200, 130])
    tracemalloc.start()
    layer.write(layer.caches)
    out = layer.attend([200, 130])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < layer.caches[0].nbytes / 8
    layer.assert_attended(out, [200, 130])


def test_a_slot_that_was_not_written_or_was_written_as_nd():
    layer = Layer()
    with pytest.raises(npu.SanitizerError, match=r"sequence 1, position 130.*unwritten-slot"):
        layer.attend([200, 131])
    strips, nd = layer.caches[0].shape, layer.allocate(5, PAGE, KEY_HEADS, WIDTH)
    layer.write(nd, cache_mode="Norm")
    with found("cache.layout", match="written as ND and is read as NZ"):
        layer.attend([200, 130], key=nd[0].view(strips), value=nd[1].view(strips))


@pytest.mark.parametrize(
    ("layout", "page", "queries"), [("BNSD", 512, 1), ("BSND", 128, 4), ("BSH", 128, [16, 9, 1])]
)
def test_other_layouts_pages_and_drafts(layout, page, queries):
    changes = {"input_layout": layout, "block_size": page, "sparse_mode": 3 * (queries != 1)}
    params = ops.FusedInferAttentionScore(**OPTIONS | changes, softmax_lse_flag=True)
    check(params, testing.make_inputs(params, lengths=[700, 128, 17], q_lengths=queries))


def test_other_quantised_caches_are_not_blamed_on_the_caller():
    layer = Layer()
    merged, packed = (
        layer.allocate(5, PAGE, KEY_HEADS * WIDTH)[0],
        layer.caches[0].view(torch.int32),
    )
    for changes in (
        {"key_antiquant_mode": 1, "value_antiquant_mode": 1},
        {"antiquant_mode": 1},
        {
            "key_antiquant_scale": None,
            "value_antiquant_scale": None,
            "antiquant_scale": layer.scales,
        },
        dict.fromkeys(("key_antiquant_scale", "value_antiquant_scale"), layer.query.new_ones(1)),
        {"key": merged, "value": merged},
        {"key": merged, "value": merged, "key_antiquant_offset": layer.scales[0]},
        {"key": packed, "value": packed},
    ):
        with pytest.raises(npu.UnsupportedError):
            layer.attend([1, 1], **changes)
    with pytest.raises(npu.LaunchError, match=r"key_antiquant_offset.*symmetrically"):
        layer.attend([1, 1], key_antiquant_offset=layer.scales[0])


def test_the_extension_writes_caches_with_their_heads_first():
    layer, forked = Layer(), torch.ops._C_ascend
    spaced = layer.allocate(5, 2, KEY_HEADS, PAGE, WIDTH)[0].unbind(1)
    for caches in (layer.allocate(5, KEY_HEADS, PAGE, WIDTH), spaced):
        layer.write(caches, forked, scatter_mode="NHSD")
        for cache, codes in zip(caches, layer.codes, strict=True):
            assert torch.equal(cache[0, :, 5].cpu(), codes[0, PAGE + 5])
            assert (~unwritten(cache.contiguous())).sum() == 330 * KEY_HEADS * WIDTH
    with found("cache.slot-range", match="slots 0 to 511"):
        layer.write(layer.allocate(4, KEY_HEADS, PAGE, WIDTH), forked, scatter_mode="NHSD")
    with pytest.raises(npu.UnsupportedError, match="Alibi"):
        layer.write(spaced, forked, scatter_mode="Alibi")


limits = Limits()
RULE = "fused-attention.int8-cache"


@limits(
    ("page", 512, 256, f"{RULE}-pages"),
    ("width", 128, 64, f"{RULE}-pages"),
    ("rows", 16, 17, f"{RULE}-rows", {"sparse_mode": 3}),
    ("rows", 1, 2, f"{RULE}-rows"),
    ("inner_precise", 1, 0, f"{RULE}-form"),
    ("input_layout", "BNSD", "TND", f"{RULE}-form"),
    ("scales", 2, 1, f"{RULE}-scales"),
    ("scales", 2, 0, "fused-attention.dtypes"),
    ("scale_dtype", "bf16", "float", f"{RULE}-scales"),
    ("scale_heads", KEY_HEADS, HEADS, f"{RULE}-scales"),
)
def read(page=PAGE, width=WIDTH, rows=1, scales=2, scale_dtype="bf16", scale_heads=2, **options):
    params = ops.FusedInferAttentionScore(**OPTIONS | options | {"block_size": page})
    query = bf16(1, HEADS, *[rows] * (params.layout.name == "BNSD"), width)
    inputs = {"query": query, "blockTable": i32(1, 1), "actualSeqLengthsKv": host(20)}
    inputs |= dict.fromkeys(("key", "value"), i8(5, KEY_HEADS, width // 32, page, 32))
    slots = ("dequantScaleKey", "dequantScaleValue")[:scales]
    inputs |= dict.fromkeys(slots, described(scale_dtype, scale_heads, 1, width))
    return params, inputs | {"attenMask": params.compressed and i8(2048, 2048)}


@limits(
    ("strips", 4, 3, "scatter-cache.rows"),
    ("strip", 32, 16, "scatter-cache.strip"),
    ("cache_mode", "pa_nz", "norm", "scatter-cache.ranks"),
)
def write(strips=4, strip=32, cache_mode="pa_nz"):
    rows, cache = i8(3, KEY_HEADS, WIDTH), i8(5, KEY_HEADS, strips, PAGE, strip)
    return ops.ScatterPaKvCache(cache_mode=cache_mode), [rows, cache, i32(3), rows, cache]


test_limit = limits.as_test()
