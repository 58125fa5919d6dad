"""RmsNorm: ATB's root-mean-square normalisation, in its plain mode."""

import functools
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from sim_npu.errors import LaunchError, Status, UnsupportedError
from sim_npu.gate import Call, Rule, Signature, Slot, Stage, parameter, require, shaped
from sim_npu.gate.rules import PARAM, SIZE
from sim_npu.gate.signature import fold
from sim_npu.kernels import norm as kernels
from sim_npu.ops.define.common import check_sizes, gains
from sim_npu.ops.define.params import Bool, Choice, Float, Int, float32, param, reserved
from sim_npu.ops.define.protocol import (
    Arrays,
    Case,
    Check,
    Cost,
    Hazard,
    Operator,
    Tolerance,
    Write,
    reserved_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import norm as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["RmsNorm"]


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
@dataclass(frozen=True, kw_only=True)
class RmsNorm(Operator):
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

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "plain": {"layer_type": "norm"},
        "gemma": {"layer_type": "norm", "model_type": "gemma"},
    }
    checks: ClassVar[tuple[Check, ...]] = (IGNORED_BIAS,)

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
            got = reprlib.repr(group)
            message = f"{cls.__name__} parameter {name}: expected a JSON object, got {got}."
            raise LaunchError(message, PARAM, "create", "param.type")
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
    def _gemma(self) -> bool:
        return self.model_type == ModelType.GEMMA

    @property
    def _fast(self) -> bool:
        return self.precision_mode == PrecisionMode.HIGH_PERFORMANCE

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("rms-norm.reserved", self.rsv)
        yield parameter(
            "rms-norm.epsilon",
            f"epsilon and layerNormEps of magnitude {_SMALLEST_EPSILON} or more",
            all(abs(e) >= _SMALLEST_EPSILON for e in (float32(self.epsilon), self.layer_norm_eps)),
            f"{self.epsilon} and {self.layer_norm_eps}",
            "Use the model's value, such as 1e-6.",
        )
        yield parameter(
            "rms-norm.layer-type",
            "layerType norm (1), prenorm (2) or postnorm (3)",
            self.layer_type in _GROUPS,
            f"{self.layer_type}",
            "It has no usable default: set it to norm.",
        )
        yield parameter(
            "rms-norm.quant-type",
            "quantType unquant (0) or int8 (2)",
            self.quant_type in (QuantType.UNQUANT, QuantType.INT8),
            f"{self.quant_type}",
            "Leave it out.",
        )
        yield parameter(
            "rms-norm.dynamic-quant-type",
            "a dynamicQuantType other than asymmetric (2)",
            self.layer_type != LayerType.NORM
            or self.dynamic_quant_type != DynamicQuantType.ASYMMETRIC,
            f"{self.dynamic_quant_type}",
            "Leave it out.",
        )

    def signature(self) -> Signature:
        if self.layer_type != LayerType.NORM or self.quant_type or self.rstd:
            raise UnsupportedError(
                "RmsNorm is modelled only with layerType norm (1), no quantisation and no rstd, "
                f"got layerType {self.layer_type}, quantType {self.quant_type}, rstd {self.rstd}."
            )
        inputs = Slot("x", "[..., H]"), Slot("gamma", "[H] or [1, ..., H]")
        outputs = (Slot("y", "[..., H]", may_alias=("x",)),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()))

    def _rules(self) -> Iterator[Rule]:
        fix = "Allocate it with the descriptor of x."
        yield shaped(
            "rms-norm.output-rank",
            "y",
            "the rank of x",
            lambda call: [None] * call["x"].rank,
            fix,
            status=SIZE,
            stage=Stage.SETUP,
        )
        yield shaped(
            "rms-norm.output-shape",
            "y",
            "the shape of x",
            lambda call: call["x"].shape,
            fix,
            stage=Stage.SETUP,
        )
        yield require(
            "rms-norm.high-performance-dtype",
            "float16 if precisionMode is high_performance (1)",
            lambda call: self._fast and call["x"].dtype != DType.FLOAT16 and f"{call['x'].dtype}",
            "Leave precisionMode out.",
            status=Status.ERROR_INVALID_TENSOR_DTYPE,
            slot="x",
        )
        yield shaped(
            "rms-norm.gamma-shape",
            "gamma",
            "a single row as wide as x",
            lambda call: [1] * (call["gamma"].rank - 1) + [call.dim("x", -1)],
            "Only the last axis is normalised.",
        )
        yield require(
            "rms-norm.width",
            "a last axis that is a multiple of 16",
            lambda call: call.dim("x", -1) % 16 != 0 and f"{call.dim('x', -1)}",
            "Rows must fill whole 32-byte blocks.",
            status=SIZE,
            slot="x",
        )
        yield require(
            "rms-norm.model-precision",
            "modelType llama (0) if precisionMode is high_performance (1)",
            lambda _: self._fast and self.model_type != ModelType.LLAMA and f"{self.model_type}",
            "Leave precisionMode out.",
        )
        yield require(
            "rms-norm.negative-epsilon",
            "a positive epsilon",
            lambda _: self.epsilon < 0 and f"{self.epsilon}",
            "Use the model's value, such as 1e-6.",
            stage=Stage.PLAN,
        )
        yield require(
            "rms-norm.precision-mode",
            "precisionMode high_precision (0) or high_performance (1)",
            lambda _: self.precision_mode not in list(PrecisionMode) and f"{self.precision_mode}",
            "Leave it out.",
            stage=Stage.PLAN,
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["x"]]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        if self.has_bias:
            yield IGNORED_BIAS.found(call, f"ignores hasBias with layerType {self.layer_type}")

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        width = call["gamma"].numel
        count = call["x"].numel // width
        (y,) = map_rows(
            functools.partial(kernels.atb_rms_norm, gemma=self._gemma, round_twice=self._fast),
            [call.array("x", (count, width))],
            call.bits("gamma", (width,)),
            float32(self.epsilon),
        )
        return {"y": written(y, row_taint(call, (count,), x=(count,), gamma=()))}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(4 * call["x"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 5, width: int = 48
    ) -> Arrays:
        check_sizes(rows=rows, width=width)
        return {"x": normal(rng, (rows, width), dtype, 3.0), "gamma": gains(rng, width, dtype)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.atb_rms_norm(inputs["x"], inputs["gamma"], self.epsilon, gemma=self._gemma)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(2**-9 if descs["x"].dtype == DType.FLOAT16 else 2**-7)

    def case_tolerance(self, case: Case, inputs: Arrays, output: str) -> Tolerance:
        return self.tolerance(case.descs, output)._replace(nonfinite_as_zero=True)
