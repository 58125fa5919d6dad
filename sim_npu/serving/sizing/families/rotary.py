"""The tables of rotary angles, which the plug-in makes for every position that a model has."""

from collections.abc import Sequence
from typing import NamedTuple

from sim_npu.files import model_config
from sim_npu.files.config_keys import Keys
from sim_npu.serving.sizing.parts import Compressed, Grouped, Layer

_PARTIAL = "partial_rotary_factor"


class Tables(NamedTuple):
    positions: int
    """0 if the config does not say."""
    position_bytes: int
    longest: int
    """The longest context that vLLM serves unless it is told to go further, or 0."""

    def nbytes(self, context_len: int) -> int:
        return max(self.positions, context_len) * self.position_bytes


def read(text: Keys, whole: Keys, layers: Sequence[Layer]) -> Tables:
    mixers = [layer.mixer for layer in layers]
    head = next((m.width for m in mixers if isinstance(m, Grouped | Compressed)), 0)
    width = text.optional("qk_rope_head_dim", "rotary_dim") or int(head * _rotated(text))
    if isinstance(mixers[0], Compressed):  # Cosines and sines in float32, for each of two bases.
        channel_bytes = 2 * 2 * 4
    elif whole.values.get("vision_config") and str(whole.values.get("model_type"))[:5] == "qwen3":
        channel_bytes = 2
    else:  # vLLM's own table, and the plug-in's cosines and sines.
        channel_bytes = 3 * 2
    position_bytes = 0 if text.flag("mla_use_nope") else width * channel_bytes
    positions = text.optional("max_position_embeddings")
    longest = (text.optional("model_max_length") or positions) * _stretch(text)
    return Tables(positions, position_bytes, int(longest))


def _stretch(text: Keys) -> float:
    """Other kinds of scaling, and Gemma 3's, are in the stated length already."""
    rope = model_config.rope_settings(text.values)
    stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    if stretches and "gemma3" not in str(text.values.get("model_type")):
        return model_config.number(rope, "factor")
    return 1


def _rotated(text: Keys) -> float:
    """The share of a head's channels."""
    for keys in (text.inner("rope_parameters"), text):
        if (part := keys.values.get(_PARTIAL)) is not None:
            if not (isinstance(part, int | float) and 0 <= part <= 1):
                raise keys.wrong(_PARTIAL, "a number from 0 to 1")
            return part
    return 1
