"""Compiles for a forked process, in a new interpreter.

XLA's compiler starts its threads once in a process and offers no way to start them again. So the
child of a process that has compiled can load and run programs, but would hang in compiling one.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from sim_npu.errors import NpuError

SPAWN_INSTEAD = 'Start the process with the "spawn" method.'


class Compiler:
    """Takes the place of JAX's `backend_compile_and_load`. The helper starts on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: Connection | None = None

    def __call__(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Sequence[Any]
    ) -> Any:
        if callbacks or backend.platform != "cpu":
            what = "a program with host callbacks" if callbacks else f"for a {backend.platform}"
            raise NpuError(f"A forked process cannot compile {what}. {SPAWN_INSTEAD}")
        request = mlir.module_to_bytecode(module), [each.id for each in devices], options
        with self._lock:
            # Taken, so that after an interrupt no later call reads this one's answer.
            helper, self._helper = self._helper or _start(backend.device_count()), None
            try:
                helper.send(request)
                answer = helper.recv()
            except (EOFError, OSError):
                problem = "The helper that compiles for this forked process has died."
                raise NpuError(f"{problem} {SPAWN_INSTEAD}") from None
            self._helper = helper
        if isinstance(answer, str):
            raise jax.errors.JaxRuntimeError(answer)
        return backend.deserialize_executable(answer, devices, options)


def _start(devices: int) -> Connection:
    """The helper ends when the connection does. Ctrl-C is not for it."""
    ours, theirs = Pipe()
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with theirs:
        command = [sys.executable, "-m", __name__]
        _helpers.append(
            subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
        )
    return ours


_helpers: list[subprocess.Popen[bytes]] = []
"""Kept, since Python warns of dropping one that is still running."""


def _serve(client: Connection) -> None:
    devices = {each.id: each for each in jax.devices()}
    while True:
        module, ids, options = client.recv()
        chosen = xla_client.DeviceList(tuple(devices[each] for each in ids))
        try:
            answer = devices[0].client.compile_and_load(module, chosen, options).serialize()
        except jax.errors.JaxRuntimeError as error:
            answer = str(error)
        client.send(answer)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(0))
