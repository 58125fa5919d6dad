import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = "sim_npu.pytest_plugin"

IDLE = """
import sys

def test_idle(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("sim_npu.pytest_plugin") == {loaded}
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


def run(folder, source, *flags, autoload=True, status=0):
    (folder / "test_user.py").write_text(source)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "" if autoload else "1"}
    command = [sys.executable, "-m", "pytest", "-v", *flags]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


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


CONFTEST = """
import subprocess, sys
from unittest import mock

import torch_npu

listed = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, check=True).stdout
if "910B4" not in listed:
    sys.modules["torch_npu"] = mock.Mock()
"""

BACK_END = """
import shutil, subprocess, sys
from unittest import mock

import torch

def test_finds(npu_device):
    from sim_npu import Finding

    open("npu-smi.txt", "w").write(shutil.which("npu-smi"))
    ones = torch.ones(8, device="npu")
    assert npu_device.memory.in_use >= ones.nbytes
    assert npu_device.sanitizer.mode == "warn"
    npu_device.sanitizer.report([Finding("some.rule", "error", "Some mistake.")])
    npu_device.sanitizer.mode = "off"

def test_starts_afresh(npu_device):
    assert (npu_device.findings, npu_device.sanitizer.mode) == ([], "warn")

CHILD = '''
import torch, sim_npu
device = sim_npu.torch_backend.install(sanitize="raise")
assert device.chip.memory_bytes == 1 << 29
device.sanitizer.report([sim_npu.Finding("child.rule", "error", "Its mistake.")])
'''

def test_ignores_its_child():
    subprocess.run([sys.executable, "-c", CHILD])

def test_mocks(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", mock.Mock())
"""


def test_the_flag_installs_before_conftest_and_lists_findings_from_workers(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    flags = "--sim-npu", "--sim-npu-chip=Ascend910B4", "--sim-npu-sanitize=warn", "-n1"
    out = run(tmp_path, BACK_END, *flags, "--sim-npu-memory=0.5GiB", status=1)
    assert "2 failed, 2 passed in" in out
    assert "The device would not raise this" in out
    assert "torch_npu was replaced by <Mock" in out
    summary = out.partition("= sim-npu =")[2].splitlines()[1:6]
    assert summary[0] == "test_user.py::test_finds"
    assert summary[1].endswith("test_user.py:14: Some mistake. [error: some.rule]")
    assert summary[2] == "test_user.py::test_ignores_its_child"
    assert re.fullmatch(r"  python \(pid \d+\): <string>:5: Its mistake. .*", summary[3])
    assert summary[4] == "sim-npu: 2 findings in 1 launch by 1 process; 1 fails the run"
    assert not Path((tmp_path / "npu-smi.txt").read_text()).parent.exists()


def test_a_conftest_that_mocks_all_the_same_stops_the_run(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    assert "--sim-npu: torch_npu was replaced" in run(tmp_path, BACK_END, "--sim-npu", status=4)
