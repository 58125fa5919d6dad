"""Runs the Pallas kernel on a CPU, in JAX's interpreter and in a process of its own.

The interpreter waits inside callbacks, and each of those can hold one of XLA's threads: one for the
launch, and one for each warpgroup that is at a barrier. XLA has a thread for each core, so on one
or two cores none may be left for the warpgroup that they all wait for. Their number is fixed when
JAX starts, which is why it takes a new process to have more.
"""

import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from . import mosaic
from .mosaic.block import WARPGROUPS
from .mosaic.hardware import interpreter

_THREADS = 2 * WARPGROUPS + 2  # A pair of blocks runs at once.


def attend(q: jax.Array, *others: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `mosaic.attend`. A race in the kernel is an error."""
    results = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct(q.shape[:2], jnp.float32),
    )
    return jax.lax.platform_dependent(
        q,
        *others,
        # The usual callback waits for a copy of its arguments, which needs one of those threads.
        cpu=buffer_callback(_fill, results, vmap_method="sequential"),
        default=functools.partial(
            jax.pure_callback, _worker.ask, results, vmap_method="sequential"
        ),
    )


def _fill(_: Any, outputs: Any, *inputs: Any) -> None:
    for output, result in zip(outputs, _worker.ask(*inputs), strict=True):
        np.asarray(output)[...] = result


class _Worker:
    """The process, which starts on first use, keeps its programs, and ends when this one has."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._process: Any = None

    def ask(self, *arrays: Any) -> Any:
        request = [np.asarray(array) for array in arrays]
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                self._pipe.send(request)
                results, said = self._pipe.recv()
            except (EOFError, ConnectionError):
                status = self._process.wait()
                raise RuntimeError(f"Pallas's interpreter ended with status {status}.") from None
            except BaseException:  # The next request must not get this one's answer.
                self._process.kill()
                self._process.wait()
                raise
        if "RACE DETECTED" in said:
            raise RuntimeError(f"Pallas's interpreter found a race in the kernel.\n{said}")
        return results

    def _start(self) -> None:
        settings = {
            "PJRT_NPROC": str(_THREADS),
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        }
        self._pipe, its_end = Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(its_end.fileno())],
                env=os.environ | settings,
                pass_fds=[its_end.fileno()],
            )


_worker = _Worker()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The caller reports a Ctrl-C.
    kernel = jax.jit(functools.partial(mosaic.attend, interpret=interpreter()))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            with contextlib.redirect_stdout(io.StringIO()) as said:  # Races are only printed.
                results = jax.device_get(kernel(*pipe.recv()))
            pipe.send((results, said.getvalue()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
