"""This machine's ceilings, memory use and compilations."""

import contextlib
import importlib
import platform
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np

from sim_npu.bench import peers
from sim_npu.bench.report import Ceilings, Figure
from sim_npu.bench.timing import Contender, interleave
from sim_npu.kernels.core.products import has_bfloat16
from sim_npu.kernels.core.threads import cores

_SIDE = 2048
MATMUL_FLOPS = 2 * _SIDE**3
_COPY_BYTES = 256 << 20
_QUEUED = 20


def describe(jax_device: Any) -> str:
    name = jax_device.device_kind
    if jax_device.platform == "cpu":
        model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
        name = f"{model[1] if model else platform.machine()}, {cores()} cores"
        name += ", bfloat16 products" * has_bfloat16()
    return f"{name}, jax {jax.__version__}"


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _products() -> dict[str, Contender]:
    """Of `MATMUL_FLOPS` each."""
    a, b, out = np.random.default_rng(0).standard_normal((3, _SIDE, _SIDE), np.float32)
    found: dict[str, Contender] = {"NumPy": lambda: np.matmul(a, b, out=out)}
    for dtype in (jnp.float32, jnp.int8, *[jnp.bfloat16] * has_bfloat16()):
        sums = jnp.int32 if dtype == jnp.int8 else jnp.float32
        product = jax.jit(partial(jnp.matmul, preferred_element_type=sums))
        found[f"XLA {dtype}"] = partial(_finished, product, *[jnp.asarray(a, dtype)] * 2)
    if has_bfloat16() and peers.have_torch():
        torch = importlib.import_module("torch")
        found["PyTorch"] = partial(torch.mm, *[torch.from_numpy(a).bfloat16()] * 2)
    return found


def _finished(function: Any, *arguments: Any) -> Any:
    return function(*arguments).block_until_ready()


def _queued(function: Any, *arguments: Any) -> None:
    """One call alone would time the host's wait as much as the accelerator's work."""
    for _ in range(_QUEUED - 1):
        function(*arguments)
    _finished(function, *arguments)


def ceilings(jax_device: Any, rounds: int) -> Ceilings:
    """The best turn of any library in any dtype on a CPU, or of XLA in bfloat16 elsewhere."""
    if jax_device.platform == "cpu":
        source, target = (np.array_split(np.ones(_COPY_BYTES, np.uint8), cores()) for _ in "st")
        with ThreadPoolExecutor(cores()) as pool:
            copy = lambda: list(pool.map(np.copyto, target, source))  # noqa: E731
            seconds = interleave(_products() | {"copy": copy}, rounds, summary=min)
        bandwidth = 2 * _COPY_BYTES / seconds.pop("copy")
        return Ceilings(MATMUL_FLOPS / min(seconds.values()), bandwidth)
    side = 4 * _SIDE
    matrix = jax.device_put(
        jax.random.normal(jax.random.key(0), (side, side), "bfloat16"), jax_device
    )
    data = jnp.ones(_COPY_BYTES, jnp.uint32, device=jax_device)
    turns = {"matmul": partial(_queued, jnp.matmul, matrix, matrix)}
    turns["copy"] = partial(_queued, jnp.invert, data)
    seconds = {name: x / _QUEUED for name, x in interleave(turns, rounds, summary=min).items()}
    return Ceilings(2 * side**3 / seconds["matmul"], 2 * data.nbytes / seconds["copy"])


def memory(field: str) -> int:
    """The bytes in a field of this process's status, such as "VmRSS". Only Linux has them."""
    match = re.search(rf"{field}:\s*(\d+) kB", _read("/proc/self/status"))
    return int(match[1]) << 10 if match else 0


def extra_memory(launch: Callable[[], Any]) -> list[Figure]:
    """How far resident memory rises in a launch, beyond its first output. Only Linux can tell."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        launch()
        return []
    before, output = memory("VmRSS"), launch()[0]
    extra = max(memory("VmHWM") - before - output.data_size, 0)
    return [Figure("extra MiB", extra / 2**20, "<=", 512)]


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
