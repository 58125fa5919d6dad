"""DeepSeek's attention layer: as one graph on the device, and as weights in its order."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from sim_npu import ops
from sim_npu.files.model_config import ModelConfig
from sim_npu.gate import Rule, parameter
from sim_npu.graph import Graph, GraphBuilder, GraphOperator
from sim_npu.ops.define.params import Choice, Float, Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, lengths_array, normal, paged_cache
from sim_npu.tensor import DType

__all__ = ["AttentionLayer", "DeepseekAttention"]

LATENT, ROPE, NOPE, QUERY_RANK = 512, 64, 128, 1536
EPSILON = 1e-6
"""DeepSeek's, and the only one that MlaPreprocess's fixed route can use."""

_WIDTHS = {
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROPE,
    "qk_nope_head_dim": NOPE,
    "q_lora_rank": QUERY_RANK,
}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_BLOCK_SIZE, _MAX_SAMPLE_WEIGHTS = 128, 1 << 29


class Half(Choice):
    FLOAT16 = 1
    BFLOAT16 = 27
    BF16 = 27


@register
@dataclass(frozen=True, kw_only=True)
class DeepseekAttention(GraphOperator):
    """One decode step of a DeepSeek attention layer, as a graph of the device's operators.

    Takes one token's hidden state for each sequence, after the decoder layer's input norm. Writes
    its latent and rotary key to the two caches in place, attends, and returns hidden states.
    contextLens counts the new token. The device's library has the nodes but no such operator.
    """

    head_num: int = param(16, Int(), "Attention heads.")
    hidden_size: int = param(2048, Int(), "Width of the hidden states.")
    q_lora_rank: int = param(0, Int(), "Width of the compressed query; 0 if there is none.")
    qk_nope_head_dim: int = param(NOPE, Int(), "Width of a query head, less its 64 rotary columns.")
    v_head_dim: int = param(128, Int(), "Width of a value head.")
    qk_scale: float = param((NOPE + ROPE) ** -0.5, Float(), "What multiplies the scores.")
    epsilon: float = param(EPSILON, Float(), "Of the norms of the latent and the compressed query.")
    dtype: int | str = param(
        Half.BFLOAT16,
        Int(choices=Half),
        "As declared in listings and plans; a launch takes either.",
    )

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "low-rank-query": {"hidden_size": 256, "q_lora_rank": 96},
        "full-query": {"hidden_size": 256},
    }

    @classmethod
    def from_config(cls, config: ModelConfig, dtype: Any = "bfloat16") -> Self:
        if (widths := (config.kv_lora_rank, config.qk_rope_head_dim)) != (LATENT, ROPE):
            raise ValueError(
                "The device's latent attention takes a kv_lora_rank and qk_rope_head_dim of "
                f"{(LATENT, ROPE)}, got {widths}."
            )
        if config.hidden_size is None:
            raise ValueError("The config lacks hidden_size. Pass the model's whole config.")
        return cls(
            head_num=config.num_attention_heads,
            hidden_size=config.hidden_size,
            q_lora_rank=config.q_lora_rank or 0,
            qk_nope_head_dim=config.qk_nope_head_dim,
            v_head_dim=config.v_head_dim,
            qk_scale=config.softmax_scale,
            dtype=DType.of(dtype).numpy.name,
        )

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """By input name. `down` has the rows of the latent, the rotary key and the query."""
        heads, rank, value = self.head_num, self.q_lora_rank, self.v_head_dim
        query = heads * (self.qk_nope_head_dim + ROPE)
        return {
            "down": (LATENT + ROPE + (rank or query), self.hidden_size),
            **({"queryGain": (rank,), "queryUp": (query, rank)} if rank else {}),
            "latentGain": (LATENT,),
            "keyUp": (heads, self.qk_nope_head_dim, LATENT),
            "valueUp": (heads, value, LATENT),
            "outputWeight": (self.hidden_size, heads * value),
        }

    def creation_rules(self) -> Iterator[Rule]:
        sizes = self.head_num, self.hidden_size, self.qk_nope_head_dim, self.v_head_dim
        yield parameter(
            "deepseek.sizes",
            "headNum, hiddenSize, qkNopeHeadDim and vHeadDim of at least 1, qLoraRank at least 0",
            min(sizes) > 0 and self.q_lora_rank >= 0,
            ", ".join(map(str, (*sizes, self.q_lora_rank))),
            "Take them from the model's config.json.",
        )
        known, text = isinstance(self.dtype, Half), "dtype to be float16 (1) or bfloat16 (27)"
        yield parameter("deepseek.dtype", text, known, str(self.dtype), "Use one of them.")
        yield from super().creation_rules()

    def graph(self) -> Graph:
        b, heads, half = GraphBuilder(self.name), self.head_num, DType.of(self.dtype)
        nope, weights = self.qk_nope_head_dim, self.weight_shapes()
        b.input("hidden", half, ("T", self.hidden_size))
        b.input("cos", half, ("T", ROPE))
        b.input("sin", half, ("T", ROPE))
        b.input("slots", "int32", ("T",))
        pages = b.input("blockTables", "int32", ("T", "M")), b.input("contextLens", "int32", ("T",))
        caches = [
            b.input(name, half, ("N", _BLOCK_SIZE, 1, width))
            for name, width in (("kvCache", LATENT), ("kvCacheRope", ROPE))
        ]
        for name, shape in weights.items():
            b.input(name, half, shape)

        def node(operator: ops.Operator, *inputs: Any, to: str) -> None:
            b.add(operator, *inputs, outputs=to.split())

        def split(axis: int, *sizes: int) -> ops.Split:
            return ops.Split(split_dim=axis, split_num=len(sizes), split_sizes=sizes)

        def by_head(tensor: str, count: int = heads) -> Any:
            return b.reshape(tensor, ("d0", count, -1))

        linear = ops.Linear(has_bias=False)
        absorb = ops.Linear(has_bias=False, matmul_type="ein_sum", transpose_b=False)
        expand = ops.Linear(has_bias=False, matmul_type="ein_sum")
        norm = ops.RmsNorm(layer_type="norm", epsilon=self.epsilon)
        attend = ops.MultiLatentAttention(
            head_num=heads, kv_head_num=1, qk_scale=self.qk_scale, cache_mode="krope_ctkv"
        )
        parts = split(1, LATENT, ROPE, weights["down"][0] - LATENT - ROPE)
        node(linear, "hidden", "down", to="projected")
        if self.q_lora_rank:
            node(parts, "projected", to="rawLatent rawKeyRope rawCompressed")
            node(norm, "rawCompressed", "queryGain", to="compressed")
            node(linear, "compressed", "queryUp", to="query")
        else:
            node(parts, "projected", to="rawLatent rawKeyRope query")
        node(norm, "rawLatent", "latentGain", to="latent")
        node(split(2, nope, ROPE), by_head("query"), to="queryNope rawQueryRope")
        rotary = b.reshape("rawQueryRope", ("d0", -1)), "rawKeyRope"
        # With a row of angles for each token, Rope never reads its lengths: `slots` fills the slot.
        node(ops.Rope(rotary_coeff=2), *rotary, "cos", "sin", "slots", to="queryRope keyRope")
        b.add(ops.ReshapeAndCache(), by_head("latent", 1), by_head("keyRope", 1), *caches, "slots")
        node(absorb, "queryNope", "keyUp", to="absorbed")
        node(attend, "absorbed", by_head("queryRope"), *caches, *pages, to="attended")
        node(expand, "attended", "valueUp", to="values")
        node(linear, b.reshape("values", ("d0", -1)), "outputWeight", to="output")
        return b.build("output")

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, which count the new token, `blocks` and `table_width`."""
        return _sample_step(self, rng, dtype, **sizes) | _sample_weights(self, rng, dtype)


def _sample_step(
    p: DeepseekAttention,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Any = (130, 17),
    blocks: int | None = None,
    table_width: int | None = None,
) -> dict[str, np.ndarray]:
    lengths = lengths_array(lengths, "lengths")
    if not lengths.all():
        raise ValueError("lengths count the new token, so each must be at least 1.")
    if (p.hidden_size + p.head_num * LATENT) * len(lengths) > _MAX_SAMPLE_WEIGHTS:
        raise ValueError(f"{len(lengths)} hidden states of this layer are too many to generate.")
    parts = [(LATENT, dtype), (ROPE, dtype)]
    table, caches = paged_cache(
        rng, lengths, parts, block_size=_BLOCK_SIZE, blocks=blocks, table_width=table_width
    )
    page, row = np.divmod(lengths - 1, _BLOCK_SIZE)
    block = table[np.arange(len(lengths)), page]
    for cache in caches:
        cache[block, row] = np.nan  # Until the layer writes it.
    angles = np.tile(rng.uniform(0, 2 * np.pi, (len(lengths), ROPE // 2)), 2)
    return {
        "hidden": normal(rng, (len(lengths), p.hidden_size), dtype),
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
        "slots": (block * _BLOCK_SIZE + row).astype(np.int32),
        "blockTables": table,
        "contextLens": lengths,
        "kvCache": caches[0],
        "kvCacheRope": caches[1],
    }


def _sample_weights(
    p: DeepseekAttention, rng: np.random.Generator, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """Each keeps unit variance, except that the queries are grown until the softmax is peaked."""
    shapes = p.weight_shapes()
    if (count := sum(map(math.prod, shapes.values()))) > _MAX_SAMPLE_WEIGHTS:
        raise ValueError(f"The layer has {count} weights; at most {_MAX_SAMPLE_WEIGHTS} are made.")
    weights = {
        name: normal(rng, shape, dtype, shape[-1] ** -0.5)
        if len(shape) > 1
        else rng.uniform(0.5, 1.5, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    to_query = weights["queryUp"] if p.q_lora_rank else weights["down"][LATENT + ROPE :]
    to_query *= dtype.type(SCORE_SPREAD / (p.qk_scale * (p.qk_nope_head_dim + ROPE) ** 0.5))
    return weights


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AttentionLayer:
    """Float32 weights, and the plain matrix products that lie between the attention operators.

    `hidden` is always the residual stream `[T, hidden_size]`, before the layer's input norm.
    """

    config: ModelConfig
    input_gain: np.ndarray
    down: np.ndarray
    """`[2112, hidden_size]`: rows of the latent, the rotary key and the compressed query."""
    query_gain: np.ndarray
    query_up: np.ndarray
    """`[H, 192, 1536]`: a head's 128 plain rows, then its 64 rotary ones."""
    latent_gain: np.ndarray
    key_up: np.ndarray
    """`[H, 128, 512]`"""
    value_up: np.ndarray
    """`[H, v_head_dim, 512]`"""
    output: np.ndarray
    """`[hidden_size, H * v_head_dim]`"""

    @classmethod
    def from_hugging_face(
        cls, weights: Mapping[str, Any], config: ModelConfig, *, prefix: str = ""
    ) -> Self:
        """Reads a decoder layer's `input_layernorm.weight` and `self_attn.*.weight` arrays.

        The device rotates halves, so if the model rotates interleaved pairs, the rotary rows of
        queries and keys are permuted alike. That leaves their products as they were.

        Args:
            prefix: what precedes those names, such as "model.layers.0.".
        """
        for name, width in _WIDTHS.items():
            if getattr(config, name) != width:
                raise ValueError(
                    f"MlaPreprocess is built for {name} {width}, got {getattr(config, name)}. "
                    "Project such a model yourself and store its keys with ReshapeAndCache."
                )
        if config.hidden_size is None:
            raise ValueError("The config lacks hidden_size. Pass the model's whole config.")
        size, heads, value = config.hidden_size, config.num_attention_heads, config.v_head_dim

        def read(name: str, *shape: int) -> np.ndarray:
            return read_weight(weights, prefix + name, shape)

        order = rotary_order(config)
        key_down = read("self_attn.kv_a_proj_with_mqa", LATENT + ROPE, size)
        query_down = read("self_attn.q_a_proj", QUERY_RANK, size)
        query_up = read("self_attn.q_b_proj", heads * (NOPE + ROPE), QUERY_RANK)
        up = read("self_attn.kv_b_proj", heads * (NOPE + value), LATENT).reshape(heads, -1, LATENT)
        return cls(
            config=config,
            input_gain=read("input_layernorm", size),
            down=np.vstack([key_down[:LATENT], key_down[LATENT + order], query_down]),
            query_gain=read("self_attn.q_a_layernorm", QUERY_RANK),
            query_up=query_up.reshape(heads, -1, QUERY_RANK).take(np.r_[:NOPE, NOPE + order], 1),
            latent_gain=read("self_attn.kv_a_layernorm", LATENT),
            key_up=up[:, :NOPE].copy(),
            value_up=up[:, NOPE:].copy(),
            output=read("self_attn.o_proj", size, heads * value),
        )

    def normed(self, hidden: np.ndarray) -> np.ndarray:
        """After the input norm, `[T, hidden_size]`."""
        if np.shape(hidden)[1:] != self.input_gain.shape:
            raise ValueError(
                f"Expected hidden states [T, {len(self.input_gain)}], got {list(np.shape(hidden))}."
            )
        return _norm(hidden, self.input_gain)

    def latent(self, hidden: np.ndarray) -> np.ndarray:
        """What is cached, `[T, 512]`."""
        return _norm(self.normed(hidden) @ self.down[:LATENT].T, self.latent_gain)

    def compressed_query(self, hidden: np.ndarray) -> np.ndarray:
        """After its norm, `[T, 1536]`."""
        return _norm(self.normed(hidden) @ self.down[-QUERY_RANK:].T, self.query_gain)

    def query(self, hidden: np.ndarray) -> np.ndarray:
        """The query as prefill takes it, not absorbed and less its rotary part: `[T, H, 128]`."""
        return _per_head(self.compressed_query(hidden), self.query_up)[..., :NOPE]

    def keys(self, latents: np.ndarray) -> np.ndarray:
        """Expands cached latents `[T, 512]` to `[T, H, 128]`."""
        return _per_head(latents, self.key_up)

    def values(self, latents: np.ndarray) -> np.ndarray:
        """Expands latents `[T, 512]`, or paged attention's `[T, H, 512]`, to `[T, H, v]`."""
        return _per_head(latents, self.value_up)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Takes attended values `[T, H, v]` to the layer's output, `[T, hidden_size]`."""
        return _float32(values).reshape(len(values), self.output.shape[1]) @ self.output.T


def rotary_order(config: ModelConfig) -> np.ndarray:
    """The order of rotary rows in which rotating halves does what the model's rotation does."""
    return np.r_[0:ROPE:2, 1:ROPE:2] if config.rope_interleave else np.arange(ROPE)


def read_weight(weights: Mapping[str, Any], module: str, shape: tuple[int, ...]) -> np.ndarray:
    """A module's weight in float32, if it has this shape, finite values and no bias."""
    name = f"{module}.weight"
    if name not in weights:
        raise ValueError(f"The weights lack {name!r}. Pass a decoder layer's, and their prefix.")
    if f"{module}.bias" in weights:
        raise ValueError(f"Expected a layer without biases, got '{module}.bias'.")
    array = np.asarray(weights[name])
    if array.dtype.name not in _FLOATS:
        raise ValueError(f"Expected {name} in 16 to 64-bit floats, got {array.dtype}. Dequantise.")
    if array.shape != shape:
        raise ValueError(
            f"Expected {name} to be {list(shape)} by the config, got {list(array.shape)}."
        )
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise ValueError(f"Expected {name} to be finite, got NaN or infinity.")
    return array


def _per_head(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`[T, K]` or `[T, H, K]` through `[H, N, K]`, giving `[T, H, N]`."""
    if np.ndim(x) == 3:
        return (_float32(x).swapaxes(0, 1) @ weight.mT).swapaxes(0, 1)
    return (_float32(x) @ weight.reshape(-1, weight.shape[2]).T).reshape(-1, *weight.shape[:2])


def _norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
    x = _float32(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + EPSILON) * gain


def _float32(x: np.ndarray) -> np.ndarray:
    return np.asarray(x, np.float32)
