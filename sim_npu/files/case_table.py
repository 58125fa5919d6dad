"""ATB's case tables: one test case a row, in 21 named columns.

Reading a table only splits it into cells. A row that stops at an early stage may hold nonsense in
the columns of later ones, so `Row` interprets a cell when it is asked for, and not before.
"""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from sim_npu.errors import AclStatus, Status
from sim_npu.files.table import MAX_TITLE_LINES, split_table
from sim_npu.files.text import read_text

COLUMNS = (
    *("CaseNum", "CaseName", "OpName", "OpParam"),
    *("InNum", "InDType", "InFormat", "InShape", "OutNum", "OutDType", "OutFormat", "OutShape"),
    *("DataGenType", "DataGenRange", "InTensorFile", "OutTensorFile"),
    *("TestType", "TestLevel", "FromModel", "SocVersion", "ExpectedError"),
)
ACCEPT = "Accept"
"""An optional column of our own: the verdicts, out of `ACCEPTABLE`, that the row may end with."""
ACCEPTABLE = ("undefined", "unchecked", "unsupported")
MAX_BYTES = 16 << 20
MAX_ROWS = 100_000

_DATA_KINDS = ("zero", "one", "random", "customize")


class NotACaseTable(ValueError):
    """A readable file that holds something else, such as a timing baseline."""


class MalformedRow(ValueError):
    """A cell that is needed cannot be understood. Other rows are unaffected."""


@dataclass(frozen=True)
class Row:
    """One case. `row["InShape"]` is a cell's text, which is empty if the cell is absent."""

    path: Path
    number: int
    """The position from 1, not counting the header or empty rows. CaseNum is only a label."""
    cells: Mapping[str, str]
    damage: str = ""
    """Why the row could not be split into its columns, if it could not."""

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def runs_on(self, family: str) -> bool:
        if not self["SocVersion"]:
            return family not in ("Ascend910A", "Ascend310B")
        return family.lower() in map(_family, self["SocVersion"].split(","))

    @property
    def operator(self) -> str:
        return self["OpName"].partition("_")[0]

    def expected(self) -> str:
        """`NO_ERROR`, or a stage's letter and a status, as in `I:ERROR_INVALID_PARAM`."""
        text = self["ExpectedError"]
        stage, _, status = text.partition(":")
        known = status in Status.__members__ or status in AclStatus.__members__
        if text != "NO_ERROR" and not (stage in [*"CISE"] and known):
            refuse("ExpectedError", "NO_ERROR, or C:, I:, S: or E: and a status name", text)
        return text

    def accepted(self) -> frozenset[str]:
        verdicts = frozenset(filter(None, self[ACCEPT].lower().split(",")))
        if not verdicts.issubset(ACCEPTABLE):
            refuse(ACCEPT, f"any of {', '.join(ACCEPTABLE)}", self[ACCEPT])
        return verdicts

    def parameters(self) -> Any:
        def no_constant(name: str) -> NoReturn:
            raise ValueError(name)

        try:
            return json.loads(self["OpParam"], parse_constant=no_constant, strict=False)
        except (ValueError, RecursionError):
            refuse("OpParam", 'JSON such as {"headNum":16}', self["OpParam"])

    def count(self, column: str) -> int:
        """InNum or OutNum. A data frame with a gap in the column writes 6 as 6.0."""
        if not (match := re.fullmatch(r"([0-9]{1,4})(\.0+)?", self[column])):
            refuse(column, "a number of tensors", self[column])
        return int(match[1])

    def entry(self, column: str, index: int) -> str:
        """One tensor's part of a cell; empty if the cell has too few."""
        entries = self[column].split(";", index + 1)
        return entries[index].strip() if index < len(entries) else ""

    def shape(self, column: str, index: int) -> tuple[int, ...]:
        text = self.entry(column, index)
        dims = [dim.strip() for dim in text.split(",")]
        if not all(re.fullmatch(r"[0-9]{1,19}", dim) for dim in dims):
            refuse(f"{column}, entry {index}", "whole numbers such as 3,16,512", text)
        return tuple(map(int, dims))

    def data_kind(self, index: int) -> str:
        kind = self.entry("DataGenType", index) or "customize"
        if kind not in _DATA_KINDS:
            refuse(f"DataGenType, entry {index}", f"one of {', '.join(_DATA_KINDS)}", kind)
        return kind

    def bounds(self, index: int) -> tuple[float, float]:
        """The range of an input's values. Equal bounds mean a constant."""
        if constant := {"zero": (0.0, 0.0), "one": (1.0, 1.0)}.get(self.data_kind(index)):
            return constant
        text = self.entry("DataGenRange", index) or "-5,5"
        try:
            low, high = map(float, text.split(","))
        except ValueError:
            refuse(f"DataGenRange, entry {index}", "low,high", text)
        return low, high


def _family(name: str) -> str:
    """In lower case, from the name of a family or of one of its chips."""
    chip = re.match(r"(?:ascend)?(910_93|910[abc]|310[pb]|950)", name.strip().lower())
    return "ascend" + {"910_93": "910b", "910c": "910b"}.get(chip[1], chip[1]) if chip else name


def refuse(place: str, expected: str, got: str) -> NoReturn:
    found = reprlib.repr(got) if got else "nothing"
    raise MalformedRow(f"{place}: expected {expected}, got {found}.")


def find_tables(folder: Path) -> list[Path]:
    """Every `.csv` file below `folder`, in order, except the results of ATB's own runner."""
    paths = sorted(folder.rglob("*.[cC][sS][vV]"))
    return [path for path in paths if path.is_file() and "_csvopstest_" not in path.name]


def read_table(path: str | Path) -> list[Row]:
    """The rows of a table, as ATB writes it or as a spreadsheet saves it again."""
    text = read_text(path, limit=MAX_BYTES).replace(" ", "")
    if "expectederror" not in text.lower():
        raise NotACaseTable(f"{path}: not a case table, since it has no ExpectedError column.")
    header, records = split_table(path, text.split("\n"), (*COLUMNS, ACCEPT))
    if missing := [column for column in COLUMNS if column not in header]:
        raise ValueError(
            f"{path}: the header lacks {', '.join(missing)}. Expected all {len(COLUMNS)} columns "
            f"in one of the first {MAX_TITLE_LINES + 1} lines, with one kind of separator. In a "
            "spreadsheet, import the table with | as the only separator."
        )
    rows: list[Row] = []
    for _, cells, damage in records:
        if len(rows) == MAX_ROWS:
            raise ValueError(f"{path}: expected at most {MAX_ROWS:,} rows. Split the table.")
        named = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        rows.append(Row(Path(path), len(rows) + 1, named, damage))
    return rows
