"""Measured device times: our own table with one row for each, or a profiler's table of kernels."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from sim_npu.device.chips import find_chip
from sim_npu.files import profiles
from sim_npu.files.measurements import (
    DTYPES,
    MOST_ROWS,
    NEEDS,
    SIZES,
    WORDS,
    Measurements,
    Row,
    dtype_named,
    new_row,
    number,
)
from sim_npu.files.table import Record, split_table
from sim_npu.files.text import read_lines

_NUMBERS = (*SIZES, "microseconds")
MOST_BYTES = 4 << 30


def read_timings(path: str | Path, chip: str | None = None) -> Measurements:
    """`path` may be a folder that holds a profile. `chip` is that of rows that name none."""
    path = profiles.table_in(Path(path)) if Path(path).is_dir() else Path(path)
    chip = None if chip is None else find_chip(chip).name
    with contextlib.closing(read_lines(path, limit=MOST_BYTES)) as lines:
        header, records = split_table(path, lines, (*WORDS, *_NUMBERS, *profiles.COLUMNS))
        profiled = "kind" not in header and profiles.is_profile(header)
        if not profiled and "kind" not in header:
            raise ValueError(
                f"{path}: expected a header with the columns kind, chip and the sizes, or that of "
                "the profiler's kernel_details.csv or msprof's op_summary.csv."
            )
        if not chip and (profiled or "chip" not in header):
            raise ValueError(
                f"{path}: this table does not say which chip was measured. Name it with --chip, "
                "as in --chip=910B2. `npu-smi info` shows it on that machine."
            )
        if profiled:
            assert chip
            found = profiles.read_kernels(path, header, records, chip)
        else:
            found = Measurements(path, _rows(path, header, records, chip), [])
    if not found.rows and not found.unused:
        raise ValueError(f"{path}: has a header and no rows.")
    return found


def _rows(path: Path, header: list[str], records: Iterable[Record], chip: str | None) -> list[Row]:
    rows: list[Row] = []
    for record in records:
        try:
            if len(rows) == MOST_ROWS:
                raise ValueError(f"expected at most {MOST_ROWS:,} rows. Split the table.")
            rows.append(_row(dict(zip(header, record.whole(len(header)), strict=False)), chip))
        except ValueError as error:
            raise ValueError(f"{path}, line {record.line}: {error}") from None
    return rows


def _row(given: dict[str, str], chip: str | None) -> Row:
    words = {name: " ".join(given.get(name, "").split()) for name in WORDS}
    if not words["kind"]:
        raise ValueError("expected a kind of work. Remove rows of totals or notes.")
    if (kind := words["kind"].lower()) in NEEDS:  # Others may say anything, as a whole model does.
        words |= {"kind": kind, "dtype": words["dtype"] and _dtype(words["dtype"])}
    if chip and words["chip"] and not _is_called(chip, words["chip"]):
        raise ValueError(f"the chip is {words['chip'][:40]!r} here, but --chip is {chip}. Drop it.")
    numbers = {name: number(name, given[name]) for name in _NUMBERS if given.get(name)}
    words["chip"] = words["chip"] or chip or ""
    return new_row(**words, **numbers, total_microseconds=numbers.get("microseconds"))


def _dtype(cell: str) -> str:
    if name := dtype_named(cell):
        return name
    raise ValueError(f"unknown dtype {cell[:40]!r}. Use one of: {', '.join(DTYPES)}.")


def _is_called(chip: str, cell: str) -> bool:
    try:
        return find_chip(cell.partition(" ")[0]).name == chip
    except ValueError:
        return False
