"""KvRmsNormRopeCache, behind `npu_kv_rmsnorm_rope_cache`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, aclnn, require, shaped, shapes
from sim_npu.kernels import cache as kernels
from sim_npu.ops.cache import cache_modes
from sim_npu.ops.cache.cache_modes import CacheMode
from sim_npu.ops.define import common
from sim_npu.ops.define.common import LATENT, ROPE, slot
from sim_npu.ops.define.params import Bool, Float, Int, float32, param
from sim_npu.ops.define.protocol import Arrays, Check, Cost, Hazard, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.reference import prolog as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["KvRmsNormRopeCache"]

KEY, VALUE = 192, 128
"""The widths of the two caches when `v` is given."""

_SCALES = {"kCache": "kRopeScale", "ckvCache": "cKvScale"}
_CACHES = tuple(_SCALES)
_ROWS = ("kRope", "cKv")


def _widths(with_v: bool) -> dict[str, int]:
    if with_v:
        return {"kv": KEY, "gamma": KEY, "kCache": KEY, "ckvCache": VALUE}
    return {"kv": LATENT + ROPE, "gamma": LATENT, "kCache": ROPE, "ckvCache": LATENT}


@register
@dataclass(frozen=True, kw_only=True)
class KvRmsNormRopeCache(Operator):
    """Normalises each token's latent, rotates its RoPE part, and writes both to the caches.

    This is the ACL operator behind `npu_kv_rmsnorm_rope_cache`. The RoPE cache comes first, and
    holds what InterleaveRope would give. With `v`, all of kv is normalised and its first 64
    channels rotated for the first cache, and v goes to the second. An int8 cache holds its values
    times its scale.

    The index has a slot for each token in the PA modes, the first slot of each page in the PA_BLK
    modes, and a row within the request in NORM, which is inferred from reading. -1 skips. The NZ
    modes take caches of the same shape, and store each page as [width / c, page size, c].
    """

    epsilon: float = param(1e-5, Float(), "Added to the mean square.")
    cache_mode: int = param(
        CacheMode.NORM, Int(choices=CacheMode), "The caches' layout, and what an index means."
    )
    is_output_kv: bool = param(False, Bool(), "Whether a paged mode also fills kRope and cKv.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paged": {"cache_mode": "pa", "is_output_kv": True},
        "paged-nz": {"cache_mode": "pa_nz"},
        "per-page": {"cache_mode": "pa_blk_bnsd"},
        "per-page-nz": {"cache_mode": "pa_blk_nz"},
        "contiguous": {},
    }
    checks: ClassVar[tuple[Check, ...]] = (
        *cache_modes.CHECKS,
        cache_modes.PAGE_OFFSET,
        cache_modes.ROW_RANGE,
    )
    torch = TorchCall(
        "npu::npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, "
        "Tensor index, Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, "
        "Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, "
        "Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    @property
    def _mode(self) -> CacheMode:
        return CacheMode(self.cache_mode)

    @property
    def _returns_rows(self) -> bool:
        return self.is_output_kv and self._mode.paged

    def creation_rules(self) -> Iterator[Rule]:
        known = isinstance(self.cache_mode, CacheMode)
        fix = f"Use one of {', '.join(CacheMode.__members__)}."
        yield aclnn.attribute("kv-cache.mode", "a known cacheMode", known, self.cache_mode, fix)

    def signature(self) -> Signature:
        mode = self._mode
        pool = "pages, page size, 1" if mode.paged else "batch, 1, rows"
        index = "[batch * pages a request]" if mode.per_page else "[batch * tokens]"
        key, latent = "64, or 192 with v", "512, or 128 with v"
        inputs = [
            slot("kv", "[batch, 1, tokens, 576, or 192 with v]"),
            slot("gamma", "[512, or 192 with v]"),
            *(slot(name, "[batch, 1, tokens or 1, 64]") for name in ("cos", "sin")),
            slot("index", index if mode.paged else "[batch, tokens]"),
            slot("kCache", f"[{pool}, {key}]"),
            slot("ckvCache", f"[{pool}, {latent}]"),
            *(slot(name, "[its cache's width or 1]", optional=True) for name in _SCALES.values()),
            *(slot(name, "absent", optional=True) for name in ("kRopeOffset", "cKvOffset")),
            slot("v", "[batch, 1, tokens, 128]", optional=True),
        ]
        outputs = [
            *(slot(f"{name}Out", f"as {name}", in_place=name) for name in _CACHES),
            slot("kRope", f"[batch, 1, tokens, {key}]"),
            slot("cKv", f"[batch, 1, tokens, {latent}]"),
        ]
        rules = [*_dtype_rules(), *self._shape_rules(), self._index_rule()]
        return common.signature(self, "kv-cache", inputs, outputs, rules)

    def _shape_rules(self) -> Iterator[Rule]:
        table = "B 1 T 64 | B 1 1 64"
        fix = "For packed tokens, view kv, cos and sin as [tokens, 1, 1, width]."
        yield shapes(
            "kv-cache.shapes", fix, status=aclnn.INVALID, kv="B 1 T *", cos=table, sin=table
        )
        pool = "P S 1 *" if self._mode.paged else "B 1 L *"
        fix = "Norm takes [batch, 1, rows, width], and every PA mode [pages, page size, 1, width]."
        yield shapes("kv-cache.cache-shapes", fix, status=aclnn.INVALID, kCache=pool, ckvCache=pool)

        def width(name: str) -> Rule:
            def expected(call: Call) -> list[int]:
                leading = () if name == "gamma" else call[name].shape[:-1]
                return [*leading, _widths("v" in call)[name]]

            text = f"width {_widths(False)[name]}, or {_widths(True)[name]} with v"
            fix = "The RoPE cache comes first." if name in _CACHES else "Widths are fixed."
            rule = f"kv-cache.{name.removesuffix('Cache')}-width"
            return shaped(rule, name, text, expected, fix, status=aclnn.TILING)

        yield from map(width, _widths(False))
        yield aclnn.each(
            "kv-cache.v-shape",
            ["v"],
            f"a v of [batch, 1, tokens, {VALUE}]",
            lambda call, v: v.shape != (*call["kv"].shape[:3], VALUE) and f"{list(v.shape)}",
            "Give it kv's tokens.",
        )
        yield from map(_scale_rule, _CACHES)
        if self._mode.paged:
            yield cache_modes.page_size_rule("kv-cache.page-size", _CACHES)
        else:
            yield aclnn.each(
                "kv-cache.rows",
                ["kCache"],
                "at least as many cache rows as tokens",
                lambda call, cache: (
                    cache.shape[2] < call.dim("kv", 2)
                    and f"{cache.shape[2]} for {call.dim('kv', 2)}"
                ),
                "Allocate a longer cache.",
            )

    def _index_rule(self) -> Rule:
        mode = self._mode
        if mode.per_page:
            text = "one entry a page, [batch * ceil(tokens / page size)]"
            fix = (
                f"{mode.name} takes the first slot of each page. For one slot a token, use cache "
                f"mode {'PA_NZ' if mode.nz else 'PA'}."
            )
        elif mode.paged:
            text, fix = "one slot a token", "Flatten it. One entry a page is for the PA_BLK modes."
        else:
            text, fix = "one row a token", "For a paged cache, choose a PA cache mode."

        def expected(call: Call) -> list[int]:
            batch, _, tokens, _ = call["kv"].shape
            count = -(-tokens // call.dim("kCache", 1)) if mode.per_page else tokens
            return [batch * count] if mode.paged else [batch, count]

        return shaped("kv-cache.index-shape", "index", text, expected, fix, status=aclnn.TILING)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        kv, caches = call["kv"], [call[name] for name in _CACHES]
        return caches + [TensorDesc(kv.dtype, (*kv.shape[:3], c.shape[3])) for c in caches]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        cache = self._mode.cache(call, "kCache")
        return self._mode.check(call, cache, call.dim("kv", 0), call.dim("kv", 2))

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        batch, _, tokens, _ = call["kv"].shape

        def by_token(name: str) -> np.ndarray:
            shape = (batch, 1, tokens, call.dim(name, 3))
            return np.broadcast_to(call.array(name), shape).reshape(batch * tokens, -1)

        results = map_rows(
            kernels.kv_rms_norm_rope,
            [by_token(name) if name in call else None for name in ("kv", "cos", "sin", "v")],
            call.bits("gamma"),
            tuple(call.bits(name) if name in call else None for name in _SCALES.values()),
            float32(self.epsilon),
        )
        key, latent = ("kv", "cos", "sin"), ("kv", "gamma")
        sources = ((*key, "gamma"), ("v",)) if "v" in call else (key, latent)
        writes: dict[str, Write] = {}
        for part, name in enumerate(_CACHES):
            cache = self._mode.cache(call, name)
            slots = self._mode.slots(call.array("index"), batch, tokens, cache.block_size)
            grids = {source: call[source].shape[:-1] for source in sources[part]}
            poison = row_taint(call, (batch, 1, tokens), **grids, **{_SCALES[name]: ()})
            writes[f"{name}Out"] = cache.write(slots, results[part], poison)
            if self._returns_rows:
                poison = row_taint(call, (batch, 1, tokens), **grids)
                writes[_ROWS[part]] = written(results[2 + part], poison)
        return writes

    def cost(self, call: Call, plan: None) -> Cost:
        read = (each.name for each in call.signature.inputs if each.name not in _CACHES)
        moved = sum(call[name].nbytes for name in read)
        for name, rows in zip(_CACHES, _ROWS, strict=True):
            moved += call[rows].numel * call[name].dtype.numpy.itemsize
            moved += call[rows].nbytes * self._returns_rows
        return Cost(4 * call["kv"].numel, moved)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `batch`, `tokens` (a request), `block_size`, and the switches `int8` and `v`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        batch: int = 2,
        tokens: int = 3,
        block_size: int = 32,
        int8: bool = False,
        v: bool = False,
    ) -> Arrays:
        common.check_sizes(batch=batch, tokens=tokens, block_size=block_size)
        mode, widths, each = self._mode, _widths(v), -(-tokens // block_size)
        pages = batch * each + 1
        common.check_sizes(LATENT, pages=pages, block_size=block_size)
        pool = (pages, block_size, 1) if mode.paged else (batch, 1, each * block_size)
        if mode.per_page:
            index = rng.permutation(pages)[1:] * block_size
        elif mode.paged:
            index = rng.permutation(pages * block_size)[: batch * tokens]
        else:
            index = rng.random((batch, pool[2])).argsort()[:, :tokens]
        inputs = {
            "kv": normal(rng, (batch, 1, tokens, widths["kv"]), dtype, 2.0),
            "gamma": common.gains(rng, widths["gamma"], dtype),
            **common.rotations(rng, (batch, 1, tokens), dtype),
            "index": index.astype(np.int64),
        }
        for name in _CACHES:
            inputs[name] = rng.integers(-99, 99, (*pool, widths[name])).astype(
                "i1" if int8 else dtype
            )
        if int8:
            for name, scale in _SCALES.items():
                inputs[scale] = 40 * common.gains(rng, widths[name], np.float32)
        if v:
            inputs["v"] = normal(rng, (batch, 1, tokens, VALUE), dtype)
        return inputs

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        rows, index = oracle.kv_rms_norm_rope(inputs, self.epsilon), inputs["index"]
        caches = [
            oracle.store(inputs[name], new, index, self._mode.name, inputs.get(_SCALES[name]))
            for name, new in zip(_CACHES, rows, strict=True)
        ]
        return caches + [new if self._returns_rows else np.zeros_like(new) for new in rows]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        like = "kv" if output in _ROWS else output.removesuffix("Out")
        return common.TOLERANCES[descs[like].dtype]


def _dtype_rules() -> Iterator[Rule]:
    halves = ["kv", "gamma", "cos", "sin", "v"]
    text = "kv, gamma, cos, sin and v all float16 or all bf16"
    yield aclnn.one_dtype("kv-cache.dtype", halves, text, common.HALVES)
    yield aclnn.one_dtype("kv-cache.index-dtype", ["index"], "an int64 index", [DType.INT64])
    yield aclnn.each(
        "kv-cache.cache-dtype",
        _CACHES,
        "caches of kv's dtype or int8",
        lambda call, cache: (
            cache.dtype not in (call["kv"].dtype, DType.INT8)
            and f"{cache.dtype} for {call['kv'].dtype}"
        ),
        "Cast kv, or allocate the cache in its dtype.",
    )
    offsets, fix = ["kRopeOffset", "cKvOffset"], "Quantisation is symmetric: leave it out."
    yield aclnn.each("kv-cache.offset", offsets, "no offset", lambda *_: "one", fix)


def _scale_rule(cache: str) -> Rule:
    name = _SCALES[cache]

    def got(call: Call) -> str | None:
        scale, int8 = call[name], call[cache].dtype is DType.INT8
        if name not in call:
            return "none for an int8 cache" if int8 else None
        if not int8:
            return f"one for a {call[cache].dtype} cache"
        fits = scale.dtype is DType.FLOAT and scale.shape in ((1,), call[cache].shape[3:])
        return None if fits else f"{scale.dtype} {list(scale.shape)}"

    return require(
        f"kv-cache.{cache.removesuffix('Cache')}-scale",
        f"a float32 scale, [width] or [1], exactly when {cache} is int8",
        got,
        "An int8 cache stores round(value * scale), and any other takes no scale.",
        status=aclnn.INVALID,
        slot=name,
    )
