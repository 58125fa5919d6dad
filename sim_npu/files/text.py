"""Text and JSON files, however an editor saved them."""

import io
import json
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any


def read_text(path: str | Path, *, limit: int = 1 << 20) -> str:
    """UTF-8, UTF-16 or UTF-32 text of at most `limit` bytes, with no BOM and `\\n` line ends."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path}: expected at most {limit:,} bytes of text. Is it the right file?")
    return "".join(_lines(path, io.BufferedReader(io.BytesIO(data)), limit + 1))


def read_lines(
    path: str | Path, *, limit: int, longest: int = 1 << 20
) -> Generator[str, None, None]:
    """As `read_text`, but a line at a time and without its end, for a file too large to hold."""
    with open(path, "rb") as file:
        size, read = os.fstat(file.fileno()).st_size, 0  # A pipe states no size.
        for line in _lines(path, file, longest + 1):
            if max(size, read := read + len(line)) > limit or len(line) > longest:
                raise ValueError(
                    f"{path}: expected at most {limit:,} bytes of text, in lines of at most "
                    f"{longest:,}. Is it the right file?"
                )
            yield line.removesuffix("\n")


def _lines(path: str | Path, file: io.BufferedReader, longest: int) -> Iterator[str]:
    count = 0
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
            while line := text.readline(longest):
                count += 1
                yield line
    except UnicodeDecodeError as error:
        count += error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {count}: this is not {error.encoding.upper()} text. Save it as UTF-8."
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
