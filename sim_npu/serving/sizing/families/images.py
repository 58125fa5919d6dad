"""The largest image that a model takes, which vLLM encodes to measure its memory."""

from pathlib import Path
from typing import Any, NamedTuple

from sim_npu.files import model_config
from sim_npu.files.config_keys import Keys

_PROCESSORS = ("processor_config.json", "preprocessor_config.json")
"""In the order in which `transformers` looks."""
_USUAL_TOKENS = 16384
"""What Qwen's processors allow. It stands in where no processor says."""
_USUAL_MERGE = 2


class Image(NamedTuple):
    tokens: int
    patches: int


def largest(keys: Keys, folder: Path | None) -> Image:
    """`keys` is the whole config, and `folder` the checkpoint's, if there is one."""
    own = keys.inner("vision_config")
    side = own.size("patch_size")
    if tokens := keys.optional("mm_tokens_per_image"):  # Every image is brought to one size.
        return Image(tokens, (own.size("image_size") // side) ** 2)
    merged = (own.optional("spatial_merge_size") or _USUAL_MERGE) ** 2
    paths = [folder / name for name in _PROCESSORS] if folder else []
    stated = (model_config.load(path, _most_pixels) for path in paths if path.is_file())
    tokens = next(filter(None, stated), 0) // (merged * side**2) or _USUAL_TOKENS
    return Image(tokens, merged * tokens)


def _most_pixels(values: Any) -> int:
    keys = Keys(model_config.json_object("the config", values))
    if "image_processor" in keys.values:
        keys = keys.inner("image_processor")
    if pixels := keys.optional("max_pixels"):
        return pixels
    has_edges = isinstance(keys.values.get("size"), dict)
    return keys.inner("size").optional("longest_edge") if has_edges else 0
