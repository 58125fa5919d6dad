"""Names that the device's packages may have, and ours lack.

A program that asks whether one exists takes another path here than on the device, so the verdict
lists the name. A program that counts on one gets an `UnsupportedError`, which fails the run.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Literal, NoReturn

from sim_npu.errors import Finding, UnsupportedError
from sim_npu.verdict import reporter
from sim_npu.verdict.callers import is_library

PACKAGES = ("torch_npu", "acl", "fla_npu", "cann_ops_transformer", "npugraph_ex", "torchair")
"""Those that have a stand-in."""
_WATCHED = (*PACKAGES, "cann_ops_nn")


class UnknownCall(UnsupportedError, AttributeError):
    """An `AttributeError` too, since clients probe with `hasattr`."""


class _Probed(UnknownCall):
    def _record(self) -> None:
        pass


def _not_modelled(name: str) -> str:
    return f"{name} is not modelled by sim-npu's stand-in."


def function(name: str, advice: str = "") -> Callable[..., NoReturn]:
    """A function, or a class's constructor, that can be imported but not called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{_not_modelled(name)} {advice}".strip())

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def class_(name: str) -> type:
    """As `function`, for a name that clients also use in annotations."""
    return type(name.rpartition(".")[2], (), {"__init__": function(name)})


def guard(package: str) -> Callable[[str], Any]:
    """Gives a `__getattr__` to each loaded module of a package, and returns the package's own."""
    for name, module in sys.modules.copy().items():
        if module and name.startswith(f"{package}."):
            vars(module)["__getattr__"] = _getter(name)
    return _getter(package)


def _getter(module: str) -> Callable[[str], Any]:
    def __getattr__(name: str) -> Any:
        raise unknown(f"{module}.{name}")

    return __getattr__


def unknown(name: str) -> UnknownCall:
    """What a `__getattr__` raises. It must call this itself."""
    asker = sys._getframe(2)
    use = "" if name.rpartition(".")[2].startswith("__") else _use(asker.f_code, asker.f_lasti)
    if use == "counts on it":
        return UnknownCall(_not_modelled(name))
    if use:
        _note(name, asker)
    return _Probed(_not_modelled(name))


def _note(name: str, asker: FrameType) -> None:
    """Libraries such as `pickle` and `inspect` ask every module for all sorts of names."""
    if not is_library(asker.f_globals.get("__name__", ""), asker.f_code.co_filename):
        reporter.tell(Finding(name, "absent", f"{name} was looked for."))


@functools.lru_cache(1024)
def _use(code: CodeType, offset: int) -> Literal["counts on it", "asks", ""]:
    """Code counts on a name that it calls, or reads with no thought of an `AttributeError`.

    It does neither if it only calls compiled code that looks for the name.
    """
    steps = list(dis.get_instructions(code))
    here = [step for step in steps if step.offset <= offset][-1]
    expression = [step for step in steps if _start(step) == _start(here)]
    if "CALL" in here.opname:
        named = (step.argval for step in expression if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        if (called := next(named, "")) != "getattr" or here.arg != 2:
            return "asks" if called in ("getattr", "hasattr") else ""
    elif here.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return "asks"
    later = [step.opname for step in expression if step.offset > here.offset]
    after = next(step for step in steps if step.offset > here.offset)
    if after.opname == "POP_TOP" or (after.opname.startswith("STORE") and after.argval == "_"):
        return "asks"  # It does nothing with what it reads.
    calls = sum(name.startswith("CALL") for name in later) > (here.opname == "PRECALL")
    return "counts on it" if calls or "AttributeError" not in code.co_names else "asks"


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


class ModuleWatch:
    """The last of Python's finders, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name.partition(".")[0] in _WATCHED:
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
