"""The sizes of a whole model, from its Hugging Face config."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Self

from sim_npu.errors import UnsupportedError
from sim_npu.files import model_config
from sim_npu.files.model_config import ModelConfig

_GROUPED = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "glm4_moe")
_LATENT = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa")
_REQUIRED = ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size")
_MOST_LAYERS = 10_000


@functools.cache
def built_in() -> dict[str, dict[str, Any]]:
    models = tomllib.loads(
        resources.files("sim_npu.configs").joinpath("models.toml").read_text("utf-8")
    )
    return {name: models.get(own.get("like"), {}) | own for name, own in models.items()}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model with latent or grouped-query attention. A part that it lacks has size 0."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocabulary: int
    intermediate: int
    latent: ModelConfig | None
    """`None` for grouped-query attention."""
    expert_layers: frozenset[int]
    experts: int
    top_k: int
    expert_width: int
    shared_width: int
    tied: bool
    dtype: str
    assumed: str = ""
    """What had to be guessed, if anything."""

    @classmethod
    def load(cls, model: str | Path) -> Self:
        """From a `config.json`, its folder, or a name such as `deepseek-v3`."""
        if not Path(model).exists():
            if values := built_in().get(Path(model).name.lower()):
                return cls.from_json(values)
            if not str(model).endswith(".json"):
                names = ", ".join(built_in())
                raise ValueError(f"{model}: no such file or folder, nor one of: {names}.")
        return model_config.load(model, cls.from_json)

    @classmethod
    def from_json(cls, values: Any) -> Self:
        values = model_config.language_part(values)
        model_config.require_known_attention(values)
        kind = values.get("model_type")
        is_latent = values.get("kv_lora_rank") is not None or kind in (None, *_LATENT)
        if not is_latent and kind not in _GROUPED:
            known = ", ".join(_LATENT + _GROUPED)
            raise UnsupportedError(
                f"The model {str(kind)[:80]!r} is not modelled. These are: {known}."
            )

        def size(*keys: str) -> int:
            return next((model_config.count(values, key) for key in keys if values.get(key)), 0)

        latent = ModelConfig.from_json(values) if is_latent else None
        layers, heads = size("num_hidden_layers"), size("num_attention_heads")
        if layers > _MOST_LAYERS:
            raise ValueError(f"expected at most {_MOST_LAYERS} layers, got {layers}.")
        experts = size("n_routed_experts", "num_experts", "num_local_experts")
        width = size("moe_intermediate_size", "intermediate_size")
        step = size("moe_layer_freq", "decoder_sparse_step") or 1
        sparse = _expert_layers(values, layers, size("first_k_dense_replace"), step)
        needed = [*_REQUIRED]
        if not (experts and width and len(sparse) == layers):
            needed.append("intermediate_size")
        if experts:
            needed.append("num_experts_per_tok")
        if missing := [key for key in needed if not size(key)]:
            raise ValueError(f"lacks {', '.join(missing)}. Pass the model's whole config.json.")
        dtype = values.get("dtype") or values.get("torch_dtype")
        return cls(
            layers=layers,
            heads=heads,
            kv_heads=size("num_key_value_heads") or heads,
            head_dim=size("head_dim") or size("hidden_size") // heads,
            hidden=size("hidden_size"),
            vocabulary=size("vocab_size"),
            intermediate=size("intermediate_size"),
            latent=latent,
            expert_layers=sparse if experts else frozenset(),
            experts=experts,
            top_k=size("num_experts_per_tok"),
            expert_width=width,
            shared_width=size("shared_expert_intermediate_size")
            or width * size("n_shared_experts"),
            tied=bool(values.get("tie_word_embeddings")),
            dtype=dtype if dtype in ("float16", "float32") else "bfloat16",
            assumed=f"{str(kind)[:80]} is taken to be built as DeepSeek is."
            * (kind not in (None, *_LATENT, *_GROUPED)),
        )


def _expert_layers(values: Mapping[str, Any], layers: int, dense: int, step: int) -> frozenset[int]:
    if isinstance(kinds := values.get("mlp_layer_types"), list):
        return frozenset(at for at, kind in enumerate(kinds[:layers]) if kind == "sparse")
    plain, shift = values.get("mlp_only_layers"), "decoder_sparse_step" in values
    chosen = (at for at in range(dense, layers) if (at + shift) % step == 0)
    return frozenset(at for at in chosen if not (isinstance(plain, list) and at in plain))
