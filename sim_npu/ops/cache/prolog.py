"""MlaPrologV2, behind `npu_mla_prolog_v2`."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard, UnsupportedError
from sim_npu.gate import ACLNN, Call, Sizes, aclnn
from sim_npu.ops.cache import cache_modes
from sim_npu.ops.cache.prolog_v3 import BY_ROW, CACHES, FULLY_QUANTISED, MlaPrologV3
from sim_npu.ops.cache.slots import check_slots
from sim_npu.ops.define import Declared, Require, Shapes, T, TorchCall, Work, register
from sim_npu.ops.define.params import Choice, Float, Int, param
from sim_npu.ops.define.protocol import Arrays, Cost, Writes
from sim_npu.tensor import DType, TensorDesc

_FIX = "Weights are [inputs, outputs], scales have rank 2, and the latent cache comes first."
_Steps = functools.partial(T, dtype=("int8", "bf16"), fix=_FIX)
_Half = functools.partial(T, dtype="bf16", dtype_rule="half-dtype", fix=_FIX)
_MATCHING = "matching-shapes"
_Scale = functools.partial(
    T, dtype="float", optional=True, dtype_rule="scale-dtype", shape_rule=_MATCHING
)
_NEEDED = "dequantScaleX, dequantScaleWDq, dequantScaleWUqQr, dequantScaleWDkvKr, quantScaleCkv"


class PrologCacheMode(Choice):
    PA_BSND = 0
    PA_NZ = 1


@register
class MlaPrologV2(Declared):
    """Everything between int8 hidden states and int8 attention: projections, norms, RoPE, caching.

    This is the ACL operator behind `npu_mla_prolog_v2`. Only its fully quantised form is modelled,
    which is MlaPrologV3 in the modes (2, 1, 1). Of quantScaleCkv only the first element is read,
    and only an index of -1 is skipped.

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
        "queryRope": T("... heads 64", "bf16", tolerance=BY_ROW),
        "kvCacheOut": T("pages page_size 1 512", in_place="kvCache"),
        "krCacheOut": T("pages page_size 1 64", in_place="krCache"),
        "dequantScaleQNope": T("rows heads 1", "float", tolerance=BY_ROW),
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
        *("shapes", _MATCHING, cache_modes.page_size_rule("prolog.page-size", CACHES)),
    ]
    work = Work(kind="matmul")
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
    )

    @functools.cached_property
    def _v3(self) -> MlaPrologV3:
        values: Sizes = self.parameters | FULLY_QUANTISED
        values["cache_mode"] = "PA_NZ" if self.cache_mode else "PA_BSND"
        return MlaPrologV3(**values)

    def known_axes(self, shapes: Shapes) -> Sizes:
        return self._v3.known_axes(shapes)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        dtypes = [call[name].dtype for name in ("tokenX", *CACHES)]
        if dtypes != [DType.INT8, DType.INT8, DType.BF16] or "quantScaleCkr" in call:
            raise UnsupportedError(
                f"{self.name}: only int8 tokenX and kvCache with a bf16 krCache and no "
                "quantScaleCkr are modelled. Use the separate norm, RoPE and cache operators."
            )
        return super().infer(call)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        capacity = plan["pages"] * plan["page_size"]
        return check_slots(call, "cacheIndex", call.array("cacheIndex").ravel(), capacity)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        return self._v3.compute(call, plan, spoiled)

    def cost(self, call: Call, plan: Sizes) -> Cost:
        return self._v3.cost(call, plan)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return self._v3.reference(inputs)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The half type is always bf16."""
        sizes = {"tokens": size.tokens, "heads": size.heads, "page_size": size.block_size}
        arrays = dict(self._v3.sample(rng, dtype, hidden=7168, **sizes))
        arrays["quantScaleCkv"] = np.tile(arrays["quantScaleCkv"], (1, 512))
        return {name: arrays[name] for name in self.inputs if name in arrays}
