"""The ways in which a checkpoint may spell the name of one matrix."""

import re
from collections.abc import Iterable, Iterator

PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_OTHER = {part: whole for whole, parts in _FUSED.items() for part in parts}
_OTHER |= {whole: parts[0] for whole, parts in _FUSED.items()}
"""vLLM holds the parts of a fused matrix alike, so the whole and its parts speak for each other."""
_OTHER_MODEL = re.compile("mtp|draft|vis|vit|vpm|audio|encoder|talker|projector")


def spellings(names: Iterable[str]) -> Iterator[str]:
    """Each name itself, and then those that it has when fused, split or stacked."""
    for name in names:
        yield name
        parent, _, leaf = name.rpartition(".")
        if other := _OTHER.get(leaf):
            yield f"{parent}.{other}"
        if parent.endswith(".experts.0"):
            stack = parent.removesuffix(".0")
            yield from (f"{stack}.{each}" for each in (leaf, other) if each)
            yield stack


def of_language_model(prefix: str) -> bool:
    """Whether this, before `layers.`, is the language model, and not a tower or a drafter."""
    return prefix in PREFIXES or (not _OTHER_MODEL.search(prefix) and "layers." not in prefix)
