"""LLM Compressor's format, compressed-tensors, which gives schemes to groups of modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sim_npu.files.model_config import count, json_object, malformed
from sim_npu.files.quantization import schemes
from sim_npu.files.quantization.names import PREFIXES, spellings
from sim_npu.files.quantization.patterns import Patterns
from sim_npu.files.quantization.schemes import Quantization, Scheme

_QUANTISES_ROWS = ("int-quantized", "naive-quantized", "float-quantized")
_KINDS = {
    ("int8 by channel", "int8 by tensor"): "W8A8",
    ("int8 by channel", "dynamic int8 by token"): "W8A8_DYNAMIC",
    ("int4 by channel", "dynamic int8 by token"): "W4A8_DYNAMIC",
    ("int4 by group", ""): "W4A16",
}
"""By weights and activations."""
_COARSER = {
    ("int8 by tensor", "int8 by tensor"): "W8A8",
    ("int8 by tensor", "dynamic int8 by tensor"): "W8A8_DYNAMIC",
    ("int8 by tensor", "dynamic int8 by token"): "W8A8_DYNAMIC",
    ("int8 by channel", "dynamic int8 by tensor"): "W8A8_DYNAMIC",
}
"""The same weights with fewer scales, which vLLM-Ascend wants spelt out."""
_COLUMN_BYTES = {"W8A8": 12, "W4A8_DYNAMIC": 12}
"""Where it has narrower scales than ModelSlim, or no offsets."""


class _Target(NamedTuple):
    pattern: str
    kind: str
    group: int


@dataclass(frozen=True, kw_only=True)
class Grouped(Quantization):
    targets: tuple[_Target, ...]
    prefixes: tuple[str, ...]
    chosen: Patterns = field(compare=False, repr=False)
    ignored: Patterns = field(repr=False)
    known: dict[tuple[str, ...], Scheme | None] = field(
        default_factory=dict, compare=False, repr=False
    )

    def scheme(self, *names: str) -> Scheme | None:
        if names not in self.known:
            self.known[names] = self._find(names)
        return self.known[names]

    def _find(self, names: tuple[str, ...]) -> Scheme | None:
        full = [prefix + name for name in spellings(names) for prefix in self.prefixes]
        if "lm_head" in names or self.ignored.first(full) is not None:
            return None  # vLLM-Ascend has no scheme for a head in this format.
        routed = schemes.is_routed(names[0])
        if (at := self.chosen.first(full)) is None:
            at = self.chosen.first(["RoutedExperts", "Linear"] if routed else ["Linear"])
        if at is None:
            return None
        _, kind, group = self.targets[at]
        if kind == "W4A8_DYNAMIC" and not routed:
            raise schemes.unloadable(
                f"compressed-tensors' W4A8 outside routed experts ({names[0]})"
            )
        scheme = schemes.held(kind, names[0])
        extra = _COLUMN_BYTES.get(kind, scheme.column_bytes)
        return replace(scheme, column_bytes=extra, group=group)


def is_fp8(values: Mapping[str, Any]) -> bool:
    """Whether all of its weights are plain FP8, and not MXFP8, which is scaled by group."""
    weights = [_numbers(group, "weights") for group in _groups(values)]
    return bool(weights) and all("float8" in each and "group" not in each for each in weights)


def parse(values: Mapping[str, Any], source: str, *, multimodal: bool) -> Grouped:
    targets: dict[str, _Target] = {}
    notes: list[str] = []
    for group in _groups(values):
        kind, size, is_coarse = _kind(group, values.get("format"))
        if is_coarse and not notes:
            notes.append(
                'vLLM-Ascend loads int8 only with the strategy "channel" for weights, and "token" '
                "for dynamic activations. This is sized as if it were converted so."
            )
        targets |= {x: _Target(x, kind, size) for x in _texts(group, "targets")}
    expected = 0, values.get("group_size", 32)
    if sizes := [each.group for each in targets.values() if each.group not in expected]:
        notes.append(
            f'vLLM-Ascend loads these groups only with "group_size": {min(sizes)} at the top of '
            "quantization_config."
        )
    if values.get("kv_cache_scheme"):
        notes.append("vLLM-Ascend does not use the checkpoint's kv_cache_scheme, so it is ignored.")
    return Grouped(
        name=schemes.title(each.kind for each in targets.values()),
        note=" ".join(notes),
        targets=tuple(targets.values()),
        prefixes=PREFIXES if multimodal else ("model.", ""),
        chosen=Patterns(list(targets), source),
        ignored=Patterns(_texts(values, "ignore") if values.get("ignore") else [], source),
    )


def _kind(group: Mapping[str, Any], form: Any) -> tuple[str, int, bool]:
    """As vLLM-Ascend calls it, how many rows share a scale, and whether it has too few scales."""
    weights, rows = (_numbers(group, key) for key in ("weights", "input_activations"))
    own = group.get("format") or form
    if own not in _QUANTISES_ROWS and form != "mixed-precision" and "int" in weights:
        rows = ""  # vLLM-Ascend does not read them.
    kind = (_KINDS | _COARSER).get((weights, rows))
    if kind is None or (rows and own not in _QUANTISES_ROWS):
        raise schemes.unloadable(
            f"compressed-tensors' {own} (weights: {weights or '16 bits'}; "
            f"activations: {rows or '16 bits'})"
        )
    size = count(group["weights"], "group_size") if kind == "W4A16" else 0
    return kind, size, (weights, rows) in _COARSER


def _numbers(group: Mapping[str, Any], key: str) -> str:
    """In words, such as "dynamic int8 by token". The defaults are the format's."""
    if (values := group.get(key)) is None:
        return ""
    values = {"num_bits": 8, **json_object(key, values)}
    bits, size = count(values, "num_bits"), values.get("group_size")
    by = values.get("strategy") or ("channel" if size == -1 else "group" if size else "tensor")
    dynamic = "dynamic " if values.get("dynamic") else ""
    skewed = "" if values.get("symmetric", True) else "asymmetric "
    return f"{skewed}{dynamic}{values.get('type', 'int')}{bits} by {by}".lower()


def _groups(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = values.get("config_groups") or {}
    if not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
        raise malformed("config_groups", "an object of objects", groups)
    return list(groups.values())


def _texts(values: Mapping[str, Any], key: str) -> list[str]:
    texts = values.get(key)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise malformed(key, "a list of names", texts)
    return texts
