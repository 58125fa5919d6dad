"""The pytest plugin. It loads in every pytest run, so it imports JAX only once a test asks, and
torch only under `--sim-npu`."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from sim_npu import _allowances, _compile_cache
from sim_npu._config import DEVICES_HELP, MEMORY_HELP, DeviceConfig, parse_memory
from sim_npu.verdict import expecting, reporter

if TYPE_CHECKING:
    from sim_npu.device import Device

_JUDGE = "sim-npu-judge"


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
    text = _allowances.ALLOW_HELP
    group.addoption("--sim-npu-allow", action="append", metavar="RULE[@GLOB]", help=text)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    """Installs the stand-in before the first `conftest.py` can import or mock `torch_npu`."""
    options = early_config.known_args_namespace
    if options.sim_npu or reporter.current:  # The second is under `sim-npu exec`.
        expecting.watch_pytest(pytest.ExceptionInfo)
    if not options.sim_npu:
        return (yield)
    _compile_cache.enable()
    from sim_npu._pytest_judge import Judge, as_usage_error

    with as_usage_error():
        memory = options.sim_npu_memory
        config = DeviceConfig(
            options.sim_npu_chip,
            sanitize=options.sim_npu_sanitize,
            memory_bytes=None if memory is None else parse_memory(memory),
            devices=options.sim_npu_devices,
        )
        allow = _allowances.gather(options.sim_npu_allow or (), early_config.rootpath)
        judge = Judge(early_config, config, allow)
    early_config.pluginmanager.register(judge, _JUDGE)
    result = yield
    with as_usage_error():
        judge.stand_in.check()
        _allowances.check(allow)
    return result


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("sim_npu") and not _is_judged(config):
        raise pytest.UsageError(
            f"--sim-npu: the plugin was loaded after conftest.py. Load it with -p {__name__}."
        )


def _is_judged(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(_JUDGE)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A fixture apart from `npu_device`, which a project is then free to override.
    if "_npu_platform" in metafunc.fixturenames and not _is_judged(metafunc.config):
        from sim_npu import testing  # It imports JAX, which an idle plugin must not.

        metafunc.parametrize("_npu_platform", testing.platforms(), indirect=True)


@pytest.fixture
def _npu_platform(request: pytest.FixtureRequest) -> str | None:
    if _is_judged(request.config):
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

    from sim_npu import Device, torch_backend

    judged = _is_judged(pytestconfig)
    device = torch_backend.install() if judged else Device(jax_device=_npu_platform)
    mode = device.sanitizer.mode
    # Asking for the JAX device uses the device, after which the test could not fork.
    with contextlib.nullcontext() if judged else jax.default_device(device.jax_device):
        yield device
    device.sanitizer.mode = mode
