"""The compiled library of SGLang's kernel package, which adds calls to `torch.ops.npu`."""

import functools
import os
from typing import Any

import torch

from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.torch_backend import absent
from sim_npu.torch_backend.calls import overloads

LIBRARY = "libsgl_kernel_npu.so"
REFUSED = {
    "constrained decoding": ("apply_token_bitmask",),
    "speculative decoding": ("build_tree_kernel_efficient", "cache_loc_update"),
    "LoRA": ("sgemmv_expand", "sgemmv_shrink"),
    "the quantised MLA prologue": ("mla_preprocess",),
    "linear attention": (
        *("causal_conv1d", "chunk_gated_delta_rule", "chunk_kda_fwd", "mega_chunk_gdn"),
        *("recurrent_gated_delta_rule", "triangular_inverse"),
    ),
    "sparse attention": (
        *("compressor", "kv_compress_epilog", "minimax_indexer", "npu_sparse_attention_score"),
        *("sgl_sparse_flash_attention", "sparse_attn_sharedkv"),
        "sparse_attn_sharedkv_metadata_host",
    ),
    "quantised experts": ("swiglu_group_quant",),
    "a cache in host memory": (
        *("transfer_kv_dim_exchange", "transfer_state_all_layer_direct_lf_pf"),
        "transfer_state_per_layer_direct_pf_lf",
    ),
}
"""The calls that SGLang and the package make, by what they serve."""

_WHOSE = f"It is a call of sgl_kernel_npu's compiled library, {LIBRARY}"


def batch_matmul_transpose(*args: Any, **kwargs: Any) -> None:
    """vLLM-Ascend's extension has this call too, but only there is its limit known."""
    try:
        overloads.calls_in("_C_ascend")["batch_matmul_transpose"](*args, **kwargs)
    except LaunchError as refusal:
        if not refusal.rule.endswith(".tokens"):
            raise
        raise UnsupportedError(
            f"torch.ops.npu.batch_matmul_transpose is not modelled for so many tokens. {_WHOSE}. "
            f"Lower SGLang's chunked_prefill_size. {refusal.message}"
        ) from None


def _load() -> None:
    torch.ops.npu.batch_matmul_transpose = batch_matmul_transpose
    for use, names in REFUSED.items():
        for name in names:
            refuse = absent.function(f"torch.ops.npu.{name}", f"{_WHOSE}, and serves {use}.")
            setattr(torch.ops.npu, name, refuse)


def install() -> None:
    """Takes the place of the library, even of one that was built: that needs the hardware."""
    load_library = torch.ops.load_library

    @functools.wraps(load_library)
    def load(path: Any) -> None:
        if os.path.basename(os.fsdecode(path)) != LIBRARY:
            return load_library(path)
        _load()
        torch.ops.loaded_libraries.add(os.path.realpath(path))

    torch.ops.load_library = load
