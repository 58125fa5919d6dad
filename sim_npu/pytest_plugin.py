"""The pytest plugin. It loads in every pytest run, so it imports JAX only once a test asks, and
torch only under `--sim-npu`."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from sim_npu import _compile_cache, testing
from sim_npu._config import DEVICES_HELP, MEMORY_HELP, DeviceConfig, parse_memory
from sim_npu.errors import NpuError

if TYPE_CHECKING:
    from sim_npu.device import Device
    from sim_npu.torch_backend.processes.children import ChildFinding
    from sim_npu.torch_backend.session import Session

_SESSION: "pytest.StashKey[Session]" = pytest.StashKey()
_SHOWN_PER_TEST = 5


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sim-npu")
    group.addoption(
        "--sim-npu", action="store_true", help="Run torch_npu code on a simulated device."
    )
    group.addoption(
        "--sim-npu-sanitize",
        choices=["raise", "strict", "warn", "off"],
        default="raise",
        help="Stop at errors (the default), stop at warnings too, only report, or keep silent.",
    )
    group.addoption(
        "--sim-npu-chip", default="Ascend910B2", metavar="NAME", help="The chip to simulate."
    )
    group.addoption("--sim-npu-memory", metavar="SIZE", help=MEMORY_HELP)
    group.addoption("--sim-npu-devices", type=int, metavar="N", help=DEVICES_HELP)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    """Installs the stand-in before the first `conftest.py` can import or mock `torch_npu`."""
    options = early_config.known_args_namespace
    if not options.sim_npu:
        return (yield)
    _compile_cache.enable()
    from sim_npu.torch_backend.session import session

    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    with _as_usage_error():
        memory = options.sim_npu_memory
        config = DeviceConfig(
            options.sim_npu_chip,
            sanitize=options.sim_npu_sanitize,
            memory_bytes=None if memory is None else parse_memory(memory),
            devices=options.sim_npu_devices,
        )
        running = early_config.stash[_SESSION] = stack.enter_context(session(config))
    early_config.pluginmanager.register(_Watcher(running))
    result = yield
    with _as_usage_error():
        running.check()
    return result


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("sim_npu") and _SESSION not in config.stash:
        raise pytest.UsageError(
            f"--sim-npu: the plugin was loaded after conftest.py. Load it with -p {__name__}."
        )
    if _SESSION in config.stash:
        from sim_npu.torch_backend.processes.children import FORK_WARNING

        config.addinivalue_line("filterwarnings", f"ignore:{FORK_WARNING}")


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (NpuError, ValueError) as error:
        raise pytest.UsageError(f"--sim-npu: {error}") from None


class _Watcher:
    """The hooks of a `--sim-npu` run. Findings travel on test reports, which xdist forwards."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._findings: dict[str, list[str]] = {}
        self._blamed: set[ChildFinding] = set()

    def _take_findings(self) -> list[str]:
        sanitizer = self._session.device.sanitizer
        findings = sorted(sanitizer.findings, key=lambda finding: finding.severity)
        theirs = sorted(self._session.children.findings, key=lambda each: each.finding.severity)
        sanitizer.clear()
        self._blamed.clear()
        return [str(each) for each in (*findings, *theirs)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        report.npu_findings = self._take_findings()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "teardown":
            report.npu_findings = self._take_findings()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        self._session.check()
        with self._failing_with_children():
            result = yield
            self._session.check()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        with self._failing_with_children():
            return (yield)

    @contextlib.contextmanager
    def _failing_with_children(self) -> Iterator[None]:
        """A finding that was raised in a child fails the test, once, unless it fails anyway."""
        try:
            yield
        finally:
            found = self._session.children.findings
            raised = [str(each) for each in found if each.raised and each not in self._blamed]
            self._blamed = {each for each in found if each.raised}
        if raised:
            pytest.fail("\n".join(["A finding was raised in a child:", *raised]), pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if findings := getattr(report, "npu_findings", None):
            self._findings[report.nodeid or "conftest.py"] = findings

    pytest_collectreport = pytest_runtest_logreport

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        count = sum(map(len, self._findings.values()))
        terminalreporter.section(f"sim-npu: {count or 'no'} finding{'s' * (count != 1)}")
        for test, findings in sorted(self._findings.items()):
            terminalreporter.line(test, bold=True)
            for finding in findings[:_SHOWN_PER_TEST]:
                terminalreporter.line(f"  {finding}")
            if len(findings) > _SHOWN_PER_TEST:
                terminalreporter.line(f"  and {len(findings) - _SHOWN_PER_TEST} more")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A fixture apart from `npu_device`, which a project is then free to override.
    if "_npu_platform" in metafunc.fixturenames and _SESSION not in metafunc.config.stash:
        metafunc.parametrize("_npu_platform", testing.platforms(), indirect=True)


@pytest.fixture
def _npu_platform(request: pytest.FixtureRequest) -> str | None:
    if _SESSION in request.config.stash:
        return None
    if not hasattr(request, "param"):
        problem = "npu_device must be an argument of a pytest test or fixture."
        pytest.fail(f"{problem} Elsewhere, use sim_npu.testing.devices().", pytrace=False)
    return request.param


@pytest.fixture
def npu_device(_npu_platform: str | None, pytestconfig: pytest.Config) -> Iterator["Device"]:
    """A new simulated NPU. The test runs once on each JAX platform, as JAX's default device.

    Under `--sim-npu` it is the device behind torch instead. Its findings are this test's, and a
    change to its sanitize mode ends with the test.
    """
    import jax

    from sim_npu.device import Device

    session = pytestconfig.stash.get(_SESSION, None)
    device = session.device if session else Device(jax_device=_npu_platform)
    mode = device.sanitizer.mode
    with jax.default_device(device.jax_device):
        yield device
    device.sanitizer.mode = mode
