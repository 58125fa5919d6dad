"""Where a process that has `packages/` on its path gets the stand-in without asking for it."""

import importlib
import sys

from sim_npu.torch_backend.processes import checks, startup


def load() -> None:
    """PyTorch calls this once it is imported, as its entry point for back ends.

    So does `torch_npu`, which may be imported first. Only the first call to get that far installs.
    """
    importlib.import_module("torch")
    try:
        from sim_npu.torch_backend import backend
        from sim_npu.torch_backend.processes import children

        if not backend.active.devices:
            children.join(sys.modules.get(startup.STARTED))
    except Exception as error:
        checks.not_installed(error)
        raise
