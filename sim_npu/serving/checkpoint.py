"""One attention layer's weights, read from a Hugging Face checkpoint."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from sim_npu.files.model_config import ModelConfig
from sim_npu.files.text import read_json
from sim_npu.serving.layer import INDEX_WIDTH, DeepseekAttention
from sim_npu.serving.weights import read_attention, read_weight
from sim_npu.tensor import DType

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MOST_INDEX_BYTES = 256 << 20
"""DeepSeek-V3's index has 9 MB."""
_FLOATS = ("F16", "BF16", "F32", "F64")


def load_layer_weights(
    path: str | Path,
    config: ModelConfig,
    layer: int = 0,
    *,
    dtype: Any = "bfloat16",
    prefix: str = "model.layers.{layer}.self_attn.",
    sparse: bool | None = None,
) -> dict[str, np.ndarray]:
    """The weight inputs of `DeepseekAttention.from_config(config, dtype, sparse)`, by name.

    `path` is a `.safetensors` file or a model's folder. Only this layer's tensors are read, so
    shards that hold none of them may be absent. Interleaved rotary rows are permuted into halves,
    for queries and keys alike, which leaves their products as they were.
    """
    p = DeepseekAttention.from_config(config, dtype, sparse)
    checkpoint, prefix = _Checkpoint(Path(path)), prefix.replace("{layer}", str(layer))

    def read(module: str, *shape: int) -> np.ndarray:
        return checkpoint.read(prefix + module, shape)

    weights = read_attention(config, read)
    if p.index_topk:  # Its scores are only ranked, so their constant factors are left out.
        down = {"wk": INDEX_WIDTH, "weights_proj": p.index_heads}.items()
        norm = partial(checkpoint.read, f"{prefix}indexer.k_norm", (INDEX_WIDTH,))
        weights |= {
            "indexQueryUp": read("indexer.wq_b", p.index_heads * INDEX_WIDTH, p.q_lora_rank),
            "indexDown": np.vstack([read(f"indexer.{x}", n, p.hidden_size) for x, n in down]),
            "indexGain": norm("weight"),
            "indexBias": norm("bias"),
        }
    return {name: _narrow(name, array, DType.of(dtype).numpy) for name, array in weights.items()}


def _narrow(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, order="C")
    if not np.isfinite(narrow).all():
        raise ValueError(f"Expected {name} to fit {dtype}, got {abs(array).max():g}. Use bfloat16.")
    return narrow


class _Checkpoint:
    """Knows which file holds each tensor, and opens a file only to read from it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if (path / _INDEX).is_file():
            self._files = _read_index(path / _INDEX)
            return
        single = path / _SINGLE if path.is_dir() else path
        with _opened(single) as file:
            self._files = dict.fromkeys(file.keys(), single)

    def read(self, module: str, shape: tuple[int, ...], part: str | None = None) -> np.ndarray:
        """Without a `part`, the weight of a module that must have no bias."""
        name = f"{module}.{part or 'weight'}"
        if name not in self._files:
            raise ValueError(
                f"{self._path} lacks {name!r}. Check the layer's number, the prefix, and that the "
                "config is this checkpoint's."
            )
        if not part and f"{module}.bias" in self._files:
            raise ValueError(f"{self._path}: expected a layer without biases, got '{module}.bias'.")
        with _opened(self._files[name]) as file:
            stored = file.get_slice(name).get_dtype()
            if f"{name}_scale_inv" in self._files:
                stored += " quantised in blocks, as in an FP8 checkpoint"
            if stored not in _FLOATS:
                raise ValueError(
                    f"{self._path}: expected {name} in 16 to 64-bit floats, got {stored}. "
                    "Dequantise the checkpoint to bfloat16 first."
                )
            return read_weight({f"{module}.weight": file.get_tensor(name)}, module, shape)


def _read_index(path: Path) -> dict[str, Path]:
    index = read_json(path, limit=_MOST_INDEX_BYTES)
    shards = index.get("weight_map") if isinstance(index, Mapping) else None
    if not isinstance(shards, Mapping):
        raise ValueError(f"{path}: expected a weight_map from tensor names to file names.")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{path}: expected a file in its folder, got {reprlib.repr(shard)}.")
    return {name: path.parent / shard for name, shard in shards.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FileNotFoundError(f"Expected a .safetensors file at {path}, found none. Download it.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: cannot read it ({error}). Download it again.") from None
