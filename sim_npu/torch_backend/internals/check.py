"""Tries each of the stand-in's holds on PyTorch, since any build of it may differ.

Nothing here uses the device or starts JAX, so the process stays free to fork.
"""

import copy
import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import accelerator, groups, guard, private, profiling
from sim_npu.verdict.callers import is_inside

_CPU, _TRIPPED = torch.device("cpu"), "tripped"


class _Tripwire(torch.overrides.TorchFunctionMode):
    """Stops our code just before it would use the device, to show that PyTorch has called it."""

    def __torch_function__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_TRIPPED)

    format = property(__torch_function__)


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


def _storage_methods() -> bool:
    ours, plain = private.storage_at(0, torch.device("npu", 0), 0), torch.empty(1, device=_CPU)
    ours.allocation = plain.untyped_storage().allocation = _Tripwire()
    errors = [
        _error_of(lambda: copy.deepcopy(plain)),
        _error_of(lambda: ForkingPickler.dumps(ours)),
    ]
    with _Tripwire():
        errors.append(_error_of(lambda: torch.UntypedStorage(1, device="npu")))
    return errors == [_TRIPPED] * 3 and ours.resize_(0) is ours


def _neutral_classes() -> bool:
    pairs = (torch.Stream, private.Stream), (torch.Event, private.Event)
    return torch.accelerator.current_stream() is torch.npu.current_stream() and all(
        neutral is not original and type(neutral(_CPU)) is original
        for neutral, original in (*pairs, (torch.Generator, private.Generator))
    )


def _generators() -> bool:
    second = torch.npu.default_generators[1]
    refused = _error_of(lambda: torch.rand(1, device=_CPU, generator=second))
    return second.device == torch.device("npu", 1) and bool(refused)


def _bare_kernels() -> bool:
    x = torch.ones(1, 1, dtype=torch.float32, device=_CPU, requires_grad=True)
    with torch.autocast("cpu"), private.kernels_only():
        return (product := x @ x).dtype == x.dtype and not product.requires_grad


def _keywords() -> bool:
    seen = set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_: Any, **__: Any) -> None:
            seen.update(private.typed_keywords())

    with Watching():
        torch.ops.aten.empty([0], pin_memory=None)
    return seen == {"pin_memory"}


def _error_texts() -> bool:
    fixed = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    full = _error_of(lambda: torch.empty(2**60, dtype=torch.uint8, device=_CPU))
    stuck = _error_of(lambda: fixed.resize_(2))
    return bool(private.HOST_IS_FULL.search(full)) and private.CANNOT_GROW in stuck


def _printing_and_comparing() -> bool:
    """A comparison is not run, since its imports take half a second."""
    seen = []

    class Watched(torch.Tensor):
        def __getattribute__(self, name: str) -> Any:
            seen.append(is_inside(private.PRINTING))
            return super().__getattribute__(name)

    repr(torch.ones(1, device=_CPU).as_subclass(Watched))
    return any(seen) and torch.testing.assert_close.__module__ == private.COMPARING


_TRIALS = {
    "the current device": _current_device,
    "backward passes": guard.works,
    "torch.accelerator": accelerator.works,
    "torch.Stream, Event and Generator": _neutral_classes,
    "pinned memory": _pinned_memory,
    "storages": _storages,
    "the methods of storages": _storage_methods,
    "generators": _generators,
    "kernels below autograd and autocast": _bare_kernels,
    "the keywords of a call": _keywords,
    "the texts of errors": _error_texts,
    "printing and comparing": _printing_and_comparing,
    "profilers": profiling.works,
    "groups with two back ends": groups.works,
}


@functools.cache
def failures() -> list[str]:
    """What does not work. The hooks are set once in a process, and so tried once."""
    failed = []
    for name, trial in _TRIALS.items():
        try:
            with private.no_dispatch_modes():
                failed += [] if trial() else [name]
        except Exception as error:
            failed.append(f"{name} ({error!r})")
    return failed
