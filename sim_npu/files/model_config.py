"""The attention dimensions of a Hugging Face `config.json`."""

import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from sim_npu.errors import UnsupportedError
from sim_npu.files.text import read_json

_WIDTHS = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_REQUIRED = ("num_attention_heads", *_WIDTHS)
_INDEXER = ("index_n_heads", "index_head_dim", "index_topk")
_OPTIONAL = ("q_lora_rank", "hidden_size", "num_hidden_layers", "max_position_embeddings")
_LANGUAGE_KEYS = ("text_config", "llm_config", "language_config")
_LARGEST = 2**31
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model with latent attention. Fields are named as in `config.json`."""

    num_attention_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int | None = None
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    max_position_embeddings: int | None = None
    mscale: float = 1.0
    """YaRN's gain on queries and keys alike, which so enters the softmax scale twice."""
    rope_parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The RoPE settings as written, with `rope_theta` among them wherever the file has it."""
    rope_interleave: bool = True
    index_n_heads: int | None = None
    index_head_dim: int | None = None
    index_topk: int | None = None
    """How many tokens a query attends to, in a model with sparse attention."""
    _values: Mapping[str, Any] = field(default_factory=dict, hash=False, compare=False, repr=False)
    """All of the file."""

    @property
    def softmax_scale(self) -> float:
        """What multiplies the scores. It goes by a head's width, not by the latent's."""
        return (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self.mscale * self.mscale

    def require_known_attention(self) -> None:
        """Some models have the keys of plain latent or grouped attention, and compute another."""
        values = self._values
        kind, layers = str(values.get("model_type")), str(values.get("layer_types"))
        slides = values.get("sliding_window") and values.get("use_sliding_window", True)
        differences = {
            "scales its latents, and has two attention blocks a layer": kind.startswith("longcat"),
            "has layers of linear attention": kind == "kimi_linear"
            or re.search("linear|mamba", layers),
            "has no rotary embedding": values.get("mla_use_nope"),
            "scales its queries by their position": self.rope_parameters.get(
                "llama_4_scaling_beta"
            ),
            "attends within a window": slides or re.search("sliding|chunked", layers),
        }
        if difference := next((text for text, has in differences.items() if has), None):
            raise UnsupportedError(f"The model {kind[:80]!r} {difference}, which is not modelled.")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a `config.json`, or the one in a model's directory."""
        return load(path, cls.from_json)

    @classmethod
    def from_json(cls, values: Any) -> Self:
        """A multimodal model's language part is found under `text_config`."""
        values = language_part(values)
        if missing := [key for key in _REQUIRED if values.get(key) is None]:
            raise ValueError(
                f"lacks {', '.join(missing)}. Pass the config of a model with latent attention, "
                "such as DeepSeek-V3."
            )
        given = (key for key in _OPTIONAL + _INDEXER if values.get(key) not in (None, 0))
        counts = {key: count(values, key) for key in (*_REQUIRED, *given)}
        rope = rope_settings(values)
        interleave = bool(values.get("rope_interleave", True))
        return cls(
            **counts,
            mscale=_mscale(rope),
            rope_parameters=rope,
            rope_interleave=interleave,
            _values=values,
        )


def load(path: str | Path, parse: Callable[[Any], _T]) -> _T:
    if Path(path).is_dir():
        path = Path(path, "config.json")
    values = read_json(path)
    with blaming(path):
        return parse(values)


@contextmanager
def blaming(path: str | Path) -> Iterator[None]:
    """Puts the file's name in front of what is found wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def language_part(values: Any) -> Mapping[str, Any]:
    values = json_object("the config", values)
    key = next((key for key in _LANGUAGE_KEYS if values.get(key)), None)
    return json_object(key, values[key]) if key else values


def malformed(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"expected {name} to be {wanted}, got {reprlib.repr(value)}.")


def json_object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise malformed(name, "a JSON object", value)
    return value


def number(values: Mapping[str, Any], key: str) -> float:
    value = values.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < _LARGEST:
        raise malformed(key, "a positive number", value)
    return value


def count(values: Mapping[str, Any], key: str) -> int:
    if (value := number(values, key)) % 1:
        raise malformed(key, "a whole number", value)
    return int(value)


def rope_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 writes `rope_parameters`, and prefers the older `rope_scaling` if present."""
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    theta = {"rope_theta": values["rope_theta"]} if "rope_theta" in values else {}
    return {**theta, **json_object(key, values.get(key) or {})}


def _mscale(rope: Mapping[str, Any]) -> float:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * number(rope, "mscale_all_dim") * math.log(max(number(rope, "factor"), 1))
