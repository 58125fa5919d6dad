"""This machine's ceilings, memory use and compilations."""

import contextlib
import platform
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np

from sim_npu.bench.report import Ceilings
from sim_npu.bench.timing import Contender, interleave
from sim_npu.kernels.core.shares import cores

_SIDE = 2048
MATMUL_FLOPS = 2 * _SIDE**3
_COPY_BYTES = 256 << 20


def describe(jax_device: Any) -> str:
    name = jax_device.device_kind
    if jax_device.platform == "cpu":
        model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
        name = f"{model[1] if model else platform.machine()}, {cores()} cores"
    return f"{name}, jax {jax.__version__}"


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def numpy_matmul() -> Contender:
    """A float32 product of `MATMUL_FLOPS`."""
    a, b, out = np.random.default_rng(0).standard_normal((3, _SIDE, _SIDE), np.float32)
    return lambda: np.matmul(a, b, out=out)


def ceilings(jax_device: Any, rounds: int) -> Ceilings:
    """The best turns of NumPy in float32 on a CPU, or of XLA in bfloat16 on anything else."""
    if jax_device.platform == "cpu":
        source, target = (np.array_split(np.ones(_COPY_BYTES, np.uint8), cores()) for _ in "st")
        with ThreadPoolExecutor(cores()) as pool:
            copy = lambda: list(pool.map(np.copyto, target, source))  # noqa: E731
            seconds = interleave({"matmul": numpy_matmul(), "copy": copy}, 2 * rounds, summary=min)
        return Ceilings(MATMUL_FLOPS / seconds["matmul"], 2 * _COPY_BYTES / seconds["copy"])
    side = 4 * _SIDE
    matrix = jnp.ones((side, side), jnp.bfloat16, device=jax_device)
    data = jnp.ones(_COPY_BYTES, jnp.uint32, device=jax_device)
    seconds = interleave(
        {
            "matmul": lambda: (matrix @ matrix).block_until_ready(),
            "copy": lambda: (data + 1).block_until_ready(),
        },
        rounds,
        summary=min,
    )
    return Ceilings(2 * side**3 / seconds["matmul"], 2 * data.nbytes / seconds["copy"])


def peak_growth(work: Callable[[], object]) -> int | None:
    """How far resident memory rises during `work`, in bytes. Only Linux can tell."""

    def status(field: str) -> int:
        match = re.search(rf"{field}:\s*(\d+) kB", _read("/proc/self/status"))
        return int(match[1]) << 10 if match else 0

    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return None
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Lists every XLA compilation in the block, those served from the persistent cache too."""
    seen: list[str] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seen.append(str(details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
