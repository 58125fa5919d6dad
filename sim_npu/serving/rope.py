"""The rotary angles of a model, as MlaPreprocess takes them."""

import math
from typing import Any

import numpy as np

from sim_npu.files.model_config import ModelConfig
from sim_npu.tensor import DType


def rope_tables(
    config: ModelConfig, positions: Any, dtype: Any = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """The cos and sin of integer `positions`, each `[*positions.shape, qk_rope_head_dim]`.

    Both halves of a row are the same, for rotating halves. Plain RoPE and YaRN are known. Angles
    are float64, so far positions are more exact than in transformers, which uses float32.
    """
    positions = np.asarray(positions)
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"Expected integer positions, got {positions.dtype}.")
    rope, width = config.rope_parameters, config.qk_rope_head_dim
    theta = _setting(config, "rope_theta", 10000.0)
    frequencies, gain = theta ** -(np.arange(0, width, 2) / width), 1.0
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "yarn":
        factor, ramp = _setting(config, "factor"), _yarn_ramp(config, theta)
        frequencies, gain = frequencies * (1 - ramp + ramp / factor), _yarn_gain(config, factor)
    elif kind != "default":
        raise ValueError(f'Expected rope_type "default" or "yarn", got {kind!r}.')
    angles = positions[..., None] * np.tile(frequencies, 2)
    numpy = DType.of(dtype).numpy
    return (gain * np.cos(angles)).astype(numpy), (gain * np.sin(angles)).astype(numpy)


def _yarn_ramp(config: ModelConfig, theta: float) -> np.ndarray:
    """How far each frequency is slowed: 0 if it turns often in the trained context, up to 1."""
    width = config.qk_rope_head_dim
    trained = _setting(config, "original_max_position_embeddings", config.max_position_embeddings)
    low, high = (
        width / 2 * math.log(trained / (2 * math.pi * turns), theta)
        for turns in (_setting(config, "beta_fast", 32), _setting(config, "beta_slow", 1))
    )
    if config.rope_parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(config: ModelConfig, factor: float) -> float:
    """The part of YaRN's gain that is not already in the softmax scale."""
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if config.rope_parameters.get("mscale") and config.rope_parameters.get("mscale_all_dim"):
        gain = (1 + growth * _setting(config, "mscale")) / config.mscale
    return _setting(config, "attention_factor", gain)


def _setting(config: ModelConfig, key: str, default: float | None = None) -> float:
    value = config.rope_parameters.get(key) or default
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"Expected the RoPE setting {key} to be a positive number, got {value!r}.")
    return float(value)
