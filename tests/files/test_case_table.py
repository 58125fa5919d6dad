import contextlib
import csv
import io
import math
import random

import pytest

from sim_npu.files import case_table
from sim_npu.files.case_table import COLUMNS, MalformedRow, NotACaseTable, Row, read_table

HEADER = "|".join(COLUMNS)
FIRST = (
    '1|first|AOperation_x|{"a":1,"b":[2,3]}|2|float16;int32|nd;nd|3,8;3|1|bf16|nd|3,8|'
    "random;one|-1,1;0,6||||||Ascend910B|NO_ERROR"
)
SECOND = "1|second|BOperation|{}|0||||0|||||||||||Ascend310P,Ascend910B|C:ERROR_INVALID_PARAM"
TABLE = f"{HEADER}\n{FIRST}\n{SECOND}\n"
GRID = [line.split("|") for line in TABLE.splitlines()]
CELLS = [dict(zip(COLUMNS, cells, strict=True)) for cells in GRID[1:]]


def saved(grid=GRID, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(grid)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_table(tmp_path / "t.csv")

    return read


def row(**cells):
    return Row("t.csv", 1, cells)


SAME = {
    "plain": TABLE,
    "crlf, no final newline": TABLE.strip().replace("\n", "\r\n"),
    "bom": TABLE.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "spaces": TABLE.replace(",", " , ").replace("first", "fi rst"),
    "quoted": saved(delimiter="|"),
    "tabs round quoted cells": saved(delimiter="|").replace("|", "\t|\t"),
    "commas": saved(),
    "semicolons": "sep=;\n" + saved(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs": saved(delimiter="\t"),
    "upper case": TABLE.replace(HEADER, HEADER.upper()),
    "empty rows": TABLE.replace("\n", "\n \t\n" + "|" * 20 + "\n"),
    "title": 'Our "cases, v2\n\n' + TABLE,
    "reordered": saved([cells[::-1] for cells in GRID], delimiter="|"),
    "index and notes": saved([["", *GRID[0], "Note"], [0, *GRID[1], "x"], [1, *GRID[2]]]),
    "nan": saved([[cell or "nan" for cell in cells] for cells in GRID]),
    "line break in a cell": saved().replace("first", '"first\n"'),
    "text marker": TABLE.replace("|-1", "|'-1"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_saved_another_way_reads_the_same(read, name):
    got = [(r.number, dict(r.cells), r.damage) for r in read(SAME[name])]
    assert got == [(1, CELLS[0], ""), (2, CELLS[1], "")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TABLE.replace("|InShape", ""), "lacks InShape"),
        (TABLE.replace(HEADER, HEADER + "|opname"), "OpName twice"),
        (TABLE.replace("\n", ",,,\n"), "only separator"),
        (TABLE.replace("first", "é").encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_an_unreadable_table_names_the_cause(read, data, cause):
    with pytest.raises(ValueError, match=cause) as error:
        read(data)
    assert not isinstance(error.value, NotACaseTable)


def test_a_timing_baseline_is_not_a_case_table(read):
    with pytest.raises(NotACaseTable, match="no ExpectedError column"):
        read("CaseNum|CaseName|OpName|SetupTime(us)\n1|a|AOperation|3.5\n")


@pytest.mark.parametrize(
    ("line", "damage"),
    [
        (FIRST + HEADER, "Expected 21 cells, got 41"),
        (FIRST.replace("first", '"first'), "never closed"),
        (FIRST.replace("NO_ERROR", '"NO_ERROR'), "never closed"),
        (FIRST.replace("first", "x" * 200_000), "at most"),
    ],
    ids=["glued header", "quote closed late", "open quote", "long cell"],
)
def test_damage_stays_in_its_row(read, line, damage):
    broken, intact = read(f"{HEADER}\n{line}\n{SECOND}")
    assert damage in broken.damage
    assert (intact.number, intact.cells, intact.damage) == (2, CELLS[1], "")


def test_size_limits(read, monkeypatch):
    for limit, message in [("MAX_ROWS", "at most 1 rows"), ("MAX_BYTES", "at most 1 bytes")]:
        monkeypatch.setattr(case_table, limit, 1)
        with pytest.raises(ValueError, match=message):
            read(TABLE)


def test_cells_and_their_defaults():
    given = row(OpName="A_b_c", DataGenType="one;;random", DataGenRange="x;-1e-5,5;-INF,INf;")
    assert given.operator == "A"
    assert [given.data_kind(index) for index in (1, 9)] == ["customize"] * 2
    assert list(map(given.bounds, range(4))) == [(1, 1), (-1e-5, 5), (-math.inf, math.inf), (-5, 5)]
    assert row(OpParam='{"a":1,"a":2}').parameters() == {"a": 2}
    assert row(InNum="6.0").count("InNum") == 6


def test_chips():
    families = ["Ascend910B", "Ascend310P", "Ascend910A", "Ascend310B"]
    assert list(filter(row().runs_on, families)) == families[:2]
    assert list(filter(row(SocVersion="Ascend910A,ascend910b2").runs_on, families)) == families[::2]
    assert not any(map(row(SocVersion="NO_ERROR").runs_on, families))


@pytest.mark.parametrize("text", ["", "126.5", "[]", "-1", "reserved", "1,,2", "9" * 30])
def test_malformed_cells(text):
    bad = row(InShape=text, ExpectedError=text)
    with pytest.raises(MalformedRow, match="InShape, entry 0"):
        bad.shape("InShape", 0)
    with pytest.raises(MalformedRow, match="ExpectedError"):
        bad.expected()


@pytest.mark.parametrize("text", ["", "{a:1}", '{"a":NaN}', "[" * 5000], ids=range(4))
def test_parameters_must_be_json(text):
    with pytest.raises(MalformedRow, match="OpParam"):
        row(OpParam=text).parameters()


def test_mutated_tables_give_rows_or_a_message(read):
    rng, readable = random.Random(0), 0
    for _ in range(400):
        data = bytearray(rng.choice([TABLE, saved()]).encode())
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choices(b'|,;"\n\r\t\0\xff-9', k=2)
        try:
            rows = read(bytes(data))
        except ValueError as error:
            assert "t.csv" in str(error)
            continue
        readable += 1
        for each in rows:
            with contextlib.suppress(MalformedRow):
                each.bounds(0), each.shape("InShape", 1), each.parameters(), each.count("InNum")
    assert readable > 30
