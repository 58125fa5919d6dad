"""MlaPrologV2, behind `npu_mla_prolog_v2`."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Rule, Signature, aclnn, require, shapes
from sim_npu.kernels import prolog as kernels
from sim_npu.ops.cache import cache_modes
from sim_npu.ops.cache.cache_modes import CacheMode
from sim_npu.ops.cache.slots import check_slots
from sim_npu.ops.define import common
from sim_npu.ops.define.common import LATENT, ROPE, slot
from sim_npu.ops.define.params import Choice, Float, Int, float32, param
from sim_npu.ops.define.protocol import (
    Arrays,
    Check,
    Cost,
    Hazard,
    Operator,
    Taint,
    Tolerance,
    Write,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.reference import prolog as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["MlaPrologV2"]

HIDDEN, QUERY_RANK, NOPE = 7168, 1536, 128

_PAGES = "[pages, page size, 1, {}]"
_REQUIRED = {
    "tokenX": "[tokens, 7168]",
    "weightDq": "[7168, 1536]",
    "weightUqQr": "[1536, heads * 192]",
    "weightUk": "[heads, 128, 512]",
    "weightDkvKr": "[7168, 576]",
    "rmsnormGammaCq": "[1536]",
    "rmsnormGammaCkv": "[512]",
    "ropeSin": "[tokens, 64]",
    "ropeCos": "[tokens, 64]",
    "cacheIndex": "[tokens]",
    "kvCache": _PAGES.format(LATENT),
    "krCache": _PAGES.format(ROPE),
}
_SCALES = {
    "dequantScaleX": "[tokens, 1]",
    "dequantScaleWDq": "[1, 1536]",
    "dequantScaleWUqQr": "[1, heads * 192]",
    "dequantScaleWDkvKr": "[1, 576]",
    "quantScaleCkv": "[1, 512 or 1]",
    "quantScaleCkr": "[1, 64]",
    "smoothScalesCq": "[1, 1536]",
}
_NEEDED_SCALES = tuple(_SCALES)[:5]
_PROJECTIONS = ("Dq", "UqQr", "DkvKr")
_BY_TOKEN = ("tokenX", "dequantScaleX", "ropeCos", "ropeSin")
_QUERY_WEIGHTS = (
    *("weightDq", "dequantScaleWDq", "rmsnormGammaCq", "smoothScalesCq"),
    *("weightUqQr", "dequantScaleWUqQr", "weightUk"),
)
_KV_WEIGHTS = ("weightDkvKr", "dequantScaleWDkvKr", "rmsnormGammaCkv", "quantScaleCkv")
_CACHES = ("kvCache", "krCache")


class PrologCacheMode(Choice):
    PA_BSND = 0
    PA_NZ = 1


@register
@dataclass(frozen=True, kw_only=True)
class MlaPrologV2(Operator):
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

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paged": {}}
    checks: ClassVar[tuple[Check, ...]] = cache_modes.CHECKS
    torch = TorchCall(
        "npu::npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, "
        "Tensor weight_uk, Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, "
        "Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor cache_index, "
        "Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None, "
        "Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, "
        "Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, "
        "Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "
        "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, "
        "str cache_mode='PA_BSND') -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )

    @property
    def _mode(self) -> CacheMode:
        return CacheMode.PA_NZ if self.cache_mode == PrologCacheMode.PA_NZ else CacheMode.PA

    def creation_rules(self) -> Iterator[Rule]:
        known = isinstance(self.cache_mode, PrologCacheMode)
        fix = "Use PA_BSND or PA_NZ."
        yield aclnn.attribute("prolog.mode", "a known cacheMode", known, self.cache_mode, fix)

    def signature(self) -> Signature:
        inputs = [
            *(slot(name, shape) for name, shape in _REQUIRED.items()),
            *(slot(name, shape, optional=True) for name, shape in _SCALES.items()),
        ]
        outputs = [
            slot("query", "[tokens, heads, 512]"),
            slot("queryRope", "[tokens, heads, 64]"),
            *(slot(f"{name}Out", _REQUIRED[name], in_place=name) for name in _CACHES),
            slot("dequantScaleQNope", "[tokens, heads, 1]"),
        ]
        return common.signature(self, "prolog", inputs, outputs, [*_dtype_rules(), *_shape_rules()])

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        if not _quantised(call) or call["krCache"].dtype is DType.INT8 or "quantScaleCkr" in call:
            raise UnsupportedError(
                f"{self.name}: only int8 tokenX and kvCache with a bf16 krCache and no "
                "quantScaleCkr are modelled. Use the separate norm, RoPE and cache operators."
            )
        tokens, heads = call["cacheIndex"], call.dim("weightUk", 0)
        return [
            TensorDesc(DType.INT8, (*tokens.shape, heads, LATENT)),
            TensorDesc(DType.BF16, (*tokens.shape, heads, ROPE)),
            *(call[name] for name in _CACHES),
            TensorDesc(DType.FLOAT, (tokens.numel, heads, 1)),
        ]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        capacity = self._mode.cache(call, "kvCache").capacity
        return check_slots(call, "cacheIndex", call.array("cacheIndex").ravel(), capacity)

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        slots = call.array("cacheIndex").ravel()
        query, query_rope, latent, key, scale = map_rows(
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

    def cost(self, call: Call, plan: None) -> Cost:
        tokens = call["cacheIndex"].numel
        weights = sum(call[f"weight{name}"].numel for name in (*_PROJECTIONS, "Uk"))
        pools = 2 * sum(call[name].nbytes for name in _CACHES)
        moved = super().cost(call, plan).bytes - pools + tokens * (LATENT + 2 * ROPE)
        return Cost(2 * tokens * weights, moved)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `tokens`, `heads` and `block_size`. The half type is always bf16."""
        return _sample(rng, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        epsilons = self.rmsnorm_epsilon_cq, self.rmsnorm_epsilon_ckv
        return oracle.mla_prolog(inputs, self._mode.name, *epsilons)

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        if output in ("query", "kvCacheOut"):
            return common.TOLERANCES[DType.INT8]
        if output == "krCacheOut":
            return common.TOLERANCES[DType.BF16]
        return Tolerance(2**-7, "rms")  # An activation one int8 step off moves a whole row.


def _quantised(call: Call) -> bool:
    return call["tokenX"].dtype is call["kvCache"].dtype is DType.INT8


def _dtype_rules() -> Iterator[Rule]:
    weights = [f"weight{name}" for name in _PROJECTIONS]
    yield aclnn.each(
        "prolog.dtype",
        ["tokenX", *weights, *_CACHES],
        "int8 or bf16 tokens, projections and caches",
        lambda _, desc: desc.dtype not in (DType.INT8, DType.BF16) and f"{desc.dtype}",
        "Cast or quantise it.",
    )
    yield aclnn.each(
        "prolog.weight-dtype",
        weights,
        "int8 projections for int8 tokens",
        lambda call, desc: call["tokenX"].dtype is DType.INT8 is not desc.dtype and f"{desc.dtype}",
        "Quantise it column by column.",
    )
    halves = ["weightUk", "rmsnormGammaCq", "rmsnormGammaCkv", "ropeSin", "ropeCos"]
    text = "bf16 in weightUk, the gammas, sine and cosine"
    yield aclnn.one_dtype("prolog.half-dtype", halves, text, [DType.BF16])
    yield aclnn.one_dtype("prolog.index-dtype", ["cacheIndex"], "int64 slots", [DType.INT64])
    yield aclnn.one_dtype("prolog.scale-dtype", list(_SCALES), "float32 scales", [DType.FLOAT])
    yield require(
        "prolog.scales",
        f"{', '.join(_NEEDED_SCALES)} with int8 tokens and cache",
        lambda call: (
            _quantised(call) and ", ".join(f"no {n}" for n in _NEEDED_SCALES if n not in call)
        ),
        "Every int8 tensor needs its scale.",
        status=aclnn.INVALID,
    )


def _shape_rules() -> Iterator[Rule]:
    yield shapes(
        "prolog.shapes",
        "Weights are [inputs, outputs], and the latent cache comes first.",
        status=aclnn.TILING,
        tokenX=f"* {HIDDEN} | * * {HIDDEN}",
        weightDq=f"{HIDDEN} {QUERY_RANK}",
        weightUk=f"H {NOPE} {LATENT}",
        weightDkvKr=f"{HIDDEN} {LATENT + ROPE}",
        rmsnormGammaCq=f"{QUERY_RANK}",
        rmsnormGammaCkv=f"{LATENT}",
        kvCache=f"P S 1 {LATENT}",
        krCache=f"P S 1 {ROPE}",
    )

    def problem(call: Call) -> str | None:
        tokens, columns = call["tokenX"].shape[:-1], call.dim("weightUk", 0) * (NOPE + ROPE)
        wanted = {
            "weightUqQr": (QUERY_RANK, columns),
            "ropeSin": (*tokens, ROPE),
            "ropeCos": (*tokens, ROPE),
            "cacheIndex": tokens,
            "dequantScaleX": (math.prod(tokens), 1),
            "dequantScaleWDq": (1, QUERY_RANK),
            "dequantScaleWUqQr": (1, columns),
            "dequantScaleWDkvKr": (1, LATENT + ROPE),
            "quantScaleCkv": (1, 1 if call["quantScaleCkv"].numel == 1 else LATENT),
            "smoothScalesCq": (1, QUERY_RANK),
        }
        for name, shape in wanted.items():
            if name in call and call[name].shape != shape:
                return f" {call.label(name)}: expected {list(shape)}, got {list(call[name].shape)}"
        return None

    text = "the other inputs have the tokens of tokenX and the heads of weightUk"
    fix = "Tokens follow tokenX and heads weightUk. Scales are columns or rows of rank 2."
    yield Rule("prolog.matching-shapes", aclnn.TILING, text, fix, problem)
    yield cache_modes.page_size_rule("prolog.page-size", _CACHES)


def _sample(
    rng: np.random.Generator, *, tokens: int = 3, heads: int = 2, block_size: int = 32
) -> Arrays:
    common.check_sizes(QUERY_RANK * (NOPE + ROPE), heads=heads)
    common.check_sizes(LATENT, tokens=tokens, heads=max(heads, HIDDEN // LATENT))
    common.check_sizes(2 * LATENT, block_size=block_size)
    half, pool = DType.BF16.numpy, (tokens // block_size + 2, block_size, 1)

    def steps(*shape: int) -> np.ndarray:
        return rng.integers(-127, 128, shape, np.int8)

    def scales(shape: tuple[int, ...], terms: int = 1) -> np.ndarray:
        """Those that give a sum of `terms` uniform steps a spread near 1."""
        return common.gains(rng, shape, np.float32) / (73 * terms**0.5)

    rotations = common.rotations(rng, (tokens,), half)
    inputs = {
        "tokenX": steps(tokens, HIDDEN),
        "weightDq": steps(HIDDEN, QUERY_RANK),
        "weightUqQr": steps(QUERY_RANK, heads * (NOPE + ROPE)),
        "weightUk": normal(rng, (heads, NOPE, LATENT), half, NOPE**-0.5),
        "weightDkvKr": steps(HIDDEN, LATENT + ROPE),
        "rmsnormGammaCq": common.gains(rng, QUERY_RANK, half),
        "rmsnormGammaCkv": common.gains(rng, LATENT, half),
        "ropeSin": rotations["sin"],
        "ropeCos": rotations["cos"],
        "cacheIndex": rng.permutation(math.prod(pool))[:tokens].astype(np.int64),
        "kvCache": steps(*pool, LATENT),
        "krCache": normal(rng, (*pool, ROPE), half),
        "dequantScaleX": scales((tokens, 1)),
    }
    for name in _PROJECTIONS:
        rows, columns = inputs[f"weight{name}"].shape
        inputs[f"dequantScaleW{name}"] = scales((1, columns), rows)
    return inputs | {
        "quantScaleCkv": np.full((1, LATENT), 30, np.float32),
        "smoothScalesCq": common.gains(rng, (1, QUERY_RANK), np.float32),
    }
