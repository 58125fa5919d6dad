"""DeepSeek's attention layer as weights in the device's order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sim_npu.files.model_config import ModelConfig
from sim_npu.ops.widths import FIXED_EPSILON, LATENT, PLAIN, QUERY_RANK, ROPE

_WIDTHS = {
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROPE,
    "qk_nope_head_dim": PLAIN,
    "q_lora_rank": QUERY_RANK,
}
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AttentionLayer:
    """Float32 weights, and the plain matrix products that lie between the attention operators.

    `hidden` is always the residual stream `[T, hidden_size]`, before the layer's input norm.
    """

    config: ModelConfig
    input_gain: np.ndarray
    down: np.ndarray
    """`[2112, hidden_size]`: rows of the latent, the rotary key and the compressed query."""
    query_gain: np.ndarray
    query_up: np.ndarray
    """`[H, 192, 1536]`: a head's 128 plain rows, then its 64 rotary ones."""
    latent_gain: np.ndarray
    key_up: np.ndarray
    """`[H, 128, 512]`"""
    value_up: np.ndarray
    """`[H, v_head_dim, 512]`"""
    output: np.ndarray
    """`[hidden_size, H * v_head_dim]`"""

    @classmethod
    def from_hugging_face(
        cls, weights: Mapping[str, Any], config: ModelConfig, *, prefix: str = ""
    ) -> Self:
        """Reads a decoder layer's `input_layernorm.weight` and `self_attn.*.weight` arrays.

        The device rotates halves, so if the model rotates interleaved pairs, the rotary rows of
        queries and keys are permuted alike. That leaves their products as they were.

        Args:
            prefix: what precedes those names, such as "model.layers.0.".
        """
        for name, width in _WIDTHS.items():
            if getattr(config, name) != width:
                raise ValueError(
                    f"MlaPreprocess is built for {name} {width}, got {getattr(config, name)}. "
                    "Project such a model yourself and store its keys with ReshapeAndCache."
                )
        if config.hidden_size is None:
            raise ValueError("The config lacks hidden_size. Pass the model's whole config.")

        def read(name: str, *shape: int) -> np.ndarray:
            return read_weight(weights, prefix + name, shape)

        own = read_attention(config, lambda name, *shape: read(f"self_attn.{name}", *shape))
        return cls(
            config=config,
            input_gain=read("input_layernorm", config.hidden_size),
            down=own["down"],
            query_gain=own["queryGain"],
            query_up=own["queryUp"].reshape(config.num_attention_heads, -1, QUERY_RANK),
            latent_gain=own["latentGain"],
            key_up=own["keyUp"],
            value_up=own["valueUp"],
            output=own["outputWeight"],
        )

    def normed(self, hidden: np.ndarray) -> np.ndarray:
        """After the input norm, `[T, hidden_size]`."""
        if np.shape(hidden)[1:] != self.input_gain.shape:
            raise ValueError(
                f"Expected hidden states [T, {len(self.input_gain)}], got {list(np.shape(hidden))}."
            )
        return _norm(hidden, self.input_gain)

    def latent(self, hidden: np.ndarray) -> np.ndarray:
        """What is cached, `[T, 512]`."""
        return _norm(self.normed(hidden) @ self.down[:LATENT].T, self.latent_gain)

    def compressed_query(self, hidden: np.ndarray) -> np.ndarray:
        """After its norm, `[T, 1536]`."""
        return _norm(self.normed(hidden) @ self.down[-QUERY_RANK:].T, self.query_gain)

    def query(self, hidden: np.ndarray) -> np.ndarray:
        """The query as prefill takes it, not absorbed and less its rotary part: `[T, H, 128]`."""
        return _per_head(self.compressed_query(hidden), self.query_up)[..., :PLAIN]

    def keys(self, latents: np.ndarray) -> np.ndarray:
        """Expands cached latents `[T, 512]` to `[T, H, 128]`."""
        return _per_head(latents, self.key_up)

    def values(self, latents: np.ndarray) -> np.ndarray:
        """Expands latents `[T, 512]`, or paged attention's `[T, H, 512]`, to `[T, H, v]`."""
        return _per_head(latents, self.value_up)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Takes attended values `[T, H, v]` to the layer's output, `[T, hidden_size]`."""
        return _float32(values).reshape(len(values), self.output.shape[1]) @ self.output.T


def read_attention(c: ModelConfig, read: Callable[..., np.ndarray]) -> dict[str, np.ndarray]:
    """A layer's weights under `DeepseekAttention`'s names, from `read(module, *shape)`.

    Rotary rows come in the order in which rotating halves does what the model's rotation does.
    """
    heads, plain = c.num_attention_heads, c.qk_nope_head_dim
    rank, size = c.q_lora_rank, c.hidden_size
    order = np.r_[0:ROPE:2, 1:ROPE:2] if c.rope_interleave else np.arange(ROPE)
    key = read("kv_a_proj_with_mqa", LATENT + ROPE, size)[np.r_[:LATENT, LATENT + order]]
    query = read("q_b_proj" if rank else "q_proj", heads * (plain + ROPE), rank or size)
    query = np.vstack([head[np.r_[:plain, plain + order]] for head in np.split(query, heads)])
    up = read("kv_b_proj", heads * (plain + c.v_head_dim), LATENT).reshape(heads, -1, LATENT)
    return {
        "down": np.vstack([key, read("q_a_proj", rank, size) if rank else query]),
        **({"queryGain": read("q_a_layernorm", rank), "queryUp": query} if rank else {}),
        "latentGain": read("kv_a_layernorm", LATENT),
        "keyUp": up[:, :plain].copy(),
        "valueUp": up[:, plain:].copy(),
        "outputWeight": read("o_proj", size, heads * c.v_head_dim),
    }


def read_weight(weights: Mapping[str, Any], module: str, shape: tuple[int, ...]) -> np.ndarray:
    """A module's weight in float32, if it has this shape, finite values and no bias."""
    name = f"{module}.weight"
    if name not in weights:
        raise ValueError(f"The weights lack {name!r}. Pass a decoder layer's, and their prefix.")
    if f"{module}.bias" in weights:
        raise ValueError(f"Expected a layer without biases, got '{module}.bias'.")
    array = np.asarray(weights[name])
    if array.dtype.name not in _FLOATS:
        raise ValueError(f"Expected {name} in 16 to 64-bit floats, got {array.dtype}. Dequantise.")
    if array.shape != shape:
        raise ValueError(
            f"Expected {name} to be {list(shape)} by the config, got {list(array.shape)}."
        )
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise ValueError(f"Expected {name} to be finite, got NaN or infinity.")
    return array


def _per_head(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`[T, K]` or `[T, H, K]` through `[H, N, K]`, giving `[T, H, N]`."""
    if np.ndim(x) == 3:
        return (_float32(x).swapaxes(0, 1) @ weight.mT).swapaxes(0, 1)
    return (_float32(x) @ weight.reshape(-1, weight.shape[2]).T).reshape(-1, *weight.shape[:2])


def _norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
    x = _float32(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + FIXED_EPSILON) * gain


def _float32(x: np.ndarray) -> np.ndarray:
    return np.asarray(x, np.float32)
