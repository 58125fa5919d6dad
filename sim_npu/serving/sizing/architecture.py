"""The sizes of a whole model, from its Hugging Face config."""

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Self

from sim_npu.errors import UnsupportedError
from sim_npu.files import model_config, quantization
from sim_npu.files.config_keys import Keys
from sim_npu.files.quantization import Quantization
from sim_npu.serving.sizing.families import FAMILIES, GEMMA3_UNSTATED, images, rotary
from sim_npu.serving.sizing.families.towers import TOWERS
from sim_npu.serving.sizing.parts import Layer, Tower

_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "float32": "bfloat16"}
"""What vLLM serves a checkpoint of each dtype in."""
_DRAFTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_TIED, _EITHER_TIES = "tie_word_embeddings", ("qwen2_vl", "qwen2_5_vl", "minimax_m3_vl")
"""In these, the language part can tie the head against the word of the whole model's config."""


@functools.cache
def built_in() -> dict[str, dict[str, Any]]:
    models = tomllib.loads(
        resources.files("sim_npu.configs").joinpath("models.toml").read_text("utf-8")
    )
    return {name: models.get(own.get("like"), {}) | own for name, own in models.items()}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's parts and their sizes. Make one with `load` or `from_json`."""

    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    tied: bool
    streams: int
    """Of the residual, if hyper-connections mix several; otherwise 0."""
    drafts: bool
    """Whether it has a layer that predicts further tokens."""
    rotary: rotary.Tables
    dtype: str
    _config: Keys
    _folder: Path | None

    @classmethod
    def load(cls, model: str | Path) -> Self:
        """From a `config.json`, its folder, or a name such as `deepseek-v3`."""
        if not (path := Path(model)).exists():
            if values := built_in().get(path.name.lower()):
                return cls.from_json(values)
            if path.suffix != ".json":
                names = ", ".join(built_in())
                raise ValueError(f"{model}: no such file or folder, nor one of: {names}.")
        folder = path if path.is_dir() else path.parent
        return model_config.load(path, lambda values: cls._parse(values, folder))

    @classmethod
    def from_json(cls, values: Any) -> Self:
        return cls._parse(values, None)

    @classmethod
    def _parse(cls, values: Any, folder: Path | None) -> Self:
        text = model_config.language_part(values)
        if text is not values and text.get("model_type") == "gemma3_text":
            text = {**GEMMA3_UNSTATED, **text}
        keys, whole = Keys(text), Keys(values)
        if not (kind := text.get("model_type") or values.get("model_type")):
            keys.lacks("model_type")
            keys.require_all()
        if not (family := FAMILIES.get(str(kind).removesuffix("_text"))):
            known = ", ".join(sorted(FAMILIES))
            raise UnsupportedError(
                f"The model {str(kind)[:80]!r} is not modelled. These are: {known}."
            )
        tied = keys.flag(_TIED, family.tied)
        if not (tied and str(values.get("model_type")) in _EITHER_TIES):
            tied = whole.flag(_TIED, tied)
        says_drafts = any(key in text for key in _DRAFTS)
        model = cls(
            layers=(layers := family.layers(keys)),
            hidden=keys.size("hidden_size"),
            vocabulary=keys.size("vocab_size"),
            tied=tied,
            streams=keys.size("hc_mult") if family.hyper else 0,
            drafts=bool(keys.optional(*_DRAFTS)) if says_drafts else family.drafts,
            rotary=rotary.read(keys, whole, layers),
            dtype=_dtype(whole) or _dtype(keys) or "bfloat16",
            _config=whole,
            _folder=folder,
        )
        keys.require_all()
        return model

    @functools.cached_property
    def quantization(self) -> Quantization:
        """The checkpoint's own. It is read late, so that one that is refused can be overridden."""
        return quantization.read(self._config.values, self._folder)

    @functools.cached_property
    def tower(self) -> Tower | None:
        """Read late too, so that the language part of any model can be sized."""
        keys = Keys(self._config.values)
        parts = [key for key in ("vision_config", "audio_config") if keys.values.get(key)]
        if not parts:
            return None
        kind = str(keys.values.get("model_type"))
        if kind not in TOWERS or "audio_config" in parts:
            raise UnsupportedError(
                f"The {parts[-1]} of the model {kind[:80]!r} is not modelled. "
                "Size the rest with --language_model_only, and give vLLM that flag too."
            )
        tower = TOWERS[kind](keys, self.hidden)
        keys.require_all()
        return tower

    @functools.cached_property
    def image(self) -> images.Image:
        """The largest that its tower takes."""
        return images.largest(Keys(self._config.values), self._folder)


def _dtype(keys: Keys) -> str | None:
    for key in ("dtype", "torch_dtype"):
        if dtype := keys.values.get(key):
            if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
                raise keys.wrong(key, f"one of {', '.join(_DTYPES)}")
            return _DTYPES[name]
    return None
