"""A forked child has its parent's memory but none of its threads, on the device as here.

So it may use a device only if its parent has not, and JAX starts only when one is first used.
"""

import ctypes
import os
import weakref
from typing import Any, TypeVar

from jax._src import xla_bridge
from jax._src.interpreters import mlir

from sim_npu.errors import AclStatus, Refusal, UnsupportedError

FORKED = Refusal(
    "device.forked",
    "a process whose parent had not used the device when it forked",
    'Start the process with the "spawn" method, or fork before the device is first used.',
    AclStatus.ACL_ERROR_RT_CONTEXT_NULL,
)
FORK_WARNING = "os.fork.. was called. os.fork.. is incompatible"
"""JAX's warning of a deadlock, where a child is refused instead."""

_T = TypeVar("_T")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_used = _parent_used = _parent_ran_jax = False


def use_device() -> None:
    """Called before a device is used. It raises at once where that could hang."""
    global _used
    if _parent_used:
        raise FORKED.error("Cannot re-initialize NPU in forked subprocess: its parent has used it")
    if _parent_ran_jax:
        raise UnsupportedError(f"os.fork: JAX does not work in a child of its user. {FORKED.fix}")
    _used = True


def is_bad_fork() -> bool:
    return _parent_used


def freed_in_child(lock: _T) -> _T:
    """Returns `lock`, which a forked child finds free even if another thread was holding it."""
    _locks.add(lock)
    return lock


def _after_fork() -> None:
    global _parent_used, _parent_ran_jax
    _parent_used, _parent_ran_jax = _used, bool(xla_bridge._backends)
    if _parent_ran_jax:  # Freeing these at exit would wait for their threads.
        for owner in (*xla_bridge._backends.values(), mlir.global_thread_pool):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
