"""The profiler's `kernel_details.csv` and msprof's `op_summary*.csv`: a row for each kernel."""

import array
import collections
import functools
import itertools
import math
import operator
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from sim_npu.files.kernel_sizes import sizes_of
from sim_npu.files.measurements import MOST_ROWS, Measurements, Unused, new_row, number
from sim_npu.files.table import Record

_NAME, _TYPE = ("Name", "Op Name"), ("Type", "OP Type")
_DURATION = ("Duration(us)", "Task Duration(us)")
_OPERANDS = ("Input Shapes", "Input Data Types", "Input Formats", "Output Shapes", "Output Formats")
COLUMNS = (*_NAME, *_TYPE, *_DURATION, *_OPERANDS)
_NOTHING = ("", "N/A")
_DEEPEST = 4


def table_in(folder: Path) -> Path:
    """The profiler's folder may also hold msprof's table, which lists the same kernels."""
    for name in ("kernel_details*.csv", "op_summary*.csv"):
        found = [
            x for depth in range(_DEEPEST + 1) for x in sorted(folder.glob("*/" * depth + name))
        ]
        if len(found) > 1:
            raise ValueError(
                f"{folder}: holds {len(found)} tables of kernels, such as {found[0]} and "
                f"{found[1]}. Name one."
            )
        if found:
            return found[0]
    raise ValueError(
        f"{folder}: holds no kernel_details.csv or op_summary*.csv. Analyse or export the profile "
        "on the machine that recorded it. One that was recorded on sim-npu has no measurements."
    )


def is_profile(header: Sequence[str]) -> bool:
    return all(set(names) & set(header) for names in (_TYPE, _DURATION))


def read_kernels(
    path: Path, header: Sequence[str], records: Iterable[Record], chip: str
) -> Measurements:
    """One row for each type and size of kernel. Of a record it keeps only the time."""
    columns = (_NAME, _TYPE, _DURATION, *((name,) for name in _OPERANDS))
    places = [next((header.index(x) for x in names if x in header), -1) for names in columns]
    pick, sizes = operator.itemgetter(*places), functools.lru_cache(1 << 14)(sizes_of)
    times: dict[Any, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    spellings: dict[str, str] = {}
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        assert record
        if following is None and times and _is_cut(record, len(header)):
            times["N/A", "the last line is cut short or damaged"].append(0)
            break
        try:
            name, kernel, duration, *operands = pick([*record.whole(len(header)), ""])
            if not (name or kernel):
                raise ValueError("expected a kernel's type. Remove rows of totals or notes.")
            kernel = spellings.setdefault(folded := _folded(kernel), kernel or "N/A")
            time = _time(header[places[2]], duration)
            work = sizes(folded, *operands)
            times[kernel, work if time or isinstance(work, str) else "it has no time"].append(time)
            if len(times) > MOST_ROWS:
                raise ValueError(f"expected at most {MOST_ROWS:,} shapes. Profile fewer steps.")
        except ValueError as error:
            raise ValueError(f"{path}, line {record.line}: {error}") from None
    found = Measurements(path, [], [])
    for (kernel, work), each in times.items():
        if isinstance(work, str):
            found.unused.append(Unused(work, kernel, len(each), math.fsum(each)))
            continue
        row = new_row(source=path.name, chip=chip, op=kernel, profiled=True, **dict(work))
        row |= {"count": len(each), "microseconds": statistics.median(each)}
        found.rows.append(row | {"total_microseconds": math.fsum(each)})
    found.rows.sort(key=lambda row: -row["total_microseconds"])
    return found


def _is_cut(record: Record, width: int) -> bool:
    """Whether it is the start of a row, as an export that was stopped leaves it."""
    begun = any(map(str.isalnum, "".join(record.cells)))
    return begun and (bool(record.damage) or len(record.cells) < width)


@functools.lru_cache(1 << 10)
def _folded(kernel: str) -> str:
    return "" if kernel in _NOTHING else re.sub(r"[\W_]", "", normalize("NFKC", kernel).lower())


def _time(column: str, cell: str) -> float:
    return 0.0 if cell in _NOTHING or not cell.strip("0.") else number(column, cell)
