"""How a checkpoint is quantised, from its `config.json` and the files beside it."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sim_npu.files.model_config import blaming, json_object, language_part, load
from sim_npu.files.quantization import compressed, modelslim, schemes
from sim_npu.files.quantization.schemes import Quantization, Scheme
from sim_npu.files.text import read_json

__all__ = ["Quantization", "Scheme", "read", "uniform"]

_UNIFORM = {"none": None, "w8a8": "W8A8_DYNAMIC", "w4a8": "W4A8_DYNAMIC"}
"""The names that `uniform` takes, and what they make of routed experts."""
_DESCRIPTION = "quant_model_description.json"
_LARGEST_DESCRIPTION = 1 << 28
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Older releases of these tools leave `config.json` as it was."""


@dataclass(frozen=True, kw_only=True)
class _Uniform(Quantization):
    experts: str

    def scheme(self, *names: str) -> Scheme:
        routed = schemes.is_routed(names[0])
        return schemes.held(self.experts if routed else "W8A8_DYNAMIC", names[0])


def uniform(name: str) -> Quantization:
    """Every matrix that is asked about is W8A8, except that `"w4a8"` halves routed experts."""
    if name not in _UNIFORM:
        raise ValueError(f"Expected a quantization among {', '.join(_UNIFORM)}, got {name!r}.")
    if (experts := _UNIFORM[name]) is None:
        return Quantization()
    return _Uniform(name=schemes.title([experts, "W8A8_DYNAMIC"]), experts=experts)


def read(config: Mapping[str, Any], folder: Path | None) -> Quantization:
    """`config` is all of `config.json`, and `folder` the checkpoint's, if there is one.

    What vLLM-Ascend does not load on an A2 or an A3 raises `UnsupportedError`. FP8 is the
    exception: it counts as not quantised, with a note.
    """
    source = str(Path(folder or "", "config.json"))
    with blaming(source):
        values, text = _settings(config), language_part(config)
    method = _method(values)
    if method in ("", "ascend") and modelslim.describes(values):
        return modelslim.parse(values, source)
    if folder and (path := _description(folder)):
        return _described(path, method)
    if method == "ascend" or (not method and (config.get("quantize") or text.get("quantize"))):
        raise ValueError(
            f"{source}: the checkpoint is ModelSlim's, but there is no {_DESCRIPTION} beside it. "
            "Put it there, or pass --quantization."
        )
    if not values and folder:
        for file, tool in _OWN_FILES.items():
            if (folder / file).is_file():
                values = load(folder / file, partial(json_object, "its content"))
                method = _method(values) or tool
    with blaming(source):
        if method == "compressed-tensors" and not compressed.is_fp8(values):
            multimodal = "text_config" in config or "vision_config" in config
            return compressed.parse(values, source, multimodal=multimodal)
    if values and not _is_fp8(method, values):
        named = f"{method} {_algorithm(values)}".strip()
        raise schemes.unloadable(named or f"a method that has no name, {reprlib.repr(values)}")
    experts = config.get("expert_dtype") or text.get("expert_dtype") or values.get("expert_dtype")
    floats = {"FP8"} if values else set()
    floats |= {experts.upper()} if experts in ("fp4", "fp8") else set()
    if not floats:
        return Quantization()
    return Quantization(
        note=f"The checkpoint has {schemes.title(floats)} weights, which an A2 or an A3 cannot "
        "load, so it is sized as if converted to 16 bits. Pass --quantization=w8a8 to size a "
        "conversion to int8."
    )


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """In the order in which vLLM looks."""
    for part in (config, language_part(config)):
        for key in ("quantization_config", "compression_config"):
            if part.get(key) not in (None, {}):
                return json_object(key, part[key])
    return {}


def _method(values: Mapping[str, Any]) -> str:
    if method := values.get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors")
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if _algorithm(values) else ""


def _algorithm(values: Mapping[str, Any]) -> str:
    """ModelOpt's name for the scheme."""
    inner = values.get("quantization")
    return str((inner if isinstance(inner, Mapping) else values).get("quant_algo") or "")


def _is_fp8(method: str, values: Mapping[str, Any]) -> bool:
    if method == "modelopt":
        return _algorithm(values).upper().startswith("FP8")
    return method in ("fp8", "deepseek_v4_fp8", "fbgemm_fp8", "compressed-tensors")


def _description(folder: Path) -> Path | None:
    """Older releases of ModelSlim end the file's name with the type."""
    paths = sorted(folder.glob("quant_model_description*.json"))
    if folder / _DESCRIPTION in paths:
        return folder / _DESCRIPTION
    if len(paths) > 1:
        raise ValueError(
            f"{folder}: has both {paths[0].name} and {paths[1].name}. "
            f"Rename the one that is meant to {_DESCRIPTION}."
        )
    return paths[0] if paths else None


def _described(path: Path, method: str) -> Quantization:
    """The description outranks the config, which may be that of the checkpoint's source."""
    found = modelslim.parse(read_json(path, limit=_LARGEST_DESCRIPTION), str(path))
    notes = [found.note]
    if path.name != _DESCRIPTION:
        notes.append(f"vLLM-Ascend reads {path.name} only if it is renamed to {_DESCRIPTION}.")
    if method not in ("", "ascend"):
        notes.append(
            f"The config says {method[:80]}, and vLLM goes by that. Remove its "
            f"quantization_config to serve what {path.name} describes."
        )
    return replace(found, note=" ".join(filter(None, notes)))
