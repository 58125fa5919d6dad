"""Installing on a PyTorch other than the tested one."""

import subprocess
import sys

import pytest
import torch

import sim_npu as npu
from sim_npu.torch_backend.aten import fallback, support
from sim_npu.torch_backend.internals import guard, private, vtables
from sim_npu.torch_backend.internals import check as self_check


def test_an_untested_pytorch_is_tried_and_leaves_the_process_free_to_fork():
    script = """
import os, warnings, sim_npu, torch
from jax._src import xla_bridge
torch.__version__ = "2.99.0"
with warnings.catch_warnings(action="error", category=UserWarning):
    device = sim_npu.torch_backend.install()
from sim_npu.torch_backend.internals import check as self_check
torch.manual_seed(0)
print(self_check.failures.cache_info().misses, device.memory.peak, xla_bridge._backends, flush=True)
if not os.fork():
    print(torch.ones(2, device="npu").sum().item(), flush=True)
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1 0 {}\n2.0\n", done.stderr


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    self_check.failures.cache_clear()
    yield
    self_check.failures.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (private, "device_in_cpp", lambda: 0, "the current device"),
        (private, "swap_memory", lambda *_: None, "storages"),
        (private, "kernels_only", torch.no_grad, "below autograd and autocast"),
        (fallback, "CANNOT_GROW", "reworded", "the texts of errors"),
        (support, "PRINTING", "torch._moved", "printing"),
    ],
)
def test_a_hook_without_effect_is_refused(untested, monkeypatch, owner, name, value, words):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(npu.UnsupportedError, match=f"PyTorch 2.99.0.*{words}"):
        npu.torch_backend.install()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda patch, folder: patch.setattr(vtables, "_HEADERS", folder), r"Interface\.h"),
        (lambda patch, _: patch.setattr(guard, "_GUARDS", "_Zmoved"), "_Zmoved"),
        (lambda patch, _: patch.delattr(torch._C, "_accelerator_setStream"), "setStream"),
    ],
)
def test_what_pytorch_lacks_is_named(monkeypatch, tmp_path, damage, words):
    damage(monkeypatch, tmp_path)
    npu.torch_backend._look_up.cache_clear()
    with pytest.raises(npu.UnsupportedError, match=words):
        npu.torch_backend.install()


def test_an_older_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    with pytest.raises(npu.UnsupportedError, match=r"2\.12\.1.*Install torch 2\.13"):
        npu.torch_backend.install()
