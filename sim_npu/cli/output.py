"""What a command prints: text for people, or one JSON value."""

import csv
import io
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import rich.console
import rich.progress
from rich.table import Table
from rich.text import Text

from sim_npu._atomic import write_atomically

_T = TypeVar("_T")


def printable(text: str) -> str:
    """`text` with every control character but the newline spelt out, so that none can act."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Rich(rich.console.Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means a failed launch.


class Console:
    """A terminal on which all text is literal: never markup, emoji codes or escape sequences."""

    def __init__(self, *, stderr: bool = False) -> None:
        self.rich = _Rich(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.rich.is_terminal:
            self.rich.width = 10_000  # A pipe or a log has no edge to wrap at.

    def _text(self, value: object, style: str = "") -> Text:
        encoding = self.rich.encoding
        text = printable(str(value)).encode(encoding, "backslashreplace").decode(encoding)
        return Text(text, style)

    def line(self, text: object = "", style: str = "") -> None:
        self.rich.print(self._text(text, style), soft_wrap=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        table = Table(box=None, pad_edge=False)
        for header in headers:
            table.add_column(self._text(header), overflow="fold")
        for row in rows:
            table.add_row(*map(self._text, row))
        self.rich.print(table)


@dataclass(frozen=True)
class Result:
    """What a sub-command returns. Only one of `json` and `show` reaches standard output."""

    json: Any
    show: Callable[[Console], None]
    ok: bool = True
    """If not, the exit status is 1."""
    status: int = 0
    """Another program's exit status, to pass on."""

    @classmethod
    def text(cls, text: str, json: Any) -> Self:
        return cls(json, lambda console: console.line(text))


def track(items: Sequence[_T], title: str) -> Iterable[_T]:
    """With a progress bar, on a terminal."""
    if not sys.stderr.isatty():
        return items
    return rich.progress.track(items, title, console=Console(stderr=True).rich, transient=True)


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """As a spreadsheet opens it, with no text that it would take for a formula."""

    def inert(value: object) -> str:
        text = "" if value is None else printable(str(value)).replace("\n", " ").strip()
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(inert, row) for row in rows)
    with write_atomically(path) as file:
        file.write(text.getvalue().encode("utf-8-sig"))  # Without a BOM, Excel guesses wrongly.


def emit(result: Result, *, as_json: bool) -> None:
    if as_json:
        print_json(result.json)
    else:
        result.show(Console())


def print_json(value: Any) -> None:
    """Prints strict JSON, in which NaN and the infinities are "nan", "inf" and "-inf"."""
    sys.stdout.write(json.dumps(_plain(value), indent=2, allow_nan=False, default=str) + "\n")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
