"""MlaPrologV2, behind `npu_mla_prolog_v2`."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard, UnsupportedError
from sim_npu.gate import ACLNN, Call, aclnn
from sim_npu.gate.axes import Sizes
from sim_npu.kernels import prolog as kernels
from sim_npu.ops.cache import cache_modes
from sim_npu.ops.cache.cache_modes import CacheMode
from sim_npu.ops.cache.slots import check_slots
from sim_npu.ops.define import Declared, Require, Shapes, T, TorchCall, register
from sim_npu.ops.define.params import Choice, Float, Int, float32, param
from sim_npu.ops.define.protocol import Arrays, Cost, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import GAINS, check_shapes, draw, rotations
from sim_npu.reference import prolog as oracle
from sim_npu.tensor import DType, Format, TensorDesc

HIDDEN, QUERY_RANK, NOPE, ROPE, LATENT = 7168, 1536, 128, 64, 512

_FIX = "Weights are [inputs, outputs], scales have rank 2, and the latent cache comes first."
_Steps = functools.partial(T, dtype=("int8", "bf16"), fix=_FIX)
_Half = functools.partial(T, dtype="bf16", dtype_rule="half-dtype", fix=_FIX)
_MATCHING = "matching-shapes"
_Scale = functools.partial(
    T, dtype="float", optional=True, dtype_rule="scale-dtype", shape_rule=_MATCHING
)
_NEEDED = "dequantScaleX, dequantScaleWDq, dequantScaleWUqQr, dequantScaleWDkvKr, quantScaleCkv"
_PROJECTIONS = ("Dq", "UqQr", "DkvKr")
_BY_TOKEN = ("tokenX", "dequantScaleX", "ropeCos", "ropeSin")
_QUERY_WEIGHTS = (
    *("weightDq", "dequantScaleWDq", "rmsnormGammaCq", "smoothScalesCq"),
    *("weightUqQr", "dequantScaleWUqQr", "weightUk"),
)
_KV_WEIGHTS = ("weightDkvKr", "dequantScaleWDkvKr", "rmsnormGammaCkv", "quantScaleCkv")
_CACHES = ("kvCache", "krCache")
_BY_ROW = Tolerance(2**-7, "rms")  # An activation one int8 step off moves a whole row.


class PrologCacheMode(Choice):
    PA_BSND = 0
    PA_NZ = 1


@register
class MlaPrologV2(Declared):
    """Everything between int8 hidden states and int8 attention: projections, norms, RoPE, caching.

    This is the ACL operator behind `npu_mla_prolog_v2`. Only its fully quantised form is modelled:
    int8 tokens, projections and latent cache, and bf16 for the rest. The query comes out in int8,
    with a scale for each token and head. Its RoPE part is divided by that scale and multiplied by
    the first element of quantScaleCkv, which also scales the latents; a query of zeros has scale 0,
    and is not divided. Caches are written as by KvRmsNormRopeCache in mode PA or PA_NZ.

    The tokens may lie on two axes, except in dequantScaleX and dequantScaleQNope.
    """

    rmsnorm_epsilon_cq: float = param(1e-5, Float(), "Added to the query's mean square.")
    rmsnorm_epsilon_ckv: float = param(1e-5, Float(), "Added to the latent's mean square.")
    cache_mode: int = param(0, Int(choices=PrologCacheMode), "The caches' layout.")

    modes = {"paged": {}}
    checks = cache_modes.CHECKS
    prefix, sizes = "prolog", {"tokens": 3, "heads": 2, "block_size": 32}
    dialect = replace(ACLNN, shape=aclnn.TILING)
    inputs = {
        "tokenX": _Steps("* 7168 | * * 7168"),
        "weightDq": _Steps("7168 1536"),
        "weightUqQr": _Steps("1536 192*heads", shape_rule=_MATCHING),
        "weightUk": _Half("heads 128 512"),
        "weightDkvKr": _Steps("7168 576"),
        "rmsnormGammaCq": _Half("1536"),
        "rmsnormGammaCkv": _Half("512"),
        "ropeSin": _Half("... 64", shape_rule=_MATCHING),
        "ropeCos": _Half("... 64", shape_rule=_MATCHING),
        "cacheIndex": T("...", "int64", dtype_rule="index-dtype", shape_rule=_MATCHING),
        "kvCache": _Steps("pages page_size 1 512"),
        "krCache": _Steps("pages page_size 1 64"),
        "dequantScaleX": _Scale("rows 1"),
        "dequantScaleWDq": _Scale("1 1536"),
        "dequantScaleWUqQr": _Scale("1 192*heads"),
        "dequantScaleWDkvKr": _Scale("1 576"),
        "quantScaleCkv": _Scale("1 512 | 1 1"),
        "quantScaleCkr": _Scale("1 64", shape_rule=None),
        "smoothScalesCq": _Scale("1 1536"),
    }
    outputs = {
        "query": T("... heads 512", "int8"),
        "queryRope": T("... heads 64", "bf16", tolerance=_BY_ROW),
        "kvCacheOut": T("pages page_size 1 512", in_place="kvCache"),
        "krCacheOut": T("pages page_size 1 64", in_place="krCache"),
        "dequantScaleQNope": T("rows heads 1", "float", tolerance=_BY_ROW),
    }
    rules = [
        Require("mode", "cache_mode in (0, 1)", "Use PA_BSND or PA_NZ."),
        "dtype",
        Require(
            "weight-dtype",
            "tokenX.dtype != INT8 or "
            "{weightDq.dtype, weightUqQr.dtype, weightDkvKr.dtype} == {INT8}",
            "Quantise it column by column.",
            status=aclnn.INVALID,
        ),
        *("half-dtype", "index-dtype", "scale-dtype"),
        Require(
            "scales",
            f"not tokenX.dtype == kvCache.dtype == INT8 or all([{_NEEDED}])",
            "Every int8 tensor needs its scale.",
            status=aclnn.INVALID,
        ),
        *("shapes", _MATCHING, cache_modes.page_size_rule("prolog.page-size", _CACHES)),
    ]
    torch = TorchCall(
        "npu::npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, "
        "Tensor weight_uk, Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, "
        "Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor cache_index, "
        "Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None, "
        "Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, "
        "Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, "
        "Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "
        "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, "
        "str cache_mode='PA_BSND') -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        formats=dict.fromkeys(("weight_dq", "weight_uq_qr", "weight_dkv_kr"), Format.FRACTAL_NZ),
    )

    @property
    def _mode(self) -> CacheMode:
        return CacheMode.PA_NZ if self.cache_mode == PrologCacheMode.PA_NZ else CacheMode.PA

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"...": shapes["tokenX"][:-1], "rows": math.prod(shapes["tokenX"][:-1])}

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        dtypes = [call[name].dtype for name in ("tokenX", *_CACHES)]
        if dtypes != [DType.INT8, DType.INT8, DType.BF16] or "quantScaleCkr" in call:
            raise UnsupportedError(
                f"{self.name}: only int8 tokenX and kvCache with a bf16 krCache and no "
                "quantScaleCkr are modelled. Use the separate norm, RoPE and cache operators."
            )
        return super().infer(call)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        capacity = self._mode.cache(call, "kvCache").capacity
        return check_slots(call, "cacheIndex", call.array("cacheIndex").ravel(), capacity)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        slots = call.array("cacheIndex").ravel()
        query, query_rope, latent, key, scale, *_ = map_rows(
            kernels.mla_prolog,
            [call.array(name).reshape(len(slots), -1) for name in _BY_TOKEN],
            {name: call.bits(name) for name in _QUERY_WEIGHTS + _KV_WEIGHTS if name in call},
            (float32(self.rmsnorm_epsilon_cq), float32(self.rmsnorm_epsilon_ckv)),
        )

        def poison(rows: Sequence[str], *weights: str) -> Taint | None:
            grids = dict.fromkeys(rows, slots.shape) | dict.fromkeys(weights, ())
            return row_taint(call, slots.shape, **grids)

        plain = poison(_BY_TOKEN[:2], *_QUERY_WEIGHTS)
        latents, keys = (self._mode.cache(call, name) for name in _CACHES)
        return {
            "query": written(query, plain),
            "queryRope": written(query_rope, poison(_BY_TOKEN, *_QUERY_WEIGHTS, "quantScaleCkv")),
            "kvCacheOut": latents.write(slots, latent, poison(_BY_TOKEN[:2], *_KV_WEIGHTS)),
            "krCacheOut": keys.write(slots, key, poison(_BY_TOKEN, *_KV_WEIGHTS[:2])),
            "dequantScaleQNope": written(scale, plain),
        }

    def cost(self, call: Call, plan: Sizes) -> Cost:
        tokens = call["cacheIndex"].numel
        weights = sum(call[f"weight{name}"].numel for name in (*_PROJECTIONS, "Uk"))
        pools = 2 * sum(call[name].nbytes for name in _CACHES)
        moved = super().cost(call, plan).bytes - pools + tokens * (LATENT + 2 * ROPE)
        return Cost(2 * tokens * weights, moved)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        epsilons = self.rmsnorm_epsilon_cq, self.rmsnorm_epsilon_ckv
        return oracle.mla_prolog(inputs, self._mode.name, *epsilons)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The half type is always bf16."""
        tokens, heads = size.tokens, size.heads
        check_shapes(
            vars(size), [(tokens, heads, LATENT), (tokens, HIDDEN), (size.block_size, 2 * LATENT)]
        )
        half, pool = DType.BF16.numpy, (tokens // size.block_size + 2, size.block_size, 1)

        def scales(shape: tuple[int, ...], terms: int = 1) -> np.ndarray:
            """Those that give a sum of `terms` uniform steps a spread near 1."""
            return draw(rng, shape, np.float32, GAINS) / (73 * terms**0.5)

        tables = rotations(rng, (tokens,), half)
        inputs = {
            "tokenX": draw(rng, (tokens, HIDDEN), np.int8),
            "weightDq": draw(rng, (HIDDEN, QUERY_RANK), np.int8),
            "weightUqQr": draw(rng, (QUERY_RANK, heads * (NOPE + ROPE)), np.int8),
            "weightUk": draw(rng, (heads, NOPE, LATENT), half, NOPE**-0.5),
            "weightDkvKr": draw(rng, (HIDDEN, LATENT + ROPE), np.int8),
            "rmsnormGammaCq": draw(rng, [QUERY_RANK], half, GAINS),
            "rmsnormGammaCkv": draw(rng, [LATENT], half, GAINS),
            "ropeSin": tables["sin"],
            "ropeCos": tables["cos"],
            "cacheIndex": rng.permutation(math.prod(pool))[:tokens].astype(np.int64),
            "kvCache": draw(rng, (*pool, LATENT), np.int8),
            "krCache": draw(rng, (*pool, ROPE), half),
            "dequantScaleX": scales((tokens, 1)),
        }
        for name in _PROJECTIONS:
            rows, columns = inputs[f"weight{name}"].shape
            inputs[f"dequantScaleW{name}"] = scales((1, columns), rows)
        inputs["quantScaleCkv"] = np.full((1, LATENT), 30, np.float32)
        return inputs | {"smoothScalesCq": draw(rng, (1, QUERY_RANK), np.float32, GAINS)}
