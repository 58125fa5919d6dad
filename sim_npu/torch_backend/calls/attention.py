"""Fused infer attention: two versions of one operator, which differ in their keywords."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Stage
from sim_npu.gate.gate import enforce
from sim_npu.ops.attention.fused import FusedInferAttentionScore
from sim_npu.ops.attention.fused.layouts import Layout
from sim_npu.ops.attention.fused.signature import rank_rules
from sim_npu.runtime import Launcher
from sim_npu.tensor import TensorDesc
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import (
    INT8_OFFSETS,
    LAYOUT,
    LENGTH_SIZE,
    OUTPUTS,
    STRIDED_KEYS,
)
from sim_npu.torch_backend.tensors import memory

_WORKSPACE_ELEMENTS = 512
"""Nothing here uses the workspace, so it is a token."""


def _keywords(kind: str, names: str, default: Any = None) -> dict[str, tuple[str, Any]]:
    return dict.fromkeys(names.split(), (kind, default))


_tensors, _lists = partial(_keywords, "Tensor?"), partial(_keywords, "SymInt[]?")
_ints = partial(_keywords, "int", default=0)
_WINDOW = _ints("pre_tokens next_tokens", default=2**31 - 1)
_LAYOUT = _keywords("str", "input_layout", "BSH")


class _Version(NamedTuple):
    name: str
    keywords: Mapping[str, tuple[str, Any]]
    """Each one's type and default, in the schema's order."""
    renamed: Mapping[str, str]
    """This version's keyword for each parameter, input and offset that it spells otherwise."""
    infer_keywords: str

    def schema(self, name: str, tensors: str, returns: str, only: str = "", tail: str = "") -> str:
        spelled = (
            f"{self.keywords[key][0]} {key}={self.keywords[key][1]!r}".replace("'", '"')
            for key in only.split() or self.keywords
        )
        positional = "".join(f"Tensor {tensor}, " for tensor in tensors.split())
        return f"{name}({positional}*, {', '.join(spelled)}{tail}) -> {returns}"

    def pick(self, a: SimpleNamespace, names: list[str]) -> dict[str, Any]:
        """Those of these arguments that the call has."""
        values, own = vars(a), self.renamed
        pairs = zip(names, map(own.get, names, names), strict=True)
        return {name: values[spelling] for name, spelling in pairs if spelling in values}


_V1 = _Version(
    "npu_fused_infer_attention_score",
    _tensors("pse_shift atten_mask")
    | _lists("actual_seq_lengths actual_seq_lengths_kv")
    | _tensors(
        "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale "
        "antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale "
        "value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix "
        "value_shared_prefix"
    )
    | _lists("actual_shared_prefix_len")
    | _tensors("query_rope key_rope key_rope_antiquant_scale")
    | _ints("num_heads", default=1)
    | _keywords("float", "scale", 1.0)
    | _WINDOW
    | _LAYOUT
    | _ints(
        "num_key_value_heads sparse_mode inner_precise block_size antiquant_mode "
        "key_antiquant_mode value_antiquant_mode"
    )
    | _keywords("bool", "softmax_lse_flag", False),
    {
        "dequant_scale_key": "key_antiquant_scale",
        "dequant_scale_value": "value_antiquant_scale",
        "dequant_offset_key": "key_antiquant_offset",
        "dequant_offset_value": "value_antiquant_offset",
        "key_quant_mode": "key_antiquant_mode",
        "value_quant_mode": "value_antiquant_mode",
    },
    "input_layout quant_scale2 block_table num_heads num_key_value_heads softmax_lse_flag "
    "query_rope",
)
_V2 = _Version(
    "npu_fused_infer_attention_score_v2",
    _tensors("query_rope key_rope pse_shift atten_mask")
    | _lists("actual_seq_qlen actual_seq_kvlen")
    | _tensors(
        "block_table dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value "
        "dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out "
        "quant_scale_p learnable_sink"
    )
    | _ints("num_query_heads", default=1)
    | _ints("num_key_value_heads")
    | _keywords("float", "softmax_scale", 1.0)
    | _WINDOW
    | _LAYOUT
    | _ints("sparse_mode block_size query_quant_mode key_quant_mode value_quant_mode inner_precise")
    | _keywords("bool", "return_softmax_lse", False)
    | _keywords(
        "int?",
        "query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype key_shared_prefix_dtype "
        "value_shared_prefix_dtype dequant_scale_query_dtype dequant_scale_key_dtype "
        "dequant_scale_value_dtype dequant_scale_key_rope_dtype out_dtype",
    ),
    {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "softmax_lse_flag": "return_softmax_lse",
    },
    "query_dtype value_dtype input_layout quant_scale_out block_table num_query_heads "
    "num_key_value_heads return_softmax_lse query_rope out_dtype",
)

_PARAMS = [field.name for field in fields(FusedInferAttentionScore)]
_LENGTHS = ["actual_seq_lengths", "actual_seq_lengths_kv"]
_NO_SETTINGS = {*_LENGTHS, *map(_V2.renamed.get, _LENGTHS), "given", "out"}
_INPUTS = [
    *("query", "key", "value", "query_rope", "key_rope", "atten_mask", *_LENGTHS, "block_table"),
    *("dequant_scale_query", "dequant_scale_key", "dequant_scale_value", "learnable_sink"),
]
_OFFSETS = ["dequant_offset_key", "dequant_offset_value"]


def _params(version: _Version, a: SimpleNamespace) -> FusedInferAttentionScore:
    has_sink, values = not _absent("learnable_sink", vars(a)), vars(a)
    settings = {
        name: x.dtype if isinstance(x := values[name], torch.Tensor) else x
        for name in sorted(a.given - _NO_SETTINGS)
    }
    key = version.name, has_sink, len(values), repr(settings)
    return mode().remembered(key, _checked_params, version, a, has_sink)


def _checked_params(
    version: _Version, a: SimpleNamespace, has_sink: bool
) -> FusedInferAttentionScore:
    """Of tensors, only dtypes decide whether it passes."""
    if a.input_layout not in Layout.__members__:
        problem = f"expected one of {', '.join(Layout.__members__)}, got {a.input_layout!r}"
        raise LAYOUT.error(f"{version.name} input_layout: {problem}")
    if a.query.is_floating_point() and a.query.itemsize == 1:
        raise UnsupportedError(f"{version.name}: the stand-in does not model {a.query.dtype}.")
    given = [name for name, x in version.pick(a, _INPUTS + _OFFSETS).items() if x is not None]
    if version is _V1 and a.query.dtype == torch.int8 and "dequant_scale_key" in given:
        raise UnsupportedError(f"{version.name}: an int8 query is modelled only in version 2.")
    symmetric = a.query.dtype == torch.int8 or (a.value.dtype, a.value.ndim) == (torch.int8, 5)
    if symmetric and (name := next(filter(given.__contains__, _OFFSETS), "")):
        problem = "expected no offset with an int8 query or NZ cache, got one"
        raise INT8_OFFSETS.error(f"{version.name} {version.renamed.get(name, name)}: {problem}")
    modelled = {version.renamed.get(name, name) for name in _PARAMS + _INPUTS}
    others = (name for name in version.keywords if name in vars(a) and name not in modelled)
    bridge.unsupported(version.name, a, **{name: version.keywords[name][1] for name in others})
    return FusedInferAttentionScore(**version.pick(a, _PARAMS), has_sink=has_sink)


def _inputs(version: _Version, a: SimpleNamespace) -> list[Any]:
    """In slot order. Strides exist only on this side, so their rule is here."""
    given = version.pick(a, _INPUTS)
    for name in _INPUTS[3:]:
        if given.setdefault(name, None) is not None and _absent(name, given):
            given[name] = None
    paged = given["block_table"] is not None
    for name in ("key", "value", "key_rope"):
        tensor = given[name]
        if not (tensor is None or tensor.is_contiguous() or (paged and memory.is_spaced(tensor))):
            raise STRIDED_KEYS.error(
                f"{version.name} {name}: expected a contiguous tensor, got shape "
                f"{list(tensor.shape)} with strides {list(tensor.stride())}"
            )
    for name in _LENGTHS:
        values = given[name]
        if isinstance(values, torch.Tensor):  # As the real call does, from the device too.
            values = values.flatten().tolist()
        if values and mode().has_data and max(max(values), -min(values)) > bridge.MOST_INT32:
            problem = f"expected lengths that fit int32, got {max(values, key=abs)}"
            raise LENGTH_SIZE.error(f"{version.name} {version.renamed.get(name, name)}: {problem}")
        given[name] = values or None
    *inputs, sink = map(given.get, _INPUTS)
    return inputs if sink is None else [*inputs, sink]


def _absent(name: str, given: Mapping[str, Any]) -> bool:
    """An optional tensor without elements counts as left out."""
    value = given.get(name)
    return value is None or (isinstance(value, torch.Tensor) and not value.numel())


def _with_lse(out: torch.Tensor, *lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return out, lse[0] if lse else torch.empty(0, dtype=torch.float32, device="npu")


def _attend(version: _Version, a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    params, inputs = _params(version, a), _inputs(version, a)
    if 0 in a.query.shape or 0 in a.key.shape:
        out, lse = a.out or _infer_output(version, a)
        return out.zero_(), lse.fill_(torch.inf)
    if a.out is None:
        return _with_lse(*bridge.launch(params, inputs, aclnn=True))
    if len(a.out) != 2:
        raise OUTPUTS.error(f"{version.name} out: expected two tensors, got {len(a.out)}")
    bridge.launch(params, inputs, a.out[: 1 + params.softmax_lse_flag], aclnn=True)
    return a.out[0], a.out[1]


def _max_workspace(version: _Version, a: SimpleNamespace) -> torch.Tensor:
    """It serves any lengths, so only descriptors are checked."""
    bridge.check(_params(version, a), _inputs(version, a))
    return torch.empty(_WORKSPACE_ELEMENTS, dtype=a.query.dtype, device="npu")


def _infer_output(version: _Version, a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    params, device = _params(version, a), backend.device()
    descs = [
        TensorDesc() if tensor is None else TensorDesc(bridge.dtype_of(tensor), tensor.shape)
        for tensor in (None if name in _LENGTHS else vars(a).get(name) for name in _INPUTS)
    ]
    call = partial(Call, Launcher(params, device).signature, device.chip)
    if mode().has_data:  # The gate would pass over a query or value without elements.
        filled = [replace(desc, shape=tuple(n or 1 for n in desc.shape)) for desc in descs[:3]]
        enforce(rank_rules(params), call(filled + descs[3:]), "infer_shape", Stage.DESCRIPTORS)
    return _with_lse(*map(bridge.empty, params.infer(call(descs))))


def _define(version: _Version) -> None:
    name, operands, pair = version.name, "query key value", "(Tensor, Tensor)"
    plain = version.schema(name, operands, pair)
    tail = ", Tensor? workspace=None, Tensor(a!)[] out"
    out = version.schema(f"{name}.out", operands, pair, tail=tail)
    does = "Attention for MLA, MHA and GQA, paged or not, with masks, windows and sinks."
    define("npu", plain, out, does=does, updatable=lambda a: True)(partial(_attend, version))
    workspace = version.schema(f"_{name}_get_max_workspace", operands, "Tensor")
    define("npu", workspace, does="A workspace for that call.")(partial(_max_workspace, version))
    infer = version.schema(f"_{name}_infer_output", "query value", pair, version.infer_keywords)
    define("npu", infer, does="Empty outputs for that call.")(partial(_infer_output, version))


_define(_V1)
_define(_V2)
