"""ModelSlim's description, which gives a type to each tensor of a checkpoint."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sim_npu.files.model_config import blaming, count, malformed
from sim_npu.files.quantization import schemes
from sim_npu.files.quantization.names import PREFIXES, of_language_model, spellings
from sim_npu.files.quantization.schemes import Quantization, Scheme

_SUFFIXES = (".weight", ".weight_packed", "")
_WEIGHTS = (".weight", ".weight_packed", "_proj", ".experts")
_TYPE = re.compile("[A-Z][A-Za-z0-9_]*")
_CACHE_SCALE = re.compile(r"(.*?)layers\.(\d{1,9})\..*k_proj\.kv_cache_scale")


@dataclass(frozen=True, kw_only=True)
class Described(Quantization):
    source: str
    entries: Mapping[str, Any] = field(hash=False, repr=False)
    prefixes: tuple[str, ...]
    group: int
    int8_layers: frozenset[int]

    def scheme(self, *names: str) -> Scheme | None:
        for name in spellings(names):
            for key in (f"{a}{name}{b}" for a in self.prefixes for b in _SUFFIXES):
                if key not in self.entries:
                    continue
                with blaming(self.source):
                    if (kind := _kind(key, self.entries[key])) == "FLOAT":
                        return None
                scheme = schemes.held(kind, names[0])
                return replace(scheme, group=self.group) if scheme.group and self.group else scheme
        if not names[0].startswith("layers."):
            return None  # A tied head has no entry, and a tower may have been left out.
        raise ValueError(
            f"{self.source}: has no entry for {' or '.join(names)}. Use the description that was "
            "saved with this config, or pass --quantization."
        )

    def int8_cache(self, layer: int) -> bool:
        return layer in self.int8_layers


def describes(entries: Mapping[str, Any]) -> bool:
    return any(key.endswith(_WEIGHTS) for key in entries)


def parse(entries: Any, source: str) -> Described:
    if not isinstance(entries, Mapping) or not describes(entries):
        raise ValueError(
            f'{source}: expected an object such as {{"lm_head.weight": "FLOAT"}}, '
            f"got {reprlib.repr(entries)}."
        )
    with blaming(source):
        kinds = {_kind(k, v) for k, v in entries.items() if k.endswith(_WEIGHTS)} - {"FLOAT"}
        group = 0 if entries.get("group_size") in (None, 0, -1) else count(entries, "group_size")
    if unknown := kinds - schemes.KINDS:
        raise schemes.unloadable(f"ModelSlim's {schemes.title(unknown)}")
    if group and "W4A8_DYNAMIC" in kinds:
        raise schemes.unloadable(f"W4A8_DYNAMIC in groups of {group}, not by channel")
    found = {key.partition("layers.0.")[0] for key in entries if "layers.0." in key}
    others = sorted(filter(of_language_model, found.difference(PREFIXES)))[:8]
    return Described(
        name=schemes.title(kinds),
        note=_cache_note(entries),
        source=source,
        entries=entries,
        prefixes=(*PREFIXES, *others, *(other.removesuffix("model.") for other in others)),
        group=group,
        int8_layers=_int8_layers(entries),
    )


def _kind(key: str, value: Any) -> str:
    if not isinstance(value, str) or not _TYPE.fullmatch(value):
        raise malformed(key[:200], 'a type such as "W8A8" or "FLOAT"', value)
    return value


def _int8_layers(entries: Mapping[str, Any]) -> frozenset[int]:
    if entries.get("kv_cache_type") != "C8":
        return frozenset()
    scales = (_CACHE_SCALE.match(key[:500]) for key in entries if key.endswith("kv_cache_scale"))
    return frozenset(int(at[2]) for at in scales if at and of_language_model(at[1]))


def _cache_note(entries: Mapping[str, Any]) -> str:
    if entries.get("kv_cache_type") == "C8":
        return ""
    if kind := entries.get("kv_cache_type") or entries.get("fa_quant_type"):
        return (
            f"The checkpoint has scales for a quantised cache ({reprlib.repr(kind)}). On their own "
            "they do not make vLLM-Ascend quantise the cache, so they are ignored."
        )
    return ""
