"""The accelerator kernels, as far as a CPU can check them: interpreted, and lowered."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import sim_npu as npu
from sim_npu import kernels, testing
from sim_npu.kernels.attention import backends
from sim_npu.kernels.core import platforms
from tests.cards import on_the_host
from tests.helpers import SCALE, check
from tests.kernels.attention.hopper import Problem, decode

ROOT = Path(__file__).parents[3]


def ran(trace, path):
    trace.save(path)
    events = json.loads(path.read_text())["traceEvents"]
    return [event["args"]["backend"] for event in events if "backend" in event.get("args", {})]


@pytest.mark.parametrize(
    "case", [("bfloat16", 8, 1, [450], 128, 64), ("float16", 36, 2, [66, 0, 70], 128, 128)]
)
def test_the_interpreted_kernel_matches_the_oracle_with_no_race(case):
    """The first is cut twice, and its last tile holds NaN. The second has two blocks of rows, goes
    round the stages, and has a sequence on a page that the pool lacks."""
    problem = Problem(*case)
    problem.table[2:] = -1
    problem.spoil(slice(2, None))
    with backends.using("pallas-interpret") as names:
        problem.check(*decode(*problem.arguments))
    assert names == {"pallas-interpret"}


def interpret_in_a_process(**variables):
    program = """
import numpy as np
from sim_npu import kernels
q, kv = np.ones((1, 8, 128), np.float16), np.ones((2, 64, 1, 128), np.float16)
given = q, q[..., :64], kv, kv[..., :64], np.int32([[0, 1, 0, 1, 0]]), np.int32([300])
print(kernels.mla_decode(*given, scale=0.1, backend="pallas-interpret").min())
"""
    command, env = [sys.executable, "-c", program], os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_a_race_is_an_error_even_with_one_core(tmp_path):
    """Buffers are refilled while the other summer may still read them."""
    (tmp_path / "sitecustomize.py").write_text(
        "from sim_npu.kernels.attention.mosaic.block import STAGES, Block\n"
        "Block.recycle = lambda self, unit, cursor: self.fetch(unit + STAGES, cursor)\n"
    )
    done = interpret_in_a_process(PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}", PJRT_NPROC="1")
    assert done.returncode == 1 and "found a race in the kernel" in done.stderr


def test_an_interpreter_that_dies_is_an_error_and_not_a_hang(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '-m' in sys.orig_argv: os._exit(7)\n"
    )
    done = interpret_in_a_process(PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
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


def test_the_kernels_axes_are_not_taken_for_those_of_a_users_mesh():
    """It would then ask NVSHMEM for its device's index, and use that as its block's."""
    names, whole = ("batch", "rows", "part", "pair"), jax.sharding.PartitionSpec()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], [1] * 4), names)
    kernel = partial(decode, backend="pallas")
    sharded = jax.shard_map(kernel, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    program = jax.jit(sharded).trace(*Problem("float16", 128, 1, [1]).arguments)
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "nvshmem_my_pe" not in text


@pytest.mark.parametrize("mode", ["decode-int8", "spec-mask-free"])
def test_what_pallas_lacks_goes_to_xla_and_the_trace_says_so(mode, tmp_path):
    operator, device = npu.ops.MultiLatentAttention, npu.Device(backend="pallas-interpret")
    params = operator(**operator.modes[mode])
    with device.trace() as trace:
        check(params, testing.make_inputs(params, lengths=[700, 129, 2]), device)
    assert ran(trace, tmp_path / "trace.json") == ["xla"]


@pytest.mark.parametrize(
    ("capability", "batch", "plain", "wanted"),
    [
        ("9.0", 2, True, "pallas"),
        ("9.0", 2, False, "xla"),
        ("9.0", 10**4, True, "xla"),
        ("8.0", 2, True, "xla"),
        ("10.0", 2, True, "xla"),
    ],
)
def test_pallas_is_the_default_only_where_it_applies(capability, batch, plain, wanted, monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(platforms, "default_device", lambda: card)
    shapes = (batch, 16, 512), (batch, 16, 64), (9, 128, 1, 512), (9, 128, 1, 64)
    with backends.using("auto") as names:
        backends.choose(None, [jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes], plain)
    assert names == {wanted if jax.__version_info__ >= (0, 11) else "xla"}


def test_pallas_needs_a_gpu():
    for backend, message in (("pallas", "needs a GPU"), ("triton", "Unknown backend")):
        with pytest.raises(ValueError, match=message):
            npu.Device(jax_device="cpu", backend=backend)
    with jax.default_device("cpu"), pytest.raises(ValueError, match="needs a GPU"):
        decode(*Problem("float16", 8, 1, [1]).arguments, backend="pallas")


@on_the_host
def test_the_gpu_benchmark_checks_and_times_each_kernel():
    shapes = "--shapes=2x8x200x2r", "--prefill=2x64", "--grouped=2x256"
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--backends=xla", *shapes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [row[0] for row in rows if float(row[3]) > 0] == ["decode", "prefill", "grouped"]


@on_the_host
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="It would install JAX for CUDA.")
def test_without_a_gpu_its_tests_fail_and_say_so():
    command = ["make", "-C", ROOT, "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode and "There is no GPU here" in done.stderr
