"""A stand-in for `torch_npu`, on the simulated device. Only `install` imports torch."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from sim_npu.errors import NpuError, UnsupportedError

if TYPE_CHECKING:
    from sim_npu.device import Device

__all__ = ["install"]

_PACKAGES = str(Path(__file__).with_name("packages"))
_TESTED = (2, 13)
"""The oldest PyTorch too. The stand-in rests on private API, which any release may change."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _unusable(version: str, reason: object) -> UnsupportedError:
    return UnsupportedError(
        f"The torch_npu stand-in does not support PyTorch {version}: {reason}. "
        f"Install torch {_TESTED[0]}.{_TESTED[1]}, from a wheel that has its C++ headers."
    )


@functools.cache
def _look_up(version: str) -> None:
    """Finds the private names, headers and symbols, before anything in PyTorch is changed."""
    if _release(version) < _TESTED:
        raise _unusable(version, "it is too old")
    try:
        from sim_npu.torch_backend.internals import accelerator, pinning, profiling

        accelerator.look_up()
        pinning.look_up()
        profiling.is_on()  # Its import has looked up the rest.
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise _unusable(version, error) from error


def _try_out(version: str) -> None:
    from sim_npu.torch_backend.internals import check

    if failed := check.failures():
        raise _unusable(version, f"its hooks do not work for {'; '.join(failed)}")


def _import_torch() -> ModuleType:
    """In a child process this installs too, and PyTorch rewords any failure to do so."""
    try:
        return importlib.import_module("torch")
    except RuntimeError as error:
        if isinstance(error.__cause__, NpuError):
            raise error.__cause__ from None
        raise


def install(
    device: "Device | None" = None, *, sanitize: str | None = None, devices: int | None = None
) -> "Device":
    """Gives PyTorch an `npu` device and makes `import torch_npu` work, for the rest of the process.

    Returns the `Device` behind it, whose `findings`, `memory` and `trace` cover torch's work.
    Calling it again changes nothing, except that a `device` replaces the one in use (make new
    tensors afterwards) and `sanitize` changes its mode.

    `devices` is how many there are. The others are like the first, with memory and streams of
    their own, and share its findings and traces.
    """
    if importlib.util.find_spec("torch") is None:
        raise NpuError("The torch_npu stand-in needs PyTorch. Install sim-npu's torch extra.")
    present = sys.modules.get("torch_npu")
    if present is not None and vars(present).get("__sim_npu__") is not True:
        raise NpuError(
            f"Cannot install the stand-in: torch_npu is already {present!r}. A process has room "
            "for one such device, so install it before anything imports or mocks torch_npu."
        )
    torch = _import_torch()
    _look_up(torch.__version__)
    from sim_npu.torch_backend import backend, registration
    from sim_npu.torch_backend.processes import openmp
    from sim_npu.torch_backend.runtime import generators

    openmp.survive_forks()
    backend.choose(device, sanitize, devices)
    registration.register(_PACKAGES)
    if _PACKAGES not in sys.path:
        sys.path.insert(1, _PACKAGES)  # Programs take the first entry for their own folder.
    generators.defaults()  # They take the seed that the CPU has now.
    _try_out(torch.__version__)
    return backend.first()
