"""Grouped products, whose arguments are lists."""

from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.ops.define.torch_call import numbered_dtype
from sim_npu.ops.matmul.products import is_transposed
from sim_npu.ops.moe.expert_weights import MAX_LISTED
from sim_npu.ops.moe.grouped import GroupedMatmul, GroupedMatmulSplitK, GroupedMatmulSwigluQuant
from sim_npu.ops.moe.w4a8 import GroupedMatmulSwigluQuantV2, GroupedMatmulW4A8
from sim_npu.tensor import DType
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.bridge import made
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import GROUP_TYPE, GROUPED_LISTS, UNTAGGED_WEIGHT

_CALL, _FUSED = "npu_grouped_matmul", "grouped_matmul_swiglu_quant_v2"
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
    if isinstance(a.group_list, list):
        raise UnsupportedError(f"{_CALL}: host group lists are not modelled. Pass a tensor.")
    given = SimpleNamespace(**{name: vars(a)[name] or None for name in _UNMODELLED})
    bridge.unsupported(_CALL, given, **dict.fromkeys(_UNMODELLED))
    counts = {name: len(vars(a)[name] or ()) for name in ("x", "weight", *_TABLES)}
    apart, shared = (a.split_item or 0) < 2, counts["x"] == 1 and a.group_type != -1
    if a.group_type == 2 and a.x and a.weight and (apart or counts["weight"] > 1):
        raise UnsupportedError(
            f"{_CALL}: group_type 2 is modelled only for one weight, and split_item 2 or 3."
        )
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


def is_stacked(weights: list[torch.Tensor]) -> bool:
    return len(weights) == 1 and weights[0].ndim == 3


def table(call: str, name: str, tensors: list[torch.Tensor] | None, stacked: bool) -> Any:
    """One tensor for all experts, from a list that has that or one for each."""
    if not tensors or stacked:
        return tensors[0] if tensors else None
    first = tensors[0]
    for each in tensors:
        if (each.dtype, each.shape) != (first.dtype, first.shape):
            problem = f"expected {first.dtype} {list(first.shape)} for every expert"
            got = f"got {each.dtype} {list(each.shape)}"
            raise GROUPED_LISTS.error(f"{call} {name}: {problem}, {got}", "Make them alike.")
    return torch.stack(tensors)


def _options(a: SimpleNamespace, weights: list[torch.Tensor]) -> dict[str, Any]:
    dtype = numbered_dtype(_CALL, a, "output_dtype")
    return {
        "weight_count": 0 if is_stacked(weights) else len(weights),
        "group_list_type": a.group_list_type or 0,
        "output_dtype": DType.UNDEFINED if dtype is None else dtype,
    }


def _product(a: SimpleNamespace, at: int, own: slice, groups: torch.Tensor | None) -> torch.Tensor:
    """`a.x[at]` times the weights `own`, with the matching entries of the other lists."""
    weights = a.weight[own]
    transposed, int4 = all(map(is_transposed, weights)), weights[0].dtype == torch.int32
    params = made(GroupedMatmul, **_options(a, weights), transpose_weight=transposed, int4=int4)
    tables = [table(_CALL, n, (vars(a)[n] or [])[own], is_stacked(weights)) for n in _TABLES]
    x, per_token = a.x[at], a.per_token_scale[at] if a.per_token_scale else None
    rows = x.flatten(0, -2) if a.group_type == -1 and 2 < x.ndim <= 6 else x
    inputs = [rows, *(w.mT if transposed else w for w in weights), *tables, per_token, groups]
    (y,) = bridge.launch(params, inputs, aclnn=True)
    return y.view(*x.shape[:-1], y.shape[-1])


def _w4a8(a: SimpleNamespace) -> torch.Tensor:
    lacking = {
        "without a group list for one x": len(a.x) > 1 or a.group_type != 0,
        "without a bias or a per_token_scale": not (a.bias and a.per_token_scale),
        "with antiquant tables": a.antiquant_scale or a.antiquant_offset,
        "as transposed views": any(map(is_transposed, a.weight)),
    }
    if how := next(filter(lacking.get, lacking), ""):
        raise UnsupportedError(f"{_CALL}: int4 weights beside int8 x are not modelled {how}.")
    tables = (table(_CALL, n, vars(a)[n], is_stacked(a.weight)) for n in ("scale", "bias"))
    x = a.x[0].contiguous()  # Of a strided x, the device overwrites only its own copy.
    inputs = [x, *a.weight, *tables, a.per_token_scale[0], a.group_list]
    return bridge.launch(made(GroupedMatmulW4A8, **_options(a, a.weight)), inputs, aclnn=True)[0]


def _split_k(a: SimpleNamespace) -> torch.Tensor:
    (x,), (weight,) = a.x, a.weight
    dtype = numbered_dtype(_CALL, a, "output_dtype")
    lacking = {name: vars(a)[name] for name in (*_TABLES, "per_token_scale")}
    lacking["integer factors"] = not (x.is_floating_point() and weight.is_floating_point())
    lacking["another output_dtype"] = dtype not in (None, bridge.dtype_of(x))
    if what := next(filter(lacking.get, lacking), ""):
        raise UnsupportedError(f"{_CALL}: group_type 2 is not modelled with {what}.")
    params = made(GroupedMatmulSplitK, group_list_type=a.group_list_type or 0)
    inputs = [x.mT if x.ndim == 2 else x, weight, a.group_list]
    if x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[0] == 0:  # Every group is empty.
        return bridge.zeros(params, inputs, aclnn=True)[0]
    return bridge.launch(params, inputs, aclnn=True)[0]


@define(
    "npu",
    _CALL + _ARGUMENTS.format("Tensor"),
    f"{_CALL}.List{_ARGUMENTS.format('int[]')}",
    hides_writes=True,
)
def _grouped_matmul(a: SimpleNamespace) -> list[torch.Tensor]:
    """GroupedMatmul, GroupedMatmulW4A8 or, with `group_type=2`, GroupedMatmulSplitK."""
    _check_lists(a)
    if a.group_type == 2:
        return [_split_k(a)]
    if (a.x[0].dtype, a.weight[0].dtype) == (torch.int8, torch.int32):
        return [_w4a8(a)]
    if len(a.x) == 1 and a.group_type == 0:
        return [_product(a, 0, slice(None), a.group_list)]
    results = [_product(a, at, slice(at, at + 1), None) for at in range(len(a.x))]
    return results if a.group_type == -1 else [torch.cat(results)]


@define(
    "_C_ascend",
    f"{_FUSED}(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, "
    "Tensor group_list, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, "
    "Tensor? bias=None, int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, "
    "int? quant_dtype=0, bool transpose_weight=False, int group_list_type=0, "
    "int[2] tuning_config=[], float swiglu_limit=0.0) -> (Tensor output, Tensor output_scale)",
)
def _swiglu_quant_v2(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """GroupedMatmulSwigluQuantV2: the experts' W4A8 product, SwiGLU and quantisation in one."""
    given = {name: vars(a)[name] or None for name in ("dequant_dtype", "quant_dtype")}
    given["bias"] = a.bias
    bridge.unsupported(_FUSED, SimpleNamespace(**given), **dict.fromkeys(given))
    lists = {name: vars(a)[name] or [] for name in ("weight_scale", "weight_assist_matrix")}
    scales, biases = map(len, lists.values())
    if not 0 < len(a.weight) == scales == (biases or scales):
        counts = f"{len(a.weight)} weights, {scales} scales and {biases} assist matrices"
        raise GROUPED_LISTS.error(f"{_FUSED}: got {counts}", "Give each weight one of each.")
    for weight in a.weight:
        nz, packed = bridge.is_nz(weight, assumed=True), weight.dtype == torch.int32
        if not (nz and packed and weight.ndim < 4 and a.x.dtype != torch.int32):
            raise UnsupportedError(
                f"{_FUSED}: only int8 x and int4 weights [k, n / 8] that are tagged as NZ are "
                f"modelled, got {a.x.dtype} x and {weight.dtype} {list(weight.shape)} in "
                f"{'NZ' if nz else 'ND'}."
            )
    stacked = is_stacked(a.weight)
    params = made(
        GroupedMatmulSwigluQuantV2,
        weight_count=0 if stacked else len(a.weight),
        group_list_type=a.group_list_type,
        dequant_mode=a.dequant_mode or 0,
        quant_mode=a.quant_mode or 0,
        transpose_weight=a.transpose_weight or any(map(is_transposed, a.weight)),
        swiglu_limit=a.swiglu_limit,
    )
    tables = (table(_FUSED, name, each, stacked) for name, each in lists.items())
    inputs = [a.x, *a.weight, *tables, a.x_scale, a.group_list, a.smooth_scale]
    return tuple(bridge.launch(params, inputs, aclnn=True))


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
        left_to_gate = weight.ndim >= 4 or weight.dtype == torch.int32
        if not (left_to_gate or bridge.is_nz(weight, assumed=True)):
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
