"""What a user would otherwise run: PyTorch, in float32 and, where the CPU has it, in bfloat16."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from sim_npu.kernels.core.products import has_bfloat16
from sim_npu.ops.define.protocol import Arrays


def have_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def to_torch(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def dtypes(dtype: str) -> list[str]:
    """What PyTorch may compute in for such inputs. Emulated bfloat16 is a hundred times slower."""
    return ["float32", "bfloat16"] if dtype == "bfloat16" and has_bfloat16() else ["float32"]


def torch_decode(inputs: Arrays, scale: float, dtype: str) -> Callable[[], np.ndarray]:
    """The plain loop on our inputs. For each sequence: gather its pages, then two matrix products
    and a softmax."""
    import torch

    query, table, lengths, half = _decode_inputs(inputs, dtype)
    kv, kv_rope = (_fused(inputs, slot).to(half) for slot in ("kvCache", "kvCacheRope"))

    @torch.inference_mode()
    def run() -> np.ndarray:
        out = torch.empty(*query.shape[:2], kv.shape[-1])
        for b, length in enumerate(lengths):
            pages = table[b, : -(-length // kv.shape[1])]
            keys = torch.cat([kv[pages], kv_rope[pages]], -1).flatten(0, 2)[:length].to(query.dtype)
            out[b] = torch.softmax((scale * query[b]) @ keys.T, -1) @ keys[:, : kv.shape[-1]]
        return out.numpy()

    return run


def tuned_torch_decode(inputs: Arrays, scale: float, dtype: str) -> Callable[[], np.ndarray]:
    """The same loop at its best: it is handed one fused cache, and gathers into kept buffers."""
    import torch

    query, table, lengths, half = _decode_inputs(inputs, dtype)
    cache, latent = _fused(inputs, "kvCache", "kvCacheRope").to(half), inputs["query"].shape[-1]
    gathered = cache.new_empty(table.shape[1], *cache.shape[1:])
    wide = gathered.to(query.dtype)  # In bfloat16 the same tensor, which is then not copied.

    @torch.inference_mode()
    def run() -> np.ndarray:
        out = torch.empty(*query.shape[:2], latent)
        for b, length in enumerate(lengths):
            pages = -(-length // cache.shape[1])
            torch.index_select(cache, 0, table[b, :pages], out=gathered[:pages])
            keys = wide[:pages].copy_(gathered[:pages]).flatten(0, 2)[:length]
            out[b] = torch.softmax((scale * query[b]) @ keys.T, -1) @ keys[:, :latent]
        return out.numpy()

    return run


def _fused(inputs: Arrays, *slots: str) -> Any:
    import torch

    return torch.from_numpy(np.concatenate([inputs[s].astype(np.float32) for s in slots], -1))


def _decode_inputs(inputs: Arrays, dtype: str) -> tuple[Any, Any, list[int], Any]:
    """The query in `dtype`, the block table, the lengths and the cache's torch dtype."""
    import torch

    table = torch.from_numpy(inputs["blockTables"].astype(np.int64))
    half = getattr(torch, inputs["kvCache"].dtype.name)
    query = _fused(inputs, "query", "queryRope").to(getattr(torch, dtype))
    return query, table, inputs["contextLens"].tolist(), half


def torch_prefill(inputs: Arrays, heads: int, scale: float, dtype: str) -> Callable[[], np.ndarray]:
    """Fused causal attention over one sequence. Its fast path needs values as wide as keys."""
    import torch

    def by_head(*slots: str) -> "torch.Tensor":
        parts = [
            inputs[s].astype(np.float32).reshape(len(inputs["query"]), heads, -1) for s in slots
        ]
        whole = torch.from_numpy(np.concatenate(parts, -1)).to(getattr(torch, dtype))
        return whole.transpose(0, 1).contiguous()[None]

    query, key, value = by_head("query", "queryRope"), by_head("key", "keyRope"), by_head("value")
    width = value.shape[-1]
    value = torch.nn.functional.pad(value, (0, key.shape[-1] - width))

    @torch.inference_mode()
    def run() -> np.ndarray:
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(query, key, value, is_causal=True, scale=scale)
        return out[0, ..., :width].transpose(0, 1).float().numpy()

    return run
