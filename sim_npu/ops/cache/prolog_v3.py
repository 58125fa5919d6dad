"""MlaPrologV3, behind `npu_mla_prolog_v3`."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Rule, Sizes, Stage
from sim_npu.kernels import prolog as kernels
from sim_npu.ops.cache import cache_modes, prolog_calls
from sim_npu.ops.cache.slots import Cache, check_slots
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import ANY, Declared, Require, Rules, T, Tensors, Work, register
from sim_npu.ops.define.groups import BAD_GROUPS
from sim_npu.ops.define.params import Bool, Float, Int, Text, param
from sim_npu.ops.define.poison import check_indices
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Write, Writes
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.unmodelled import only
from sim_npu.ops.define.values import Shapes
from sim_npu.reference import prolog as reference

_MODES = ((0, 0, 0), (1, 0, 0), (2, 0, 0), (1, 2, 0), (2, 1, 1), (1, 3, 0), (2, 3, 0))
_CACHE_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")
FULLY_QUANTISED = {"weight_quant_mode": 2, "kv_cache_quant_mode": 1, "query_quant_mode": 1}
CACHES = ("kvCache", "krCache")
_BY_TOKEN = ("tokenX", "dequantScaleX", "ropeCos", "ropeSin")
_NORMED = ("weightDq", "dequantScaleWDq", "rmsnormGammaCq", "smoothScalesCq")
_QUERY = (*_NORMED, "weightUqQr", "dequantScaleWUqQr", "weightUk")
_KV = ("weightDkvKr", "dequantScaleWDkvKr")
_LATENT = (*_KV, "rmsnormGammaCkv", "quantScaleCkv", "kNopeClipAlpha")
_WEIGHTS = (*_QUERY, *_LATENT, "quantScaleCkr")
BY_ROW = Tolerance(2**-7, "rms")  # An activation one int8 step off moves a whole row.


@register
class MlaPrologV3(Declared):
    """Everything between hidden states and latent attention: projections, norms, RoPE and caching.

    The modes (weight, cache, query) that go together are (0, 0, 0), (1, 0, 0), (2, 0, 0),
    (1, 2, 0), (2, 1, 1), (1, 3, 0) and (2, 3, 0). Cache mode 3 writes KvQuantSparseFlashAttention's
    rows, and ignores krCache. The PA_BLK layouts take one page id for each page of a request's
    tokens. A negative index is skipped.

    An int8 query has a scale for each token and head. Its RoPE part is divided by that scale and
    multiplied by quantScaleCkv; a query of zeros has scale 0, and is not divided.

    A model without RoPE channels has no tables and no queryRope, and its heads are 256 wide. It
    is known to be taken only in the modes (2, 3, 0), where a row of the cache has 528 bytes.
    """

    rmsnorm_epsilon_cq: float = param(1e-5, Float(), "Added to the query's mean square.")
    rmsnorm_epsilon_ckv: float = param(1e-5, Float(), "Added to the latent's mean square.")
    cache_mode: str = param("PA_BSND", Text(), ", ".join(_CACHE_MODES) + ".")
    query_norm_flag: bool = param(False, Bool(), "Whether to give the normalised query too.")
    weight_quant_mode: int = param(0, Int(), "int8 are 0 none, 1 weightUqQr, 2 all and the tokens.")
    kv_cache_quant_mode: int = param(0, Int(), "0 none; a scale 1 for all, 2 a channel, 3 a tile.")
    query_quant_mode: int = param(0, Int(), "1 gives an int8 query.")
    ckvkr_repo_mode: int = param(0, Int(), "1 with cache mode 3, and otherwise 0.")
    quant_scale_repo_mode: int = param(0, Int(), "1 with cache mode 3, and otherwise 0.")
    tile_size: int = param(128, Int(), "Must be 128.")
    qc_qr_scale: float = param(1.0, Float(), "Multiplies the normalised query.")
    kc_scale: float = param(1.0, Float(), "Multiplies the normalised latent.")
    rope_dim: int = param(64, Int(), "The RoPE channels: 64, or 0 for a model without any.")

    head_rule: ClassVar = Require(
        "head-count", "heads in (1, 2, 4, 8, 16, 32, 64, 128)", "Pad the heads."
    )
    prefix, spaced, checks = "prolog-v3", CACHES, (*cache_modes.CHECKS, BAD_GROUPS)
    modes = {
        "plain": {"query_norm_flag": True, "qc_qr_scale": 2.0, "kc_scale": 0.5},
        "by-channel": {"weight_quant_mode": 1, "kv_cache_quant_mode": 2, "cache_mode": "PA_BLK_NZ"},
        "int8": FULLY_QUANTISED | {"query_norm_flag": True, "cache_mode": "TND"},
    }
    sizes = {"tokens": 3, "heads": 2, "hidden": 1024, "rank": 1536, "nope": 128, "page_size": 32}
    work = Work(kind="matmul")
    torch = prolog_calls.V3

    @property
    def _by_page(self) -> bool:
        return "BLK" in self.cache_mode

    @property
    def inputs(self) -> Tensors:
        weights, cache = self.weight_quant_mode, self.kv_cache_quant_mode
        outer, inner = ("int8" if int8 else "bf16" for int8 in (weights == 2, weights > 0))
        rows = "pages page_size" if self.cache_mode.startswith("PA") else "..."
        rope = T(f"{rows} 1 64", "int8" if cache == 2 else "bf16")
        up, down = f"heads*(nope+{self.rope_dim})", 512 + self.rope_dim
        tables = dict.fromkeys(("ropeSin", "ropeCos"), T("... 64", "bf16", fill=(-1, 1)))
        row = 528 + 2 * self.rope_dim if cache == 3 else 512
        inputs = {
            "tokenX": T("... hidden", outer),
            "weightDq": T("hidden rank", outer, fill="hidden**-0.5"),
            "weightUqQr": T(f"rank {up}", inner, fill="rank**-0.5", shape_rule="heads"),
            "weightUk": T("heads nope 512", "bf16", fill="nope**-0.5"),
            "weightDkvKr": T(f"hidden {down}", outer, fill="hidden**-0.5"),
            "rmsnormGammaCq": T("rank", "bf16", fill=GAINS),
            "rmsnormGammaCkv": T("512", "bf16", fill=GAINS),
            **(tables if self.rope_dim else {}),
            "kvCache": T(f"{rows} 1 {row}", "int8" if cache else "bf16"),
            "krCache": T(dtype=ANY, optional=True, fill=None) if cache == 3 else rope,
        }
        if self.cache_mode.startswith("PA"):
            inputs["cacheIndex"] = T("*entries" if self._by_page else "...", "int64")
        if self._by_page:
            inputs["actualSeqLen"] = T("requests", "int32", optional=True, fill=None)
        small, large = (partial(T, dtype="float", fill=x) for x in ((2e-4, 4e-4), (20, 30)))
        for needed, name, scale in (
            (weights == 2, "dequantScaleX", T("rows 1", "float", fill=(0.01, 0.02))),
            (weights == 2, "dequantScaleWDq", small("1 rank")),
            (weights > 0, "dequantScaleWUqQr", small(f"1 {up}", shape_rule="heads")),
            (weights == 2, "dequantScaleWDkvKr", small(f"1 {down}")),
            (cache in (1, 2), "quantScaleCkv", large("1 | 1 1" if cache == 1 else "1 512")),
            (cache == 2, "quantScaleCkr", large("1 64")),
            (weights > 0, "smoothScalesCq", T("1 rank", "float", optional=True, fill=GAINS)),
            (cache == 3, "kNopeClipAlpha", T("1", "float", optional=True, fill=(0.8, 0.9))),
        ):
            inputs |= {name: scale} if needed else {}
        return inputs

    @property
    def outputs(self) -> Tensors:
        def rows(axes: str, int8: int) -> T:
            return T(axes, "int8") if int8 else T(axes, "bf16", tolerance=BY_ROW)

        caches = CACHES[: 1 if self.kv_cache_quant_mode == 3 else 2]
        outputs = {
            "query": rows("... heads 512", self.query_quant_mode),
            **({"queryRope": rows("... heads 64", False)} if self.rope_dim else {}),
            **{f"{name}Out": T(self.inputs[name].axes, in_place=name) for name in caches},
        }
        if self.query_quant_mode:
            outputs["dequantScaleQNope"] = T("rows heads 1", "float", tolerance=BY_ROW)
        if self.query_norm_flag:
            outputs["queryNorm"] = rows("... rank", self.weight_quant_mode)
        if self.query_norm_flag and self.weight_quant_mode:
            outputs["dequantScaleQNorm"] = T("rows 1", "float")
        return outputs

    @property
    def rules(self) -> Rules:
        modes = "(weight_quant_mode, kv_cache_quant_mode, query_quant_mode)"
        tiled = "ckvkr_repo_mode == quant_scale_repo_mode == (kv_cache_quant_mode == 3)"
        other = "For other sizes, build the projections from single operators."
        widths = "nope in (128, 192)" if self.rope_dim else "nope == 256"
        rules: list[Require | Rule] = [
            Require("modes", f"{modes} in {_MODES}", "Choose one of those."),
            Require("rope", "rope_dim in (0, 64)", other),
            Require("cache-mode", f"cache_mode in {_CACHE_MODES}", "Choose one of those."),
            Require("tiles", f"{tiled} and tile_size == 128", "Set both with cache mode 3."),
            Require(
                "tiled-layout", "kv_cache_quant_mode != 3 or 'NZ' not in cache_mode", "Use ND."
            ),
            Require("token-rank", "tokenX.rank in (2, 3)", "View it as [tokens, hidden]."),
            Require("hidden", "hidden in (*range(1024, 8193, 1024), 7680)", other),
            Require("query-rank", f"rank in (1536, 2048) and {widths}", other),
            self.head_rule,
            Require("page-size", "page_size % nz_strip(kvCache.dtype) == 0", "Use pages of 128."),
        ]
        if not self.rope_dim:
            known = (self.weight_quant_mode, self.kv_cache_quant_mode) == (2, 3)
            text = "in the modes (2, 3, 0) if there are no RoPE channels"
            name = f"{self.prefix}.modelled-rope"
            rules.append(only(name, text, lambda _: not known and "others", Stage.CREATE))
        if self._by_page:
            whole = "(dim(tokenX, 0), (dim(tokenX, 1) + page_size - 1) / page_size)"
            pages = f"actualSeqLen if tokenX.rank == 2 else cacheIndex.shape == {whole}"
            fix = "Give each request a row of page ids or, for packed tokens, pass actualSeqLen."
            rules.append(Require("page-ids", pages, fix))
        return rules

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"...": shapes["tokenX"][:-1], "rows": math.prod(shapes["tokenX"][:-1])}

    def _cache(self, call: Call, name: str) -> Cache:
        (*blocks, size, _, width), nz = call[name].shape, self.cache_mode.endswith("NZ")
        return Cache(name, math.prod(blocks), size, width, call[name].dtype.numpy, nz)

    def _lengths(self, call: Call) -> np.ndarray:
        if call["tokenX"].rank == 3:
            return np.full(call.dim("tokenX", 0), call.dim("tokenX", 1))
        return np.diff(call.array("actualSeqLen").astype(np.int64), prepend=0)

    def _slots(self, call: Call, plan: Sizes) -> np.ndarray:
        if "cacheIndex" not in call:
            return np.arange(plan["rows"])
        if not self._by_page:
            return call.array("cacheIndex").ravel().astype(np.int64, copy=False)
        lengths, size = self._lengths(call), plan["page_size"]
        pages, (page, row) = -(-lengths // size), np.divmod(ranks_within(lengths), size)
        ids = call.array("cacheIndex").ravel()[(pages.cumsum() - pages).repeat(lengths) + page]
        return ids.astype(np.int64).clip(-1, 2**40) * size + row

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if self._by_page:
            if call["tokenX"].rank == 2:
                yield from check_indices(call, "actualSeqLen")
            lengths, ids = self._lengths(call), call["cacheIndex"].numel
            pages = (-(-lengths // plan["page_size"])).sum()
            if lengths.min() < 0 or lengths.sum() != plan["rows"] or pages > ids:
                problem = f"does not share out {plan['rows']} tokens and {ids} page ids"
                yield BAD_GROUPS.found(call, f"{call.label('actualSeqLen')}: {problem}")
        if "cacheIndex" in call:
            slots, capacity = self._slots(call, plan), self._cache(call, "kvCache").capacity
            yield from check_slots(call, "cacheIndex", slots, capacity, skipped=slots < 0)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        rows, tiled = (plan["rows"],), self.kv_cache_quant_mode == 3
        query, query_rope, latent, key, scale, norm, norm_scale, tile_scales = map_rows(
            partial(kernels.mla_prolog, cache_mode=self.kv_cache_quant_mode),
            [call.data(name).reshape(*rows, -1) if name in call else None for name in _BY_TOKEN],
            {name: call.bits(name) for name in _WEIGHTS if name in call},
            (self.rmsnorm_epsilon_cq, self.rmsnorm_epsilon_ckv),
            (self.qc_qr_scale, self.kc_scale),
        )
        if tiled:
            parts = [part.view(np.int8) for part in (latent, key, tile_scales)]
            latent = latent.__array_namespace__().hstack(parts)
        results = {  # Each with whether it is rotated, and the weights that go into it.
            "query": (query, False, _QUERY),
            "queryRope": (query_rope, True, (*_QUERY, *["quantScaleCkv"] * self.query_quant_mode)),
            "kvCacheOut": (latent, tiled, _LATENT),
            "krCacheOut": (key, True, (*_KV, "quantScaleCkr")),
            "dequantScaleQNope": (scale, False, _QUERY),
            "queryNorm": (norm, False, _NORMED),
            "dequantScaleQNorm": (norm_scale, False, _NORMED),
        }

        def write(name: str, cache: str | None) -> Write:
            data, rotated, weights = results[name]
            by_token = dict.fromkeys(_BY_TOKEN if rotated else _BY_TOKEN[:2], rows)
            poison = row_taint(call, rows, **by_token, **dict.fromkeys(weights, ()))
            if cache:
                return self._cache(call, cache).write(self._slots(call, plan), data, poison)
            return written(data, poison)

        return {name: write(name, output.in_place) for name, output in self.outputs.items()}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        weights = sum(call[name].numel for name in _WEIGHTS if name.startswith("weight"))
        moved = sum(desc.nbytes for name, desc in call.descs.items() if "Cache" not in name)
        caches = (self._cache(call, name) for name in self.outputs if "Cache" in name)
        row = sum(cache.width * cache.dtype.itemsize for cache in caches)
        return Cost(2 * plan["rows"] * weights, moved + plan["rows"] * row)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The half type is always bf16, and `nope` is 256 if there are no RoPE channels."""
        used = -(-size.tokens // size.page_size)
        vars(size).update({"...": size.tokens}, rows=size.tokens, pages=used + 1, entries=used)
        size.nope = size.nope if self.rope_dim else 256
        arrays = dict(super().draw(rng, dtype, size))
        if self._by_page:
            arrays["cacheIndex"] = rng.permutation(size.pages)[:used]
            arrays["actualSeqLen"] = np.array([size.tokens], np.int32)
        elif "cacheIndex" in arrays:
            arrays["cacheIndex"] = rng.permutation(size.pages * size.page_size)[: size.tokens]
        return {name: arrays[name] for name in self.inputs if name in arrays}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        results = reference.mla_prolog(inputs, self)
        return [results[name] for name in self.outputs]
