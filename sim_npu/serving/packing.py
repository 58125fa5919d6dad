"""An attention layer as the constant inputs of MlaPreprocess: laid out, and perhaps quantised."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sim_npu.device import Device
from sim_npu.ops.attention.mla.params import BLOCK_SIZE
from sim_npu.ops.cache.preprocess import MlaPreprocess
from sim_npu.ops.cache.preprocess.params import CacheMode
from sim_npu.ops.widths import FIXED_EPSILON, FIXED_HIDDEN, LATENT, QUERY_RANK, ROPE
from sim_npu.serving.weights import AttentionLayer
from sim_npu.tensor import DType, Tensor, TensorDesc, nz_shape, to_nz

Arrays = dict[str, np.ndarray]

_NZ_SLOTS = ("wdqkv", "wuq")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PackedAttention:
    """What `pack_attention` returns."""

    layer: AttentionLayer
    params: MlaPreprocess
    dtype: np.dtype
    inputs: Arrays
    """By slot name: all but input, cos, sin, slotmapping and the caches."""
    descales: Arrays
    """MultiLatentAttention's qkDescale and pvDescale; empty unless the cache is INT8."""
    latent_scale: float
    """What one unit of a cached latent is worth: 1 unless the cache is INT8."""

    def upload(self, device: Device) -> dict[str, Tensor]:
        """`inputs` on the device in their formats, to be passed as keywords."""
        return {
            name: device.tensor(array, format="fractal_nz" if name in _NZ_SLOTS else "nd")
            for name, array in self.inputs.items()
        }

    def input(self, hidden: np.ndarray) -> np.ndarray:
        """The operator's input for the residual stream `[T, hidden_size]`.

        The operator applies the layer's input norm only with int8 weights. Otherwise this does.
        """
        quantised = self.inputs["wdqkv"].dtype == np.int8
        return np.asarray(hidden if quantised else self.layer.normed(hidden)).astype(self.dtype)

    def cache_descs(self, pages: int) -> dict[str, TensorDesc]:
        """The pools of `pages` pages of 128 tokens, by slot name."""
        mode = self.params.cache_mode

        def pool(dtype: Any, width: int) -> TensorDesc:
            if mode in (CacheMode.NZCACHE, CacheMode.INT8_NZCACHE):
                return TensorDesc(dtype, nz_shape((pages, BLOCK_SIZE, width), dtype), "fractal_nz")
            return TensorDesc(dtype, (pages, BLOCK_SIZE, 1, width))

        if mode == CacheMode.KVCACHE:
            return {"kvCache": pool(self.dtype, LATENT + ROPE)}
        latent = np.int8 if mode == CacheMode.INT8_NZCACHE else self.dtype
        return {"kvCache": pool(latent, LATENT), "kvCacheRope": pool(self.dtype, ROPE)}


def pack_attention(
    layer: AttentionLayer,
    *,
    dtype: Any = "float16",
    cache_mode: int | str = "krope_ctkv",
    quantise: Literal["per_tensor", "per_token"] | None = None,
    calibration: np.ndarray | None = None,
) -> PackedAttention:
    """Prepares a layer for MlaPreprocess.

    Args:
        dtype: float16 or bfloat16.
        cache_mode: as MlaPreprocess takes it.
        quantise: None keeps the weights in `dtype`. Otherwise they become int8 with a scale for
            each output channel, and this says how activations are scaled. The device has
            "per_token" only at hidden size 7168.
        calibration: typical residual-stream rows `[T, hidden_size]`, for "per_tensor" and for an
            INT8 cache. Scales cover the range that these rows reach; values beyond it saturate.
    """
    if DType.of(dtype) not in (DType.FLOAT16, DType.BF16):
        raise ValueError(f"Expected dtype float16 or bfloat16, got {DType.of(dtype)}.")
    if quantise not in (None, "per_tensor", "per_token"):
        raise ValueError(f'Expected quantise None, "per_tensor" or "per_token", got {quantise!r}.')
    half, per_token = DType.of(dtype).numpy, quantise == "per_token"
    if per_token and layer.config.hidden_size != FIXED_HIDDEN:
        raise ValueError(
            f"The device quantises per token only at hidden size {FIXED_HIDDEN}, got "
            f'{layer.config.hidden_size}. Use "per_tensor".'
        )
    params = MlaPreprocess(cache_mode=cache_mode, quant_mode=int(per_token), epsilon=FIXED_EPSILON)

    inputs = {"gamma2": layer.latent_gain.astype(half), "wuk": layer.key_up.astype(half)}
    stages = (
        (layer.down, layer.input_gain, layer.normed),
        (layer.query_up.reshape(-1, QUERY_RANK), layer.query_gain, layer.compressed_query),
    )
    for k, (weight, gain, activations) in enumerate(stages):
        if quantise is None:
            stored, scales = weight.astype(half), _unused_scales(len(weight), half)
        else:
            stored, steps = _quantise_rows(weight)
            scales = {"deScale": steps}
            if not per_token:
                seen = activations(_samples(calibration, 'quantise="per_tensor"'))
                scales = _tensor_scales(stored, steps, seen, half)
        named = {"gamma": gain.astype(half), "beta": np.zeros(len(gain), half), **scales}
        inputs |= {f"{name}{k}": array for name, array in named.items()}
        inputs[_NZ_SLOTS[k]] = to_nz(stored)

    descales, latent_scale = {}, 1.0
    if params.cache_mode == CacheMode.INT8_NZCACHE:
        step, gains = _cache_scales(layer, _samples(calibration, "An INT8 cache"), half)
        # Per token the device demands the label float16, yet reads the bits as `half`.
        label = np.dtype(np.float16) if per_token else half
        inputs |= {"ctkvScale": step.view(label), "qNopeScale": gains.view(label)}
        latent_scale = float(step[0])
        descales = {
            "qkDescale": latent_scale / gains.astype(np.float32),
            "pvDescale": np.full(len(gains), latent_scale, np.float32),
        }
    return PackedAttention(
        layer=layer,
        params=params,
        dtype=half,
        inputs=inputs,
        descales=descales,
        latent_scale=latent_scale,
    )


def _samples(calibration: np.ndarray | None, user: str) -> np.ndarray:
    if calibration is None or not np.size(calibration):
        raise ValueError(f"{user} needs calibration: pass typical hidden states [T, hidden_size].")
    samples = np.asarray(calibration, np.float32)
    if not np.isfinite(samples).all() or not samples.any():
        raise ValueError("Expected calibration to be finite and not all zero.")
    return samples


def _step(reach: np.ndarray) -> np.ndarray:
    """The size of a symmetric int8 level; any will do for values that are all zero."""
    return np.where(reach > 0, reach / 127, 1).astype(np.float32)


def _quantise_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = _step(np.abs(weight).max(axis=1))
    return np.rint(weight / steps[:, None]).astype(np.int8), steps


def _scale(values: Any, half: np.dtype) -> np.ndarray:
    """Rounds scales to `half`, without letting float16 make them zero or infinite."""
    return np.clip(np.atleast_1d(values), 2.0**-14, 2.0**15).astype(half)


def _tensor_scales(
    weight: np.ndarray, steps: np.ndarray, activations: np.ndarray, half: np.dtype
) -> Arrays:
    """The device never subtracts the activations' offset again, so the bias does."""
    low, high = min(activations.min(), 0), max(activations.max(), 0)
    scale = _scale((high - low) / 255, half)
    offset = int(np.clip(round(-128 - low / float(scale[0])), -128, 127))
    return {
        "quantScale": scale,
        "quantOffset": np.array([offset], np.int8),
        "deScale": _descale(steps * float(scale[0]), half),
        "bias": -offset * weight.sum(axis=1, dtype=np.int32),
    }


def _unused_scales(channels: int, half: np.dtype) -> Arrays:
    """With float weights these are required but never read."""
    return {
        "quantScale": np.ones(1, half),
        "quantOffset": np.zeros(1, np.int8),
        "deScale": _descale(np.ones(channels, np.float32), half),
        "bias": np.zeros(channels, np.int32),
    }


def _descale(values: np.ndarray, half: np.dtype) -> np.ndarray:
    """Beside float16, a per-tensor deScale is an int64 that holds a float32's bits."""
    return values.view(np.uint32).astype(np.int64) if half == np.float16 else values


def _cache_scales(
    layer: AttentionLayer, samples: np.ndarray, half: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """What divides the latent, `[1]`, and what multiplies each head's absorbed query, `[H]`."""
    queries = layer.query(samples).swapaxes(0, 1)
    reach = np.array([np.abs(q @ up).max() for q, up in zip(queries, layer.key_up, strict=True)])
    return _scale(_step(np.abs(layer.latent(samples)).max()), half), _scale(1 / _step(reach), half)
