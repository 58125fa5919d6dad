"""A stand-in for `torch_npu`, on the simulated device. Only `install` imports torch."""

import importlib.util
import sys
import warnings
from typing import TYPE_CHECKING

from sim_npu.errors import NpuError, UnsupportedError

if TYPE_CHECKING:
    from sim_npu.device import Device

__all__ = ["install"]

_OLDEST, _TESTED = "2.10", "2.13"


def _check_version(version: str) -> None:
    """The stand-in rests on private API, which any release may change."""
    release = tuple(map(int, version.split(".")[:2]))
    fix = f"Install torch {_TESTED}."
    if release < tuple(map(int, _OLDEST.split("."))):
        raise UnsupportedError(f"The torch_npu stand-in does not support PyTorch {version}. {fix}")
    try:
        importlib.import_module("sim_npu.torch_backend.private")
    except (ImportError, AttributeError) as error:
        message = f"The torch_npu stand-in does not support PyTorch {version}: {error}. {fix}"
        raise UnsupportedError(message) from error
    if not version.startswith(f"{_TESTED}."):
        warnings.warn(f"sim-npu is not tested with PyTorch {version}. {fix}", stacklevel=3)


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
    torch = importlib.import_module("torch")  # First: in a child process, this installs too.
    _check_version(torch.__version__)
    from sim_npu.torch_backend import modules, state
    from sim_npu.torch_backend.processes import openmp

    openmp.survive_forks()
    state.choose(device, sanitize, devices)
    modules.register()
    return state.first()
