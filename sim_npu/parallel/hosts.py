"""Several processes, through `jax.distributed`, with a limit on every wait for a peer."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import jax

from sim_npu.errors import NpuError

_T = TypeVar("_T")

_GRACE = 10
"""JAX's own limits abort the process, so they are set this many seconds later than ours."""


class PeerError(NpuError):
    """Another process is absent or lost. JAX cannot recover from that: end this one too."""


def join(coordinator: str, *, num_processes: int, process_id: int, timeout: float = 60) -> None:
    """Joins the other processes. Call it after `simulate_devices` and before JAX starts.

    Process 0 listens at `coordinator`, a `host:port`, and on no other interface. Nothing is
    detected from the environment.

    Raises:
        PeerError: not every process had joined after `timeout` seconds.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"coordinator: expected host:port, got {coordinator!r}.")
    if not 0 <= process_id < num_processes:
        raise ValueError(f"process_id: expected 0 to {num_processes - 1}, got {process_id}.")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")

    def connect() -> None:
        seconds = math.ceil(timeout)
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
            initialization_timeout=seconds + _GRACE,
            heartbeat_timeout_seconds=seconds + _GRACE,
            shutdown_timeout_seconds=seconds + _GRACE,
        )
        jax.devices()  # Exchanging the lists of devices waits for the peers too.

    within(timeout, connect, f"joining {num_processes} processes at {coordinator}")


def leave(*, timeout: float = 60) -> None:
    """Waits for the other processes to leave too, and disconnects."""
    within(timeout, jax.distributed.shutdown, "leaving the other processes")


def within(timeout: float, step: Callable[[], _T], doing: str = "a launch") -> _T:
    """Returns `step()`, which waits for other processes, or raises `PeerError` in `timeout` s.

    A collective cannot be interrupted, so the step runs on a thread that is then abandoned.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout: expected a positive number of seconds, got {timeout}.")
    result: Future[_T] = Future()

    def work() -> None:
        try:
            result.set_result(step())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(timeout)
    except TimeoutError:
        raise PeerError(
            f"A peer is absent or lost: {doing} did not finish within {timeout:g} s. Check that "
            "every process is running with the same arguments, or raise the timeout."
        ) from None
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # A failed collective comes as either class, depending on where its result is awaited.
        if not any(word in str(error) for word in ("Gloo", "UNAVAILABLE", "DEADLINE_EXCEEDED")):
            raise
        raise PeerError(f"A peer is absent or lost: {doing} failed ({error}).") from error
