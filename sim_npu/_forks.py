"""Keeps devices working in a forked child, which has its parent's memory but not its threads.

JAX's clients wait for threads that are gone, so the child drops them and makes new ones on first
use. What belonged to an old client is moved over by `Renewed`.
"""

import contextlib
import ctypes
import os
import weakref
from typing import Any, TypeVar

import jax
import jax.monitoring
import numpy as np
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jax.extend import backend

from sim_npu._fork_compiler import SPAWN_INSTEAD, Compiler
from sim_npu.errors import NpuError

_T = TypeVar("_T")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_abandoned: list[Any] = []
_may_have_compiled = xla_bridge.backends_are_initialized()


def freed_in_child(lock: _T) -> _T:
    """Returns `lock`, which a forked child finds free even if another thread was holding it."""
    _locks.add(lock)
    return lock


class Renewed:
    """An attribute that holds a JAX device or array, or `None`, and stays usable after a fork."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: object, value: Any) -> None:
        holder.__dict__[self._name] = value

    def __get__(self, holder: object, owner: type | None = None) -> Any:
        if holder is None:
            return self
        value = holder.__dict__[self._name]
        if _abandoned and value is not None:
            value = holder.__dict__[self._name] = _renewed(value)
        return value


def _renewed(value: Any) -> Any:
    is_array = isinstance(value, jax.Array)
    old = next(iter(value.devices())) if is_array else value
    if old.client not in _abandoned:
        return value
    if old.platform != "cpu":
        raise NpuError(f"A forked process cannot use its parent's {old.platform}. {SPAWN_INSTEAD}")
    new = next(each for each in jax.local_devices(backend="cpu") if each.id == old.id)
    if not is_array:
        return new
    if not value.is_ready():
        raise NpuError(f"This tensor was being computed when the process forked. {SPAWN_INSTEAD}")
    return jax.device_put(np.array(value), new)


def _note_compilation(event: str, *_: Any, **__: Any) -> None:
    global _may_have_compiled
    _may_have_compiled |= event.startswith("/jax/core/compile/")


def _before_fork() -> None:
    """JAX is asynchronous, and no thread would finish its work in the child."""
    if _may_have_compiled and (client := xla_bridge._backends.get("cpu")):
        for array in client.live_arrays():
            with contextlib.suppress(RuntimeError):  # A failure is for its user to see.
                array.block_until_ready()


def _after_fork() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    if clients := list(xla_bridge._backends.values()):
        _abandoned.extend(map(_immortal, clients))
        backend.clear_backends()
    if _may_have_compiled:
        _immortal(mlir.global_thread_pool)
        mlir.global_thread_pool = mlir.ir.ThreadPool()
        compiler.backend_compile_and_load = Compiler()


def _immortal(owner: _T) -> _T:
    """Never freed, even at exit: that would wait for its threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


if hasattr(os, "register_at_fork"):
    freed_in_child(xla_bridge._backend_lock)
    jax.monitoring.register_event_duration_secs_listener(_note_compilation)
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
