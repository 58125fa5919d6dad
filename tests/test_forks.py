import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# Not in the tests' own process, whose threads are not ours to fork.
START = """
import atexit, os, signal, sys, threading, time
import jax, numpy as np, sim_npu as npu
from sim_npu.device.tasks.task import Work

def in_child(*works):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(90)  # A hang fails the test.
    for work in works:
        try:
            work()
            print("ran", flush=True)
        except npu.NpuError as error:
            print(getattr(error, "rule", "unsupported"), flush=True)
    sys.exit()  # With the interpreter's whole shutdown, which can hang too.

def launch(device):
    params = npu.ops.SwiGlu()
    inputs = npu.testing.make_inputs(params)
    got = npu.testing.launch(params, inputs, device)
    npu.testing.assert_close(got, npu.testing.reference(params, inputs))
"""

NATIVE = """
device = npu.Device(jax_device="cpu")
in_child(lambda: launch(device))
jax.numpy.ones(1).block_until_ready()
in_child(lambda: launch(device))

launch(device)
old, started = device.tensor(np.ones(4)), threading.Event()
slow = Work("slow", lambda: (started.set(), time.sleep(1)))
threading.Thread(target=device.default_stream.submit, args=[slow]).start()
started.wait()
in_child(old.numpy, device.synchronize, lambda: launch(npu.Device()), lambda: None)
launch(device)
"""

TORCH = """
npu.torch_backend.install()
import torch

assert torch.npu.is_available() and torch.npu.device_count() == 1

def as_multiprocessing_does():
    atexit._clear()  # From Python 3.13.
    junk = [bytes([255]) * size for size in range(1, 600) for _ in range(50)]
    assert torch.ones(2, device="npu")[0].item() == 1

in_child(as_multiprocessing_does)
torch.npu.set_device(0)
in_child(lambda: torch.ones(2, device="npu"))
x = torch.ones(2).npu()
in_child(x.cpu, x.neg, lambda: torch.npu.set_device(0), lambda: torch.manual_seed(0))
assert next(iter(torch.utils.data.DataLoader([3], num_workers=1))).npu().item() == 3
"""


def outcomes(program):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", START + program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_forked_child_has_the_device_only_if_its_parent_has_not_used_it():
    assert outcomes(NATIVE) == ["ran", "unsupported", *["device.forked"] * 3, "ran"]


def test_so_it_is_through_torch_where_workers_on_the_cpu_still_run():
    pytest.importorskip("torch")
    assert outcomes(TORCH) == ["ran", *["device.forked"] * 4, "ran"]
