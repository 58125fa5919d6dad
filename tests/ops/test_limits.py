"""The limits of attention, caches and a layer's other operators. See `limits.py`."""

from functools import partial

from sim_npu import ops
from tests.ops.limits import A3, NZ, Limits, bf16, described, f16, f32, host, i8, i32, i64

limits = Limits()

# Every operator.


@limits(
    ("rank", 8, 9, "tensor.rank"),
    ("n", 2**37, 2**37 + 1, "tensor.size"),
    ("n", 1, 0, "tensor.size"),
)
def any_tensor(rank=1, n=2):
    return ops.Transpose(perm=tuple(range(rank))), [f16(n, *[1] * (rank - 1))]


# Attention.


@limits(
    ("heads", 8, 4, "mla.heads"),
    ("heads", 32, 24, "mla.heads"),
    ("heads", 64, 48, "mla.heads"),
    ("heads", 128, 256, "mla.heads"),
    ("kv_head_num", 1, 2, "mla.kv-heads"),
    ("qk_scale", 1.0, 1.001, "mla.scale"),
    ("qk_scale", 1e-30, 0.0, "mla.scale"),
    ("batch", 8192, 8193, "mla.batch-limit"),
    ("block", 128, 64, "mla.block-size"),
    ("block", 128, 256, "mla.block-size"),
    ("latent", 512, 256, "mla.widths"),
    ("rope", 64, 32, "mla.widths"),
    ("chip", "Ascend910_9382", "Ascend310P3", "mla.chip"),
)
def mla_decode(heads=16, batch=2, block=128, latent=512, rope=64, **options):
    options = {"kv_head_num": 1, "cache_mode": "krope_ctkv"} | options
    queries = [f16(batch, heads, width) for width in (latent, rope)]
    caches = [f16(4, block, 1, width) for width in (latent, rope)]
    inputs = [*queries, *caches, i32(batch, 1), host(*[5] * batch)]
    return ops.MultiLatentAttention(head_num=heads, **options), inputs


@limits(
    ("heads", 128, 129, "mla.prefill-heads"),
    ("heads", 1, 0, "mla.prefill-heads"),
    ("batch", 8192, 8193, "mla.batch-limit"),
    ("width", 128, 192, "mla.prefill-query-shape"),
    ("rope", 64, 32, "mla.prefill-query-shape"),
    ("mask", (512, 512), (256, 512), "mla.prefill-mask-shape", {"mask_type": "mask_free"}),
    ("window_size", 1, 0, "mla.window-size", {"mask_type": "swa_norm", "mask": (5, 5)}),
    ("mask", (5, 5), (4, 5), "mla.window-mask-size", {"mask_type": "swa_norm", "window_size": 2}),
    ("mask", (6, 6), (7, 6), "mla.window-mask-shape", {"mask_type": "swa_norm", "window_size": 2}),
    ("window_size", 0, 1, "mla.window-and-mask"),
)
def mla_prefill(heads=2, batch=2, width=128, rope=64, mask=None, **options):
    options |= {"kv_head_num": heads, "cache_mode": "krope_ctkv", "calc_type": "prefill"}
    inputs = [f16(5 * batch, heads, each) for each in (width, rope, width, rope, width)]
    inputs += [host(*[5] * batch), host(*[5] * batch), mask and f16(*mask)]
    return ops.MultiLatentAttention(head_num=heads, **options), inputs


@limits(
    ("heads", 128, 129, "ring.max-heads"),
    ("heads", 1, 0, "ring.heads"),
    ("kv_heads", 3, 4, "ring.kv-heads", {"heads": 6}),
    ("width", 128, 192, "ring.query-shape"),
    ("rope", 64, 32, "ring.query-shape"),
    ("value", 128, 64, "ring.value-shape"),
    ("mask", (128, 512), (127, 512), "ring.mask-size", {"length": 600}),
    ("mask", (512, 512), (512, 256), "ring.mask-size", {"length": 600}),
    ("length", 128, 129, "ring.mask-columns", {"mask": (128, 128)}),
    ("length", 1, 0, "ring.masked-lengths"),
)
def ring(heads=2, kv_heads=1, width=128, rope=64, value=128, mask=(512, 512), length=5):
    inputs = [f16(length or 1, heads, each) for each in (width, rope)]
    inputs += [f16(length or 1, kv_heads, each) for each in (width, rope, value)]
    params = ops.RingMLA(head_num=heads, kv_head_num=kv_heads, calc_type="first_ring")
    return params, [*inputs, f16(*mask), host(length)]


@limits(
    ("value", 576, 577, "paged-attention.value-width"),
    ("value", 512, 528, "paged-attention.width", {"width": 512}),
    ("width", 576, 592, "paged-attention.width"),
    ("batch", 8192, 8193, "paged-attention.batch-limit"),
    ("kv_heads", 1, 2, "paged-attention.kv-heads"),
    ("block", 128, 144, "paged-attention.block-size"),
    ("block", 256, 512, "paged-attention.block-size"),
    ("heads", 32, 64, "paged-attention.block-size", {"block": 256}),
    ("heads", 16, 8, "paged-attention.block-size", {"block": 256}),
    ("width", 256, 272, "paged-attention.block-size", {"block": 512, "value": 128}),
    ("block", 16, 24, "paged-attention.block-alignment"),
)
def paged_mla(heads=16, kv_heads=1, batch=2, block=128, width=576, value=512):
    params = ops.PagedAttention(head_num=heads, kv_head_num=kv_heads, mla_v_head_size=value)
    cache = f16(4, block, kv_heads, width)
    return params, [f16(batch, heads, width), cache, i32(batch, 1), host(*[5] * batch)]


@limits(
    ("width", 576, 592, "paged-attention.width"),
    ("value", 576, 592, "paged-attention.width"),
    ("width", 256, 272, "paged-attention.block-size", {"block": 256}),
    ("value", 256, 272, "paged-attention.block-size", {"block": 256}),
    ("block", 128, 144, "paged-attention.block-size", {"width": 512, "batch": 8193}),
    ("block", 16, 24, "paged-attention.block-alignment"),
    ("kv_heads", 3, 4, "paged-attention.kv-heads"),
)
def paged_gqa(kv_heads=2, batch=2, block=128, width=128, value=128):
    caches = [f16(4, block, kv_heads, each) for each in (width, value)]
    inputs = [f16(batch, 6, width), *caches, i32(batch, 1), host(*[5] * batch)]
    return ops.PagedAttention(head_num=6, kv_head_num=kv_heads), inputs


@limits(("width", 576, 592, "self-attention.width"), ("kv_heads", 3, 4, "self-attention.kv-heads"))
def self_attention(kv_heads=2, width=128):
    params = ops.SelfAttention(head_num=6, kv_head_num=kv_heads, calc_type="pa_encoder")
    return params, [*(f16(5, heads, width) for heads in (6, kv_heads, kv_heads)), host(5)]


@limits(
    ("width", 128, 144, "self-attention.prefix-width"),
    ("value", 128, 144, "self-attention.prefix-width"),
    ("kv_heads", 3, 4, "self-attention.kv-heads"),
    ("block", 128, 144, "self-attention.block-size"),
    ("block", 16, 24, "self-attention.block-size"),
    ("side", 128, 512, "self-attention.mask-shape"),
    ("side", 128, 127, "self-attention.mask-shape"),
    ("rows", 2, 1, "self-attention.table-rows"),
    ("keys", (5, 3), (5, 2), "self-attention.lengths"),
    ("keys", (5, 3), (5,), "self-attention.shapes"),
    ("new", 0, -1, "self-attention.lengths"),
)
def prefix_encoder(kv_heads=2, width=64, value=64, block=128, side=128, rows=2, new=3, keys=(9, 9)):
    params = ops.SelfAttention(head_num=6, kv_head_num=kv_heads, calc_type=4, mask_type=3)
    caches = [f16(4, block, kv_heads, each) for each in (width, value)]
    others = [i32(rows, 1), f16(side, side), host(5, new), host(*keys)]
    return params, [f16(8, 6, width), *caches, *others]


@limits(
    ("heads", 128, 256, "fused-attention.latent-heads"),
    ("heads", 4, 6, "fused-attention.latent-heads"),
    ("kv_heads", 1, 2, "fused-attention.latent-kv-heads"),
    ("width", 512, 256, "fused-attention.rope-widths"),
    ("rope", 64, 32, "fused-attention.query-rope"),
    ("block", 1024, 1040, "fused-attention.block-size"),
    ("block", 16, 24, "fused-attention.block-size"),
    ("length", 128, 129, "fused-attention.table-width"),
    ("sparse_mode", 0, 5, "fused-attention.sparse-mode"),
    ("inner_precise", 3, 4, "fused-attention.inner-precise"),
)
def fused_mla(heads=4, kv_heads=1, block=128, width=512, rope=64, length=5, **options):
    options |= {"num_key_value_heads": kv_heads, "block_size": block, "input_layout": "BNSD"}
    cache = partial(f16, 4, kv_heads, block)
    inputs = {"query": f16(1, heads, 1, width), "key": cache(width), "value": cache(width)}
    inputs |= {"queryRope": f16(1, heads, 1, rope), "keyRope": cache(rope)}
    inputs |= {"actualSeqLengthsKv": host(length), "blockTable": i32(1, 1)}
    return ops.FusedInferAttentionScore(num_heads=heads, **options), inputs


@limits(
    ("block", 32, 48, "fused-attention.block-size"),
    ("block", 1024, 1056, "fused-attention.block-size"),
)
def fused_int8(block=128):
    options = {"num_key_value_heads": 1, "block_size": block, "input_layout": "BSND"}
    cache = i8(4, 1, 16, block, 32)
    inputs = {"query": i8(1, 1, 4, 512), "key": cache, "value": cache}
    inputs |= {"queryRope": bf16(1, 1, 4, 64), "keyRope": bf16(4, 1, 4, block, 16)}
    inputs |= {"actualSeqLengthsKv": host(5), "blockTable": i32(1, 1)}
    inputs |= {"dequantScaleQuery": f32(1, 1, 4), "dequantScaleKey": f32(1)}
    params = ops.FusedInferAttentionScore(num_heads=4, query_quant_mode=3, **options)
    return params, inputs | {"dequantScaleValue": f32(1)}


@limits(
    ("heads", 256, 257, "fused-attention.grouped-limits"),
    ("heads", 1, 0, "fused-attention.head-count"),
    ("kv_heads", 3, 4, "fused-attention.head-groups"),
    ("width", 512, 528, "fused-attention.widths"),
    ("width", 16, 24, "fused-attention.widths"),
    ("length", 20, 21, "fused-attention.key-length-range"),
    ("mask", (2048, 2048), (1024, 1024), "fused-attention.compressed-mask", {"sparse_mode": 3}),
    ("mask", (2048, 2048), (2048, 4096), "fused-attention.compressed-mask", {"sparse_mode": 4}),
    ("mask", (1, 20, 20), (1, 19, 20), "fused-attention.mask-size"),
    ("mask", (1, 20, 20), (1, 20, 19), "fused-attention.mask-size"),
)
def fused_batched(heads=6, kv_heads=1, width=128, length=20, mask=None, **options):
    options |= {"num_key_value_heads": kv_heads, "input_layout": "BNSD"}
    key = f16(1, kv_heads, 20, width)
    inputs = {"query": f16(1, heads or 1, 20, width), "key": key, "value": key}
    inputs |= {"attenMask": mask and i8(*mask), "actualSeqLengthsKv": host(length)}
    return ops.FusedInferAttentionScore(num_heads=heads, **options), inputs


@limits(
    (
        "heads",
        511,
        512,
        "fused-attention.grouped-limits",
    ),  # A row of the cache is then 65408 and 65536 wide.
    (
        "heads",
        4369,
        4370,
        "fused-attention.grouped-limits",
        {"width": 15},
    ),  # And here 65535 and 65550.
    ("batch", 4096, 4097, "fused-attention.length-counts"),
    ("width", 256, 272, "fused-attention.widths"),
    ("block", 512, 528, "fused-attention.widths", {"width": 256}),
    ("block", 1024, 1040, "fused-attention.block-size"),
    ("inner_precise", 0, 1, "fused-attention.widths", {"width": 256}),
    ("value", 128, 64, "fused-attention.widths", {"width": 192}),
    ("pre_tokens", 0, -1, "fused-attention.grouped-limits", {"sparse_mode": 4, "next_tokens": 0}),
    ("width", 64, 256, "fused-attention.sink", {"has_sink": True}),
    ("width", 128, 192, "fused-attention.sink", {"has_sink": True}),
)
def fused_packed(heads=2, batch=2, block=128, width=128, value=None, **options):
    options = {"block_size": block, "input_layout": "TND", "sparse_mode": 3} | options
    key, value = (f16(4, block, heads * each) for each in (width, value or width))
    inputs = {"query": f16(batch, heads, width), "key": key, "value": value}
    inputs |= {"attenMask": i8(2048, 2048), "actualSeqLengths": host(*range(1, batch + 1))}
    inputs |= {"actualSeqLengthsKv": host(*[5] * batch), "blockTable": i32(batch, 1)}
    params = ops.FusedInferAttentionScore(num_heads=heads, **options)
    return params, inputs | {"learnableSink": f16(heads)}


@limits(
    ("heads", 256, 257, "flash-attention.heads"),
    ("kv_heads", 3, 4, "flash-attention.head-groups"),
    ("width", 768, 769, "flash-attention.widths"),
    ("value", 64, 65, "flash-attention.widths"),
    ("keep_prob", 1.0, 1.001, "flash-attention.keep-prob"),
    ("keep_prob", 1.0, 0.0, "flash-attention.keep-prob"),
    ("mask", (2048, 2048), (20, 20), "flash-attention.mask", {"sparse_mode": 3}),
)
def fusion_attention(heads=6, kv_heads=1, width=64, value=32, mask=None, **options):
    inputs = [f16(1, 20, heads, width), f16(1, 20, kv_heads, width), f16(1, 20, kv_heads, value)]
    params = ops.FlashAttentionScore(head_num=heads, input_layout="BSND", **options)
    return params, [*inputs, mask and described("bool", *mask)]


@limits(
    ("parts", 16, 17, "fa-update.part-count"),
    ("parts", 1, 0, "fa-update.part-count"),
    ("width", 512, 520, "fa-update.width"),
    ("width", 8, 12, "fa-update.width"),
)
def fa_update(parts=2, width=128):
    return ops.FaUpdate(sp=parts), [f32(parts, 4), f32(parts, 4, width)]


@limits(
    ("parts", 16, 17, "attention-update.part-count"),
    ("parts", 1, 0, "attention-update.part-count"),
    ("width", 512, 520, "attention-update.width"),
    ("width", 8, 12, "attention-update.width"),
    ("update_type", 1, 2, "attention-update.type"),
)
def attention_update(parts=2, width=128, **options):
    return ops.AttentionUpdate(sp=parts, **options), [f32(4)] * parts + [f16(4, width)] * parts


PAGED = {"layout_query": "TND", "layout_key": "PA_BSND"}


def requests():
    return {"blockTable": i32(2, 4), "actualSeqLengthsKey": i32(2), "actualSeqLengthsQuery": i32(2)}


@limits(
    ("heads", 64, 65, "indexer.heads"),
    ("width", 128, 64, "indexer.shapes"),
    ("block", 1024, 1040, "indexer.block-size"),
    ("block", 16, 24, "indexer.block-size"),
    ("sparse_count", 1, 0, "indexer.count-steps"),
    ("sparse_count", 2047, 2049, "indexer.count-steps"),
    ("sparse_count", 3072, 3584, "indexer.count-steps"),
    ("sparse_mode", 0, 1, "indexer.sparse-mode"),
    ("sparse_mode", 3, 4, "indexer.sparse-mode"),
    ("pre_tokens", 2**63 - 1, 2**31 - 1, "indexer.window"),
    ("next_tokens", 2**63 - 1, 0, "indexer.window"),
)
def indexer(heads=8, block=128, width=128, **options):
    inputs = {"query": f16(4, heads, width), "key": f16(8, block, 1, width)}
    return ops.LightningIndexer(**PAGED | options), inputs | {"weights": f16(4, heads)} | requests()


@limits(
    ("heads", 64, 65, "indexer.heads"),
    ("query_quant_mode", 0, 1, "indexer.quant-modes"),
    ("key_quant_mode", 0, 1, "indexer.quant-modes"),
)
def int8_indexer(heads=8, **options):
    inputs = {"query": i8(4, heads, 128), "key": i8(8, 128, 1, 128), "weights": f16(4, heads)}
    inputs |= {"queryDequantScale": f16(4, heads), "keyDequantScale": f16(8, 128, 1)}
    return ops.QuantLightningIndexer(**PAGED | options), inputs | requests()


@limits(
    ("heads", 64, 65, "sparse-attention.heads"),
    ("heads", 63, 127, "sparse-attention.heads"),
    ("heads", 128, 256, "sparse-attention.heads"),
    ("width", 512, 256, "sparse-attention.shapes"),
    ("rope", 64, 32, "sparse-attention.shapes"),
    ("block", 1024, 1040, "sparse-attention.block-size"),
    ("block", 16, 24, "sparse-attention.block-size"),
    ("sparse_block_size", 128, 256, "sparse-attention.entry-size", {"block": 256}),
    ("sparse_block_size", 4, 3, "sparse-attention.entry-size", {"block": 48}),
    ("sparse_block_size", 16, 32, "sparse-attention.entry-pages", {"block": 48}),
    ("attention_mode", 2, 0, "sparse-attention.attention-mode"),
)
def sparse_attention(heads=16, block=128, width=512, rope=64, **options):
    cache = partial(f16, 8, block, 1)
    inputs = {"query": f16(4, heads, width), "key": cache(width), "value": cache(width)}
    inputs |= {"queryRope": f16(4, heads, rope), "keyRope": cache(rope)}
    inputs |= {"sparseIndices": i32(4, 1, 64)}
    return ops.SparseFlashAttention(**PAGED | options), inputs | requests()


@limits(
    ("sparse_block_size", 16, 32, "sparse-attention.int8-entry-size"),
    ("width", 576, 512, "sparse-attention.shapes"),
    ("key", 656, 576, "sparse-attention.shapes"),
    ("value", 512, 576, "sparse-attention.shapes"),
    ("key_quant_mode", 2, 1, "sparse-attention.quant-modes"),
    ("value_quant_mode", 2, 1, "sparse-attention.quant-modes"),
)
def int8_sparse_attention(width=576, key=656, value=656, **options):
    inputs = {"query": f16(4, 16, width), "key": i8(8, 128, 1, key), "value": i8(8, 128, 1, value)}
    inputs |= {"sparseIndices": i32(4, 1, 64)}
    return ops.KvQuantSparseFlashAttention(**PAGED | options), inputs | requests()


# Caches.


@limits(
    ("tokens", 1024, 1025, "preprocess.tokens", {"heads": 256}),
    ("hidden", 8192, 8193, "preprocess.hidden-size"),
    ("hidden", 2048, 2047, "preprocess.hidden-size"),
    ("block", 128, 129, "preprocess.block-size"),
    ("block", 256, 255, "preprocess.block-size"),
    ("block", 256, 512, "preprocess.block-size"),
    ("block", 128, 64, "preprocess.block-size", {"cache_mode": "nzcache"}),
    ("rank", 1536, 2048, "preprocess.gamma1-shape"),
    ("rope", 64, 32, "preprocess.cos-shape"),
)
def preprocess(tokens=2, heads=2, hidden=7168, block=128, rank=1536, rope=64, **options):
    def projection(inner, outer):
        weight = i8(1, -(-inner // 32), outer, 32, **NZ)
        return [bf16(inner), bf16(inner), bf16(1), i8(1), weight, f32(outer), i32(outer)]

    inputs = [bf16(tokens, hidden), *projection(hidden, 2112), *projection(rank, 192 * heads)]
    inputs += [bf16(512), bf16(tokens, rope), bf16(tokens, rope), bf16(heads, 128, 512)]
    for width in (512, 64):
        inputs += [bf16(4, width // 16, block, 16, **NZ) if options else bf16(4, block, 1, width)]
    return ops.MlaPreprocess(**{"cache_mode": "krope_ctkv"} | options), [*inputs, i32(tokens)]


@limits(("tokens", 1024, 1025, "preprocess-fork.tokens"), ("tokens", 1, 0, "tensor.size"))
def forked_preprocess(tokens=2):
    inputs = [bf16(tokens, 256), i8(1, 8, 2112, 32), f32(2112), bf16(1536), bf16(1536)]
    inputs += [i8(1, 48, 384, 32), f32(384), bf16(512), bf16(tokens, 64), bf16(tokens, 64)]
    inputs += [bf16(2, 128, 512), bf16(9, 128, 1, 512), bf16(9, 128, 1, 64), i32(tokens)]
    inputs += [bf16(1), i8(1), i32(2112), bf16(1), i8(1), i32(384)]
    return ops.MlaPreprocessFork(quant_mode="per_tensor_quant_asymm"), inputs


@limits(
    ("hidden", 8192, 9216, "prolog-v3.hidden"),
    ("hidden", 1024, 512, "prolog-v3.hidden"),
    ("hidden", 7680, 6656, "prolog-v3.hidden"),
    ("rank", 1536, 1024, "prolog-v3.query-rank"),
    ("rank", 2048, 2560, "prolog-v3.query-rank"),
    ("nope", 128, 64, "prolog-v3.query-rank"),
    ("nope", 192, 256, "prolog-v3.query-rank"),
    ("heads", 128, 256, "prolog-v3.head-count"),
    ("heads", 4, 6, "prolog-v3.head-count"),
    ("weight_quant_mode", 0, 3, "prolog-v3.modes"),
    ("query_quant_mode", 0, 1, "prolog-v3.modes"),
)
def prolog(hidden=7168, rank=1536, nope=128, heads=2, **options):
    inputs = [bf16(3, hidden), bf16(hidden, rank), bf16(rank, heads * (nope + 64))]
    inputs += [bf16(heads, nope, 512), bf16(hidden, 576), bf16(rank), bf16(512)]
    inputs += [bf16(3, 64), bf16(3, 64), bf16(2, 32, 1, 512), bf16(2, 32, 1, 64), i64(3)]
    return ops.MlaPrologV3(**options), inputs


@limits(
    ("block", 16, 24, "kv-cache.page-size"),
    ("block", 32, 48, "kv-cache.page-size", {"int8": True}),
    ("block", 3, 2, "kv-cache.rows", {"cache_mode": "norm"}),
    ("latent", 512, 256, "kv-cache.kv-width"),
)
def norm_rope_cache(block=32, latent=512, int8=False, cache_mode="pa"):
    axes, index = ((2, 1, block), i64(2, 3)) if cache_mode == "norm" else ((4, block, 1), i64(6))
    inputs = [f16(2, 1, 3, latent + 64), f16(latent), f16(2, 1, 3, 64), f16(2, 1, 3, 64), index]
    inputs += [(i8 if int8 else f16)(*axes, width) for width in (64, latent)]
    return ops.KvRmsNormRopeCache(cache_mode=cache_mode), inputs + [f32(64), f32(latent)] * int8


@limits(
    ("width", 16, 24, "cache-load.token-bytes"),
    ("width", 32, 48, "cache-load.token-bytes", {"dtype": "int8"}),
    ("block", 2**20 - 1, 2**20, "cache-load.block-bytes", {"width": 1024}),
)
def cache_load(block=128, width=64, dtype="float16"):
    cache, rows = described(dtype, 2, block, 1, width), described(dtype, 5, 1, width)
    inputs = [cache, cache, i32(1, 1), i32(1), rows, rows, i32(1)]
    return ops.PagedCacheLoad(kv_cache_cfg="nd"), inputs


@limits(
    ("strips", 4608, 4609, "cache-load.strip-count"),
    ("block", 16, 24, "cache-load.block-size"),
    ("strip", 16, 32, "cache-load.strip"),
)
def nz_cache_load(strips=4, block=128, strip=16):
    cache, rows = f16(2, strips, block, strip, **NZ), f16(5, strips * strip)
    return ops.PagedCacheLoad(kv_cache_cfg="nz"), [cache, cache, i32(1, 1), i32(1), rows, rows]


@limits(
    ("block", 16, 24, "cache-write.block-size"),
    ("strip", 16, 32, "cache-write.strip"),
    ("width", 16, 8, "cache-write.head-bytes"),
)
def nz_cache_write(block=128, strip=16, width=64):
    cache, rows = f16(2, 2 * width // strip, block, strip, **NZ), f16(5, 2, width)
    params = ops.ReshapeAndCache(kv_cache_cfg="k_cache_v_cache_nz")
    return params, [rows, rows, cache, cache, i32(5)]


@limits(
    ("width", 32, 48, "cache-write.head-width", {"compress_type": "kvhead"}),
    ("width", 32, 48, "cache-write.head-width"),
    ("width", 16384, 16416, "cache-write.averaged-width"),
)
def compressed_cache_write(width=128, compress_type="kvhead_rope"):
    cache, rows = f16(2, 128, 1, width), f16(5, 2, width)
    inputs = [rows, rows, cache, cache, i32(2), i32(2), i32(1), i32(2)]
    return ops.ReshapeAndCache(compress_type=compress_type), inputs


@limits(("axes", 3, 4, "scatter-nd.indices"), ("rows", (5,), (), "scatter-nd.indices"))
def scatter_nd(axes=2, rows=(5,)):
    shape = (3, 16, 64)
    return ops.ScatterNdUpdate(), [f16(*shape), i32(*rows, axes), f16(*rows, *shape[axes:])]


# Products.


@limits(
    ("k", 65535, 65536, "quant-matmul.extents"),
    ("n", 65535, 65536, "quant-matmul.extents"),
    ("batch", (1, 1, 1, 1), (1, 1, 1, 1, 1), "quant-matmul.ranks"),
    ("m", 1, 0, "tensor.size"),
)
def quant_matmul(m=65536, k=64, n=48, batch=()):
    return ops.QuantMatmul(output_dtype="bf16"), [i8(*batch, m, k), i8(k, n), f32(n)]


@limits(
    ("k", 65535, 65536, "weight-quant.extents"),
    ("n", 65535, 65536, "weight-quant.extents"),
    ("m", 1, 0, "tensor.size"),
    ("group", 32, 48, "weight-quant.group-size"),
    ("group", 96, 128, "weight-quant.group-size"),
    ("inner_precise", 1, 2, "weight-quant.inner-precise"),
)
def weight_quant_matmul(m=5, k=128, n=48, group=0, **options):
    params = ops.WeightQuantBatchMatmul(antiquant_group_size=group, **options)
    return params, [f16(m, k), i8(k, n), f16(-(-k // group), n) if group else f16(n)]


@limits(
    ("k", 16, 24, "batch-matmul.alignment"),
    ("n", 16, 24, "batch-matmul.alignment"),
    ("k", 65520, 65536, "batch-matmul.extents"),
    ("n", 65520, 65536, "batch-matmul.extents"),
    ("heads", 65535, 65536, "batch-matmul.extents"),
    ("heads", 1023, 1024, "batch-matmul.row-length", {"perm_x1": (1, 0, 2)}),
    ("batch_split_factor", 4, 3, "batch-matmul.split"),
)
def transpose_batch_matmul(heads=3, k=64, n=32, **options):
    x = f16(5, heads, k) if "perm_x1" in options else f16(heads, 5, k)
    return ops.TransposeBatchMatMul(**options), [x, f16(heads, k, n)]


@limits(("tokens", 1024, 1025, "batch-matmul-transpose.tokens"), ("tokens", 1, 0, "tensor.size"))
def batch_matmul_transpose(tokens=5):
    return ops.BatchMatmulTranspose(), [f16(tokens, 3, 64), f16(3, 64, 32)]


@limits(
    ("x", (2, 5, 32), (2, 2, 5, 32), "linear.input-rank"),
    ("weight", (1, 2, 16, 16), (1, 2, 24, 16), "linear.nz-tiles"),
    ("weight", (1, 2, 16, 16), (1, 1, 16, 32), "linear.nz-tiles"),
)
def linear(x=(5, 32), weight=(1, 2, 16, 16)):
    return ops.Linear(has_bias=False), [f16(*x), f16(*weight, **NZ)]


@limits(
    ("experts", 1024, 1025, "grouped-matmul.experts"),
    ("k", 65535, 65536, "grouped-matmul.extents"),
    ("n", 65535, 65536, "grouped-matmul.extents"),
    ("groups", 3, 2, "grouped-matmul.group-count"),
    ("listed", 128, 129, "grouped-matmul.weight-count"),
)
def grouped_matmul(experts=3, k=64, n=48, groups=None, listed=0):
    inputs = {"x": f16(21, k), "weight": f16(experts, k, n)}
    inputs |= {f"weight{at}": f16(k, n) for at in range(listed)}
    inputs["groupList"] = i64(groups or listed or experts)
    return ops.GroupedMatmul(weight_count=listed), inputs


@limits(
    ("experts", 1024, 1025, "grouped-matmul-split-k.experts"),
    ("k", 65535, 65536, "grouped-matmul-split-k.extents"),
    ("n", 65535, 65536, "grouped-matmul-split-k.extents"),
)
def grouped_matmul_split_k(experts=3, k=64, n=48):
    return ops.GroupedMatmulSplitK(), [f16(21, k), f16(21, n), i64(experts)]


@limits(
    ("n", 10240, 10304, "grouped-matmul-swiglu-quant.extents"),
    ("k", 65535, 65536, "grouped-matmul-swiglu-quant.extents"),
    ("groups", 3, 4, "grouped-matmul-swiglu-quant.group-count"),
    ("swiglu_limit", 0.0, -0.001, "grouped-matmul-swiglu-quant.limit"),
)
def grouped_swiglu(k=64, n=64, groups=2, **options):
    inputs = [i8(21, k), i8(3, k, n), f32(3, n), f32(21), i64(groups)]
    return ops.GroupedMatmulSwigluQuant(**options), inputs


# Experts.


@limits(
    ("experts", 2048, 2049, "moe-gating.experts"),
    ("experts", 8 * 256, 8 * 257, "moe-gating.experts", {"group_count": 8}),
    (
        "group_count",
        64,
        128,
        "moe-gating.experts",
        {"experts": 256},
    ),  # Each group is padded to 32 experts.
    ("group_count", 4, 3, "moe-gating.groups"),
    ("group_count", 16, 32, "moe-gating.group-size", {"group_select_mode": 1}),
    ("k_group", 4, 5, "moe-gating.kept-groups", {"group_count": 4}),
    ("k_group", 1, 0, "moe-gating.kept-groups"),
    ("k", 16, 17, "moe-gating.k", {"group_count": 4, "k_group": 2}),
    ("k", 1, 0, "moe-gating.k"),
    ("norm_type", 1, 2, "moe-gating.norm-type"),
    ("group_select_mode", 1, 2, "moe-gating.select-mode"),
)
def gating(experts=32, **options):
    return ops.MoeGatingTopK(**options), [f16(9, experts)]


@limits(
    ("k", 32, 33, "moe-gating-softmax.k"),
    ("k", 1024, 1025, "moe-gating-softmax.k", {"experts": 2048}),
)
def softmax_gating(experts=32, k=1):
    return ops.MoeGatingTopKSoftmax(k=k), [f16(9, experts)]


@limits(
    ("expert_num", 10240, 10241, "moe-routing.range"),
    ("expert_num", 5120, 5121, "moe-routing.range", {"expert_tokens_num_type": 2}),
    ("active_expert_range", (0, 8), (0, 9), "moe-routing.range"),
    ("active_expert_range", (0, 8), (-1, 8), "moe-routing.range"),
    ("active_expert_range", (3, 4), (4, 4), "moe-routing.range"),
    ("active_num", -1, -2, "moe-routing.active-num"),
    ("expert_tokens_num_type", 2, 3, "moe-routing.count-type"),
    ("row_idx_type", 1, 2, "moe-routing.index-type"),
)
def routing(expert_num=8, **options):
    params = ops.MoeInitRouting(expert_num=expert_num, expert_tokens_num_flag=True, **options)
    return params, [f16(6, 64), i32(6, 2)]


@limits(("choices", 512, 513, "moe-permute.choices"))
def permute(choices=2):
    return ops.MoeTokenPermute(), [f16(6, 64), i32(6, choices)]


@limits(
    ("world", 2, 1, "moe-distribute.world-size"),
    ("world", 8, 9, "moe-distribute.a2-world-size"),
    ("world", 16, 24, "moe-distribute.a2-world-size"),
    ("world", 256, 512, "moe-distribute.a2-world-size"),
    ("world", 768, 769, "moe-distribute.world-size", A3),
    ("tokens", 256, 257, "moe-distribute.a2-tokens"),
    ("tokens", 512, 513, "moe-distribute.a3-tokens", A3),
    ("width", 7168, 7200, "moe-distribute.a2-width"),
    ("width", 32, 48, "moe-distribute.a2-width"),
    ("width", 8192, 8193, "moe-distribute.a3-width", A3),
    ("width", 1024, 1023, "moe-distribute.a3-width", A3),
    ("choices", 16, 17, "moe-distribute.choices", {"experts": 32}),
    ("experts", 1024, 1026, "moe-distribute.experts"),
    ("experts", 8, 9, "moe-distribute.experts"),
    ("buffer", 4276224, 4276223, "moe-distribute.a2-buffer"),  # 2 * (5 * 2 * 2 * 2048 + 2 MiB)
    (
        "buffer",
        266240,
        266239,
        "moe-distribute.a3-buffer",
        A3,
    ),  # 2 * (4 * 5 * 2 * 2560 + 3 * 5 * 2048)
)
def dispatch(world=2, experts=None, tokens=5, choices=2, width=1024, buffer=2**32):
    experts = experts or (8 if world == 2 else world)
    params = ops.MoeDistributeDispatch(
        ep_world_size=world, moe_expert_num=experts, buffer_bytes=buffer
    )
    return params, [f16(world * tokens, width), i32(world * tokens, choices)]


@limits(
    ("world", 8, 16, "matmul-all-reduce.world-size"),
    ("world", 4, 3, "matmul-all-reduce.world-size"),
)
def matmul_all_reduce(world=2):
    return ops.MatmulAllReduce(world_size=world), [f16(8, 256), f16(256, 48)]


@limits(
    ("world", 2, 1, "matmul-reduce-scatter.world-size"),
    ("world", 4, 3, "matmul-reduce-scatter.world-size"),
    ("world", 8, 16, "matmul-reduce-scatter.a2-world-size"),
    ("world", 32, 64, "matmul-reduce-scatter.world-size", A3),
    ("m", 4, 5, "matmul-reduce-scatter.rows"),
    ("k", 256, 255, "matmul-reduce-scatter.depth"),
    ("k", 65534, 65535, "matmul-reduce-scatter.depth"),
)
def matmul_reduce_scatter(world=2, m=192, k=256):
    return ops.MatmulReduceScatter(world_size=world), [f16(m, k), f16(k, 48)]


# Rows.


@limits(
    ("width", 16, 24, "rms-norm.width"),
    ("epsilon", 2.1e-38, 1.9e-38, "rms-norm.epsilon"),
    ("layer_norm_eps", 2.1e-38, 1.9e-38, "rms-norm.epsilon"),
    ("epsilon", 1e-5, -1e-5, "rms-norm.negative-epsilon"),
    ("precision_mode", 1, 2, "rms-norm.precision-mode"),
)
def atb_rms_norm(width=48, **options):
    return ops.RmsNorm(layer_type="norm", **options), [f16(5, width), f16(width)]


@limits(("epsilon", 0.0, -1e-6, "add-rms-norm-bias.epsilon"), ("rows", 1, 0, "tensor.size"))
def add_rms_norm_bias(rows=5, **options):
    return ops.AddRmsNormBias(**options), [f16(rows, 64), f16(rows, 64), f16(64)]


@limits(("axis", -1, 0, "add-rms-norm-quant.axis"))
def add_rms_norm_quant(axis):
    return ops.AddRmsNormQuant(axis=axis), [f16(5, 64), f16(5, 64), f16(64), f32(64)]


@limits(("shape", (1, 64), (64,), "dynamic-quant.rank"))
def dynamic_quant(shape):
    return ops.DynamicQuant(), [f16(*shape)]


@limits(
    ("width", 2, 3, "swiglu.axis"), ("dim", -2, -3, "swiglu.axis"), ("dim", 1, 2, "swiglu.axis")
)
def swiglu(width=64, dim=-1):
    return ops.SwiGlu(dim=dim), [f16(6, width)]


@limits(
    ("width", 2, 3, "geglu.axis"),
    ("dim", -2, -3, "geglu.axis"),
    ("dim", 1, 2, "geglu.axis"),
    ("approximate", 1, 2, "geglu.approximate"),
    ("approximate", 0, -1, "geglu.approximate"),
)
def geglu(width=64, **options):
    return ops.GeGlu(**options), [f16(6, width)]


@limits(("approximate", "tanh", "sigmoid", "gelu.approximate"))
def gelu(approximate):
    return ops.Gelu(approximate=approximate), [f16(6, 64)]


@limits(
    ("width", 2 * 10496, 2 * 10496 + 64, "dequant-swiglu-quant.width"),
    ("width", 64, 96, "dequant-swiglu-quant.width"),
    ("swiglu_mode", 2, 3, "dequant-swiglu-quant.swiglu-mode"),
    ("swiglu_mode", 1, 2, "dequant-swiglu-quant.swiglu-mode", {"fork": True}),
    ("clamp_limit", 0.001, 0.0, "dequant-swiglu-quant.clamp-limit", {"swiglu_mode": 1}),
)
def dequant_swiglu(width=128, **options):
    inputs = {"x": i32(9, width), "weightScale": f32(3, width), "activationScale": f32(9)}
    return ops.DequantSwigluQuant(quant_mode=1, **options), inputs | {"groupIndex": i64(3)}


@limits(
    ("head", 4096, 4112, "rope.head-size"),
    ("head", 16, 8, "rope.head-size"),
    ("head", 32, 24, "rope.aligned-width", {"heads": 1, "kv_heads": 1}),
    ("head", 20, 18, "rope.whole-blocks", {"heads": 8, "kv_heads": 8, "rotary_coeff": 4}),
    ("heads", 4, 3, "rope.query-width"),
    ("rotary_coeff", 4, 8, "rope.rotary-coeff"),
    ("rotary_coeff", 32, 16, "rope.rotary-coeff"),
    ("cos_format", 1, 2, "rope.cos-format"),
)
def atb_rope(head=32, heads=4, kv_heads=2, rotary_coeff=2, **options):
    inputs = [f16(6, heads * head), f16(6, kv_heads * head), f16(6, head), f16(6, head), i32(1)]
    return ops.Rope(rotary_coeff=rotary_coeff, **options), inputs


@limits(
    ("head", 4096, 4112, "rotary-embedding.head-size"),
    ("head", 16, 8, "rotary-embedding.head-size"),
    ("heads", 6, 5, "rotary-embedding.head-groups"),
    ("head", 24, 20, "rotary-embedding.aligned-width"),
)
def rotary_embedding(head=32, heads=4):
    inputs = [f16(5, heads * head), f16(5, 2 * head), i64(5), f16(40, head)]
    return ops.RotaryEmbedding(head_size=head), inputs


@limits(
    ("head", 96, 112, "mrope.alignment"),
    ("rotary", 32, 48, "mrope.alignment"),
    ("rotary", 128, 160, "mrope.rotary-width"),
    ("head", 112, 120, "mrope.alignment", {"dtype": "float"}),
    ("rotary", 48, 56, "mrope.alignment", {"dtype": "float"}),
    ("sections", (8, 12, 12), (8, 12, 13), "mrope.sections"),
    ("sections", (8, 12, 12), (16, 16), "mrope.section-count"),
    ("sections", (8, 8, 8, 8), (8, 8, 8, 4, 4), "mrope.section-count"),
)
def mrope(head=128, rotary=64, sections=(), dtype="float16"):
    x, positions = described(dtype, 5, 2 * head), i64(len(sections), 5) if sections else i64(5)
    params = ops.Mrope(head_size=head, mrope_section=sections)
    return params, [x, x, positions, described(dtype, 40, rotary)]


@limits(
    ("width", 894, 896, "rotary-mul.width"),
    ("width", 2, 3, "rotary-mul.width"),
    ("lead", (1,), (1, 1), "rotary-mul.rank"),
)
def rotary_mul(width=64, lead=()):
    table = f16(*lead, 5, 1, width)
    return ops.RotaryMul(), [f16(*lead, 5, 3, width), table, table]


@limits(("width", 128, 64, "apply-rotary-pos-emb.shapes"), ("tokens", 1, 0, "tensor.size"))
def apply_rotary(width=128, tokens=3):
    return ops.ApplyRotaryPosEmb(), [f16(2, tokens, heads, width) for heads in (4, 2, 1, 1)]


@limits(("width", 64, 128, "interleave-rope.shapes"))
def interleave_rope(width):
    return ops.InterleaveRope(), [f16(2, heads, 3, width) for heads in (4, 1, 1)]


# Movement.


@limits(("concat_dim", 1, 2, "concat.axis"), ("concat_dim", -2, -3, "concat.axis"))
def concat(concat_dim):
    return ops.Concat(concat_dim=concat_dim), [f16(4, 4)] * 2


@limits(
    ("split_num", 3, 4, "split.count"),
    ("split_num", 2, 1, "split.count"),
    ("split_dim", 1, 2, "split.axis"),
    ("split_dim", -2, -3, "split.axis"),
    ("split_sizes", (1, 11), (0, 12), "split.sizes-positive"),
    ("split_sizes", (1, 11), (1, 12), "split.sizes-total"),
    ("rows", 2, 3, "split.equal-parts"),
)
def split(rows=12, **options):
    return ops.Split(**options), [f16(rows, 12)]


@limits(
    ("out_crops", (17, 48), (16, 48), "transdata.crops"),
    ("out_crops", (32, 48), (33, 48), "transdata.crops"),
    ("out_crops", (32, 33), (32, 32), "transdata.crops"),
    ("out_crops", (32, 48), (32, 49), "transdata.crops"),
)
def from_nz(out_crops):
    params = ops.Transdata(transdata_type="fractal_nz_to_nd", out_crops=out_crops)
    return params, [f16(2, 3, 32, 16, **NZ)]


@limits(
    ("shape", (2, 5, 7), (2, 2, 5, 7), "transdata.input-rank"),
    ("shape", (5, 7), (7,), "transdata.input-rank"),
)
def to_nz(shape):
    return ops.Transdata(transdata_type="nd_to_fractal_nz"), [f16(*shape)]


test_limit = limits.as_test()
