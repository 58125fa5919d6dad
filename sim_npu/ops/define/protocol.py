"""The operator protocol: what an operator declares, and what it hands the launch path."""

import dataclasses
import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import jax
import numpy as np

from sim_npu.device import Device
from sim_npu.device.tasks.task import Demand
from sim_npu.errors import Check, Hazard, Refusal
from sim_npu.gate import Call, Rule, Signature, Stage, parameter, require
from sim_npu.kernels import Bits
from sim_npu.ops.define.params import json_key
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.tensor import DType, TensorDesc
from sim_npu.tensor.buffer import Data

PARAM_TYPE = Refusal(
    "param.type",
    "values of the parameters' types",
    "`sim-npu explain` lists the types.",
    phase="create",
    also="setup",
)

WORK_KINDS = (
    *("matmul", "grouped_matmul", "attention_prefill", "attention_decode", "mla_decode"),
    *("sparse_attention", "indexer"),
)
"""Those that the timing model has a curve for."""

Arrays = Mapping[str, np.ndarray]
"""NumPy arrays by slot name, in slot order. An absent optional slot is left out."""


class Taint(NamedTuple):
    """Which rows hold uninitialised memory, and where that was allocated."""

    rows: np.ndarray
    origin: str

    def join(self, rows: np.ndarray) -> "Taint":
        return Taint(self.rows | rows, self.origin)


class Rows(NamedTuple):
    """A partial write: the output is viewed as rows like those of `data`, and rows `at` change."""

    at: np.ndarray
    data: Data
    taint: Taint | None = None
    cache_mark: int | None = None
    """For a write to a paged cache: the layout that the sanitizer remembers."""


Write = np.ndarray | jax.Array | Bits | Rows
Writes = Mapping[str, Write]


class Cost(NamedTuple):
    """The arithmetic and the memory traffic that a launch cannot avoid."""

    flops: int
    bytes: int


class Tolerance(NamedTuple):
    """How close is right. `Tolerance(0)` is exact, and `Tolerance(1, "absolute")` suits int8."""

    band: float
    measure: Literal["band", "absolute", "rms"] = "band"
    """What `band` bounds: each element's error over `max(1, |reference|)`, each element's plain
    error, or the error's root mean square over the reference's."""
    nonfinite_as_zero: bool = False
    """Whether NaN and the infinities, on either side, count as 0."""

    @classmethod
    def of_rounding(cls, dtype: DType) -> Self:
        """For a result that is rounded once, to `dtype`. Integers wider than int8 are exact."""
        if dtype is DType.INT8:
            return cls(1, "absolute")
        return cls({DType.FLOAT: 2**-16, DType.FLOAT16: 2**-10, DType.BF16: 2**-7}.get(dtype, 0.0))

    @classmethod
    def of_attention(cls, *dtypes: DType) -> Self:
        """For half-precision attention, by the coarsest of its operands."""
        return cls(2**-6 if DType.BF16 in dtypes else 2**-7)


EXACT = Tolerance(0.0)


class Case(Protocol):
    """A row of a case table, as the `case_` methods of an operator see it."""

    json: Mapping[str, Any]
    """The row's OpParam, with the keys that are not parameters."""
    declared: Mapping[str, TensorDesc]
    """The inputs as the row describes them, by slot. A row may have too few."""
    descs: dict[str, TensorDesc]
    """The inputs after `case_descs` and, once shapes are inferred, the outputs too."""
    rng: np.random.Generator

    def kind(self, slot: str) -> str:
        """`zero`, `one`, `random`, `customize` or `file`; empty if the row leaves the input out."""

    def bounds(self, slot: str) -> tuple[float, float]:
        """The range of the input's values."""

    def draw(self, slot: str, desc: TensorDesc | None = None) -> np.ndarray:
        """The input's ordinary data, the same each time, for its own or another descriptor."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    """An operator's parameters, and everything that follows from them.

    Subclasses are frozen dataclasses whose fields come from `params.param`. Building one checks
    only the values' types; `Operation` runs the creation rules.
    """

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named parameter sets that between them reach every slot; the first is the typical one."""
    refused_modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Parameter sets that are created but never launch, so that their rules get documented."""
    checks: ClassVar[tuple[Check, ...]] = ()
    limits: ClassVar[tuple[str, ...]] = ()
    """Rules that `Device(relax=...)` may lift, beside those that `device.limits` lists."""
    torch: ClassVar[TorchCall | None] = None
    """Its call in the `torch_npu` stand-in, if that only passes arguments on."""
    reuses_plan: ClassVar[bool] = True
    """Whether a setup with the last setup's input descriptors keeps its plan."""
    variadic: ClassVar[Mapping[str, str]] = {}
    """For each list of inputs, the parameter that counts it. List `x` has slots `x0`, `x1`, ..."""
    spaced: ClassVar[tuple[str, ...]] = ()
    """The caches whose blocks may lie apart in a torch tensor, and are still used in place."""
    strided: ClassVar[tuple[str, ...]] = ()
    """Those of them that may have gaps along any axis but the last, as only rows are touched."""
    cases_zero_nonfinite: ClassVar[bool] = False
    """Whether ATB's runner counts NaN and the infinities as 0 when it compares."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = self._convert(field, field.metadata["kind"].from_python, vars(self)[field.name])
            object.__setattr__(self, field.name, value)

    @classmethod
    def _convert(cls, field: dataclasses.Field, convert: Callable[[Any], Any], value: Any) -> Any:
        try:
            return convert(value)
        except ValueError as expected:
            problem = f"expected {expected}, got {reprlib.repr(value)}"
            raise PARAM_TYPE.error(
                f"{cls.__name__} parameter {json_key(field)}: {problem}"
            ) from None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Reads ATB's JSON as ATB does: unknown keys are ignored, and integers wrap."""
        return cls(
            **{
                field.name: cls._convert(field, field.metadata["kind"].from_json, values[key])
                for field in dataclasses.fields(cls)
                if (key := json_key(field)) in values
            }
        )

    @classmethod
    def flatten(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Options as people type them, with any group that ATB's JSON nests lifted to the top."""
        return options

    def to_json(self) -> dict[str, Any]:
        return {
            json_key(field): field.metadata["kind"].to_json(getattr(self, field.name))
            for field in dataclasses.fields(self)
            if field.name != "rsv" or any(getattr(self, field.name))
        }

    @property
    def name(self) -> str:
        return type(self).__name__

    @functools.cached_property
    def _identity(self) -> object:
        """Equal only for parameters that are the same: their text tells 0.0 from -0.0."""
        values = tuple([getattr(self, field.name) for field in dataclasses.fields(self)])
        return type(self), values, repr(values)

    # What the gate needs.

    def creation_rules(self) -> Iterable[Rule]:
        return ()

    def signature(self) -> Signature:
        """The slots and rules of this mode. Called only once the creation rules hold."""
        raise NotImplementedError

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        """The output descriptors, from inputs that have passed the gate."""
        raise NotImplementedError

    # What a launch needs.

    def instantiate(self, device: Device) -> "Operator":
        """What one `Operation` launches. Only a graph, whose nodes have state, is not its own."""
        return self

    def plan(self, call: Call) -> Any:
        """Whatever setup works out from descriptors and host data. It must not change later."""
        return None

    def written(self, call: Call) -> Sequence[TensorDesc] | None:
        """After `plan`: the outputs as they will be written, unless `infer` is the authority."""
        return None

    def executing(self, call: Call, plan: Any) -> Iterable[Hazard]:
        """Called at each execute, though not at a replay."""
        return ()

    def route(self, call: Call) -> str:
        """Which implementation descriptors pick, if an operation keeps that of its first setup."""
        return ""

    def variant(self, plan: Any) -> str:
        """Which of the device's kernels the plan picks, if host data can change that."""
        return ""

    def scratch_bytes(self, call: Call) -> int:
        return 0

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        """The inputs that this launch never looks at, so that nothing about them matters."""
        return ()

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        """Looks for what the device would get wrong. It stops after one that spoils everything."""
        return ()

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        """The new contents of the outputs, by slot. The `spoiled` parts come out as NaN."""
        raise NotImplementedError

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, sum(desc.nbytes for desc in call.descs.values()))

    def work_kind(self, call: Call, cost: Cost) -> str:
        """Which of `WORK_KINDS` estimates the launch's time. With none, its cost alone does."""
        return ""

    def demand(self, call: Call, plan: Any, int8: bool) -> Demand:
        cost, first = self.cost(call, plan), call[call.signature.inputs[0].name]
        kind, parts = known_kind(self.work_kind(call, cost)), 0
        if kind == "matmul":
            parts = math.prod(first.shape[:-1]) if int8 else first.shape[-1]
        elif kind not in ("", "grouped_matmul"):
            parts = max(sequences(call), 1)
        other = "float32" if first.dtype is DType.of("float32") else ""
        return Demand(int(cost.flops), int(cost.bytes), int8, kind, parts, other)

    # What a test needs.

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Valid inputs, in slot order. `dtype` is the half type, and `sizes` have defaults."""
        raise NotImplementedError

    def sample_help(self) -> str:
        """Which sizes `sample` takes."""
        return " ".join((inspect.getdoc(self.sample) or "").split())

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """The outputs in float64, computed without the kernel. Rows left unwritten are zero."""
        raise NotImplementedError

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        """How close `output` must be to the reference, given the inputs' descriptors."""
        return EXACT

    # Where case tables treat this operator specially. Most operators need none of these.

    def case_descs(self, case: Case) -> Mapping[str, TensorDesc]:
        """The inputs that ATB's runner describes otherwise than the row does.

        They have not passed the gate, so expect any rank and count.
        """
        return {}

    def case_host_data(self, case: Case, slots: Sequence[str]) -> Arrays:
        """The host data to set up with. `slots` are the non-empty inputs that are marked host."""
        return {slot: case.draw(slot) for slot in slots}

    def case_data(self, case: Case) -> Arrays:
        """The inputs whose device data is not `case.draw(slot)`: `customize` ones, for example.

        Called only for a launch that has passed every check.
        """
        return {}

    def case_stored(self, case: Case, slot: str, values: np.ndarray) -> np.ndarray:
        """An input's values as its buffer holds them, which may take more than is described."""
        return values

    def case_tolerance(self, case: Case, inputs: Arrays, output: str) -> Tolerance:
        return self.tolerance(case.descs, output)._replace(
            nonfinite_as_zero=self.cases_zero_nonfinite
        )


def known_kind(kind: str) -> str:
    if kind and kind not in WORK_KINDS:
        raise ValueError(f"Unknown kind of work {kind!r}. Use one of: {', '.join(WORK_KINDS)}.")
    return kind


def sequences(call: Call) -> int:
    """The rows of its block table, or 0 if it has none."""
    return next((call.dim(slot, 0) for slot in ("blockTable", "blockTables") if slot in call), 0)


def chip_rule(name: str) -> Rule:
    return require(
        name,
        "an Atlas A2 or A3 chip",
        lambda call: call.chip.family != "Ascend910B" and call.chip.name,
        "Use a chip such as Ascend910B2.",
        stage=Stage.CREATE,
    )


def reserved_rule(name: str, rsv: tuple[int, ...]) -> Rule:
    return parameter(name, "rsv to be all zeros", not any(rsv), "a non-zero byte", "Leave it out.")
