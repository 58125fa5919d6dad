"""Keeps devices working in a forked child, which has its parent's memory but not its threads.

JAX's clients wait for threads that are gone, so the child drops them and makes new ones on first
use. What belonged to an old client is moved over by `Renewed`.
"""

import ctypes
import os
import weakref
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import xla_bridge
from jax.extend import backend

from sim_npu.errors import NpuError

_L = TypeVar("_L")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_abandoned: list[Any] = []
_ADVICE = 'Start the process with the "spawn" method.'


def freed_in_child(lock: _L) -> _L:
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
        raise NpuError(f"A forked process cannot use its parent's {old.platform}. {_ADVICE}")
    new = next(each for each in jax.local_devices(backend="cpu") if each.id == old.id)
    if not is_array:
        return new
    if not value.is_ready():
        raise NpuError(f"This tensor was still being computed when the process forked. {_ADVICE}")
    return jax.device_put(np.array(value), new)


def _after_fork() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    if clients := list(xla_bridge._backends.values()):
        for client in clients:  # Never freed, even at exit: that would wait for its threads.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
        _abandoned.extend(clients)
        backend.clear_backends()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
