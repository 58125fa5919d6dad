"""Text and JSON files, however an editor saved them."""

import io
import json
from pathlib import Path
from typing import Any


def read_text(path: str | Path, *, limit: int = 1 << 20) -> str:
    """UTF-8, UTF-16 or UTF-32 text of at most `limit` bytes, with no BOM and `\\n` line ends."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path}: expected at most {limit:,} bytes of text. Is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from None


def read_json(path: str | Path, *, limit: int = 1 << 20) -> Any:
    text = read_text(path, limit=limit)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise ValueError(
            f"{place}: not valid JSON ({error.msg}). It allows no comments or trailing commas."
        ) from None
    except (RecursionError, ValueError):
        raise ValueError(f"{path}: nested too deeply, or a number is too long.") from None
