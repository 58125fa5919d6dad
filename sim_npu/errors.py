"""Statuses, findings, the three kinds of failure, and how a rule or a finding is defined.

A `Refusal` or a `Check` is a constant of the module that raises it, where `catalogue` finds it.
"""

import copyreg
import enum
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sim_npu.verdict import reporter
from sim_npu.verdict.allow import ANY_UNSUPPORTED, CALL
from sim_npu.verdict.finding import Finding, Severity

__all__ = [
    "AclStatus",
    "Finding",
    "LaunchError",
    "NpuError",
    "SanitizerError",
    "Status",
    "UnsupportedError",
]

Phase = Literal["create", "infer_shape", "setup", "execute", "runtime"]


class Status(enum.IntEnum):
    """ATB's status codes."""

    NO_ERROR = 0
    ERROR_INVALID_PARAM = 1
    ERROR_INVALID_GRAPH = 2
    ERROR_INTERNAL_ERROR = 3
    ERROR_RT_FAIL = 4
    ERROR_INVALID_IN_TENSOR_NUM = 5
    ERROR_INVALID_TENSOR_DTYPE = 6
    ERROR_INVALID_TENSOR_FORMAT = 7
    ERROR_INVALID_TENSOR_DIM = 8
    ERROR_INVALID_TENSOR_SIZE = 9
    ERROR_OPERATION_NULL_RUNNER = 10
    ERROR_GRAPH_INFERSHAPE_FUNC_FAIL = 11
    ERROR_CANN_ERROR = 12
    ERROR_INVALID_TENSOR_INI_MATCH = 13
    ERROR_INVALID_TENSOR_ADDR = 14
    ERROR_INVALID_TENSOR_NUM = 15
    ERROR_INVALID_TENSOR_DIM_NUM = 16
    ERROR_INVALID_SINGLE_OPERATION_PARAM = 17
    ERROR_GRAPH_NODE_RESHAPE_FUNC_FAIL = 18
    ERROR_INVALID_GRAPH_NODE_CHUNK = 19
    ERROR_INVALID_CONTEXT_ADDR = 20
    ERROR_INVALID_STREAM = 21
    ERROR_INVALID_WORKSPACE_SIZE = 22
    ERROR_INVALID_WORKSPACE_ADDR = 23
    ERROR_INVALID_OPERATION_ADDR = 24
    ERROR_HCCL_FAIL = 25
    ERROR_OUT_OF_DEVICE_MEMORY = 26
    ERROR_OUT_OF_HOST_MEMORY = 27
    ERROR_COMM_EMPTY = 28
    ERROR_COPY_HOST_MEMORY_FAIL = 29


class AclStatus(enum.IntEnum):
    """The status codes of ACL, the device runtime."""

    ACL_SUCCESS = 0
    ACL_ERROR_INVALID_PARAM = 100000
    ACL_ERROR_OP_INPUT_NOT_MATCH = 100021
    ACL_ERROR_OP_OUTPUT_NOT_MATCH = 100022
    ACL_ERROR_OP_NOT_FOUND = 100024
    ACL_ERROR_UNSUPPORTED_DATA_TYPE = 100026
    ACL_ERROR_FORMAT_NOT_MATCH = 100027
    ACL_ERROR_RT_PARAM_INVALID = 107000
    ACL_ERROR_RT_INVALID_DEVICEID = 107001
    ACL_ERROR_RT_CONTEXT_NULL = 107002
    ACL_ERROR_RT_STREAM_UNJOINED = 107025
    ACL_ERROR_RT_STREAM_CAPTURED = 107027
    ACL_ERROR_RT_EVENT_CAPTURED = 107028
    ACL_ERROR_RT_STREAM_NOT_CAPTURED = 107029
    ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT = 107030
    ACLNN_ERR_PARAM_INVALID = 161002
    ACL_ERROR_API_NOT_SUPPORT = 200001
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT = 207000
    ACL_ERROR_RT_MEMORY_ALLOCATION = 207001
    ACL_ERROR_RT_NO_STREAM_RESOURCE = 207008
    ACL_ERROR_RT_AICORE_EXCEPTION = 507015
    ACL_ERROR_RT_VECTOR_CORE_EXCEPTION = 507035
    ACLNN_ERR_INNER_TILING_ERROR = 561002
    ACLNN_ERR_INNER_NULLPTR = 561103


class NpuError(RuntimeError):
    """The base of every failure of the simulated device."""


class LaunchError(NpuError):
    """The real stack refuses this too, with `status`, in `phase`. No buffer has changed."""

    def __init__(self, message: str, status: Status | AclStatus, phase: Phase, rule: str) -> None:
        super().__init__(f"{message} [{phase}: {status.name}, rule {rule}]")
        self.message = message
        self.status = status
        self.phase = phase
        self.rule = rule

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.status, self.phase, self.rule)


class SanitizerError(NpuError):
    """The real stack accepts this, then reads garbage or faults. No buffer has changed."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = self._recorded = tuple(findings)
        super().__init__("\n".join(map(str, self.findings)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


class UnsupportedError(NpuError):
    """The real stack has this, and the simulator does not model it.

    The device would not raise it, so it fails the run even if it is caught. A message starts with
    the name of what is missing, which is then what `--allow` takes.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._record()

    def _record(self) -> None:
        named = re.match(
            r"([\w.]+(?:::[\w.]+)?)(?::\s| at | is not modelled)", message := str(self)
        )
        name = named[1].replace("aten::", "aten.").rpartition("::")[2] if named else ""
        name = name if CALL.fullmatch(name) else ANY_UNSUPPORTED
        self._recorded = [reporter.tell(Finding(name, "unsupported", message), raised=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not recorded again."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Refusal:
    """A rule that code enforces, where the gate's `Rule` is data. It expects `text`."""

    name: str
    text: str
    fix: str
    status: Status | AclStatus = Status.ERROR_INVALID_PARAM
    phase: Phase = "runtime"
    also: Phase | None = None
    """Another phase that enforces it."""

    def error(self, problem: str, fix: str = "", *, phase: Phase | None = None) -> LaunchError:
        """The error to raise. Give a `fix` only if it says more than the rule's own."""
        message = f"{problem}. {fix or self.fix}"
        return LaunchError(message, self.status, phase or self.phase, self.name)


class Hazard(NamedTuple):
    """A finding, and which parts of the launch it leaves undefined."""

    finding: Finding
    spoils: Collection[int] | None
    """Parts in the operator's own terms, usually sequences; `None` for the whole launch."""


@dataclass(frozen=True)
class Check:
    """Something that the device does not check and the sanitizer does."""

    name: str
    severity: Severity
    text: str
    fix: str

    def finding(self, problem: str) -> Finding:
        return Finding(self.name, self.severity, f"{problem}. {self.fix}")

    def found(self, call: Any, problem: str, spoils: Iterable[int] | None = None) -> Hazard:
        """A finding in the launch that the gate's `call` describes.

        An error spoils the whole launch unless `spoils` narrows it; a warning spoils nothing.
        """
        finding = self.finding(f"{call.signature.name} {problem}")
        if self.severity == "warning":
            return Hazard(finding, ())
        return Hazard(finding, None if spoils is None else set(map(int, spoils)))
