"""Becomes the `sitecustomize` of child interpreters: lets PyTorch find the stand-in's entry point.

It runs in any Python that a child may be, so it uses only old syntax and the standard library.
"""

import atexit
import fcntl
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec

OPTIONS, ALIVE = "options.pickle", "alive"
HEAD = "SIM_NPU_HEAD"
"""Set for the script or module that `sim-npu exec` starts."""
STARTED = "_sim_npu_startup"
"""The name under which the entry point finds this module."""
FOLDER = os.path.dirname(os.path.abspath(__file__))
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _offer_packages() -> bool:
    """Puts them on the path, unless this Python lacks what they need."""
    ours = find_spec("jax") and find_spec("sim_npu")
    if not (ours and ours.origin):
        return False
    packages = os.path.join(os.path.dirname(ours.origin), "torch_backend", "packages")
    if packages not in sys.path:
        sys.path.insert(0, packages)
    return True


class _BeforeTorch:
    """Finds nothing. By now the program may have changed its path, or turned entry points off."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch" and _offer_packages():
            atexit.unregister(_check)
            atexit.register(_check)
            if _AUTOLOAD in os.environ:
                os.environ[_AUTOLOAD] = "1"


def _check() -> None:
    """An old PyTorch calls no entry point."""
    torch = sys.modules.get("torch")
    if getattr(torch, "__spec__", None) and not hasattr(torch, "npu"):
        problem = RuntimeError("PyTorch has not loaded it. Install sim-npu's torch extra.")
        import_module("sim_npu.torch_backend.processes.checks").not_installed(problem)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    # Held until this process and its forks have gone, so that the verdict can wait for them.
    fcntl.flock(os.open(os.path.join(FOLDER, ALIVE), os.O_CREAT, 0o600), fcntl.LOCK_SH)
    sys.modules[STARTED] = sys.modules[__name__]
    if find_spec("torch"):
        _offer_packages()
    sys.meta_path.insert(0, _BeforeTorch())
    head = os.environ.pop(HEAD, None)
    try:
        if PathFinder.find_spec(__name__):  # The one that this hides.
            del sys.modules[__name__]
            import_module(__name__)
    finally:
        if head:
            import_module("sim_npu.cli.commands.exec.head").start(head)


if __name__ == "sitecustomize":
    with open(os.path.join(FOLDER, OPTIONS), "rb") as file:
        options = file.read()  # Now, since this process may outlive the folder.
    _start()
