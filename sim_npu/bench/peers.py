"""What a user would otherwise run: PyTorch, in float32 and, where the CPU has it, in bfloat16."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from sim_npu.kernels.core.products import has_bfloat16
from sim_npu.ops.define.protocol import Arrays


def have_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def have_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def to_torch(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def dtypes(dtype: str) -> list[str]:
    """What PyTorch may compute in for such inputs. Emulated bfloat16 is a hundred times slower."""
    return ["float32", "bfloat16"] if dtype == "bfloat16" and has_bfloat16() else ["float32"]


def torch_decode(
    inputs: Arrays, scale: float, dtype: str, *, tuned: bool = False
) -> Callable[[], np.ndarray]:
    """A loop on our inputs. For each sequence: gather its pages, then two products and a softmax.

    At its best, `tuned`, it is handed one fused cache and gathers into buffers that it keeps.
    """
    import torch

    table, latent = to_torch(inputs["blockTables"]).long(), inputs["query"].shape[-1]
    query, caches = (
        [to_torch(inputs[x]), to_torch(inputs[f"{x}Rope"])] for x in ("query", "kvCache")
    )
    queries, fused = torch.cat(query, -1).to(getattr(torch, dtype)), torch.cat(caches, -1)
    gathered = fused.new_empty(table.shape[1], *fused.shape[1:])
    wide = gathered.to(queries.dtype)  # In bfloat16 the same tensor, which is then not copied.

    def gather(pages: Any) -> Any:
        if not tuned:
            return torch.cat([cache[pages] for cache in caches], -1).to(queries.dtype)
        torch.index_select(fused, 0, pages, out=gathered[: len(pages)])
        return wide[: len(pages)].copy_(gathered[: len(pages)])

    @torch.inference_mode()
    def run() -> np.ndarray:
        out = torch.empty(*queries.shape[:2], latent)
        for b, length in enumerate(inputs["contextLens"].tolist()):
            keys = gather(table[b, : -(-length // fused.shape[1])]).flatten(0, 2)[:length]
            out[b] = torch.softmax((scale * queries[b]) @ keys.T, -1) @ keys[:, :latent]
        return out.numpy()

    return run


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
