"""Tries each of the stand-in's holds on PyTorch, for a release that it has not been tested with.

Nothing here uses the device or starts JAX, so the process stays free to fork.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import fallback, support
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import is_inside

_CPU = torch.device("cpu")


def _error_of(call: Callable[[], object]) -> str:
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


def _current_device() -> bool:
    before, backend.active.thread.index = backend.active.thread.index, 5
    try:
        return private.device_in_cpp() == torch.accelerator.current_device_index() == 5
    finally:
        backend.active.thread.index = before


def _pinned_memory() -> bool:
    if torch.cuda.device_count():  # Pinning would start CUDA, whose allocator is then used.
        return True
    plain, pinned = (torch.empty(1, device=_CPU, pin_memory=pin) for pin in (False, True))
    return pinned.is_pinned() and not plain.is_pinned()


def _storages() -> bool:
    host, device = torch.UntypedStorage(8), torch.device("npu", 1)
    storage = private.storage_at(0, device, 0)
    private.swap_memory(storage, private.storage_at(host.data_ptr(), device, 8))
    moved = (storage.data_ptr(), storage.nbytes(), storage.device) == (host.data_ptr(), 8, device)
    return moved and private.empty_tensor(torch.int8, device).device == device


def _generators() -> bool:
    second = torch.npu.default_generators[1]
    refused = _error_of(lambda: torch.rand(1, device=_CPU, generator=second))
    return second.device == torch.device("npu", 1) and bool(refused)


def _bare_kernels() -> bool:
    x = torch.ones(1, 1, dtype=torch.float32, device=_CPU, requires_grad=True)
    with torch.autocast("cpu"), private.kernels_only():
        return (product := x @ x).dtype == x.dtype and not product.requires_grad


def _error_texts() -> bool:
    fixed = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    full = _error_of(lambda: torch.empty(2**60, dtype=torch.uint8, device=_CPU))
    stuck = _error_of(lambda: fixed.resize_(2))
    return bool(fallback.HOST_IS_FULL.search(full)) and fallback.CANNOT_GROW in stuck


def _printing_and_comparing() -> bool:
    unseen = {support.PRINTING, support.COMPARING}

    class Watched(torch.Tensor):
        def __getattribute__(self, name: str) -> Any:
            unseen.difference_update([*filter(is_inside, unseen)])
            return super().__getattribute__(name)

    x = torch.ones(1, device=_CPU).as_subclass(Watched)
    torch.testing.assert_close(x, x, msg=repr(x))
    return not unseen


_TRIALS = {
    "the current device": _current_device,
    "pinned memory": _pinned_memory,
    "storages": _storages,
    "generators": _generators,
    "kernels below autograd and autocast": _bare_kernels,
    "the texts of errors": _error_texts,
    "printing and comparing": _printing_and_comparing,
}


@functools.cache
def failures() -> list[str]:
    """What does not work."""
    failed = []
    for name, trial in _TRIALS.items():
        try:
            failed += [] if trial() else [name]
        except Exception as error:
            failed.append(f"{name} ({error!r})")
    return failed
