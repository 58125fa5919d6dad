"""Tables of text with named columns, as a program writes them or a spreadsheet saves them again."""

import collections
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MAX_TITLE_LINES = 20
_DELIMITERS = "|,;\t"
_MAX_ROW_LINES, _MAX_EARLY_LINES = 100, 10_000


class Record(NamedTuple):
    line: int
    cells: list[str]
    damage: str
    """Why it could not be split into the header's columns, if it could not."""

    def whole(self, width: int) -> list[str]:
        """The cells, unless it is damaged or has fewer than `width`."""
        if self.damage or len(self.cells) < width:
            raise ValueError(self.damage or f"expected {width} cells, got {len(self.cells)}.")
        return self.cells


def split_table(
    path: str | Path, lines: Iterable[str], columns: Sequence[str]
) -> tuple[list[str], Iterator[Record]]:
    """The header, with "" for what is not among `columns`, and the records that are not empty.

    The header is the early line that names the most columns, with the delimiter that makes it so.
    The lines after it are taken only as the records are.
    """
    known, numbered = {_folded(column): column for column in columns}, enumerate(lines, 1)
    early, filled = list[tuple[int, str]](), 0
    while filled <= MAX_TITLE_LINES and len(early) < _MAX_EARLY_LINES:
        if (first := next(numbered, None)) is None:
            break
        early.append(first)
        filled += bool(first[1].strip())
    start, delimiter, header = 0, "|", list[str]()
    for index, (_, line) in enumerate(early):
        for candidate in _DELIMITERS:
            names = [_folded(_clean(cell)) for cell in _split(line, candidate) or ()]
            while names and not names[-1]:
                names.pop()
            if sum(name in known for name in names) > sum(map(bool, header)):
                start, delimiter, header = index, candidate, [known.get(name, "") for name in names]
    if twice := [column for column in columns if header.count(column) > 1]:
        raise ValueError(f"{path}: the header has {', '.join(twice)} twice. Remove one.")
    return header, _records(itertools.chain(early[start + 1 :], numbered), delimiter, len(header))


def _records(lines: Iterator[tuple[int, str]], delimiter: str, width: int) -> Iterator[Record]:
    """A quote that is never closed spoils only its own line."""
    ahead = collections.deque[tuple[int, str]]()
    while first := ahead.popleft() if ahead else next(lines, None):
        number, line = first
        cells, damage = _split(line, delimiter), ""
        if cells is None:
            cells, damage = [], f"Expected cells of at most {csv.field_size_limit():,} characters."
        elif cells and cells[-1].endswith("\n"):  # The line ends inside quotes.
            ahead += itertools.islice(lines, _MAX_ROW_LINES - 1 - len(ahead))
            reader = _reader([line, *(later for _, later in ahead)], delimiter, strict=True)
            try:
                joined = next(reader)
            except csv.Error:
                joined = None
            # A cell that holds a whole row's bars has swallowed the next row.
            if joined and joined[len(cells) - 1].count("|") < width - 1:
                cells = joined
                line += "".join(ahead.popleft()[1] for _ in range(reader.line_num - 1))
            else:
                cells = cells[:-1]
                damage = f"Cell {len(cells) + 1} opens a quote that is never closed. Close it."
        cells = list(map(_clean if "'" in line or "nan" in line else str.strip, cells))  # Quicker.
        if not damage and any(cells[width:]):
            damage = (
                f"Expected {width} cells, got {len(cells)}. Start each row on a new line, and "
                f"quote a cell that holds {delimiter!r}."
            )
        elif not damage and len(cells) < width and any("|" in cell for cell in cells):
            damage = "A quote is never closed, so its cell runs into the next ones. Close it."
        if damage or any(cells):
            yield Record(number, cells, damage)


def _reader(lines: Sequence[str], delimiter: str, *, strict: bool = False) -> Any:
    """It drops tabs round cells and spaces before them, which would hide an opening quote."""

    def trim(line: str) -> str:
        if "\t" in line:
            line = delimiter.join([part.strip("\t") for part in line.split(delimiter)])
        return line + "\n"

    trimmed = map(trim, lines)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split(line: str, delimiter: str) -> list[str] | None:
    try:
        return next(_reader([line], delimiter))
    except csv.Error:
        return None


def _folded(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).lower())


def _clean(cell: str) -> str:
    """An apostrophe before `-1,1` is how a spreadsheet is told that it is not a formula."""
    cell = re.sub(r"^'(?=[-+=@])", "", cell.strip())
    return "" if cell == "nan" else cell
