"""The limits of the convolutions and of the delta rule's operators."""

from sim_npu import ops
from tests.ops.limits import Limits, described, f32, host, i32

limits = Limits()
BF16, F16, F32 = "bf16", "float16", "float"


@limits(
    ("width", 16, 24, "causal-conv1d.alignment"),
    ("head_num", 4, 8, "causal-conv1d.head-width"),
    ("head_num", 0, -1, "causal-conv1d.heads"),
    ("taps", 2, 1, "causal-conv1d.taps"),
    ("taps", 4, 5, "causal-conv1d.taps", {"kept": 4}),
    ("kept", 3, 2, "causal-conv1d.history"),
    ("dtype", F16, F32, "causal-conv1d.dtype"),
    ("pool", BF16, F32, "causal-conv1d.dtype"),
    ("slots", 2, 3, "causal-conv1d.requests"),
    ("activation", "swish", "relu", "causal-conv1d.activation"),
)
def convolution(width=64, taps=4, kept=3, dtype=BF16, pool=None, slots=2, **params):
    x, weight = described(dtype, 9, width), described(dtype, taps, width)
    states = described(pool or dtype, 5, kept, width)
    return ops.CausalConv1dFn(**params), [x, weight, None, states, i32(3), i32(slots)]


@limits(("taps", 4, 3, "causal-conv1d.draft-taps"), ("counts", 2, 1, "causal-conv1d.requests"))
def update(taps=4, counts=2):
    return ops.CausalConv1dUpdate(), [*convolution(taps=taps)[1], i32(counts)]


def tokens(dtype=BF16, depth=128, width=128, key_heads=2, heads=4, g=F32, beta=BF16, rows=(70,)):
    keys = described(dtype, *rows, key_heads, depth)
    gates = {"g": g and described(g, *rows, heads), "beta": described(beta, *rows, heads)}
    return {"query": keys, "key": keys, "value": described(dtype, *rows, heads, width)} | gates


@limits(
    ("depth", 128, 64, "chunk-delta-rule.head-size"),
    ("width", 256, 64, "chunk-delta-rule.head-size"),
    ("heads", 2, 3, "chunk-delta-rule.heads"),
    ("chunk_size", 128, 32, "chunk-delta-rule.chunk-size"),
    ("g", BF16, F16, "chunk-delta-rule.dtype"),
    ("layout", "TND", "BNSD", "chunk-delta-rule.shapes"),
    ("layout", "TND", "SBND", "chunk-delta-rule.layout"),
    ("gate", False, True, "chunk-delta-rule.raw-gate"),
    ("a_log", None, f32(4), "chunk-delta-rule.gate-weights"),
    ("batch", 1, 2, "chunk-delta-rule.batch"),
    ("offsets", (0, 3, 70), (0, 3, 69), "chunk-delta-rule.offsets"),
    ("offsets", (0, 70), (1, 70), "chunk-delta-rule.offsets"),
    ("offsets", (0, 3, 3, 70), (0, 4, 3, 70), "chunk-delta-rule.offsets"),
    ("chunks", (0, 0, 1, 0, 1, 1), (0, 0, 1, 0), "chunk-delta-rule.chunk-indices"),
)
def chunked(
    chunk_size=64,
    layout="BSND",
    gate=False,
    a_log=None,
    batch=1,
    offsets=(0, 3, 70),
    chunks=(),
    **sizes,
):
    params = ops.ChunkGatedDeltaRuleFwd(
        chunk_size=chunk_size, layout=layout, use_gate_in_kernel=gate
    )
    lists = {"cuSeqlens": host(*offsets), "chunkIndices": chunks and host(*chunks)}
    return params, tokens(rows=(batch, 70), **sizes) | lists | {"aLog": a_log}


NORMALISED, SAFE = {"use_qk_l2norm_in_kernel": True}, {"safe_gate": True}


@limits(
    ("depth", 64, 256, "chunk-kda.head-size"),
    ("width", 128, 64, "chunk-kda.head-size"),
    ("depth", 128, 64, "chunk-kda.fused", NORMALISED),
    ("chunk_size", 64, 128, "chunk-kda.fused", {"use_beta_sigmoid_in_kernel": True}),
    ("dtype", BF16, F16, "chunk-kda.dtype", NORMALISED),
    ("state", F32, BF16, "chunk-kda.dtype", {"dtype": F16}),
    ("lower_bound", -5, -5.5, "chunk-kda.lower-bound", SAFE),
    ("lower_bound", -0.1, 0, "chunk-kda.lower-bound", SAFE),
    ("use_gate_in_kernel", False, True, "chunk-kda.gate"),
)
def chunked_kimi(dtype=BF16, depth=128, width=None, state=F32, **params):
    width = width or depth
    others = {"g": f32(70, 4, depth), "state": described(state, 1, 4, depth, width)}
    return ops.ChunkKdaFwd(layout="TND", **params), tokens(dtype, depth, width) | others


def pooled(state=BF16, depth=128, width=128, heads=4, slots=(70,), index="int32", **sizes):
    return tokens(depth=depth, width=width, heads=heads, **sizes) | {
        "state": described(state, 9, heads, width, depth),
        "actualSeqLengths": described(index, 3),
        "ssmStateIndices": described(index, *slots),
    }


KERNEL = "recurrent-delta-rule.kernel"


@limits(
    ("dtype", BF16, F16, "recurrent-delta-rule.dtype"),
    ("state", F32, F16, "recurrent-delta-rule.dtype"),
    ("index", "int32", "int64", "recurrent-delta-rule.dtype"),
    ("slots", (70,), (2,), "recurrent-delta-rule.shapes"),
    ("slots", (2, 3), (3, 3), "recurrent-delta-rule.shapes"),
    ("depth", 512, 528, KERNEL),
    ("heads", 256, 258, KERNEL),
    ("heads", 32, 34, KERNEL, NORMALISED),
    ("width", 128, 256, KERNEL, {"slots": (2, 3)}),
    ("beta", BF16, F32, KERNEL, {"depth": 64}),
    ("g", F32, BF16, KERNEL, {"depth": 64}),
    ("gk", True, False, KERNEL, {"depth": 64, "g": None}),
    ("gk", False, True, KERNEL, NORMALISED),
)
def recurrent(gk=False, use_qk_l2norm_in_kernel=False, **sizes):
    params = ops.RecurrentGatedDeltaRule(use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    return params, pooled(**sizes) | {"gk": gk and f32(70, 4, sizes.get("depth", 128))}


@limits(
    ("width", 256, 64, "recurrent-kda.head-size"),
    ("heads", 256, 258, "recurrent-kda.head-count"),
    ("dtype", BF16, F16, "recurrent-kda.dtype", {"index": "int64", "beta": F16}),
    ("layout", "TND", "NTD", "recurrent-kda.layout"),
)
def recurrent_kimi(layout="TND", heads=4, **sizes):
    params = ops.RecurrentKda(layout=layout, state_v_first=True)
    return params, pooled(heads=heads, **sizes) | {"g": f32(70, heads, 128)}


@limits(
    ("heads", 64, 66, "acl-chunk-delta-rule.head-count"),
    ("depth", 128, 144, "acl-chunk-delta-rule.head-size"),
    ("state", BF16, F32, "acl-chunk-delta-rule.dtype"),
)
def acl_chunked(**sizes):
    return ops.AclChunkGatedDeltaRule(), pooled(**sizes) | {"actualSeqLengths": i32(9)}


@limits(
    ("heads", 256, 258, "acl-recurrent-delta-rule.head-count"),
    ("width", 512, 528, "acl-recurrent-delta-rule.head-size"),
    ("state", BF16, F32, "acl-recurrent-delta-rule.dtype", {"g": None}),
    ("slots", (70,), (3, 3), "acl-recurrent-delta-rule.shapes"),
)
def acl_recurrent(**sizes):
    return ops.AclRecurrentGatedDeltaRule(), pooled(**sizes)


test_limit = limits.as_test()
