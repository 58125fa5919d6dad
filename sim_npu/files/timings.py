"""Measured device times, as a CSV file with one row for each."""

import csv
import io
import math
from pathlib import Path
from typing import Any

from sim_npu.files.text import read_text

Row = dict[str, Any]
"""By column. Sizes and `microseconds` are numbers, or `None` where the cell is empty."""

SIZES = (
    *("batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "top_k"),
    *("m", "n", "k", "experts", "ranks", "bytes"),
)
_WORDS = ("source", "chip", "kind", "op", "dtype", "includes")
_MOST_BYTES, _LARGEST = 32 << 20, 2**50


def read_timings(path: str | Path) -> list[Row]:
    text = read_text(path, limit=_MOST_BYTES).lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = ["_".join(name.lower().split()) for name in next(reader, [])]
        if not {"chip", "kind"} <= set(header):
            raise ValueError("expected a header with the columns chip, kind and the sizes")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"the column {twice[0]} comes twice")
        rows = [_row(header, cells) for cells in reader if any(map(str.strip, cells))]
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{path}, line {max(reader.line_num, 1)}: {error}.") from None
    if not rows:
        raise ValueError(f"{path}: has a header and no rows.")
    return rows


def _row(header: list[str], cells: list[str]) -> Row:
    if len(cells) < len(header) - header.count("") or any(map(str.strip, cells[len(header) :])):
        raise ValueError(f"expected {len(header)} cells, got {len(cells)}")
    given = dict(zip(header, map(str.strip, cells), strict=False))
    if not given["kind"]:
        raise ValueError("expected a kind of work. Remove rows of totals or notes")
    row: Row = {name: given.get(name, "") for name in _WORDS}
    for name in (*SIZES, "microseconds"):
        row[name] = _number(name, given[name]) if given.get(name) else None
    return row


def _number(name: str, cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    whole = name in SIZES
    if not 0 < value < _LARGEST or (whole and value % 1):
        kind = "a whole number above 0" if whole else "a number above 0, with a decimal point"
        raise ValueError(f"expected {name} to be {kind}, got {cell[:40]!r}")
    return int(value) if whole else value
