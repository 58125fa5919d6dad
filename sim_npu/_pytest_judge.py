"""The hooks of a `pytest --sim-npu` run, which give each test and the whole run a verdict."""

import atexit
import contextlib
import os
import sys
import unittest
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from sim_npu._config import DeviceConfig
from sim_npu._forks import FORK_WARNING
from sim_npu.errors import NpuError
from sim_npu.torch_backend import replaced
from sim_npu.torch_backend.processes.children import Run, take_part
from sim_npu.verdict import ledger, reporter, tracebacks
from sim_npu.verdict.allow import Allowance

_SHOWN_PER_TEST = 5
_OUTSIDE = "outside any test"
_UNNOTICED = (
    "The device would not raise this, so catching it, or leaving it in a thread or a child, does "
    "not pass. Expect it with pytest.raises, or accept it with --sim-npu-allow."
)


class _Row(NamedTuple):
    """An entry in the plain types that xdist can send."""

    kind: str
    rule: str
    text: str
    fails: bool


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except (NpuError, OSError, ValueError) as error:
        raise pytest.UsageError(f"--sim-npu: {error}") from None


class Judge:
    def __init__(
        self, config: pytest.Config, device: DeviceConfig, allow: Sequence[Allowance]
    ) -> None:
        self._run = run = Run(device, allow)
        self._pid = run.ledger.first = os.getpid()
        run.ledger.is_test = True
        self._ending = contextlib.ExitStack()
        self._ending.callback(run.remove)
        self._reporter = reporter.Reporter(run.folder)
        self._ending.enter_context(reporter.reporting_to(self._reporter))
        self._rows: dict[str, list[_Row]] = {}
        self._blamed: set[ledger.Entry] = set()
        self._latest: list[ledger.Entry] = []
        config.add_cleanup(run.leave_environment)
        if [*config.invocation_params.args] == sys.argv[1:]:  # The process ends with this run.
            self._exit, os._exit = os._exit, self._exit_with_verdict
            atexit.register(self._exit_if_failed)
        else:
            config.add_cleanup(self._ending.close)
        take_part(device)
        self.stand_in = replaced.Watch()

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        config.addinivalue_line("filterwarnings", f"ignore:{FORK_WARNING}")

    def _unblamed(self) -> list[ledger.Entry]:
        """What fails the run, once each."""
        failing = [x for x in self._run.ledger.entries() if x.raised and x not in self._blamed]
        self._blamed.update(failing)
        self._latest = failing
        return failing

    @contextlib.contextmanager
    def _judged(self) -> Iterator[None]:
        """Fails this phase of a test, unless it fails anyway. It may skip what is unsupported."""
        try:
            yield
        except (pytest.skip.Exception, unittest.SkipTest):
            failing = [x for x in self._unblamed() if x.finding.severity != "unsupported"]
            if not failing:
                raise
        except BaseException:
            self._unblamed()
            raise
        else:
            failing = self._unblamed()
        if failing:
            lines = [*map(str, ledger.shown(failing)), _UNNOTICED]
            raise pytest.fail.Exception("\n".join(lines), pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        with self._judged():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        self.stand_in.check()
        with self._judged(), _settled():
            result = yield
            self.stand_in.check()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        with self._judged(), _settled():
            return (yield)

    def _take(self) -> list[tuple[Any, ...]]:
        """All that has been reported since the last call."""
        entries = self._run.ledger.take()
        self._reporter.forget()
        self._blamed.clear()
        if not self._run.ledger.is_intact:
            try:
                self._run.repair()
            except OSError as error:
                problem = f"--sim-npu cannot keep its records: {error}"
                pytest.exit(problem, pytest.ExitCode.TESTS_FAILED)
            self._reporter.restart()
        return [(each.kind, each.finding.rule, str(each), bool(each.raised)) for each in entries]

    def _keep(self, name: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            self._rows.setdefault(name, []).extend(_Row(*row) for row in rows)

    def pytest_collection_finish(self) -> None:
        _between_tests()
        self._keep(_OUTSIDE, self._take())

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_trim_traceback(self, call: pytest.CallInfo[Any]) -> None:
        error = None if self._config.option.fulltrace else call.excinfo and call.excinfo.value
        if isinstance(error, BaseException) and tracebacks.trim(error):
            call.excinfo = pytest.ExceptionInfo.from_exception(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """Findings travel on the report, which xdist forwards."""
        report = yield
        fails_as_expected = report.when == "call" and hasattr(report, "wasxfail")
        for each in self._latest if report.skipped else ():
            if fails_as_expected or each.finding.severity == "unsupported":
                each.raised = 0
        if report.when == "teardown":
            _between_tests()
            report.npu_findings = self._take()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._keep(report.nodeid, getattr(report, "npu_findings", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._keep(_OUTSIDE, getattr(node, "workeroutput", {}).get("sim-npu", ()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._keep(_OUTSIDE, self._take())
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["sim-npu"] = [*map(tuple, self._rows.get(_OUTSIDE, ()))]
        if self._has_failed() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _has_failed(self) -> bool:
        return any(row.fails for rows in self._rows.values() for row in rows)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        every = [row for rows in self._rows.values() for row in rows]
        found = {
            test: [x for x in rows if x.kind == "findings"] for test, rows in self._rows.items()
        }
        terminalreporter.section("sim-npu")
        for test, rows in sorted(pair for pair in found.items() if pair[1]):
            terminalreporter.line(test, bold=True)
            for row in rows[:_SHOWN_PER_TEST]:
                terminalreporter.line(f"  {row.text}")
            if len(rows) > _SHOWN_PER_TEST:
                terminalreporter.line(f"  and {len(rows) - _SHOWN_PER_TEST} more")
        if absent := ledger.absent_names(row.rule for row in every if row.kind == "absent"):
            terminalreporter.line(f"{ledger.ABSENT} {', '.join(absent)}")
        line = ledger.last_line(
            self._run.ledger.coverage(),
            findings=sum(map(len, found.values())),
            failing=sum(row.fails for row in every),
            allowed=sum(row.kind == "allowed" for row in every),
        )
        terminalreporter.line(line)

    def _exit_if_failed(self) -> None:
        """For threads and children that outlive the last test, and for a test that exits."""
        if os.getpid() != self._pid:
            return
        failing = [each for each in self._run.ledger.entries() if each.raised]
        self._ending.close()
        if failing:
            if capture := self._config.pluginmanager.get_plugin("capturemanager"):
                capture.stop_global_capturing()
            print(*ledger.shown(failing), "sim-npu: that fails the run", sep="\n", flush=True)
            self._exit(pytest.ExitCode.TESTS_FAILED)

    def _exit_with_verdict(self, status: int) -> NoReturn:
        with contextlib.suppress(Exception):
            self._exit_if_failed()
        self._exit(status or (os.getpid() == self._pid and self._has_failed()))


def _between_tests() -> None:
    """What one test has left on a stream has finished before the next begins."""
    from sim_npu.torch_backend import backend

    scheduler = backend.first().default_stream.scheduler
    with scheduler.lock:
        scheduler.timeline.waited_for(scheduler.timeline.finished)
    scheduler.sanitizer.forget()


@contextlib.contextmanager
def _settled() -> Iterator[None]:
    """Copies that nobody has waited for are judged in the test that made them."""
    from sim_npu.torch_backend.tensors import transfers

    try:
        yield
    finally:
        transfers.settle()
