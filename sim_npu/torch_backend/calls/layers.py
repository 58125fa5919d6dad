"""The calls round attention: norms, RoPE, quantisation, projections and the fused cache writes."""

from types import SimpleNamespace

import torch

from sim_npu import ops
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.bridge import define, infer, launch, unsupported

_INT8 = 1
"""What `torch.int8` becomes in an integer argument."""


def _run(params: ops.Operator, *inputs: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    return tuple(launch(params, inputs, tagged=False))


@define(
    "npu",
    "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, "
    "Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, "
    "Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, "
    "str cache_mode='Norm', bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _kv_rmsnorm_rope_cache(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    params = ops.KvRmsNormRopeCache(
        epsilon=a.epsilon, cache_mode=a.cache_mode, is_output_kv=a.is_output_kv
    )
    required = a.kv, a.gamma, a.cos, a.sin, a.index, a.k_cache, a.ckv_cache
    optional = a.k_rope_scale, a.c_kv_scale, a.k_rope_offset, a.c_kv_offset, a.v
    return _run(params, *required, *optional)


@define("npu", "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def _interleave_rope(a: SimpleNamespace) -> torch.Tensor:
    return _run(ops.InterleaveRope(), a.x, a.cos, a.sin)[0]


def _norm(
    params: ops.Operator, gamma: torch.Tensor, *terms: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """A batch of no rows launches nothing, but its other axes must still pass the gate."""
    x, axes = terms[0], gamma.ndim
    if x.numel() or any(term.shape != x.shape for term in terms):
        return _run(params, *terms, gamma)
    infer(params, [*(t.new_empty(t.shape[-axes:]) for t in terms), gamma], tagged=False)
    rstd = x.new_empty(x.shape[:-axes] + (1,) * axes, dtype=torch.float32)
    return x.new_empty(x.shape), rstd, *(x.new_empty(x.shape) for _ in terms[1:])


@define("npu", "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def _rms_norm(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    return _norm(ops.AclRmsNorm(epsilon=a.epsilon), a.gamma, a.self)


@define(
    "npu",
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
    "-> (Tensor, Tensor, Tensor)",
)
def _add_rms_norm(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    return _norm(ops.AddRmsNorm(epsilon=a.epsilon), a.gamma, a.x1, a.x2)


@define(
    "npu",
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
    "int? dst_type=None, str quant_mode='pertoken', float dst_type_max=0.0) -> (Tensor, Tensor)",
)
def _dynamic_quant(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    call = "npu_dynamic_quant"
    unsupported(
        call, a, smooth_scales=None, group_index=None, quant_mode="pertoken", dst_type_max=0
    )
    if a.dst_type not in (None, _INT8):
        raise UnsupportedError(f"{call}: the stand-in models no dst_type but torch.int8.")
    return _run(ops.DynamicQuant(), a.input)


@define(
    "npu",
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
    "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
    "int? batch_split_factor=1) -> Tensor",
)
def _transpose_batchmatmul(a: SimpleNamespace) -> torch.Tensor:
    names = "perm_x1", "perm_x2", "perm_y", "batch_split_factor"
    given = {name: value for name in names if (value := getattr(a, name)) is not None}
    return _run(ops.TransposeBatchMatMul(**given), a.input, a.weight, a.bias, a.scale)[0]


@define(
    "npu",
    "npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
    "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, "
    "Tensor rope_cos, Tensor cache_index, Tensor kv_cache, Tensor kr_cache, *, "
    "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, "
    "Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, "
    "Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "
    "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode='PA_BSND') "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _mla_prolog_v2(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    params = ops.MlaPrologV2(
        rmsnorm_epsilon_cq=a.rmsnorm_epsilon_cq,
        rmsnorm_epsilon_ckv=a.rmsnorm_epsilon_ckv,
        cache_mode=a.cache_mode,
    )
    return _run(
        params,
        *(a.token_x, a.weight_dq, a.weight_uq_qr, a.weight_uk, a.weight_dkv_kr),
        *(a.rmsnorm_gamma_cq, a.rmsnorm_gamma_ckv, a.rope_sin, a.rope_cos),
        *(a.cache_index, a.kv_cache, a.kr_cache, a.dequant_scale_x),
        *(a.dequant_scale_w_dq, a.dequant_scale_w_uq_qr, a.dequant_scale_w_dkv_kr),
        *(a.quant_scale_ckv, a.quant_scale_ckr, a.smooth_scales_cq),
    )


@define("npu", "npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def _swiglu(a: SimpleNamespace) -> torch.Tensor:
    if not a.self.numel():
        return a.self.chunk(2, a.dim)[0].clone()
    return _run(ops.SwiGlu(dim=a.dim), a.self)[0]


@define("atb", "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()")
def _matmul_add_fp32(a: SimpleNamespace) -> None:
    _run(ops.MatmulAddFp32(), a.x, a.weight, a.C)


@define("npu", "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def _top_k_top_p(a: SimpleNamespace) -> torch.Tensor:
    return _run(ops.TopKTopP(), a.logits, a.p, a.k)[0]
