"""The accelerator kernels, as far as a CPU can check them: interpreted, and lowered."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import SCALE, check, mla

import sim_npu as npu
from sim_npu import kernels, testing
from sim_npu.kernels.attention import backends


def ran(trace, path):
    trace.save(path)
    events = json.loads(path.read_text())["traceEvents"]
    return [event["args"]["backend"] for event in events if "backend" in event.get("args", {})]


@pytest.mark.parametrize(
    ("dtype", "lengths", "tokens"), [("bfloat16", [300], 1), ("float16", [66], 2)]
)
def test_the_interpreted_kernel_matches_the_oracle_with_no_race(dtype, lengths, tokens):
    """300 keys are five tiles in two shares, so stages are reused and the last tile holds NaN."""
    params = mla(8, calc_type="spec_and_ring", mask_type="spec")
    inputs = testing.make_inputs(params, dtype=dtype, lengths=lengths, q_lengths=tokens)
    q, q_rope, kv, kv_rope, table, *_ = inputs.values()
    seen = np.int32(lengths)[:, None] + np.arange(1 - tokens, 1, dtype=np.int32)
    with backends.using("pallas-interpret") as names:
        out, lse = kernels.mla_decode(
            q[None], q_rope[None], kv, kv_rope, table, seen, scale=SCALE, return_lse=True
        )
    want, want_lse = testing.reference(params, inputs)
    testing.assert_close((out[0], lse[0]), (want, want_lse[..., 0]))
    assert names == {"pallas-interpret"}


def interpret_in_a_process(**variables):
    program = """
import numpy as np
from sim_npu import kernels
q, kv = np.ones((1, 8, 256), np.float16), np.ones((4, 64, 1, 256), np.float16)
given = q, q[..., :64], kv, kv[..., :64], np.int32([[0, 1, 2, 3]]), np.int32([250])
print(kernels.mla_decode(*given, scale=0.1, backend="pallas-interpret").min())
"""
    command, env = [sys.executable, "-c", program], os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_the_interpreter_does_not_run_out_of_threads_on_one_core():
    done = interpret_in_a_process(PJRT_NPROC="1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1.0\n", "")


def test_a_race_in_the_interpreted_kernel_is_an_error(tmp_path):
    """Both warpgroups are made to write the first 128 columns of the output."""
    (tmp_path / "sitecustomize.py").write_text(
        "from jax.experimental import pallas as pl\n"
        "pl.ds = lambda start, size: pl.dslice(0 if size == 128 else start, size)\n"
    )
    done = interpret_in_a_process(PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "found a race in the kernel" in done.stderr


def test_an_interpreter_that_dies_is_an_error_and_not_a_hang(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '-m' in sys.orig_argv: os._exit(7)\n"
    )
    done = interpret_in_a_process(PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "interpreter ended with status 7" in done.stderr


@pytest.mark.parametrize(
    ("backend", "platform", "dtype", "heads"),
    [
        ("pallas", "cuda", "bfloat16", 128),
        ("pallas", "cuda", "float16", 16),
        ("xla", "cuda", "bfloat16", 128),
        ("xla", "tpu", "bfloat16", 128),
    ],
)
def test_it_lowers_for_the_accelerator(backend, platform, dtype, heads):
    shapes = (128, heads, 512), (128, heads, 64), (8192, 128, 1, 512), (8192, 128, 1, 64)
    arguments = [
        kernels.Bits(jax.ShapeDtypeStruct(shape, "uint16"), np.dtype(dtype)) for shape in shapes
    ]
    arguments += [jax.ShapeDtypeStruct(shape, "int32") for shape in ((128, 64), (128,))]
    kernel = partial(kernels.mla_decode, scale=SCALE, backend=backend)
    exported = jax.export.export(jax.jit(lambda *each: kernel(*each).array), platforms=[platform])
    assert ("mosaic_gpu" in exported(*arguments).mlir_module()) == (backend == "pallas")


@pytest.mark.parametrize("mode", ["decode-int8", "spec-mask-free"])
def test_what_pallas_lacks_goes_to_xla_and_the_trace_says_so(mode, tmp_path):
    operator, device = npu.ops.MultiLatentAttention, npu.Device(backend="pallas-interpret")
    params = operator(**operator.modes[mode])
    with device.trace() as trace:
        check(params, testing.make_inputs(params, lengths=[700, 129, 2]), device)
    assert ran(trace, tmp_path / "trace.json") == ["xla"]


def test_pallas_is_opt_in_and_needs_a_gpu():
    with backends.using("auto"), jax.default_device("gpu"):
        assert backends.choose(None, [], plain=True) == "xla"
    for backend, message in (("pallas", "needs a GPU"), ("triton", "Unknown backend")):
        with pytest.raises(ValueError, match=message):
            npu.Device(jax_device="cpu", backend=backend)


def test_the_gpu_script_checks_and_times_each_back_end():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--backends=xla", "--shapes=2x8x200"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].split()[:4] == ["2x8x200", "bfloat16", "xla", "right"]
