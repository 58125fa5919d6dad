"""Row-wise calls that do more than pass their arguments on: results vary, or strides matter."""

from types import SimpleNamespace

import torch

from sim_npu import ops
from sim_npu.ops.define.torch_call import TORCH_INT8
from sim_npu.torch_backend.calls.bridge import launch, made, unsupported
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import SHARED_STORAGE
from sim_npu.torch_backend.calls.wrapping import require_contiguous, require_elements
from sim_npu.torch_backend.tensors import memory

_RESIDUAL_INPUTS = (
    *("prefix_sum", "addend", "block_residual"),
    *("proj_weight", "norm_weight", "output_norm_weight"),
)
_RESIDUAL_OPTIONS = (
    *("norm_eps", "num_valid_blocks", "output_norm_eps"),
    *("block_write_idx", "return_materialized", "mix"),
)


@in_earnest
def _require_dense_rows(call: str, a: SimpleNamespace, name: str) -> None:
    """Refuses gaps in any axis but the first."""
    if not memory.is_spaced(getattr(a, name)):
        require_contiguous(call, a, name)


@define(
    "_C_ascend", "npu_scatter_nd_update_sk(Tensor(a!) var, Tensor indices, Tensor update) -> ()"
)
def _scatter_rows(a: SimpleNamespace) -> None:
    """ScatterNdUpdateSk in place, on a tensor that may have gaps along its first axis."""
    _require_dense_rows("npu_scatter_nd_update_sk", a, "var")
    if a.indices.numel():
        launch(made(ops.ScatterNdUpdateSk), [a.var, a.indices, a.update], [a.var], aclnn=True)


@define(
    "npu",
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, "
    "Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, "
    "float epsilon=1e-06, bool[]? output_mask=None, int? y_dtype=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _add_norm_quantise(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """AddRmsNormDynamicQuant. A result that is not made, and its scale, are unwritten scalars."""
    call = "npu_add_rms_norm_dynamic_quant"
    if a.y_dtype != TORCH_INT8:
        unsupported(call, a, y_dtype=None)
    require_elements(call, a, "x1")
    # Without a mask, the second smoothing scale counts only beside the first.
    second = a.smooth_scale2 if a.output_mask or a.smooth_scale1 is not None else None
    mask = tuple(map(int, a.output_mask or (True, second is not None)))
    params = made(ops.AddRmsNormDynamicQuant, epsilon=a.epsilon, output_mask=mask)
    results = launch(params, [a.x1, a.x2, a.gamma, a.smooth_scale1, second, a.beta], aclnn=True)
    named = dict(zip(params.outputs, results, strict=True))
    for number in (number for number, flag in enumerate(mask, 1) if not flag):
        named[f"y{number}"] = a.x1.new_empty((), dtype=torch.int8)
        named[f"scale{number}"] = a.x1.new_empty((), dtype=torch.float32)
    return tuple(named[name] for name in ("y1", "y2", "x", "scale1", "scale2"))


@in_earnest
def _check_bank(call: str, a: SimpleNamespace) -> None:
    others = [name for name in _RESIDUAL_INPUTS if name != "block_residual"]
    require_contiguous(call, a, *others)
    _require_dense_rows(call, a, "block_residual")
    for name in others:  # The gate would take an empty one for an absent one.
        if a.prefix_sum.numel() and vars(a)[name] is not None:
            require_elements(call, a, name)
    if a.block_write_idx >= 0 and memory.on_npu(bank := a.block_residual) and bank.numel():
        for name in others:
            if memory.on_npu(x := vars(a)[name]) and memory.allocation(x) is memory.allocation(
                bank
            ):
                problem = f"expected a storage of its own, got that of {name}"
                raise SHARED_STORAGE.error(f"{call} block_residual: {problem}")


@define(
    "_C_ascend",
    "attn_res_fwd(Tensor(b) prefix_sum, Tensor? addend, Tensor(a!) block_residual, "
    "Tensor proj_weight, Tensor norm_weight, float norm_eps, int num_valid_blocks, "
    "Tensor? output_norm_weight=None, float output_norm_eps=1e-5, int block_write_idx=-1, "
    "bool return_materialized=False, bool mix=True, bool optimize_prefill=False) "
    "-> (Tensor(c), Tensor(b), Tensor(c))",
)
def _attention_residual(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """AttnRes, whose results may be aliases.

    With no addend, the sum is `prefix_sum` itself. Unless the mixture is asked for, the third
    result is the first.
    """
    _check_bank("attn_res_fwd", a)
    params = made(ops.AttnRes, **{name: vars(a)[name] for name in _RESIDUAL_OPTIONS})
    output, raw, *rest = launch(params, [vars(a)[name] for name in _RESIDUAL_INPUTS], aclnn=True)
    raw = a.prefix_sum if a.addend is None else raw
    return output, raw, rest[0] if a.return_materialized else output
