"""The pytest plugin. It loads in every pytest run, so it imports JAX only once a test asks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from sim_npu import testing

if TYPE_CHECKING:
    from sim_npu.device import Device


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A fixture apart from `npu_device`, which a project is then free to override.
    if "_npu_platform" in metafunc.fixturenames:
        metafunc.parametrize("_npu_platform", testing.platforms(), indirect=True)


@pytest.fixture
def _npu_platform(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        problem = "npu_device must be an argument of a pytest test or fixture."
        pytest.fail(f"{problem} Elsewhere, use sim_npu.testing.devices().", pytrace=False)
    return request.param


@pytest.fixture
def npu_device(_npu_platform: str) -> Iterator["Device"]:
    """A new simulated NPU. The test runs once on each JAX platform, as JAX's default device."""
    import jax

    from sim_npu.device import Device

    device = Device(jax_device=_npu_platform)
    with jax.default_device(device.jax_device):
        yield device
