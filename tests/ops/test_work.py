"""What traces say of each operator, against figures that are worked out here from its tensors."""

import json

import pytest

from sim_npu import ops, testing

MODES = {
    f"{kind.__name__}-{mode}": kind(**options)
    for kind in ops.operators()
    if kind.__module__.startswith("sim_npu.") and kind.__name__ != "DeepseekAttention"
    for mode, options in kind.modes.items()
}
"""A graph's work is that of its nodes."""

CURVES = {
    "matmul": "Linear QuantMatmul WeightQuantBatchMatmul TransposeBatchMatMul BatchMatmulTranspose "
    "MatmulAddFp32 MlaPreprocess MlaPreprocessFork MlaPrologV2 MlaPrologV3 MlaProlog "
    "Compressor KeyPool",
    "grouped_matmul": "GroupedMatmul GroupedMatmulSwigluQuant GroupedMatmulW4A8 "
    "GroupedMatmulSwigluQuantV2 BgmvShrink BgmvExpand SgmvShrink SgmvExpand DispatchFfnCombine "
    "MegaMoe GroupedMatmulSplitK",
    "mla_decode": "MultiLatentAttention PagedAttention-mla FusedInferAttentionScore-decode "
    "FusedInferAttentionScore-spec",
    "attention_decode": "PagedAttention-gqa FusedInferAttentionScore-gqa",
    "attention_prefill": "RingMLA SelfAttention FlashAttentionScore MultiLatentAttention-prefill "
    "FusedInferAttentionScore-prefill",
    "sparse_attention": "SparseFlashAttention KvQuantSparseFlashAttention "
    "KvQuantSparseFlashAttentionVllm SparseAttnSharedkv GenericBlockSparseAttention",
    "indexer": "LightningIndexer QuantLightningIndexer QuantLightningIndexerV2 PoolKeyIndexer",
}
"""By operator, or by the start of a mode's name. The rest have no curve."""
MOVES = (
    *("PagedCacheLoad", "ReshapeAndCache", "GatherPaKvCache", "ScatterPaKvCache", "Transdata"),
    *(
        "ScatterNdUpdate",
        "ScatterNdUpdateSk",
        "ConcatD",
        "Concat",
        "Split",
        "Transpose",
        "TransQuantParam",
    ),
    *("MoeInitRouting", "MoeTokenPermute", "MoeDistributeDispatch"),
    *("CompressorMetadata", "CompressorMetadataOut", "QuantLightningIndexerV2Metadata"),
)
"""These may do next to no arithmetic."""
KEYS = 32


def curve_of(name):
    matches = [
        (len(start), curve)
        for curve, starts in CURVES.items()
        for start in starts.split()
        if f"{name}-".startswith(f"{start}-")
    ]
    return max(matches, default=(0, None))[1]


@pytest.fixture
def seconds(tmp_path, monkeypatch):
    """Curves on which each kind of work takes its own whole number of seconds."""
    seconds = {kind: at + 1 for at, kind in enumerate(CURVES)}
    free = {"per_part": 0, "flops_per_second": 1e18, "bytes_per_second": 1e18, "p": 1}
    curves = [
        {"kind": kind, "op": "", "chip": "Ascend910B2", "int8": int8, "fixed": fixed, **free}
        for kind, fixed in seconds.items()
        for int8 in (False, True)
    ]
    (path := tmp_path / "curves.json").write_text(json.dumps({"version": 1, "curves": curves}))
    monkeypatch.setenv("SIM_NPU_TIMING", str(path))
    return seconds


def sizes_of(name):
    """For attention, sequences that all have `KEYS` keys."""
    if name.startswith("FlashAttentionScore"):
        return {"batch": 1, "rows": KEYS, "keys": KEYS}
    if curve_of(name) in ("sparse_attention", "indexer"):
        return {"lengths": [KEYS] * 2, "block_size": KEYS} | (
            {"top_k": KEYS} if "Sparse" in name else {}
        )
    if name == "SelfAttention-prefix":
        return {"lengths": [KEYS // 2] * 2, "cached": KEYS // 2}
    attends = curve_of(name) not in (None, "matmul", "grouped_matmul")
    return {"lengths": [KEYS] * 2} if attends else {}


def arithmetic(name, params, inputs, outputs):
    """The least and the most that a launch can take. A product counts two for each term."""
    size = {slot: x.size for slot, x in inputs.items()}
    first, result = next(iter(inputs.values())), outputs[0]
    if params.name.startswith(("MlaPreprocess", "MlaProlog")):
        weights = ("wdqkv", "wuq", "wuk", "weightDq", "weightUqQr", "weightUk", "weightDkvKr")
        exact = 2 * len(first) * sum(size.get(slot, 0) for slot in weights)
        return exact, exact
    if "gmv" in name:
        exact = 2 * len(first) * inputs["weight"][0].size
        return exact, exact
    if params.name in ("DispatchFfnCombine", "MegaMoe"):  # The sample's experts are 32 wide.
        exact = 6 * size["probs"] * first.shape[1] * 32
        return exact, exact
    if params.name in ("Compressor", "KeyPool"):
        exact = 2 * len(first) * (size["wkv"] + size["wgate"])
        return exact, exact
    if params.name == "GroupedMatmulSplitK":  # Each row goes into one group's matrix.
        return (2 * len(first) * result[0].size,) * 2
    if "matmul" in params.name.lower() or params.name == "Linear":
        inner = len(first) if params.name == "MatmulAddFp32" else first.shape[-1]
        exact = 2 * inner * result.size * (2 if "Swiglu" in name else 1)
        return exact, exact
    if params.name.endswith(("DeltaRule", "DeltaRuleFwd", "Kda", "KdaFwd")):
        state = result.size * first.shape[-1]  # A token reads its state twice and writes it once.
        return 6 * state, 8 * state
    if params.name == "SparseAttnSharedkv":
        exact = 4 * first.size * (KEYS + (KEYS // params.cmp_ratio if params.cmp_ratio else 0))
        return exact, exact
    if params.name in ("SparseAttnSharedkvMetadata", "GenericBlockSparseAttentionMetadata"):
        return 0, 0
    if curve_of(name) == "indexer":
        return 2 * first.size * KEYS, 2.1 * first.size * KEYS
    if curve_of(name):  # A causal mask may save half.
        unmasked = 2 * KEYS * (first.size + size.get("queryRope", 0) + result.size)
        return unmasked / 2, unmasked
    return None


@pytest.mark.parametrize("name", MODES)
def test_the_kind_and_amount_of_work(name, device, seconds):
    params = MODES[name]
    inputs = testing.make_inputs(params, **sizes_of(name))
    with device.trace() as trace:
        outputs = testing.launch(params, inputs, device)
    (totals,) = trace.summary().operators.values()
    assert round(totals.estimated_seconds) == seconds.get(curve_of(name), 0)

    tensors = [*inputs.values(), *outputs]
    if bounds := arithmetic(name, params, inputs, outputs):
        assert bounds[0] <= totals.flops <= bounds[1]
    else:
        slots = zip(params.signature().outputs, outputs, strict=True)
        fresh = [x for slot, x in slots if not slot.in_place]
        caches = {slot.in_place for slot in params.signature().outputs if "Cache" in slot.name}
        largest = max(x.size for x in (*fresh, *(x for n, x in inputs.items() if n not in caches)))
        assert totals.flops <= 12 * largest, "Vector work is a few steps for each element."
        assert totals.flops >= largest / 4 or params.name in MOVES
    least = min(tensors[0].nbytes, outputs[0].nbytes) / 4  # Both may be a cache.
    assert least <= totals.bytes <= 1.25 * sum(x.nbytes for x in tensors)
