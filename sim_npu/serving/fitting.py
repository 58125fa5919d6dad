"""Would it launch? A model's decode step put to the gate as descriptors, with no data."""

from dataclasses import dataclass

import numpy as np

from sim_npu._units import format_bytes
from sim_npu.device import Device
from sim_npu.device.refusals import CAPACITY
from sim_npu.errors import LaunchError, Refusal
from sim_npu.files.model_config import ModelConfig
from sim_npu.ops import MultiLatentAttention, Operator
from sim_npu.ops.attention.mla.params import BLOCK_SIZE, Mode
from sim_npu.ops.attention.sparse.operators import SparseFlashAttention
from sim_npu.runtime import Launcher
from sim_npu.tensor import DType, Format, TensorDesc, nz_shape

HEAD_SPLIT = Refusal(
    "model.head-split",
    "heads that divide evenly among the devices, in `fit`",
    "Choose a tensor-parallel size that divides the head count.",
    phase="create",
)


@dataclass(frozen=True)
class Fit:
    """One combination. `rule` and `reason` say what refuses it, and are `None` if nothing does."""

    tensor_parallel: int
    batch: int
    context_len: int
    heads: int | None
    cache_bytes: int
    """On each device, for all layers. Heads are split, but every device holds the whole cache."""
    rule: str | None = None
    reason: str | None = None

    @property
    def accepted(self) -> bool:
        return self.rule is None


def fit(
    config: ModelConfig,
    device: Device,
    *,
    tensor_parallel: int = 1,
    batch: int,
    context_len: int,
    dtype: str = "bfloat16",
    cache_mode: str = "krope_ctkv",
    block_size: int = BLOCK_SIZE,
    reserved_bytes: int = 0,
) -> Fit:
    """Whether `device` takes this decode step, and has room for its cache.

    `reserved_bytes` is what else each device holds, such as weights. A config without
    `num_hidden_layers` counts as one layer. A model with an indexer has a third cache, and is put
    to sparse attention's rules.
    """
    heads, spare = divmod(config.num_attention_heads, tensor_parallel)
    params = MultiLatentAttention(
        head_num=heads, kv_head_num=1, qk_scale=config.softmax_scale, cache_mode=cache_mode
    )
    mode, half, pages = Mode.of(params), DType.of(dtype), -(-context_len // block_size)
    parts = (
        (DType.INT8 if mode.int8 else half, config.kv_lora_rank),
        (half, config.qk_rope_head_dim),
    )
    token_bytes = sum(kind.atb_size * width for kind, width in parts)
    token_bytes += half.atb_size * (config.index_head_dim or 0)
    cache_bytes = (config.num_hidden_layers or 1) * batch * pages * block_size * token_bytes

    def verdict(rule: str | None = None, reason: str | None = None) -> Fit:
        split = None if spare else heads
        return Fit(tensor_parallel, batch, context_len, split, cache_bytes, rule, reason)

    def cache(kind: DType, width: int) -> TensorDesc:
        if mode.nz:
            shape = nz_shape((batch * pages, block_size, width), kind)
            return TensorDesc(kind, shape, Format.FRACTAL_NZ)
        return TensorDesc(kind, (batch * pages, block_size, 1, width))

    if spare:
        reason = f"{config.num_attention_heads} heads do not divide among {tensor_parallel} devices"
        return verdict(HEAD_SPLIT.name, f"{reason}.")
    descs = [
        *(TensorDesc(kind, (batch, heads, width)) for kind, width in parts),
        *(cache(*part) for part in parts),
        *(TensorDesc(np.int32, shape) for shape in ((batch, pages), (batch,))),
        *[TensorDesc(np.float32, (heads,))] * (2 * mode.int8),
    ]
    attention: Operator = params
    if config.index_topk and not mode.nz:
        attention = SparseFlashAttention(layout_query="TND", layout_key="PA_BSND")
        query, rope, latents, keys, table, lengths = descs
        chosen = TensorDesc(np.int32, (batch, 1, config.index_topk))
        descs = [query, latents, latents, chosen, rope, keys, table, lengths, lengths]
    try:
        Launcher(attention, device).infer_shape(descs)
    except LaunchError as error:
        return verdict(error.rule, error.message)
    if cache_bytes > (room := max(device.chip.memory_bytes - reserved_bytes, 0)):
        reason = f"The cache needs {format_bytes(cache_bytes)}, and {format_bytes(room)} is free."
        return verdict(CAPACITY.name, reason)
    return verdict()
