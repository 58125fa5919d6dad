"""Packages that exist only in memory, and names that exist only so that imports succeed."""

import importlib.machinery
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.absent import not_modelled, unknown


class Package(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        self.__path__: list[str] = []

    def __getattr__(self, name: str) -> Any:
        raise unknown(f"{self.__name__}.{name}")


def unmodelled(name: str, advice: str = "") -> Callable[..., NoReturn]:
    """A function, or a class's constructor, that can be imported but not called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{not_modelled(name)} {advice}".strip())

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def unmodelled_class(name: str) -> type:
    """As `unmodelled`, for a name that clients also use in annotations."""
    return type(name.rpartition(".")[2], (), {"__init__": unmodelled(name)})


def assemble(members: Mapping[str, Any]) -> dict[str, Package]:
    """The packages, by name, that hold these members, which are given by their dotted names."""
    packages: dict[str, Package] = {}

    def package(name: str) -> Package:
        if name not in packages:
            packages[name] = Package(name)
            if "." in name:
                place(name, packages[name])
        return packages[name]

    def place(name: str, value: Any) -> None:
        parent, _, leaf = name.rpartition(".")
        setattr(package(parent), leaf, value)

    for name, value in members.items():
        place(name, value)
    return packages
