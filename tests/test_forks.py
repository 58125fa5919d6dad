import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# Not in the tests' own process, whose threads are not ours to fork.
PROGRAM = """
import os, signal, sys, threading, time
import jax, numpy as np, sim_npu as npu
from sim_npu.device.tasks import Work

params = npu.ops.MultiLatentAttention(head_num=16, kv_head_num=1, qk_scale=0.07, cache_mode=1)

def attend(device, **sizes):
    inputs = npu.testing.make_inputs(params, **sizes)
    got = npu.testing.launch(params, inputs, device)
    npu.testing.assert_close(got, npu.testing.reference(params, inputs))

def in_child(work):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(90)  # A hang fails the test.
        work()
        sys.exit()  # With the interpreter's whole shutdown, which can hang too.

device = npu.Device(jax_device="cpu")
attend(device, lengths=[130, 5])
old = device.tensor(np.arange(4, dtype=np.float32))

started, finished = threading.Event(), []
slow = Work("slow", lambda: (started.set(), time.sleep(0.5), finished.append(True)))
threading.Thread(target=device.default_stream.submit, args=[slow]).start()
started.wait()

def grandchild():
    assert (old.jax() + 1).tolist() == [1, 2, 3, 4]

def child():
    assert finished
    attend(device, lengths=[7], dtype="bfloat16")
    try:
        jax.jit(lambda: jax.debug.print("never"))()
    except npu.NpuError as error:
        print(error, flush=True)
    in_child(grandchild)

in_child(child)
attend(device, lengths=[130, 5])
"""


def test_a_forked_child_compiles_and_launches_with_its_parents_device_and_tensors():
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == (
        "A forked process cannot compile a program with host callbacks. "
        'Start the process with the "spawn" method.\n'
    )
