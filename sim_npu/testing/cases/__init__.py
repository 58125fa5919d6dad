"""Judging the rows of a case table: create, infer shapes, set up, execute, compare."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import Finding, LaunchError, SanitizerError, Status, UnsupportedError
from sim_npu.files.case_table import MalformedRow, Row, refuse
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.ops.define.protocol import Arrays
from sim_npu.runtime import Operation
from sim_npu.tensor import TensorDesc, VariantPack
from sim_npu.testing.cases.tensors import CaseTensors
from sim_npu.testing.comparison import Comparison, compare

Verdict = Literal["pass", "fail", "undefined", "unchecked", "skip", "unsupported", "malformed"]

_TIMED_LAUNCHES = 3


@dataclass(frozen=True, kw_only=True)
class Options:
    status_only: bool = False
    """Make every check, but generate no device data and launch nothing."""
    ignore_tensor_files: bool = False
    seed: int = 0
    max_bytes: float = 512 << 20
    """A row whose tensors are larger is not executed; likewise `max_flops`."""
    max_flops: float = 1e11
    accept: frozenset[str] = frozenset()
    """Verdicts that any row may end with, beside those in its own Accept cell."""


@dataclass
class Judgement:
    row: Row
    verdict: Verdict = "fail"
    actual: str | None = None
    """The outcome, written as ExpectedError is; `None` if the row reached none."""
    detail: str = ""
    """The device's refusal, the worst error, or why the row was not run or not compared."""
    findings: Sequence[Finding] = ()
    comparisons: Sequence[Comparison] = ()
    accepted: bool = False
    """Whether the verdict is one that does not fail the run."""
    seconds: float | None = None
    """For a Performance row: this machine's quickest launch."""


def judge(row: Row, device: Device, options: Options | None = None) -> Judgement:
    """Runs one row. Whatever is wrong with it becomes its verdict, and is never raised.

    The device's findings are cleared first. Give it `sanitize="warn"` to have them reported
    beside the outcome. An error makes a row `undefined`, and a warning that is raised fails it.
    """
    result, options = Judgement(row), options or Options()
    accepted = options.accept | {"pass", "skip"}
    device.sanitizer.clear()
    try:
        if row.damage:
            raise MalformedRow(row.damage)
        if row.runs_on(device.chip.family):
            accepted |= row.accepted()
            _Run(result, device, options).run()
        else:
            versions, result.verdict = row["SocVersion"][:80] or "empty", "skip"
            result.detail = f"Not for {device.chip.family}: SocVersion is {versions}."
    except MalformedRow as error:
        result.verdict, result.detail = "malformed", str(error)
    except UnsupportedError as error:
        result.verdict, result.detail = "unsupported", str(error)
    except SanitizerError as error:
        result.verdict = "undefined" if result.actual and _has_error(error.findings) else "fail"
        result.detail = str(error)
    except Exception as error:  # A fault of ours must not cost the rest of a long run.
        result.verdict, result.detail = "fail", f"Unexpected {type(error).__name__}: {error}"
    result.findings, result.accepted = device.findings, result.verdict in accepted
    return result


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


class _Run:
    """One row on its way through the stages. Each stage leaves what the next one needs."""

    op: Operation
    case: CaseTensors
    inferred: list[TensorDesc]
    pack: VariantPack

    def __init__(self, result: Judgement, device: Device, options: Options) -> None:
        self.result, self.row, self.device, self.options = result, result.row, device, options
        self.expected = self.row.expected()

    def run(self) -> None:
        result = self.result
        result.actual = self._outcome()
        if result.actual != self.expected:
            return
        result.verdict = "pass"
        if self.expected == "NO_ERROR":
            self.case.check_data_columns()
            if not self.options.status_only:
                self._launch()
        if _has_error(self.device.findings):
            result.verdict, result.detail = "undefined", "These inputs have no defined result."
        elif wrong := [str(each) for each in result.comparisons if not each.passed]:
            result.verdict, result.detail = "fail", " ".join(wrong)

    def _outcome(self) -> str:
        stages = {"C": self._create, "I": self._infer, "S": self._setup, "E": self._prelaunch}
        for letter, stage in stages.items():
            try:
                stage()
            except LaunchError as error:
                self.result.detail = f"{error.message} [{error.rule}]"
                return f"{letter}:{error.status.name}"
            if self.expected.startswith(f"{letter}:"):
                return f"{letter}:NO_ERROR"
        return "NO_ERROR"

    def _create(self) -> None:
        self.op = Operation(self._params(), self.device)

    def _params(self) -> Operator:
        """ATB refuses a name that it does not know, and we cannot tell those from ones we lack."""
        name = self.row.operator or refuse("OpName", "an operator's name", self.row["OpName"])
        known = [f"{operator.__name__}Operation" for operator in registry.operators()]
        if name in known:
            return registry.from_json(name, self.row.parameters())
        message = f"There is no operator {name} here; there are {', '.join(known)}."
        if self.expected == "C:ERROR_INVALID_PARAM":
            raise LaunchError(message, Status.ERROR_INVALID_PARAM, "create", "param.operator")
        raise UnsupportedError(message)

    def _infer(self) -> None:
        seed, ignore = self.options.seed, self.options.ignore_tensor_files
        self.case = CaseTensors(self.row, self.op, seed=seed, ignore_files=ignore)
        self.inferred = self.op.infer_shape(self.case.inputs)

    def _setup(self) -> None:
        self.pack = self.case.pack(self.inferred)
        self.op.setup(self.pack)

    def _prelaunch(self) -> None:
        """No status depends on device data, so the outcome is known before any exists."""
        self.op.prelaunch(self.pack)

    def _launch(self) -> None:
        result, options = self.result, self.options
        size = sum(desc.nbytes for desc in (*self.case.descs.values(), *self.inferred))
        if size > options.max_bytes:
            return self._too_large(f"{size / 2**20:,.0f} MiB of tensors")
        if (flops := self.op.cost().flops) > options.max_flops:
            return self._too_large(f"{flops / 1e9:,.0f} GFLOP")
        try:
            inputs = self.case.fill(self.pack)
            self._execute()
            if not self.device.findings:
                result.comparisons = list(self._compare(inputs))
            elif not _has_error(self.device.findings):
                self._compare_despite_warning(inputs)
        except MemoryError:
            return self._too_large("more memory than this machine has")
        if self.row["TestType"] == "Performance":
            result.seconds = min(self._execute() for _ in range(_TIMED_LAUNCHES))

    def _too_large(self, need: str) -> None:
        self._unchecked(f"Too large to execute ({need}).")

    def _unchecked(self, why: str) -> None:
        self.result.verdict, self.result.detail = "unchecked", why

    def _compare_despite_warning(self, inputs: Arrays) -> None:
        """The reference knows none of the device's quirks, so only agreeing with it counts."""
        with contextlib.suppress(ValueError, IndexError):
            comparisons = list(self._compare(inputs))
            if all(each.passed for each in comparisons):
                self.result.comparisons = comparisons
                return
        self._unchecked("The reference does not give what the device does after this warning.")

    def _execute(self) -> float:
        start = time.perf_counter()
        self.op.execute(self.pack)
        for output in self.pack.outputs:
            if output.buffer is not None:
                output.buffer.wait()
        return time.perf_counter() - start

    def _compare(self, inputs: Arrays) -> Iterator[Comparison]:
        params = self.op.params
        try:
            with np.errstate(all="ignore"):
                expected = params.reference(inputs)
        except NotImplementedError:
            self._unchecked(f"{params.name} has no reference.")
            return
        slots = self.op.signature.outputs
        for slot, output, want in zip(slots, self.pack.outputs, expected, strict=True):
            if output.is_empty:
                continue
            got = output.peek()
            if got.shape != want.shape:  # The device fills an output from its start, in any shape.
                size = min(got.size, want.size)
                got, want = got.reshape(-1)[:size], want.reshape(-1)[:size]
            tolerance = params.case_tolerance(self.case, inputs, slot.name)
            yield compare(got, want, tolerance=tolerance, name=slot.name, equal_nan=True)
