"""Measured device times, as a CSV file with one row for each."""

import math
from pathlib import Path
from typing import Any

from sim_npu.files.table import Record, split_table
from sim_npu.files.text import read_text

Row = dict[str, Any]
"""By column. Sizes and `microseconds` are numbers, or `None` where the cell is empty."""

SIZES = (
    *("batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "top_k"),
    *("m", "n", "k", "experts", "ranks", "bytes"),
)
_NUMBERS = (*SIZES, "microseconds")
_WORDS = ("source", "chip", "kind", "op", "dtype", "includes")
_MOST_BYTES, _LARGEST = 32 << 20, 2**50


def read_timings(path: str | Path) -> list[Row]:
    text = read_text(path, limit=_MOST_BYTES)
    header, records = split_table(path, text, (*_WORDS, *_NUMBERS))
    if not {"chip", "kind"} <= set(header):
        raise ValueError(f"{path}: expected a header with the columns chip, kind and the sizes.")
    rows = []
    for record in records:
        try:
            rows.append(_row(header, record))
        except ValueError as error:
            raise ValueError(f"{path}, line {record.line}: {error}") from None
    if not rows:
        raise ValueError(f"{path}: has a header and no rows.")
    return rows


def _row(header: list[str], record: Record) -> Row:
    if record.damage or len(record.cells) < len(header):
        raise ValueError(record.damage or f"expected {len(header)} cells, got {len(record.cells)}.")
    given = dict(zip(header, record.cells, strict=False))
    if not given["kind"]:
        raise ValueError("expected a kind of work. Remove rows of totals or notes.")
    numbers = {name: _number(name, given[name]) if given.get(name) else None for name in _NUMBERS}
    return {name: " ".join(given.get(name, "").split()) for name in _WORDS} | numbers


def _number(name: str, cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    whole = name in SIZES
    if not 0 < value < _LARGEST or (whole and value % 1):
        kind = "a whole number above 0" if whole else "a number above 0, with a decimal point"
        raise ValueError(f"expected {name} to be {kind}, got {cell[:40]!r}.")
    return int(value) if whole else value
