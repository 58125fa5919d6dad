"""RmsNorm: ATB's root-mean-square normalisation, in its plain mode."""

import functools
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from sim_npu.errors import Check, Hazard, Status, UnsupportedError
from sim_npu.gate import ATB, Call, Signature, Sizes, Stage, parameter
from sim_npu.gate.rules import INFERRED, SIZE
from sim_npu.gate.signature import fold
from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import Require, Rowwise, Rules, Shapes, T, Work, register
from sim_npu.ops.define.params import Bool, Choice, Float, Int, float32, param, reserved
from sim_npu.ops.define.protocol import PARAM_TYPE, Tolerance
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import norm as reference
from sim_npu.tensor import DType, TensorDesc


class LayerType(Choice):
    UNDEFINED = 0
    NORM = 1
    PRENORM = 2
    POSTNORM = 3


class QuantType(Choice):
    UNQUANT = 0
    UNDEFINED = 0
    INT4 = 1
    INT8 = 2
    INT16 = 3
    FLOAT8 = 4
    FLOAT16 = 5


class PrecisionMode(Choice):
    HIGH_PRECISION = 0
    HIGH_PRECISION_MODE = 0
    HIGH_PERFORMANCE = 1
    HIGH_PERFORMANCE_MODE = 1


class ModelType(Choice):
    LLAMA = 0
    LLAMA_MODEL = 0
    GEMMA = 1
    GEMMA_MODEL = 1


class DynamicQuantType(Choice):
    UNDEFINED = 0
    SYMMETRIC = 1
    ASYMMETRIC = 2


class Double(Float):
    def __str__(self) -> str:
        return "float64"


_SMALLEST_EPSILON = 2e-38
_LAST_AXIS = "Only the last axis is normalised."
_OUTER_KEYS = ("layerType", "rsv")
_SHARED_KEYS = ("quantType", "epsilon")
_NORM_KEYS = ("layerNormEps", "rstd", "precisionMode", "modelType", "dynamicQuantType")
_GROUPS: Mapping[int, tuple[str, tuple[str, ...]]] = {
    LayerType.NORM: ("normParam", _SHARED_KEYS + _NORM_KEYS),
    LayerType.PRENORM: ("preNormParam", (*_SHARED_KEYS, "hasBias")),
    LayerType.POSTNORM: ("postNormParam", (*_SHARED_KEYS, "hasBias")),
}
"""The JSON object that each layer type selects, and its keys."""

IGNORED_BIAS = Check(
    "rms-norm.ignored-bias",
    "warning",
    "hasBias is set, but belongs to a group of parameters that layerType does not select.",
    "Leave it out: only prenorm and postnorm add a bias.",
)


@register
class RmsNorm(Rowwise):
    """Divides each row of x by its root mean square, and multiplies it by gamma.

    Only the plain mode is modelled: `layer_type="norm"`, without quantisation or rstd. The others
    raise `UnsupportedError` once their creation rules hold. y may be x itself.

    Parameters are flat in Python. ATB's JSON nests all but layerType in the group that it selects:
    `{"layerType": 1, "normParam": {"epsilon": 1e-6}}`.
    """

    layer_type: int | str = param(
        LayerType.UNDEFINED, Int(choices=LayerType, prefix="RMS_NORM_"), "Must be set, to norm."
    )
    quant_type: int | str = param(
        QuantType.UNQUANT, Int(choices=QuantType, prefix="QUANT_"), "The output's quantisation."
    )
    epsilon: float = param(1e-5, Float(), "Added to the mean square.")
    layer_norm_eps: float = param(1e-5, Double(), "Checked, and never used.")
    rstd: bool = param(False, Bool(), "Whether the reciprocal root is an output too.")
    precision_mode: int | str = param(
        PrecisionMode.HIGH_PRECISION,
        Int(choices=PrecisionMode),
        "high_performance also rounds to float16 before it multiplies by gamma.",
    )
    model_type: int | str = param(
        ModelType.LLAMA, Int(choices=ModelType), "gemma multiplies by gamma + 1."
    )
    dynamic_quant_type: int | str = param(
        DynamicQuantType.UNDEFINED,
        Int(choices=DynamicQuantType, prefix="DYNAMIC_QUANT_"),
        "Whether int8 scales are found for each row.",
    )
    has_bias: bool = param(False, Bool(), "Whether prenorm or postnorm adds a bias.")
    rsv: tuple[int, ...] = reserved()

    modes = {
        "plain": {"layer_type": "norm"},
        "gemma": {"layer_type": "norm", "model_type": "gemma"},
    }
    checks = (IGNORED_BIAS,)
    dialect, sizes, cases_zero_nonfinite = ATB, {"rows": 5, "width": 48}, True
    inputs = {
        "x": T("... width", fill=3, shape_rule=None),
        "gamma": T("*ones width", fill=GAINS, shape_rule="gamma-shape", fix=_LAST_AXIS),
    }
    outputs = {"y": T("... width", may_alias=("x",))}
    kernel, oracle = kernels.atb_rms_norm, reference.atb_rms_norm
    work = Work(vector="4 * rows * width")

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Reads only the group that layerType selects. Its `rsv` follows the outer one."""
        outer = {key: values[key] for key in _OUTER_KEYS if key in values}
        head = super().from_json(outer)
        name, keys = _GROUPS.get(int(head.layer_type), ("", ()))
        group = values.get(name) if keys else None
        if group is None:
            return head
        if not isinstance(group, Mapping):
            problem = f"expected a JSON object, got {reprlib.repr(group)}"
            raise PARAM_TYPE.error(f"{cls.__name__} parameter {name}: {problem}")
        inner = super().from_json({key: group[key] for key in (*keys, "rsv") if key in group})
        return replace(inner, layer_type=head.layer_type, rsv=head.rsv + inner.rsv)

    @classmethod
    def flatten(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A group that layerType does not select stays, to be refused as an unknown key."""
        chosen = next((value for key, value in options.items() if fold(key) == "layertype"), 0)
        name, _ = _GROUPS.get(int(cls(layer_type=chosen).layer_type), _GROUPS[LayerType.NORM])
        if not isinstance(group := options.get(name), Mapping):
            return options
        return {**group, **{key: value for key, value in options.items() if key != name}}

    def to_json(self) -> dict[str, Any]:
        flat = super().to_json()
        name, keys = _GROUPS.get(int(self.layer_type), _GROUPS[LayerType.NORM])
        outer = {key: flat[key] for key in _OUTER_KEYS if key in flat}
        return outer | {name: {key: flat[key] for key in keys}}

    @property
    def rules(self) -> Rules:
        usual, out = "Use the model's value, such as 1e-6.", "Leave it out."
        tiny = min(abs(float32(self.epsilon)), abs(self.layer_norm_eps)) < _SMALLEST_EPSILON
        text = f"epsilon and layerNormEps of magnitude {_SMALLEST_EPSILON} or more"
        got = f"{self.epsilon} and {self.layer_norm_eps}"
        slow = functools.partial(Require, fix="Leave precisionMode out.", stage=Stage.DESCRIPTORS)
        return [
            parameter("rms-norm.epsilon", text, not tiny, got, usual),
            Require("layer-type", "layer_type in (1, 2, 3)", "It has no default: set it to norm."),
            Require("quant-type", "quant_type in (0, 2)", out),
            Require("dynamic-quant-type", "layer_type != 1 or dynamic_quant_type != 2", out),
            Require("output-rank", "y.rank == x.rank", INFERRED, status=SIZE, stage=Stage.SETUP),
            Require("output-shape", "y.shape == x.shape", INFERRED, stage=Stage.SETUP),
            slow(
                "high-performance-dtype",
                "precision_mode != 1 or x.dtype == FLOAT16",
                status=Status.ERROR_INVALID_TENSOR_DTYPE,
            ),
            "gamma-shape",
            Require("width", "width % 16 == 0", "Rows must fill 32-byte blocks.", status=SIZE),
            slow("model-precision", "precision_mode != 1 or model_type == 0"),
            Require("negative-epsilon", "epsilon >= 0", usual, stage=Stage.PLAN),
            Require("precision-mode", "precision_mode in (0, 1)", out, stage=Stage.PLAN),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"width": shapes["x"][-1], "ones": (1,) * (len(shapes["gamma"]) - 1)}

    def signature(self) -> Signature:
        if self.layer_type != LayerType.NORM or self.quant_type or self.rstd:
            raise UnsupportedError(
                "RmsNorm is modelled only with layerType norm (1), no quantisation and no rstd, "
                f"got layerType {self.layer_type}, quantType {self.quant_type}, rstd {self.rstd}."
            )
        return super().signature()

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if self.has_bias:
            yield IGNORED_BIAS.found(call, f"ignores hasBias with layerType {self.layer_type}")

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(2**-9 if descs["x"].dtype == DType.FLOAT16 else 2**-7)
