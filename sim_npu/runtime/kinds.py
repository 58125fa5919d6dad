"""Which of the timing model's kinds of work a launch is."""

import math

from sim_npu.gate import Call

_KINDS = {
    "matmul": "Linear QuantMatmul WeightQuantBatchMatmul TransposeBatchMatMul BatchMatmulTranspose "
    "MatmulAddFp32 MlaPreprocess MlaPreprocessFork MlaPrologV2 MlaPrologV3",
    "grouped_matmul": "GroupedMatmul GroupedMatmulSwigluQuant",
    "attention_prefill": "RingMLA SelfAttention FlashAttentionScore",
    "sparse_attention": "SparseFlashAttention KvQuantSparseFlashAttention",
    "indexer": "LightningIndexer QuantLightningIndexer",
    "either attention": "MultiLatentAttention PagedAttention FusedInferAttentionScore",
}
_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_DECODE_INTENSITY = 128
"""FLOPs for each byte. Paged attention above it has so many queries that it runs as a prefill."""


def kind_of(name: str, call: Call, intensity: float, int8: bool) -> tuple[str, int]:
    """The `kind` and `parts` of its `Demand`."""
    if (kind := _BY_NAME.get(name)) is None:
        return "", 0
    first = call[call.signature.inputs[0].name].shape
    if kind == "matmul":
        return kind, math.prod(first[:-1]) if int8 else first[-1]
    table = next((slot for slot in ("blockTable", "blockTables") if slot in call.tensors), None)
    batch = call[table].shape[0] if table and table in call else 0
    if kind == "either attention":
        if batch and first[-1] >= 512 and len(first) > 2 and "valueCache" not in call.tensors:
            latent = name != "FusedInferAttentionScore" or "queryRope" in call
            kind = "mla_decode" if latent else "attention_decode"
        else:
            decodes = batch and intensity < _DECODE_INTENSITY
            kind = "attention_decode" if decodes else "attention_prefill"
    return kind, 0 if kind == "grouped_matmul" else max(batch, 1)
