"""Every table that ships is run. The MLA table, which needs several chips, has its own test."""

from importlib import resources

import pytest

import sim_npu as npu
from sim_npu.files.case_table import read_table
from sim_npu.testing.cases import Options, judge

TABLES = sorted((resources.files("sim_npu.configs") / "cases").glob("*.csv"))
ROWS = [row for table in TABLES if table.name != "mla.csv" for row in read_table(table)]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["CaseName"])
def test_rows_pass(row):
    # The serving table's values take a minute; its operators' own tests check theirs.
    options = Options(status_only=row.path.name == "serving-ops.csv")
    result = judge(row, npu.Device(sanitize="warn"), options)
    assert result.accepted, result.detail
    if row["Accept"] in ("unsupported", "undefined"):
        assert result.verdict == row["Accept"]
    elif "_ok_" in row["CaseName"] and not options.status_only:
        assert (result.verdict, result.findings) == ("pass", [])
        assert result.comparisons
