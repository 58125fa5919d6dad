"""DeepSeek's attention layer as one graph on the device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from sim_npu import ops
from sim_npu.files.model_config import ModelConfig
from sim_npu.gate import Rule
from sim_npu.graph import Graph, GraphBuilder
from sim_npu.graph.graph import GraphOperator
from sim_npu.graph.nodes import View
from sim_npu.ops.attention.sparse.indexer import LightningIndexer
from sim_npu.ops.attention.sparse.operators import SparseFlashAttention
from sim_npu.ops.define.conditions import Require, at_creation
from sim_npu.ops.define.params import Choice, Float, Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, lengths_array, normal, paged_cache
from sim_npu.ops.matmul.linear import Linear
from sim_npu.ops.norm.layer_norm import AclLayerNorm
from sim_npu.ops.widths import FIXED_EPSILON, LATENT, PLAIN, ROPE
from sim_npu.tensor import DType

INDEX_WIDTH = 128
_BLOCK_SIZE, _MAX_SAMPLE_WEIGHTS = 128, 1 << 29
_LINEAR, _PAGES = Linear(has_bias=False), ("blockTables", "contextLens")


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

    With `indexTopk` it is DeepSeek-V3.2's: an indexer keeps keys of its own in indexCache, and
    picks the tokens that are attended. contextLens is then read from the device.
    """

    head_num: int = param(16, Int(), "Attention heads.")
    hidden_size: int = param(2048, Int(), "Width of the hidden states.")
    q_lora_rank: int = param(0, Int(), "Width of the compressed query; 0 if there is none.")
    qk_nope_head_dim: int = param(PLAIN, Int(), "Width of a query head without its rotary part.")
    v_head_dim: int = param(128, Int(), "Width of a value head.")
    qk_scale: float = param((PLAIN + ROPE) ** -0.5, Float(), "What multiplies the scores.")
    epsilon: float = param(FIXED_EPSILON, Float(), "Of the latent's norm and the query's.")
    dtype: int | str = param(
        Half.BFLOAT16,
        Int(choices=Half),
        "As declared in listings and plans; a launch takes either.",
    )
    index_topk: int = param(0, Int(), "How many tokens a query attends to; 0 for all.")
    index_heads: int = param(64, Int(), "The indexer's heads.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "low-rank-query": {"hidden_size": 256, "q_lora_rank": 96},
        "full-query": {"hidden_size": 256},
        "sparse": {"hidden_size": 256, "q_lora_rank": 96, "index_topk": 256, "index_heads": 4},
    }

    @classmethod
    def from_config(
        cls, config: ModelConfig, dtype: Any = "bfloat16", sparse: bool | None = None
    ) -> Self:
        """A model that has an indexer gets it, and so further inputs, unless `sparse=False`."""
        config.require_known_attention()
        index = {"index_topk": config.index_topk, "index_heads": config.index_n_heads or 64}
        chosen: dict[str, Any] = index if config.index_topk and (sparse or sparse is None) else {}
        if chosen and config.index_head_dim not in (None, INDEX_WIDTH):
            got = config.index_head_dim
            raise ValueError(f"The device's indexer takes an index_head_dim of 128, got {got}.")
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
            **chosen,
        )

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """By input name. `down` has the rows of the latent, the rotary key and the query, and
        `indexDown` those of the indexer's key and its heads' weights."""
        heads, rank, value = self.head_num, self.q_lora_rank, self.v_head_dim
        query = heads * (self.qk_nope_head_dim + ROPE)
        indexer = {
            "indexQueryUp": (self.index_heads * INDEX_WIDTH, rank),
            "indexDown": (INDEX_WIDTH + self.index_heads, self.hidden_size),
            **dict.fromkeys(("indexGain", "indexBias"), (INDEX_WIDTH,)),
        }
        return {
            "down": (LATENT + ROPE + (rank or query), self.hidden_size),
            **({"queryGain": (rank,), "queryUp": (query, rank)} if rank else {}),
            "latentGain": (LATENT,),
            "keyUp": (heads, self.qk_nope_head_dim, LATENT),
            "valueUp": (heads, value, LATENT),
            "outputWeight": (self.hidden_size, heads * value),
            **(indexer if self.index_topk else {}),
        }

    def creation_rules(self) -> Iterator[Rule]:
        fix = "Take them from the model's config.json."
        sizes = "min(head_num, hidden_size, qk_nope_head_dim, v_head_dim) > 0 and q_lora_rank >= 0"
        yield from at_creation(
            "deepseek",
            self,
            Require("sizes", sizes, fix),
            Require("dtype", "dtype in (FLOAT16, BF16)", "Use one of them."),
            Require("indexer", "not index_topk or min(q_lora_rank, index_heads) > 0", fix),
        )
        yield from super().creation_rules()

    def graph(self) -> Graph:
        b, heads, half = GraphBuilder(self.name), self.head_num, DType.of(self.dtype)
        nope, weights = self.qk_nope_head_dim, self.weight_shapes()
        b.input("hidden", half, ("T", self.hidden_size))
        b.input("cos", half, ("T", ROPE))
        b.input("sin", half, ("T", ROPE))
        b.input("slots", "int32", ("T",))
        b.input("blockTables", "int32", ("T", "M"))
        b.input("contextLens", "int32", ("T",))
        for name, width in self._cache_widths().items():
            b.input(name, half, ("N", _BLOCK_SIZE, 1, width))
        for name, shape in weights.items():
            b.input(name, half, shape)

        absorb = ops.Linear(has_bias=False, matmul_type="ein_sum", transpose_b=False)
        expand = ops.Linear(has_bias=False, matmul_type="ein_sum")
        norm = ops.RmsNorm(layer_type="norm", epsilon=self.epsilon)
        parts = _split(1, LATENT, ROPE, weights["down"][0] - LATENT - ROPE)
        b.add(_LINEAR, "hidden", "down", outputs="projected")
        if self.q_lora_rank:
            b.add(parts, "projected", outputs=("rawLatent", "rawKeyRope", "rawCompressed"))
            b.add(norm, "rawCompressed", "queryGain", outputs="compressed")
            b.add(_LINEAR, "compressed", "queryUp", outputs="query")
        else:
            b.add(parts, "projected", outputs=("rawLatent", "rawKeyRope", "query"))
        b.add(norm, "rawLatent", "latentGain", outputs="latent")
        b.add(_split(2, nope, ROPE), _rows("query", heads), outputs=("queryNope", "rawQueryRope"))
        _rotate(b, _rows("rawQueryRope"), "rawKeyRope", "queryRope", "keyRope")
        caches = "kvCache", "kvCacheRope"
        b.add(ops.ReshapeAndCache(), _rows("latent", 1), _rows("keyRope", 1), *caches, "slots")
        b.add(absorb, "queryNope", "keyUp", outputs="absorbed")
        if self.index_topk:
            self._attend_sparsely(b)
            b.add(expand, _rows("attended", heads), "valueUp", outputs="values")
        else:
            attend = ops.MultiLatentAttention(
                head_num=heads, kv_head_num=1, qk_scale=self.qk_scale, cache_mode="krope_ctkv"
            )
            query = "absorbed", _rows("queryRope", heads)
            b.add(attend, *query, *caches, *_PAGES, outputs="attended")
            b.add(expand, "attended", "valueUp", outputs="values")
        b.add(_LINEAR, _rows("values"), "outputWeight", outputs="output")
        return b.build("output")

    def _cache_widths(self) -> dict[str, int]:
        index = {"indexCache": INDEX_WIDTH} if self.index_topk else {}
        return {"kvCache": LATENT, "kvCacheRope": ROPE, **index}

    def _attend_sparsely(self, b: GraphBuilder) -> None:
        """The indexer rotates the first 64 channels of each head, by halves."""
        heads, norm = self.index_heads, AclLayerNorm(epsilon=FIXED_EPSILON)
        halves, join = ops.Split(split_dim=2, split_num=2), ops.Concat(concat_dim=2)
        store = ops.ReshapeAndCache(kv_cache_cfg="k_cache_v_bypass")
        indexer = LightningIndexer(layout_key="PA_BSND", sparse_count=self.index_topk)
        attend = SparseFlashAttention(layout_key="PA_BSND", scale_value=self.qk_scale)
        parts = _split(1, INDEX_WIDTH, heads)
        b.add(_LINEAR, "hidden", "indexDown", outputs="indexProjected")
        b.add(parts, "indexProjected", outputs=("indexRawKey", "indexWeights"))
        b.add(norm, "indexRawKey", "indexGain", "indexBias", outputs="indexNormed")
        b.add(_LINEAR, "compressed", "indexQueryUp", outputs="indexRawQuery")
        b.add(halves, _rows("indexRawQuery", heads), outputs=("indexQueryFirst", "indexQueryRest"))
        b.add(halves, _rows("indexNormed", 1), outputs=("indexKeyFirst", "indexKeyRest"))
        first = _rows("indexQueryFirst"), _rows("indexKeyFirst")
        _rotate(b, *first, "indexQueryRope", "indexKeyRope")
        b.add(join, _rows("indexQueryRope", heads), "indexQueryRest", outputs="indexQuery")
        b.add(join, _rows("indexKeyRope", 1), "indexKeyRest", outputs="indexKey")
        b.add(store, "indexKey", "indexCache", "slots")
        query, weights = _rows("indexQuery", 1, heads), _rows("indexWeights", 1)
        b.add(indexer, query, "indexCache", weights, *_PAGES, None, outputs="indexChosen")
        plain, rope = (_rows(x, 1, self.head_num) for x in ("absorbed", "queryRope"))
        inputs = plain, "kvCache", "kvCache", "indexChosen", rope, "kvCacheRope", *_PAGES, None
        b.add(attend, *inputs, outputs="attended")

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, which count the new token, `blocks` and `table_width`."""
        return _sample_step(self, rng, dtype, **sizes) | _sample_weights(self, rng, dtype)


def _rows(tensor: str, *axes: int) -> View:
    """A row for each token, cut along these further axes."""
    return GraphBuilder.reshape(tensor, ("d0", *axes, -1))


def _split(axis: int, *sizes: int) -> ops.Operator:
    return ops.Split(split_dim=axis, split_num=len(sizes), split_sizes=sizes)


def _rotate(b: GraphBuilder, query: View, key: View | str, *outputs: str) -> None:
    """With a row of angles for each token, Rope never reads its lengths: `slots` fills the slot."""
    b.add(ops.Rope(rotary_coeff=2), query, key, "cos", "sin", "slots", outputs=outputs)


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
    parts = [(width, dtype) for width in p._cache_widths().values()]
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
        **dict(zip(p._cache_widths(), caches, strict=True)),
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
