"""Names that the device's packages may have, and ours lack.

A program that asks whether one exists takes another path here than on the device, so the verdict
lists the name. A program that counts on one gets an `UnsupportedError`, which fails the run.
"""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from sim_npu.errors import Finding, UnsupportedError
from sim_npu.torch_backend.processes.startup import STAND_INS
from sim_npu.verdict import reporter
from sim_npu.verdict.callers import is_library


class UnknownCall(UnsupportedError, AttributeError):
    """An `AttributeError` too, since clients probe with `hasattr`."""


class _Probed(UnknownCall):
    def _record(self) -> None:
        pass


def not_modelled(name: str) -> str:
    return f"{name} is not modelled by sim-npu's stand-in."


def unknown(name: str) -> UnknownCall:
    """What a `__getattr__` raises. It must call this itself."""
    asker = sys._getframe(2)
    if name.rpartition(".")[2].startswith("__"):
        return _Probed(not_modelled(name))
    if _counts_on_it(asker.f_code, asker.f_lasti):
        return UnknownCall(not_modelled(name))
    _note(name, asker)
    return _Probed(not_modelled(name))


def _note(name: str, asker: FrameType) -> None:
    """Libraries such as `pickle` and `inspect` ask every module for all sorts of names."""
    if not is_library(asker.f_globals.get("__name__", ""), asker.f_code.co_filename):
        reporter.tell(Finding(name, "absent", f"{name} was looked for."))


@functools.lru_cache(1024)
def _counts_on_it(code: CodeType, offset: int) -> bool:
    """Whether the code calls the name, or reads it with no thought of an `AttributeError`."""
    steps = list(dis.get_instructions(code))
    here = [step for step in steps if step.offset <= offset][-1]
    expression = [step for step in steps if _start(step) == _start(here)]
    loaded = (step.argval for step in expression if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    without_default = "CALL" in here.opname and here.arg == 2 and next(loaded, "") == "getattr"
    if not (without_default or here.opname in ("LOAD_ATTR", "LOAD_METHOD")):
        return False
    later = [step.opname for step in expression if step.offset > here.offset]
    calls = sum(name.startswith("CALL") for name in later) > (here.opname == "PRECALL")
    return calls or "AttributeError" not in code.co_names


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


class ModuleWatch:
    """The last of Python's finders, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name.partition(".")[0] in (*STAND_INS, "torchair"):
            asker = sys._getframe(1)
            while asker.f_back and "importlib" in asker.f_globals.get("__name__", ""):
                asker = asker.f_back
            _note(name, asker)


def guard_namespace(namespace: Any) -> None:
    """Gives one of `torch.ops` the manners of the stand-in's packages."""

    class Namespace(type(namespace)):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                raise unknown(f"torch.ops.{self.name}.{name}") from None

    namespace.__class__ = Namespace
