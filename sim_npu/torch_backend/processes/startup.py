"""Becomes the `sitecustomize` of child interpreters: installs the stand-in once torch is imported.

It runs in any Python that a child may be, so it uses only old syntax and the standard library.
"""

import fcntl
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

STAND_INS = ("torch_npu", "acl", "fla_npu", "npugraph_ex")
"""The packages that exist only once the stand-in is installed."""
OPTIONS, ALIVE = "options.pickle", "alive"
HEAD = "SIM_NPU_HEAD"
"""Set for the script or module that `sim-npu exec` starts."""
_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _find(name: str) -> "ModuleSpec | None":
    """What would be imported without this module."""
    finders = [each for each in sys.meta_path if not isinstance(each, _Hook)]
    specs = (each.find_spec(name, None) for each in finders if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class _Hook:
    """Finds torch, to follow its import, and the stand-in's packages, to import torch first."""

    def __init__(self) -> None:
        # Read now, since this process may outlive the folder.
        with open(os.path.join(_FOLDER, OPTIONS), "rb") as file:
            self._options = file.read()

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        if name != "torch" and name not in STAND_INS:
            return None
        torch = _find("torch")
        if not (torch and torch.loader and _find("sim_npu") and _find("jax")):
            return None
        if name != "torch":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        execute = torch.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._install()

        torch.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return torch

    def _install(self) -> None:
        try:
            import_module("sim_npu.torch_backend.processes.children").join(_FOLDER, self._options)
        except Exception as error:
            import_module("sim_npu.torch_backend.processes.checks").not_installed(error)
            raise

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Leaves the stand-in's own module in the place of this empty one."""
        del sys.modules[module.__name__]
        import_module("torch")
        if self in sys.meta_path:  # Something else had imported or mocked torch.
            sys.meta_path.remove(self)
        import_module(module.__name__)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    # Held until this process and its forks have gone, so that the verdict can wait for them.
    fcntl.flock(os.open(os.path.join(_FOLDER, ALIVE), os.O_CREAT, 0o600), fcntl.LOCK_SH)
    sys.meta_path.insert(0, _Hook())
    head = os.environ.pop(HEAD, None)
    try:
        if _find(__name__):  # The one that this hides.
            del sys.modules[__name__]
            import_module(__name__)
    finally:
        if head:
            import_module("sim_npu.cli.commands.exec.head").start(head)


if __name__ == "sitecustomize":
    _start()
