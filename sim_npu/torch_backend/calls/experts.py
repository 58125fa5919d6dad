"""Grouped products, whose arguments are lists."""

from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.ops.define.torch_call import numbered_dtype
from sim_npu.ops.moe.grouped import MAX_LISTED, GroupedMatmul, GroupedMatmulSwigluQuant
from sim_npu.tensor import DType
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.bridge import made
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import GROUP_TYPE, GROUPED_LISTS, UNTAGGED_WEIGHT

_CALL = "npu_grouped_matmul"
_TABLES = ("bias", "scale", "antiquant_scale", "antiquant_offset")
_ARGUMENTS = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
    "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
)
_UNMODELLED = (
    *("offset", "activation_input", "activation_quant_scale", "activation_quant_offset"),
    *("act_type", "x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype"),
)


def _check_lists(a: SimpleNamespace) -> None:
    if a.group_type is None:
        raise GROUP_TYPE.error(f"{_CALL}: Requires manual passing group_type")
    if a.group_type not in (-1, 0, 2):
        raise GROUP_TYPE.error(f"{_CALL}: The group type must be -1, 0 or 2, got {a.group_type}")
    if a.group_type == 2 or isinstance(a.group_list, list):
        raise UnsupportedError(f"{_CALL}: group_type 2 and host group lists are not modelled.")
    given = SimpleNamespace(**{name: vars(a)[name] or None for name in _UNMODELLED})
    bridge.unsupported(_CALL, given, **dict.fromkeys(_UNMODELLED))
    counts = {name: len(vars(a)[name] or ()) for name in ("x", "weight", *_TABLES)}
    apart, shared = (a.split_item or 0) < 2, counts["x"] == 1 and a.group_type == 0
    if not (
        0 <= (a.split_item or 0) <= 3
        and 0 < counts["weight"] <= MAX_LISTED
        and (a.group_list is not None if shared else counts["x"] == counts["weight"])
        and apart == (a.group_type == -1)
        and all(counts[name] in (0, counts["weight"]) for name in _TABLES)
        and len(a.per_token_scale or ()) in (0, counts["x"])
    ):
        got = ", ".join(f"{count} in {name}" for name, count in counts.items() if count)
        raise GROUPED_LISTS.error(
            f"{_CALL}: got {got or 'no tensors'}, split_item {a.split_item}, group_type "
            f"{a.group_type} and {'no' if a.group_list is None else 'a'} group_list"
        )


def _product(a: SimpleNamespace, at: int, own: slice, groups: torch.Tensor | None) -> torch.Tensor:
    """`a.x[at]` times the weights `own`, with the matching entries of the other lists."""
    weights = a.weight[own]
    stacked = len(weights) == 1 and weights[0].ndim == 3
    transposed = all(w.ndim > 1 and w.mT.is_contiguous() and not w.is_contiguous() for w in weights)
    dtype = numbered_dtype(_CALL, a, "output_dtype")
    params = made(
        GroupedMatmul,
        weight_count=0 if stacked else len(weights),
        group_list_type=a.group_list_type or 0,
        output_dtype=DType.UNDEFINED if dtype is None else dtype,
        transpose_weight=transposed,
    )
    lists = ((vars(a)[name] or [])[own] for name in _TABLES)
    tables = [(each[0] if stacked else torch.stack(each)) if each else None for each in lists]
    x, per_token = a.x[at], a.per_token_scale[at] if a.per_token_scale else None
    rows = x.flatten(0, -2) if a.group_type == -1 and 2 < x.ndim <= 6 else x
    inputs = [rows, *(w.mT if transposed else w for w in weights), *tables, per_token, groups]
    (y,) = bridge.launch(params, inputs, aclnn=True)
    return y.view(*x.shape[:-1], y.shape[-1])


@define("npu", _CALL + _ARGUMENTS.format("Tensor"), f"{_CALL}.List{_ARGUMENTS.format('int[]')}")
def _grouped_matmul(a: SimpleNamespace) -> list[torch.Tensor]:
    """GroupedMatmul: each group of rows times its expert's weight."""
    _check_lists(a)
    if len(a.x) == 1 and a.group_type == 0:
        return [_product(a, 0, slice(None), a.group_list)]
    results = [_product(a, at, slice(at, at + 1), None) for at in range(len(a.x))]
    return results if a.group_type == -1 else [torch.cat(results)]


def _swiglu_quant(a: SimpleNamespace) -> tuple[Any, ...]:
    """The experts' int8 product, SwiGLU and quantisation in one.

    `bias` and `offset` have no effect on the device either.
    """
    listed = isinstance(a.weight, list)
    weights = a.weight if listed else [a.weight]
    if listed and not 0 < len(weights) == len(a.weight_scale):
        counts = f"{len(weights)} weights and {len(a.weight_scale)} scales"
        raise GROUPED_LISTS.error(f"grouped_matmul_swiglu_quant: got {counts}", "Pair them up.")
    for weight in weights:
        if weight.ndim < 4 and not bridge.is_nz(weight, assumed=True):
            problem = f"expected NZ, got {list(weight.shape)} in ND"
            raise UNTAGGED_WEIGHT.error(f"grouped_matmul_swiglu_quant weight: {problem}")
    limit = vars(a).get("swiglu_limit", 0.0)
    params = made(GroupedMatmulSwigluQuant, weight_count=len(weights) * listed, swiglu_limit=limit)
    scale = torch.stack(a.weight_scale) if listed else a.weight_scale
    y, y_scale = bridge.launch(params, [a.x, *weights, scale, a.x_scale, a.group_list], aclnn=True)
    return y, y_scale, y_scale.new_empty(y_scale.shape if listed else ())


_TAIL = "*, Tensor? bias=None, Tensor? offset=None{}) -> (Tensor, Tensor, Tensor)"
define(
    "npu",
    "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, "
    f"Tensor weight_scale, Tensor x_scale, {_TAIL.format('')}",
)(_swiglu_quant)
for _suffix, _kind in (("", ""), ("_weight_nz", ""), ("_weight_nz_tensor_list", "[]")):
    define(
        "_C_ascend",
        f"grouped_matmul_swiglu_quant{_suffix}(Tensor x, Tensor{_kind} weight, "
        f"Tensor{_kind} weight_scale, Tensor x_scale, Tensor group_list, "
        + _TAIL.format(", float swiglu_limit=0.0"),
    )(_swiglu_quant)
