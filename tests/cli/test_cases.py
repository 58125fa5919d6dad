import csv
import sys
from importlib import resources
from pathlib import Path

import pytest

HEADER, ROW = (resources.files("sim_npu.configs") / "cases/mla.csv").read_text().split("\n")[:2]


def table(name, *rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join([HEADER, *rows]))
    return name


def test_the_shipped_tables_are_the_default(cli):
    done = cli("cases", "--status_only", "--op=multilatentattention", "--json")
    assert (done.status, done.err) == (0, "")
    (skipped,) = [row for row in done.json["rows"] if row["verdict"] != "pass"]
    flags = f"--rows={skipped['row']}", "--chip=Ascend310P3"
    assert "1 pass" in cli("cases", skipped["file"], *flags).out


def test_every_row_gets_a_verdict(cli):
    wrong = ROW.replace("NO_ERROR", "S:ERROR_RT_FAIL")
    lacking = ROW.replace("MultiLatentAttention", "Unheard")
    table("t.csv", ROW + HEADER, wrong, lacking, ROW.replace("910B", "950"), ROW)
    done = cli("cases", "t.csv", "--json")
    verdicts = [row["verdict"] for row in done.json["rows"]]
    assert (done.status, verdicts) == (1, ["malformed", "fail", "unsupported", "skip", "pass"])
    second = {"file": "t.csv", "row": 2, "expected": "S:ERROR_RT_FAIL", "actual": "S:NO_ERROR"}
    assert second.items() <= done.json["rows"][1].items()
    assert "expected S:ERROR_RT_FAIL, got S:NO_ERROR" in cli("cases", "t.csv").out
    assert [cli("cases", "t.csv", f"--rows={rows}").status for rows in (1, 2, "4-5")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("verdict", "row", "flags"),
    [
        ("undefined", ROW.replace("0,6;", "99,99;"), ()),
        ("undefined", ROW.replace("0,6;", "99,99;"), ("--sanitize=raise",)),
        ("unchecked", ROW.replace("7,128", "700,128"), ("--max_mib=8",)),
        ("unsupported", ROW.replace("MultiLatentAttention", "Unheard"), ()),
    ],
    ids=["reported", "raised", "too large", "unsupported"],
)
def test_a_row_that_was_not_checked_fails_the_run_unless_accepted(cli, verdict, row, flags):
    done = cli("cases", table("t.csv", ROW, row), *flags)
    assert done.status == 1
    assert done.out.endswith(f"1 pass, 1 {verdict}. Values were compared in 1.\n")
    assert cli("cases", "t.csv", f"--accept={verdict}", *flags).status == 0
    done = cli("cases", table("t.csv", ROW, f"{row}|{verdict}"), "--output=out.csv", *flags)
    assert done.status == 0 and f"1 {verdict} (1 accepted)" in done.out
    assert cli("cases", "out.csv", *flags).status == 0


def test_after_a_warning_a_row_passes_only_if_its_values_agree(cli):
    rows = cli("cases", "--name=lax_output_shape_free,lax_descale_shape_free", "--json").json[
        "rows"
    ]
    assert all(row["findings"] and row["accepted"] for row in rows)
    verdicts = [(row["verdict"], len(row["comparisons"])) for row in rows]
    assert verdicts == [("pass", 1), ("unchecked", 0)]


def test_folders(cli):
    table("in/b.csv", ROW), table("in/a/z.csv", ROW), table("in/b_csvopstest_result.csv", "x")
    Path("in/baseline.csv").write_text("CaseNum|Time\n1|2\n")
    done = cli("cases", "in", "--status_only", "--json")
    assert (done.status, [row["file"] for row in done.json["rows"]]) == (
        0,
        ["in/a/z.csv", "in/b.csv"],
    )
    assert "not a case table" in done.json["skipped_files"][0]["reason"]
    Path("in/broken.csv").write_text("CaseNum|ExpectedError\n")
    done = cli("cases", "in", "--status_only")
    assert done.status == 1
    assert "lacks CaseName" in done.out
    assert "2 pass" in done.out


@pytest.mark.parametrize(
    ("flag", "rows"),
    [
        ("--name=OK_*", [1, 2]),
        ("--level=l1", [2]),
        ("--model=b,c", [2]),
        ("--type=function", [1]),
    ],
)
def test_filters(cli, flag, rows):
    table("t.csv", ROW, ROW.replace("||||||", "|||Generalization|L1|a,b|"))
    done = cli("cases", "t.csv", "--status_only", "--json", flag)
    assert [row["row"] for row in done.json["rows"]] == rows


def test_dumps_can_be_ignored(cli):
    table("t.csv", ROW.replace("||||||", "|q.bin|||||"))
    assert "1 unsupported" in cli("cases", "t.csv", "--status_only").out
    assert "1 pass" in cli("cases", "t.csv", "--status_only", "--ignore_tensor_files").out


def test_names_stay_text_and_the_result_table_runs_again(cli):
    table("t.csv", ROW.replace("|ok_", "|=cmd()\x1b[2J"))
    done = cli("cases", "t.csv", "--output=out.csv", "--verbose")
    assert "=cmd()\\x1b[2J" in done.out
    (row,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (row["ActualError"], row["CasePassed"]) == ("NO_ERROR", "Yes")
    assert row["CaseName"].startswith("'=cmd()")
    assert "1 pass. Values were compared in 1." in cli("cases", "out.csv").out


def test_progress_goes_to_a_terminal_on_stderr(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    done = cli("cases", table("t.csv", ROW), "--status_only", "--json")
    assert "Cases" in done.err
    assert done.json["ok"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["absent.csv"], "absent.csv"),
        (["empty.csv"], "Found no cases"),
        (["t.csv", "--name=nothing"], "match none"),
        (["t.csv", "--rows=5-2"], "--rows"),
        (["t.csv", "--accept=fail"], "--accept takes"),
        (["t.csv", "--output=t.csv"], "would replace"),
    ],
)
def test_bad_usage(cli, argv, message):
    table("t.csv", ROW), table("empty.csv")
    done = cli("cases", *argv)
    assert done.status == 2
    assert message in done.err
