"""The launches of a decode step, as descriptors that the gate can judge."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sim_npu import ops
from sim_npu.device import Device
from sim_npu.errors import LaunchError
from sim_npu.runtime import Launcher
from sim_npu.serving.sizing import weights
from sim_npu.serving.sizing.deployment import Deployment, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Experts, Grouped, Latent, Mixer
from sim_npu.serving.sizing.weights import Matrix
from sim_npu.tensor import DType, Format, TensorDesc, nz_shape

_PACKED: dict[str, Any] = {"layout_query": "TND", "layout_key": "PA_BSND"}


class Launch(NamedTuple):
    operator: type[ops.Operator]
    params: dict[str, Any]
    inputs: dict[str, TensorDesc]
    """By slot. The others are left empty."""

    def refusal(self, device: Device) -> LaunchError | None:
        try:
            operator = self.operator(**self.params)
            inputs = (self.inputs.get(x.name, TensorDesc()) for x in operator.signature().inputs)
            Launcher(operator, device).infer_shape(inputs)
        except LaunchError as error:
            return error
        return None


def _launch(operator: type[ops.Operator], params: Any = (), /, **inputs: TensorDesc) -> Launch:
    return Launch(operator, dict(params), inputs)


def _ints(*shape: int, dtype: str = "int32") -> TensorDesc:
    return TensorDesc(dtype, shape)


def _floats(*shape: int) -> TensorDesc:
    return TensorDesc("float32", shape)


_METADATA = _ints(1024)


class Step:
    """One token for each of `batch` sequences."""

    def __init__(self, deployment: Deployment, batch: int) -> None:
        self.d, self.batch = deployment, batch
        pages = share(deployment.context_len, deployment.block_size)
        self.pool = batch * pages, deployment.block_size
        self.table, self.lengths, self.starts = _ints(batch, pages), _ints(batch), _ints(batch + 1)

    def _half(self, *shape: int) -> TensorDesc:
        return TensorDesc(self.d.dtype, shape)

    def choices(self) -> Iterator[list[Launch]]:
        """For each piece of work, the operators that could each do it, the usual one first."""
        d, rows = self.d, self._half(self.batch, self.d.model.hidden)
        kinds = {layer: number for number, layer in enumerate(d.model.layers)}
        for mixer in dict.fromkeys(layer.mixer for layer in kinds):
            yield from self._mixer(mixer)
        others = [_launch(ops.AddRmsNorm, x1=rows, x2=rows, gamma=self._half(d.model.hidden))]
        for layer, number in kinds.items():
            own = weights.of_layer(d, number, layer)
            others += [self._product(each) for each in own.beside_experts() if each.rows > 1]
            if own.mlp:
                others.append(_launch(ops.SwiGlu, x=self._half(self.batch, own.mlp[0].columns)))
            if layer.experts:
                others += self._experts(layer.experts, own.expert)
        yield from ([each] for each in (*others, self._product(weights.head(d))))

    def _mixer(self, mixer: Mixer) -> Iterator[list[Launch]]:
        match mixer:
            case Grouped():
                return self._grouped(mixer)
            case Latent():
                return self._latent(mixer)
            case Compressed():
                return self._compressed(mixer)
            case Delta():
                return self._delta(mixer)

    def _fused(self, heads: int, kv_heads: int, **inputs: TensorDesc) -> Launch:
        params = {"num_heads": heads, "num_key_value_heads": kv_heads}
        options = {"input_layout": "BNSD", "block_size": self.d.block_size}
        inputs |= {"actualSeqLengthsKv": self.lengths, "blockTable": self.table}
        return Launch(ops.FusedInferAttentionScore, params | options, inputs)

    def _grouped(self, m: Grouped) -> Iterator[list[Launch]]:
        batch, heads, kv_heads = self.batch, self.d.split(m.heads), self.d.split(m.kv_heads)
        query, new = (self._half(batch, count, m.width) for count in (heads, kv_heads))
        cache, merged = (self._half(*self.pool, *x) for x in (new.shape[1:], [kv_heads * m.width]))
        caches = {"keyCache": cache, "valueCache": cache}
        if index := m.indexer:
            yield [
                _launch(
                    ops.GenericBlockSparseAttention,
                    {"softmax_precision": 0},
                    q=query,
                    k=cache,
                    v=cache,
                    sparseBlockCount=_ints(kv_heads, batch),
                    sparseBlockIdx=_ints(kv_heads, batch, index.top_k // index.pool),
                    cuSeqlensQ=_ints(batch + 1, dtype="int64"),
                    sequsedKv=self.lengths,
                    blockTable=self.table,
                    metadata=_METADATA,
                )
            ]
        else:
            params = {"head_num": heads, "kv_head_num": kv_heads, "qk_scale": m.width**-0.5}
            inputs = {"query": query, "blockTables": self.table, "contextLens": self.lengths}
            rows = self._half(batch, heads, 1, m.width)
            fused = self._fused(heads, kv_heads, query=rows, key=merged, value=merged)
            yield [Launch(ops.PagedAttention, params, inputs | caches)] * (not m.window) + [fused]
        yield [_launch(ops.ReshapeAndCache, key=new, value=new, slots=self.lengths, **caches)]

    def _latent(self, m: Latent) -> Iterator[list[Launch]]:
        batch, heads = self.batch, self.d.split(m.heads)
        if m.indexer and self.d.cache_mode != "nzcache":
            yield [self._sparse(m, m.indexer.top_k)]
        else:
            yield self._dense_latent(m)
        if (m.rank, m.rope) == (512, 64):  # Other widths get this far only with lifted limits.
            angles = dict.fromkeys(("cos", "sin"), self._half(batch, 1, 1, m.rope))
            yield [_launch(ops.InterleaveRope, x=self._half(batch, heads, 1, m.rope), **angles)]
            inputs = {"kv": self._half(batch, 1, 1, m.rank + m.rope), "gamma": self._half(m.rank)}
            inputs |= {"index": _ints(batch, dtype="int64"), **angles}
            inputs |= {"kCache": self._keys(m.rope), "ckvCache": self._keys(m.rank)}
            yield [Launch(ops.KvRmsNormRopeCache, {"cache_mode": "pa"}, inputs)]
        if index := m.indexer:
            inputs = {"query": self._half(batch, index.heads, index.width)}
            inputs |= {"key": self._keys(index.width), "weights": self._half(batch, index.heads)}
            if index.pool == 1:
                params = _PACKED | {"sparse_count": index.top_k}
                yield [Launch(ops.LightningIndexer, params, inputs | self._paged("int32"))]
            else:
                inputs |= self._paged("int64") | {"poolTailK": _ints(batch, dtype="int64")}
                params = {"topk": index.top_k, "pool_size": index.pool}
                yield [Launch(ops.PoolKeyIndexer, params, inputs)]

    def _keys(self, width: int) -> TensorDesc:
        return self._half(*self.pool, 1, width)

    def _paged(self, dtype: str) -> dict[str, TensorDesc]:
        slots = "actualSeqLengthsKey", "actualSeqLengthsQuery"
        return {"blockTable": self.table} | dict.fromkeys(slots, _ints(self.batch, dtype=dtype))

    def _sparse(self, m: Latent, top_k: int) -> Launch:
        rows = self.batch, self.d.split(m.heads)
        inputs = {"query": self._half(*rows, m.rank), "sparseIndices": _ints(self.batch, 1, top_k)}
        inputs |= dict.fromkeys(("key", "value"), self._keys(m.rank)) | self._paged("int32")
        if self.d.cache_mode == "int8_nzcache":
            cache = _ints(*self.pool, 1, m.int8_row, dtype="int8")
            inputs |= {"query": self._half(*rows, m.rank + m.rope), "key": cache, "value": cache}
            params = _PACKED | {"rope_head_dim": m.rope}
            return Launch(ops.KvQuantSparseFlashAttentionVllm, params, inputs)
        if m.rope:
            inputs |= {"queryRope": self._half(*rows, m.rope), "keyRope": self._keys(m.rope)}
        return Launch(ops.SparseFlashAttention, _PACKED | {"fork": not m.rope}, inputs)

    def _dense_latent(self, m: Latent) -> list[Launch]:
        """vLLM-Ascend pads the heads to a power of two."""
        d, heads = self.d, 1 << (self.d.split(m.heads) - 1).bit_length()
        params: dict[str, Any] = {"head_num": heads, "kv_head_num": 1}
        params |= {"qk_scale": (m.nope + m.rope) ** -0.5, "cache_mode": d.cache_mode}
        mode = ops.MultiLatentAttention(**params).mode
        inputs = {"blockTables": self.table, "contextLens": self.lengths}
        inputs |= dict.fromkeys(("qkDescale", "pvDescale"), _floats(heads))
        parts = ("", DType.INT8 if mode.int8 else d.dtype, m.rank), ("Rope", d.dtype, m.rope)
        for part, dtype, width in parts:
            inputs[f"query{part}"] = TensorDesc(dtype, (self.batch, heads, width))
            tiled = TensorDesc(dtype, nz_shape((*self.pool, width), dtype), Format.FRACTAL_NZ)
            inputs[f"kvCache{part}"] = tiled if mode.nz else self._keys(width)
        query, rope = (self._half(self.batch, heads, 1, n) for n in (m.rank, m.rope))
        keys, ropes = (self._half(self.pool[0], 1, d.block_size, n) for n in (m.rank, m.rope))
        fused = self._fused(
            heads, 1, query=query, key=keys, value=keys, queryRope=rope, keyRope=ropes
        )
        return [Launch(ops.MultiLatentAttention, params, inputs)] + [fused] * (not mode.nz)

    def _compressed(self, m: Compressed) -> Iterator[list[Launch]]:
        batch, heads = self.batch, self.d.split(m.heads)
        inputs = {"q": self._half(batch, heads, m.width), "sinks": _floats(heads)}
        inputs |= {"oriKv": self._keys(m.width), "oriBlockTable": self.table}
        inputs |= {"sequsedKv": self.lengths, "cuSeqlensQ": self.starts, "metadata": _METADATA}
        if m.ratio:
            inputs |= {"cmpKv": self._keys(m.width), "cmpBlockTable": self.table}
        if m.indexer:
            inputs["cmpSparseIndices"] = _ints(batch, 1, m.indexer.top_k)
        params = {"layout_q": "TND", "ori_win_left": m.window - 1, "cmp_ratio": m.ratio}
        yield [Launch(ops.SparseAttnSharedkv, params, inputs)]
        if index := m.indexer:
            scales = TensorDesc("float16", (batch, index.heads))
            yield [
                _launch(
                    ops.QuantLightningIndexerV2,
                    {"topk": index.top_k, "cmp_ratio": m.ratio},
                    query=_ints(batch, index.heads, index.width, dtype="int8"),
                    key=_ints(*self.pool, 1, index.width, dtype="int8"),
                    weights=scales,
                    queryDequantScale=scales,
                    keyDequantScale=TensorDesc("float16", (*self.pool, 1)),
                    metadata=_METADATA,
                    blockTable=self.table,
                    sequsedK=self.lengths,
                    cuSeqlensQ=self.starts,
                    cmpResidualK=self.lengths,
                )
            ]

    def _delta(self, m: Delta) -> Iterator[list[Launch]]:
        batch, heads, channels = self.batch, self.d.split(m.heads), self.d.split(m.channels)
        keys = self._half(batch, self.d.split(m.key_heads), m.key_width)
        inputs = {"query": keys, "key": keys, "value": self._half(batch, heads, m.width)}
        inputs |= {"state": _floats(batch, heads, m.width, m.key_width)}
        inputs |= {"ssmStateIndices": self.lengths}
        if m.by_channel:
            inputs |= {"g": _floats(batch, heads, m.key_width), "beta": _floats(batch, heads)}
            params = {"layout": "TND", "state_v_first": True}
            yield [Launch(ops.RecurrentKda, params, inputs | {"cuSeqlens": self.starts})]
        else:
            inputs |= {"g": _floats(batch, heads), "beta": self._half(batch, heads)}
            yield [_launch(ops.RecurrentGatedDeltaRule, actualSeqLengths=self.starts, **inputs)]
        yield [
            _launch(
                ops.CausalConv1dUpdate,
                x=self._half(batch, channels),
                weight=self._half(m.taps, channels),
                convStates=self._half(batch, m.taps - 1, channels),
                queryStartLoc=self.starts,
                cacheIndices=self.lengths,
            )
        ]

    def _product(self, matrix: Matrix) -> Launch:
        shape = self.batch, matrix.rows
        if not (matrix.scheme and matrix.scheme.int8_rows):
            weight = self._half(matrix.columns, matrix.rows)
            return _launch(ops.Linear, {"has_bias": False}, x=self._half(*shape), weight=weight)
        return _launch(
            ops.QuantMatmul,
            {"output_dtype": self.d.dtype},
            x1=_ints(*shape, dtype="int8"),
            x2=_ints(matrix.rows, matrix.columns, dtype="int8"),
            scale=_floats(matrix.columns),
            pertokenScale=_floats(self.batch),
        )

    def _experts(self, m: Experts, matrices: tuple[Matrix, ...]) -> Iterator[Launch]:
        tokens, held = self.batch * self.d.data, self.d.held(m)[0]
        yield _launch(ops.MoeGatingTopK, {"k": m.top_k}, x=self._half(tokens, m.count))
        rows, chosen = self._half(tokens, m.hidden), _ints(tokens, m.top_k)
        yield _launch(ops.MoeInitRouting, {"expert_num": m.count}, x=rows, expertIdx=chosen)
        for width, columns, _ in matrices:
            x, weight = self._half(tokens * m.top_k, width), self._half(held, width, columns)
            yield _launch(
                ops.GroupedMatmul, x=x, weight=weight, groupList=_ints(held, dtype="int64")
            )
