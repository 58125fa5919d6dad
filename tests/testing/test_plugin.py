import os
import subprocess
import sys

import pytest

PLUGIN = "sim_npu.testing.plugin"

IDLE = """
import sys

def test_idle(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("sim_npu.testing.plugin") == {loaded}
    assert not {{"jax", "torch", "numpy"}} & set(sys.modules)
"""

TWO_PLATFORMS = """
import jax, pytest
from sim_npu import testing
from sim_npu import device

jax.config.update("jax_num_cpu_devices", 2)
DEVICES = dict(zip(["cpu", "gpu"], jax.devices("cpu")))
testing.platforms = lambda: list(DEVICES)
jax.local_devices = lambda backend: [DEVICES[backend]]

def test_each(npu_device, request):
    wanted = DEVICES[request.node.callspec.id]
    assert npu_device.jax_device == wanted == jax.numpy.zeros(1).device

class TestOverridden:
    @pytest.fixture(params=["mine"])
    def npu_device(self, request):
        return request.param

    def test_own(self, npu_device):
        assert npu_device == "mine"
"""


def run(folder, source, *flags, autoload=True):
    (folder / "test_user.py").write_text(source)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "" if autoload else "1"}
    command = [sys.executable, "-m", "pytest", "-v", *flags]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("flags", "autoload", "loaded"),
    [
        ((), True, True),
        (("-p", PLUGIN), True, True),
        (("-p", PLUGIN), False, True),
        (("-p", f"no:{PLUGIN}"), True, False),
    ],
)
def test_an_idle_plugin_imports_nothing_heavy(tmp_path, flags, autoload, loaded):
    run(tmp_path, IDLE.format(loaded=loaded), *flags, autoload=autoload)


def test_a_test_runs_on_each_platform_unless_the_fixture_is_overridden(tmp_path):
    out = run(tmp_path, TWO_PLATFORMS)
    for test in ("test_each[cpu]", "test_each[gpu]", "test_own[mine]"):
        assert f"{test} PASSED" in out
