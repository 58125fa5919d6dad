"""Runs the Pallas kernel on a CPU, in JAX's interpreter and in a process of its own.

The interpreter waits inside callbacks, and each of those can hold one of XLA's threads: one for the
launch, and one for each warpgroup that is at a barrier. XLA has a thread for each core, so on one
or two cores none may be left for the warpgroup that they all wait for. Their number is fixed when
JAX starts, which is why it takes a new process to have more.
"""

import atexit
import contextlib
import functools
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from . import mosaic

_THREADS = mosaic.WARPGROUPS + 2


def attend(q: jax.Array, *others: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `mosaic.attend`. A race in the kernel is an error."""
    results = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (q.shape, q.shape[:-1]))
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
    """The process, which starts on first use, keeps its programs, and ends with its input."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._process: Any = None
        atexit.register(self._stop)

    def ask(self, *arrays: Any) -> Any:
        request = [np.asarray(array) for array in arrays]
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                results, said = pickle.load(self._process.stdout)
            except BaseException as error:  # The next request must not get this one's answer.
                self._stop()
                error.add_note("The process of Pallas's interpreter did not answer.")
                raise
        if "RACE DETECTED" in said:
            raise RuntimeError(f"Pallas's interpreter found a race in the kernel.\n{said}")
        return results

    def _start(self) -> None:
        self._stop()
        settings = {
            "PJRT_NPROC": str(_THREADS),
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(
            command, env=os.environ | settings, stdin=pipe, stdout=pipe
        )

    def _stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None


_worker = _Worker()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The caller reports a Ctrl-C.
    kernel = jax.jit(functools.partial(mosaic.attend, interpret=mosaic.interpreter()))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        with contextlib.redirect_stdout(io.StringIO()) as said:  # The interpreter prints its races.
            results = jax.device_get(kernel(*pickle.load(sys.stdin.buffer)))
        pickle.dump((results, said.getvalue()), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
