"""What a user would otherwise run: PyTorch in float32, which is its fast type on a CPU."""

import importlib.util
from collections.abc import Callable

import numpy as np

from sim_npu.ops.base import Arrays


def have_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def torch_decode(inputs: Arrays, scale: float) -> Callable[[], np.ndarray]:
    """For each sequence: gather its pages, two matrix products and a softmax.

    The peer is handed one fused float32 cache, so it pays for no conversion or concatenation.
    """
    import torch

    def fused(*slots: str) -> "torch.Tensor":
        return torch.from_numpy(np.concatenate([inputs[s].astype(np.float32) for s in slots], -1))

    query, cache = fused("query", "queryRope"), fused("kvCache", "kvCacheRope")
    table = torch.from_numpy(inputs["blockTables"].astype(np.int64))
    lengths, latent = inputs["contextLens"].tolist(), inputs["query"].shape[-1]

    @torch.inference_mode()
    def run() -> np.ndarray:
        out = torch.empty(*query.shape[:2], latent)
        for b, length in enumerate(lengths):
            pages = cache.index_select(0, table[b, : -(-length // cache.shape[1])])
            keys = pages.view(-1, cache.shape[-1])[:length]
            out[b] = torch.softmax((scale * query[b]) @ keys.T, -1) @ keys[:, :latent]
        return out.numpy()

    return run


def torch_prefill(inputs: Arrays, heads: int, scale: float) -> Callable[[], np.ndarray]:
    """Fused causal attention over one sequence. Its fast path needs values as wide as keys."""
    import torch

    def by_head(*slots: str) -> "torch.Tensor":
        parts = [
            inputs[s].astype(np.float32).reshape(len(inputs["query"]), heads, -1) for s in slots
        ]
        return torch.from_numpy(np.concatenate(parts, -1)).transpose(0, 1).contiguous()[None]

    query, key, value = by_head("query", "queryRope"), by_head("key", "keyRope"), by_head("value")
    width = value.shape[-1]
    value = torch.nn.functional.pad(value, (0, key.shape[-1] - width))

    @torch.inference_mode()
    def run() -> np.ndarray:
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(query, key, value, is_causal=True, scale=scale)
        return out[0, ..., :width].transpose(0, 1).numpy()

    return run
