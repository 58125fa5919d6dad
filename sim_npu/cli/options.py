"""The values of flags such as `--param`: a JSON object, or `key=value` pairs."""

import json
import re
from typing import Any

from absl import app

_BEFORE_A_KEY = re.compile(r"[,\s]\s*(?=\w+\s*=)")


def parse_options(flag: str, text: str) -> dict[str, Any]:
    """Reads `{"headNum": 16}` or `head_num=16,cache_mode=nzcache,lengths=3,5`.

    A value is JSON, a list without its brackets, or else a bare word.
    """
    text = text.strip()
    if text.startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise app.UsageError(
                f"--{flag}: not valid JSON ({error}). Put the object in single quotes for the "
                "shell and its keys in double quotes, or write key=value,key=value."
            ) from None
    options = {}
    for pair in _BEFORE_A_KEY.split(text):
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key.isidentifier() or not value:
            raise app.UsageError(f"--{flag}: expected key=value or a JSON object, got {pair!r}.")
        options[key] = _value(value.rstrip(","))
    return options


def _value(text: str) -> Any:
    spelling = text.lower() if text in ("True", "False") else text
    for read in (json.loads, int, float, lambda items: json.loads(f"[{items}]")):
        try:
            return read(spelling)
        except (ValueError, RecursionError):
            continue
    return text
