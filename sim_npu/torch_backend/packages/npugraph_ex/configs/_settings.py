"""A tree of a compiler's settings, which takes only those whose effect is known."""

import difflib
from collections.abc import Mapping
from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent


class Setting:
    """Without `choices` it takes any value."""

    def __init__(self, default: Any, *choices: Any) -> None:
        self.default, self.choices = default, choices

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise ValueError(f"{name}: expected one of {list(self.choices)}, got {value!r}.")


class Fixed(Setting):
    """Any value but the default has an effect on the device that is not modelled."""

    def check(self, name: str, value: Any) -> None:
        if value != self.default:
            raise UnsupportedError(
                f"{name} = {value!r} is not modelled. Leave it at {self.default!r}."
            )


ON, OFF = Setting(True, True, False), Setting(False, True, False)


class Settings:
    """In `known`, a mapping is a group of further settings."""

    def __init__(self, name: str, known: Mapping[str, Any]) -> None:
        vars(self).update(_name=name, _known=known)
        for key, each in known.items():
            is_group = isinstance(each, Mapping)
            vars(self)[key] = Settings(f"{name}.{key}", each) if is_group else each.default

    def __getattr__(self, key: str) -> Any:
        raise absent.unknown(f"{vars(self).get('_name')}.{key}")

    def __setattr__(self, key: str, value: Any) -> None:
        name, known = f"{self._name}.{key}", self._known.get(key)
        if known is None:
            close = difflib.get_close_matches(key, self._known, 1)
            advice = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UnsupportedError(f"{name} is misspelt, or is not modelled. {advice}")
        if isinstance(known, Mapping):
            raise TypeError(f"{name} is a group of settings. Set one of {', '.join(known)}.")
        known.check(name, value)
        vars(self)[key] = value


class CompilerSettings(Settings):
    """The root of the tree."""

    def _captures(self) -> bool:
        """Whether the compiler captures the graphs that it is given."""
        raise NotImplementedError

    def _freezes(self) -> bool:
        """Whether it counts on parameters to stay as its first call found them."""
        raise NotImplementedError
