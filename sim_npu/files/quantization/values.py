"""Checks of a JSON file's values, whose errors name the file."""

import reprlib
from collections.abc import Mapping
from typing import Any

from sim_npu.files.model_config import count


def malformed(source: str, key: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{source}: expected {key} to be {wanted}, got {reprlib.repr(value)}.")


def json_object(value: Any, name: str, source: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise malformed(source, name, "a JSON object", value)
    return value


def whole(values: Mapping[str, Any], key: str, source: str) -> int:
    try:
        return count(values, key)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
