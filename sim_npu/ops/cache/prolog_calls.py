"""The calls of MLA's fused prologue from its third version on, which share most arguments."""

from types import SimpleNamespace

from sim_npu.ops.define import TorchCall

_WEIGHTS = (
    "Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
    "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv"
)
_OPTIONAL = (
    "cache_index dequant_scale_x dequant_scale_w_dq dequant_scale_w_uq_qr dequant_scale_w_dkv_kr "
    "quant_scale_ckv quant_scale_ckr smooth_scales_cq actual_seq_len k_nope_clip_alpha"
)
_DTYPES = ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr", "kv_cache")
_KEYWORDS = (
    "".join(f"Tensor? {name}=None, " for name in _OPTIONAL.split())
    + "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode='PA_BSND', "
    "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, "
    "int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, "
    "int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0"
    + "".join(f", int? {name}_dtype=None" for name in _DTYPES)
)
ARGUMENTS = (
    f"{_WEIGHTS}, Tensor rope_sin, Tensor rope_cos, Tensor{{}} kv_cache, Tensor{{}} kr_cache, *, "
    f"{_KEYWORDS}"
)
"""Those of `npu_mla_prolog_v3`, with a place for each cache's mark of being written."""


def _find_rope(call: str, a: SimpleNamespace) -> dict[str, object]:
    """A model without RoPE channels passes empty tables, and a weight with no columns for them."""
    tables = {name: vars(a)[name] for name in ("rope_sin", "rope_cos")}
    empty = all(table is None or 0 in table.shape[-1:] for table in tables.values())
    if empty and a.weight_dkv_kr.shape[1:] == (512,):
        return {"rope_dim": 0} | dict.fromkeys(tables)
    return {}


def _call(name: str, arguments: str) -> TorchCall:
    return TorchCall(
        f"{name}({arguments}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        returns=("query", "queryRope", "dequantScaleQNope", "queryNorm", "dequantScaleQNorm"),
        adapt=_find_rope,
    )


V3 = _call("npu::npu_mla_prolog_v3", ARGUMENTS.format("(a!)", "(b!)"))
V4 = _call(
    "cann_ops_transformer::mla_prolog",
    f"{_WEIGHTS}, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? rope_sin=None, "
    f"Tensor? rope_cos=None, {_KEYWORDS}",
)
