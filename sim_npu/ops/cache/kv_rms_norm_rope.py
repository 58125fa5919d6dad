"""KvRmsNormRopeCache, behind `npu_kv_rmsnorm_rope_cache`."""

import functools
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Rule, Sizes, aclnn, require, shaped
from sim_npu.kernels import cache as kernels
from sim_npu.ops.cache import cache_modes
from sim_npu.ops.cache.cache_modes import CacheMode
from sim_npu.ops.define import ANY, Declared, Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Bool, Float, Int, float32, param
from sim_npu.ops.define.protocol import Arrays, Cost, Write, Writes
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import GAINS, check_shapes, draw, rotations
from sim_npu.ops.widths import LATENT, ROPE
from sim_npu.reference import prolog as oracle
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data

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
class KvRmsNormRopeCache(Declared):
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

    spaced = tuple(_CACHES)
    modes = {
        "paged": {"cache_mode": "pa", "is_output_kv": True},
        "paged-nz": {"cache_mode": "pa_nz"},
        "per-page": {"cache_mode": "pa_blk_bnsd"},
        "per-page-nz": {"cache_mode": "pa_blk_nz"},
        "contiguous": {},
    }
    checks = (*cache_modes.CHECKS, cache_modes.PAGE_OFFSET, cache_modes.ROW_RANGE)
    prefix = "kv-cache"
    sizes = {"batch": 2, "tokens": 3, "block_size": 32, "int8": False, "v": False}
    torch = TorchCall(
        "npu::npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, "
        "Tensor index, Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, "
        "Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, "
        "Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
    )

    @property
    def _mode(self) -> CacheMode:
        return CacheMode(self.cache_mode)

    @property
    def _returns_rows(self) -> bool:
        return self.is_output_kv and self._mode.paged

    @property
    def inputs(self) -> Tensors:
        pool = "pages page_size 1" if self._mode.paged else "batch 1 length"
        fix = "Norm takes [batch, 1, rows, width], and every PA mode [pages, page size, 1, width]."
        cache = functools.partial(
            T, dtype=("kv", "int8"), dtype_rule="cache-dtype", shape_rule="cache-shapes", fix=fix
        )
        table = T("batch 1 tokens 64 | batch 1 1 64")
        return {
            "kv": T("batch 1 tokens width", fix="View packed tokens as [tokens, 1, 1, width]."),
            "gamma": T("gamma_width", shape_rule=None),
            "cos": table,
            "sin": table,
            "index": T("*entries", "int64", dtype_rule="index-dtype", shape_rule=None),
            "kCache": cache(f"{pool} key_width"),
            "ckvCache": cache(f"{pool} latent_width"),
            **dict.fromkeys(
                [*_SCALES.values(), "kRopeOffset", "cKvOffset"], T("", ANY, optional=True)
            ),
            "v": T(f"batch 1 tokens {VALUE}", optional=True, shape_rule="v-shape"),
        }

    @property
    def outputs(self) -> Tensors:
        caches = {f"{name}Out": T(self.inputs[name].axes, in_place=name) for name in _CACHES}
        return caches | {
            "kRope": T("batch 1 tokens key_width"),
            "cKv": T("batch 1 tokens latent_width"),
        }

    @property
    def rules(self) -> Rules:
        known = Require(
            "mode", "0 <= cache_mode <= 5", f"Use one of {', '.join(CacheMode.__members__)}."
        )
        if not isinstance(self.cache_mode, CacheMode):
            return [known]
        paged = cache_modes.page_size_rule("kv-cache.page-size", _CACHES)
        return [
            known,
            Require("offset", "not (kRopeOffset or cKvOffset)", "Quantisation is symmetric."),
            *map(_width_rule, _widths(False)),
            "v-shape",
            *map(_scale_rule, _CACHES),
            paged if self._mode.paged else Require("rows", "length >= tokens", "Allocate more."),
            self._index_rule(),
        ]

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

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        cache = self._mode.cache(call, "kCache")
        return self._mode.check(call, cache, call.dim("kv", 0), call.dim("kv", 2))

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        batch, _, tokens, _ = call["kv"].shape

        def by_token(name: str) -> Data:
            data, shape = call.data(name), (batch, 1, tokens, call.dim(name, 3))
            return data.__array_namespace__().broadcast_to(data, shape).reshape(batch * tokens, -1)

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

    def cost(self, call: Call, plan: Sizes) -> Cost:
        read = (each.name for each in call.signature.inputs if each.name not in _CACHES)
        moved = sum(call[name].nbytes for name in read)
        for name, rows in zip(_CACHES, _ROWS, strict=True):
            moved += call[rows].numel * call[name].dtype.numpy.itemsize
            moved += call[rows].nbytes * self._returns_rows
        return Cost(4 * call["kv"].numel, moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """`tokens` counts those of one request."""
        batch, tokens, block_size = size.batch, size.tokens, size.block_size
        check_shapes(
            vars(size), [(batch, tokens, block_size), (batch, tokens + block_size, LATENT)]
        )
        mode, widths, each = self._mode, _widths(size.v), -(-tokens // block_size)
        pages = batch * each + 1
        pool = (pages, block_size, 1) if mode.paged else (batch, 1, each * block_size)
        if mode.per_page:
            index = rng.permutation(pages)[1:] * block_size
        elif mode.paged:
            index = rng.permutation(pages * block_size)[: batch * tokens]
        else:
            index = rng.random((batch, pool[2])).argsort()[:, :tokens]
        inputs = {
            "kv": draw(rng, (batch, 1, tokens, widths["kv"]), dtype, 2.0),
            "gamma": draw(rng, [widths["gamma"]], dtype, GAINS),
            **rotations(rng, (batch, 1, tokens), dtype),
            "index": index.astype(np.int64),
        }
        for name in _CACHES:
            steps = rng.integers(-99, 99, (*pool, widths[name]))
            inputs[name] = steps.astype("i1" if size.int8 else dtype)
        if size.int8:
            for name, scale in _SCALES.items():
                inputs[scale] = 40 * draw(rng, [widths[name]], np.float32, GAINS)
        if size.v:
            inputs["v"] = draw(rng, (batch, 1, tokens, VALUE), dtype)
        return inputs

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        rows, index = oracle.kv_rms_norm_rope(inputs, self.epsilon), inputs["index"]
        caches = [
            oracle.store(inputs[name], new, index, self._mode.name, inputs.get(_SCALES[name]))
            for name, new in zip(_CACHES, rows, strict=True)
        ]
        return caches + [new if self._returns_rows else np.zeros_like(new) for new in rows]


def _width_rule(name: str) -> Rule:
    def expected(call: Call) -> list[int]:
        return [*(() if name == "gamma" else call[name].shape[:-1]), _widths("v" in call)[name]]

    text = f"width {_widths(False)[name]}, or {_widths(True)[name]} with v"
    fix = "The RoPE cache comes first." if name in _CACHES else "Widths are fixed."
    rule = f"kv-cache.{name.removesuffix('Cache')}-width"
    return shaped(rule, name, text, expected, fix, status=aclnn.TILING)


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
