"""How each family's `config.json` describes the part that sees images."""

import math
from collections.abc import Callable

from sim_npu.files.config_keys import Keys
from sim_npu.serving.sizing.parts import Tower

_COLOURS = 3


def _tower(own: Keys, others: int, *, gated: bool = False, names: str = "") -> Tower:
    hidden = _hidden(own)
    return Tower(
        layers=len(own.layers("depth", "num_hidden_layers", "vt_num_hidden_layers")),
        hidden=hidden,
        heads=own.size("num_heads", "num_attention_heads", "vt_num_attention_heads"),
        attention=own.optional("qkv_hidden_size") or hidden,
        mlp=hidden * own.optional("mlp_ratio")
        or own.size("intermediate_size", "vt_intermediate_size"),
        gated=gated,
        patch=(patch := _COLOURS * own.size("patch_size") ** 2 * _frames(own)),
        others=others + patch * hidden,
        names=tuple(f"visual.blocks.{{}}.{name}" for name in names.split()),
    )


def _hidden(own: Keys) -> int:
    return own.optional("embed_dim") or own.size("hidden_size", "vt_hidden_size")


def _frames(own: Keys) -> int:
    return own.optional("temporal_patch_size") or 1


def _merger(width: int, result: int) -> int:
    return (width + 1) * (width + result)


def _qwen_merger(own: Keys, result: str) -> int:
    return _merger(_hidden(own) * own.size("spatial_merge_size") ** 2, own.size(result))


def _qwen2(keys: Keys, _: int) -> Tower:
    own = keys.inner("vision_config")
    return _tower(own, _qwen_merger(own, "hidden_size"), names="attn.qkv attn.proj mlp.fc1 mlp.fc2")


def _qwen2_5(keys: Keys, _: int) -> Tower:
    own, names = keys.inner("vision_config"), "attn.qkv attn.proj mlp.gate_proj mlp.down_proj"
    return _tower(own, _qwen_merger(own, "out_hidden_size"), gated=True, names=names)


def _qwen3(keys: Keys, _: int) -> Tower:
    own, names = keys.inner("vision_config"), "attn.qkv attn.proj mlp.linear_fc1 mlp.linear_fc2"
    mergers = 1 + len(own.listed("deepstack_visual_indexes", int) or ())
    positions = own.size("num_position_embeddings") * _hidden(own)
    return _tower(own, positions + mergers * _qwen_merger(own, "out_hidden_size"), names=names)


def _glm(keys: Keys, _: int) -> Tower:
    own = keys.inner("vision_config")
    merged, inner = own.size("spatial_merge_size") ** 2, own.size("projection_intermediate_size")
    result = own.size("out_hidden_size")
    return _tower(own, result * (merged * _hidden(own) + result + 3 * inner), gated=True)


def _minimax(keys: Keys, text: int) -> Tower:
    own, inner = keys.inner("vision_config"), keys.size("projector_hidden_size")
    merging = own.inner("img_token_compression_config").optional("spatial_merge_size")
    merged = (merging or own.size("spatial_merge_size")) ** 2
    return _tower(own, inner * (_hidden(own) + text * (2 + merged)))


def _kimi(keys: Keys, text: int) -> Tower:
    own = keys.inner("vision_config")
    if not (kernel := own.listed("merge_kernel_size", int)):
        own.lacks("merge_kernel_size")
    sides = (own.size(f"pos_emb_{side}", f"init_pos_emb_{side}") for side in ("height", "width"))
    merger = _merger(_hidden(own) * math.prod(kernel or ()), text)
    return _tower(own, math.prod(sides) * _hidden(own) + merger)


def _gemma(keys: Keys, text: int) -> Tower:
    own = keys.inner("vision_config")
    positions = (own.size("image_size") // own.size("patch_size")) ** 2
    return _tower(own, (positions + text) * _hidden(own))


TOWERS: dict[str, Callable[[Keys, int], Tower]] = {
    "gemma3": _gemma,
    "glm5_next": _glm,
    "minimax_m3_vl": _minimax,
    "qwen2_vl": _qwen2,
    "qwen2_5_vl": _qwen2_5,
    **dict.fromkeys(("kimi_k25", "kimi_k3", "kimi_k31"), _kimi),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3),
}
"""By the whole model's `model_type`. Each takes its config, and the language part's hidden size."""
