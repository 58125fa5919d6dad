"""A stand-in for `torch_npu`, on the simulated device. Only `install` imports torch."""

import importlib.util
import sys
from typing import TYPE_CHECKING

from sim_npu.errors import NpuError

if TYPE_CHECKING:
    from sim_npu.device import Device

__all__ = ["install"]


def install(device: "Device | None" = None, *, sanitize: str | None = None) -> "Device":
    """Gives PyTorch an `npu` device and makes `import torch_npu` work, for the rest of the process.

    Returns the `Device` behind it, whose `findings`, `memory` and `trace` cover torch's work.
    Calling it again changes nothing, except that a `device` replaces the one in use (make new
    tensors afterwards) and `sanitize` changes its mode.
    """
    if importlib.util.find_spec("torch") is None:
        raise NpuError("The torch_npu stand-in needs PyTorch. Install sim-npu's torch extra.")
    present = sys.modules.get("torch_npu")
    if present is not None and vars(present).get("__sim_npu__") is not True:
        raise NpuError(
            f"Cannot install the stand-in: torch_npu is already {present!r}. A process has room "
            "for one such device, so install it before anything imports or mocks torch_npu."
        )
    importlib.import_module("torch")  # First and alone: in a child process, this installs too.
    from sim_npu.torch_backend import modules, state
    from sim_npu.torch_backend.processes import openmp

    openmp.survive_forks()
    state.choose(device, sanitize)
    modules.register()
    return state.device()
