"""The launches of a decode step, as descriptors that the gate can judge."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sim_npu import ops
from sim_npu.device import Device
from sim_npu.errors import LaunchError
from sim_npu.runtime import Launcher
from sim_npu.serving.sizing.deployment import Deployment, Matrix, share
from sim_npu.tensor import DType, Format, TensorDesc, nz_shape

_NONE = TensorDesc()
_PACKED: dict[str, Any] = {"layout_query": "TND", "layout_key": "PA_BSND"}


class Launch(NamedTuple):
    operator: type[ops.Operator]
    params: dict[str, Any]
    inputs: list[TensorDesc]

    def refusal(self, device: Device) -> LaunchError | None:
        try:
            Launcher(self.operator(**self.params), device).infer_shape(self.inputs)
        except LaunchError as error:
            return error
        return None


def _ints(*shape: int, dtype: str = "int32") -> TensorDesc:
    return TensorDesc(dtype, shape)


class Step:
    """One token for each of `batch` sequences."""

    def __init__(self, deployment: Deployment, batch: int) -> None:
        self.d, self.batch = deployment, batch
        pages = share(deployment.context_len, deployment.block_size)
        self.pool = batch * pages, deployment.block_size
        self.table, self.lengths = _ints(batch, pages), _ints(batch)

    def _half(self, *shape: int) -> TensorDesc:
        return TensorDesc(self.d.half, shape)

    def routes(self) -> list[Launch]:
        """The operators that could each do the attention, the usual one first."""
        latent = self.d.model.latent
        if latent is None:
            return self._grouped_routes()
        mla, fused = self._latent_routes(latent.softmax_scale)
        if not latent.index_topk or ops.MultiLatentAttention(**mla.params).mode.nz:
            return [mla, fused] if self.d.cache_mode == "krope_ctkv" else [mla]
        query, rope, latents, keys, *_ = mla.inputs
        chosen = _ints(self.batch, 1, latent.index_topk)
        inputs = [query, latents, latents, chosen, rope, keys, self.table, *[self.lengths] * 2]
        return [Launch(ops.SparseFlashAttention, _PACKED, inputs)]

    def _fused(self, kv_heads: int, *inputs: TensorDesc) -> Launch:
        params = {"num_heads": self.d.heads, "num_key_value_heads": kv_heads}
        inputs += (*[_NONE] * (7 - len(inputs)), self.lengths, self.table, *[_NONE] * 3)
        options = {"input_layout": "BNSD", "block_size": self.d.block_size}
        return Launch(ops.FusedInferAttentionScore, params | options, list(inputs))

    def _grouped_routes(self) -> list[Launch]:
        d, width = self.d, self.d.model.head_dim
        cache = TensorDesc(d.cache_parts[0][0], (*self.pool, d.kv_heads, width))
        params = {"head_num": d.heads, "kv_head_num": d.kv_heads, "qk_scale": width**-0.5}
        inputs = [self._half(self.batch, d.heads, width), cache, cache, self.table, self.lengths]
        merged = TensorDesc(cache.dtype, (*self.pool, d.kv_heads * width))
        fused = self._fused(d.kv_heads, self._half(self.batch, d.heads, 1, width), merged, merged)
        return [Launch(ops.PagedAttention, params, inputs), fused]

    def _latent_routes(self, scale: float) -> list[Launch]:
        d, parts = self.d, self.d.cache_parts[:2]
        params: dict[str, Any] = {"head_num": d.heads, "kv_head_num": 1}
        params |= {"qk_scale": scale, "cache_mode": d.cache_mode}
        mode = ops.MultiLatentAttention(**params).mode

        def cache(dtype: DType, width: int) -> TensorDesc:
            if mode.nz:
                return TensorDesc(dtype, nz_shape((*self.pool, width), dtype), Format.FRACTAL_NZ)
            return TensorDesc(dtype, (*self.pool, 1, width))

        inputs = [
            *(TensorDesc(dtype, (self.batch, d.heads, width)) for dtype, width in parts),
            *(cache(*part) for part in parts),
            *(self.table, self.lengths, *[TensorDesc("float32", (d.heads,))] * (2 * mode.int8)),
        ]
        query, rope = (self._half(self.batch, d.heads, 1, width) for _, width in parts)
        keys, ropes = (self._half(self.pool[0], 1, d.block_size, width) for _, width in parts)
        fused = self._fused(1, query, keys, keys, rope, ropes)
        return [Launch(ops.MultiLatentAttention, params, inputs), fused]

    def others(self) -> Iterator[Launch]:
        d, m, batch = self.d, self.d.model, self.batch
        rows = self._half(batch, m.hidden)
        yield Launch(ops.AddRmsNorm, {}, [rows, rows, self._half(m.hidden)])
        yield from self._cache_write()
        kinds = {at in m.expert_layers for at in range(m.layers)}
        for matrix in (*d.attention, *(x for kind in kinds for x in d.mlp(experts=kind)), d.head):
            yield self._product(matrix)
            if matrix.name == "gate and up":
                yield Launch(ops.SwiGlu, {}, [self._half(batch, matrix.columns)])
        if m.expert_layers:
            yield from self._experts(batch * d.data)

    def _product(self, matrix: Matrix) -> Launch:
        shape = self.batch, matrix.rows
        if matrix.itemsize >= 2:
            weight = self._half(matrix.columns, matrix.rows)
            return Launch(ops.Linear, {"has_bias": False}, [self._half(*shape), weight])
        factors = (_ints(*each, dtype="int8") for each in (shape, (matrix.rows, matrix.columns)))
        scale, per_token = (TensorDesc("float32", (n,)) for n in (matrix.columns, self.batch))
        inputs = [*factors, scale, _NONE, per_token, _NONE]
        return Launch(ops.QuantMatmul, {"output_dtype": self.d.half}, inputs)

    def _cache_write(self) -> Iterator[Launch]:
        d, batch = self.d, self.batch
        if (c := d.model.latent) is None:
            row = d.kv_heads, d.model.head_dim
            new, cache = self._half(batch, *row), self._half(*self.pool, *row)
            yield Launch(ops.ReshapeAndCache, {}, [new, new, cache, cache, self.lengths])
            return
        latent, rope = c.kv_lora_rank, c.qk_rope_head_dim
        if (latent, rope) == (512, 64):  # Other widths get this far only with lifted limits.
            angles, query = self._half(batch, 1, 1, rope), self._half(batch, d.heads, 1, rope)
            yield Launch(ops.InterleaveRope, {}, [query, angles, angles])
            caches = (self._half(*self.pool, 1, n) for n in (rope, latent))
            inputs = [self._half(batch, 1, 1, latent + rope), self._half(latent), angles, angles]
            inputs += [_ints(batch, dtype="int64"), *caches, *[_NONE] * 5]
            yield Launch(ops.KvRmsNormRopeCache, {"cache_mode": "pa"}, inputs)
        if c.index_topk:
            heads, width = c.index_n_heads or 64, c.index_head_dim or 128
            inputs = [self._half(batch, heads, width), self._half(*self.pool, 1, width)]
            inputs += [self._half(batch, heads), self.table, self.lengths, self.lengths]
            yield Launch(ops.LightningIndexer, _PACKED | {"sparse_count": c.index_topk}, inputs)

    def _experts(self, tokens: int) -> Iterator[Launch]:
        d, m = self.d, self.d.model
        yield Launch(ops.MoeGatingTopK, {"k": m.top_k}, [self._half(tokens, m.experts), _NONE])
        inputs = [self._half(tokens, m.hidden), _ints(tokens, m.top_k), _NONE, _NONE]
        yield Launch(ops.MoeInitRouting, {"expert_num": m.experts}, inputs)
        for _, rows, columns, _ in d.expert:
            factors = self._half(tokens * m.top_k, rows), self._half(d.held_experts, rows, columns)
            groups = _ints(d.held_experts, dtype="int64")
            yield Launch(ops.GroupedMatmul, {}, [*factors, *[_NONE] * 5, groups])
