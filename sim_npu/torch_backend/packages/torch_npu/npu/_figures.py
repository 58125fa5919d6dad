"""Reports of which the device's have more entries than ours."""

from collections.abc import Mapping
from typing import Any

from sim_npu.errors import UnsupportedError


class _NotKept(UnsupportedError, KeyError):
    __str__ = UnsupportedError.__str__


class Figures(dict[str, Any]):
    def __init__(self, name: str, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs save reports, and read them where there is no device."""
        return dict, (dict(self),)

    def __missing__(self, key: str) -> Any:
        raise _NotKept(f"{self._name}: {key!r} is not modelled, only {', '.join(self)}.")

    def nested(self) -> "Figures":
        """With a level for each part of a dotted key."""
        root = Figures(self._name, {})
        for key, value in self.items():
            *groups, last = key.split(".")
            level = root
            for group in groups:
                level = level.setdefault(group, Figures(f"{level._name}.{group}", {}))
            level[last] = value
        return root
