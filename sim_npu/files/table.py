"""Tables of text with named columns, as a program writes them or a spreadsheet saves them again."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MAX_TITLE_LINES = 20
_DELIMITERS = "|,;\t"
_MAX_ROW_LINES = 100


class Record(NamedTuple):
    line: int
    cells: list[str]
    damage: str
    """Why it could not be split into the header's columns, if it could not."""


def split_table(
    path: str | Path, text: str, columns: Sequence[str]
) -> tuple[list[str], Iterator[Record]]:
    """The header, with "" for what is not among `columns`, and the records that are not empty.

    The header is the early line that names the most columns, with the delimiter that makes it so.
    """
    known, lines = {_folded(column): column for column in columns}, text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    start, delimiter, header = 0, "|", list[str]()
    for index in filled[: MAX_TITLE_LINES + 1]:
        for candidate in _DELIMITERS:
            names = [_folded(_clean(cell)) for cell in _split(lines[index], candidate) or ()]
            while names and not names[-1]:
                names.pop()
            if sum(name in known for name in names) > sum(map(bool, header)):
                start, delimiter, header = index, candidate, [known.get(name, "") for name in names]
    if twice := [column for column in columns if header.count(column) > 1]:
        raise ValueError(f"{path}: the header has {', '.join(twice)} twice. Remove one.")
    return header, _records(lines, start + 1, delimiter, len(header))


def _records(lines: Sequence[str], index: int, delimiter: str, width: int) -> Iterator[Record]:
    """A quote that is never closed spoils only its own line."""
    while index < len(lines):
        cells, used, damage = _split(lines[index], delimiter), 1, ""
        if cells is None:
            cells, damage = [], f"Expected cells of at most {csv.field_size_limit():,} characters."
        elif cells and cells[-1].endswith("\n"):  # The line ends inside quotes.
            reader = _reader(lines[index : index + _MAX_ROW_LINES], delimiter, strict=True)
            try:
                joined = next(reader)
            except csv.Error:
                joined = None
            # A cell that holds a whole row's bars has swallowed the next row.
            if joined and joined[len(cells) - 1].count("|") < width - 1:
                cells, used = joined, reader.line_num
            else:
                cells = cells[:-1]
                damage = f"Cell {len(cells) + 1} opens a quote that is never closed. Close it."
        cells = list(map(_clean, cells))
        if not damage and any(cells[width:]):
            damage = (
                f"Expected {width} cells, got {len(cells)}. Start each row on a new line, and "
                f"quote a cell that holds {delimiter!r}."
            )
        elif not damage and len(cells) < width and any("|" in cell for cell in cells):
            damage = "A quote is never closed, so its cell runs into the next ones. Close it."
        if damage or any(cells):
            yield Record(index + 1, cells, damage)
        index += used


def _reader(lines: Sequence[str], delimiter: str, *, strict: bool = False) -> Any:
    """It drops tabs round cells and spaces before them, which would hide an opening quote."""
    parts = ((part.strip("\t") for part in line.split(delimiter)) for line in lines)
    trimmed = (delimiter.join(each) + "\n" for each in parts)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split(line: str, delimiter: str) -> list[str] | None:
    try:
        return next(_reader([line], delimiter))
    except csv.Error:
        return None


def _folded(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())


def _clean(cell: str) -> str:
    """An apostrophe before `-1,1` is how a spreadsheet is told that it is not a formula."""
    cell = re.sub(r"^'(?=[-+=@])", "", cell.strip())
    return "" if cell == "nan" else cell
