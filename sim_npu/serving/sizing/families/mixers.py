"""How each family's `config.json` describes the attention of its layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sim_npu.errors import UnsupportedError
from sim_npu.files.config_keys import Keys
from sim_npu.serving.sizing.parts import (
    Compressed,
    Delta,
    Grouped,
    Indexer,
    Latent,
    Mixer,
)

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_INDEXED = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")


def _kinds(keys: Keys, layers: range, *known: str) -> list[str] | None:
    """The config's own list of each layer's attention, if it has one."""
    kinds = keys.listed("layer_types", str, len(layers))
    if other := next((kind for kind in kinds or () if kind not in known), None):
        model = str(keys.values.get("model_type"))
        raise UnsupportedError(
            f"The model {model[:80]!r} has layers of {other[:80]!r}, which are not modelled."
        )
    return kinds


def _every(period: int, layers: range, others: str) -> list[str]:
    """The last layer of each period has full attention."""
    return [others if (at + 1) % period else _FULL for at in layers]


def _grouped(keys: Keys, *, divides: bool = False) -> Grouped:
    """`divides` says that the family's heads share out the hidden size, unless a width is given."""
    heads, width = keys.size("num_attention_heads"), keys.optional("head_dim")
    if divides and not width and not (width := keys.size("hidden_size") // heads):
        keys.require_all()
        raise keys.wrong("hidden_size", f"no less than the {heads} heads, or a head_dim")
    as_many = keys.values.get("model_type") == "llama"  # Its first configs had no such key.
    kv_heads = (keys.optional if as_many else keys.stated)("num_key_value_heads")
    return Grouped(heads=heads, kv_heads=kv_heads or heads, width=width or keys.size("head_dim"))


def windowed(
    keys: Keys, layers: range, *, usual: Callable[[Keys, range], list[str]], divides: bool = False
) -> list[Mixer]:
    full = _grouped(keys, divides=divides)
    kinds = _kinds(keys, layers, _FULL, _SLIDING) or usual(keys, layers)
    window = keys.size("sliding_window") if _SLIDING in kinds else 0
    return [replace(full, window=window) if kind == _SLIDING else full for kind in kinds]


def all_alike(keys: Keys, layers: range) -> list[str]:
    slides = keys.optional("sliding_window") and keys.flag("use_sliding_window", True)
    return [_SLIDING if slides else _FULL] * len(layers)


def upper_layers_slide(keys: Keys, layers: range) -> list[str]:
    slides = keys.flag("use_sliding_window") and keys.stated("sliding_window")
    first = keys.stated("max_window_layers") if slides else len(layers)
    return [_FULL if at < first else _SLIDING for at in layers]


def qwen3(keys: Keys, layers: range) -> list[Mixer]:
    """vLLM gives its layers a window only if all have one."""
    mixers = windowed(keys, layers, usual=upper_layers_slide)
    return mixers if len(set(mixers)) == 1 else [_grouped(keys)] * len(layers)


def alternating(_: Keys, layers: range) -> list[str]:
    return _every(2, layers, _SLIDING)


def by_pattern(keys: Keys, layers: range) -> list[str]:
    return _every(keys.size("sliding_window_pattern"), layers, _SLIDING)


def gated_delta(keys: Keys, layers: range) -> list[Mixer]:
    full = replace(_grouped(keys), gated=keys.flag("attn_output_gate", True))
    linear = Delta(
        key_heads=keys.size("linear_num_key_heads"),
        heads=keys.size("linear_num_value_heads"),
        key_width=keys.size("linear_key_head_dim"),
        width=keys.size("linear_value_head_dim"),
        taps=keys.size("linear_conv_kernel_dim"),
        float32=keys.values.get("mamba_ssm_dtype") == "float32"
        and keys.values.get("model_type") != "qwen3_next",  # vLLM ignores the key there.
    )
    kinds = _kinds(keys, layers, _FULL, _LINEAR)
    kinds = kinds or _every(keys.size("full_attention_interval"), layers, _LINEAR)
    return [linear if kind == _LINEAR else full for kind in kinds]


def block_sparse(keys: Keys, layers: range) -> list[Mixer]:
    full, own = _grouped(keys), keys.inner("sparse_attention_config")
    kinds = _kinds(keys, layers, _FULL, *_INDEXED)
    sparse = own.listed("sparse_attention_freq", int, len(layers)) or [0] * len(layers)
    if not any(sparse := [kind != _FULL for kind in kinds] if kinds else sparse):
        return [full] * len(layers)
    block = own.optional("sparse_block_size") or keys.size("index_block_size")
    indexer = Indexer(
        heads=own.optional("sparse_num_index_heads") or keys.size("index_n_heads"),
        width=own.optional("sparse_index_dim") or keys.size("index_head_dim"),
        top_k=block * (own.optional("sparse_topk_blocks") or keys.size("index_topk_blocks")),
        pool=block,
    )
    return [replace(full, indexer=indexer) if each else full for each in sparse]


def _latent(keys: Keys) -> Latent:
    return Latent(
        heads=keys.size("num_attention_heads"),
        query_rank=keys.stated("q_lora_rank"),
        rank=keys.size("kv_lora_rank"),
        nope=keys.size("qk_nope_head_dim"),
        rope=keys.stated("qk_rope_head_dim"),
        value=keys.size("v_head_dim"),
        gated=keys.flag("mla_use_output_gate"),
    )


def _indexer(keys: Keys) -> Indexer:
    heads, width = keys.size("index_n_heads", "index_num_heads"), keys.size("index_head_dim")
    return Indexer(heads=heads, width=width, top_k=keys.size("index_topk"))


def deepseek(keys: Keys, layers: range) -> list[Mixer]:
    """vLLM gives any of these an indexer if the config has a top-k."""
    if keys.optional("index_topk"):
        return with_indexer(keys, layers)
    _kinds(keys, layers, _FULL)
    return [_latent(keys)] * len(layers)


def with_indexer(
    keys: Keys, layers: range, pool: int = 1, others: Sequence[str] = ()
) -> list[Mixer]:
    _kinds(keys, layers, _FULL, *_INDEXED, *others)
    latent, indexer = _latent(keys), replace(_indexer(keys), pool=pool)
    skipped = _borrowers(keys, layers)
    listed = keys.listed("indexer_types", str, len(layers))  # vLLM does not read this one.
    borrowed = [kind == "shared" for kind in listed] if listed else skipped
    return [
        replace(latent, indexer=replace(indexer, borrowed=borrowed[at], cached=not skipped[at]))
        for at in layers
    ]


def _borrowers(keys: Keys, layers: range) -> list[bool]:
    """Which layers take an earlier layer's choice of keys."""
    if isinstance(pattern := keys.values.get("index_topk_pattern"), str):
        keys = Keys({**keys.values, "index_topk_pattern": list(pattern)})
    if kinds := keys.listed("index_topk_pattern", str, len(layers)):
        return [kind in ("S", "shared") for kind in kinds]
    period, offset = keys.optional("index_topk_freq") or 1, "index_skip_topk_offset"
    first = keys.optional(offset) if offset in keys.values else 2
    return [max(at - first + 1, 0) % period > 0 for at in layers]


def _with_kimi_delta(keys: Keys, layers: range, full: Sequence[Mixer]) -> list[Mixer]:
    own = keys.inner("linear_attn_config")
    if kinds := _kinds(keys, layers, _FULL, _LINEAR, *_INDEXED):
        numbers = [at + 1 for at in layers if kinds[at] == _LINEAR]
    elif (listed := own.listed("kda_layers", int)) is None:
        keys.lacks("layer_types")
        numbers = []
    else:
        numbers = listed
    heads = own.optional("num_heads") or keys.size("linear_num_heads")
    width = own.optional("head_dim") or keys.size("linear_head_dim")
    linear = Delta(
        key_heads=heads,
        heads=heads,
        key_width=width,
        width=width,
        taps=own.optional("short_conv_kernel_size") or keys.size("linear_conv_kernel_dim"),
        by_channel=True,
        narrow_gate=not own.flag("use_full_rank_gate"),
    )
    return [linear if at + 1 in numbers else full[at] for at in layers]


def kimi(keys: Keys, layers: range) -> list[Mixer]:
    """Its lists count layers from 1."""
    latent, own = _latent(keys), keys.inner("dsa_config")
    indexed = own.listed("dsa_layers", int) or own.listed("layers", int) or ()
    full = [
        replace(latent, indexer=_indexer(own)) if at + 1 in indexed else latent for at in layers
    ]
    return _with_kimi_delta(keys, layers, full)


def glm_flash(keys: Keys, layers: range) -> list[Mixer]:
    if "layer_types" not in keys.values:
        keys.lacks("layer_types")
    full = with_indexer(keys, layers, keys.size("index_kpool"), [_LINEAR])
    return _with_kimi_delta(keys, layers, full)


def compressed(keys: Keys, layers: range) -> list[Mixer]:
    kinds = _kinds(
        keys, layers, _SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"
    )
    if kinds:
        ratios = [kind != _SLIDING and keys.inner("compress_rates").size(kind) for kind in kinds]
    elif not (ratios := keys.listed("compress_ratios", int, len(layers)) or []):
        keys.lacks("compress_ratios")
    if not set(ratios) <= {0, 1, 4, 128}:
        raise UnsupportedError("Entries of other than 4 or 128 tokens are not modelled.")
    windowed = Compressed(
        heads=keys.size("num_attention_heads"),
        width=keys.size("head_dim"),
        query_rank=keys.size("q_lora_rank"),
        output_rank=keys.size("o_lora_rank"),
        groups=keys.size("o_groups"),
        window=keys.size("sliding_window"),
        ratio=0,
    )
    return [
        replace(windowed, ratio=ratio, indexer=_indexer(keys) if ratio == 4 else None)
        if ratio > 1
        else windowed
        for ratio in ratios or [0] * len(layers)
    ]
