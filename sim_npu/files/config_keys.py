"""Taking sizes from a `config.json`, without ever guessing one."""

from collections.abc import Mapping
from typing import Any, Self

from sim_npu.files import model_config

_MOST_LAYERS = 10_000


class Keys:
    """One object of a config. A key that it lacks reads as 1, until `require_all` names them all.

    Methods take the names that a size has had, the preferred one first.
    """

    def __init__(self, values: Mapping[str, Any], path: str = "", lacking: list[str] | None = None):
        self.values, self._path = values, path
        self._lacking = [] if lacking is None else lacking

    def require_all(self) -> None:
        if lacking := ", ".join(dict.fromkeys(self._lacking)):
            raise ValueError(
                f"lacks {lacking}. Pass the model's whole config.json, and add what that leaves "
                "to the defaults of transformers."
            )

    def lacks(self, key: str) -> None:
        self._lacking.append(self._path + key)

    def inner(self, key: str) -> Self:
        values = model_config.json_object(key, self.values.get(key) or {})
        return type(self)(values, f"{self._path}{key}.", self._lacking)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.values.get(key)) not in (None, True, False):
            raise self.wrong(key, "true or false")
        return default if value is None else bool(value)

    def optional(self, *keys: str) -> int:
        """0 if it is absent, which must mean that the model has no such part."""
        given = (key for key in keys if self.values.get(key) not in (None, 0))
        return next((model_config.count(self.values, key) for key in given), 0)

    def stated(self, *keys: str) -> int:
        """It must be there, but may be 0 or null."""
        if not any(key in self.values for key in keys):
            self.lacks(keys[0])
        return self.optional(*keys)

    def size(self, *keys: str) -> int:
        if not (size := self.optional(*keys)):
            if zero := next((key for key in keys if self.values.get(key) == 0), None):
                raise self.wrong(zero, "a positive number")
            self.lacks(keys[0])
        return size or 1

    def layers(self, *keys: str) -> range:
        if (count := self.size(*keys)) > _MOST_LAYERS:
            raise ValueError(f"expected at most {_MOST_LAYERS} layers, got {count}.")
        return range(count)

    def listed(self, key: str, kind: type, layers: int = 0) -> list[Any] | None:
        """A list, if it is there, with an entry for each of so many layers."""
        if (entries := self.values.get(key)) is None:
            return None
        if not isinstance(entries, list) or not all(isinstance(each, kind) for each in entries):
            raise self.wrong(key, f"a list of {'names' if kind is str else 'whole numbers'}")
        if len(entries) < layers:
            raise self.wrong(key, f"a list with an entry for each of {layers} layers")
        return entries[: layers or None]

    def wrong(self, key: str, expected: str) -> ValueError:
        return model_config.malformed(self._path + key, expected, self.values.get(key))
