import json
from pathlib import Path

RUN = ("run", "--heads=16", "--lengths=130,5", "--dtype=float16", "--repeats=2", "--nocheck")


def test_run_prints_the_summary_as_text_or_json(cli):
    assert "lower bound, not a prediction" in cli(*RUN, "--trace=t.json").out
    summary = cli(*RUN, "--trace=t.json", "--json").json["trace"]
    assert [each["count"] for each in summary["operators"].values()] == [3]
    assert {"file": "t.json"} | json.loads(Path("t.json").read_text())["otherData"] == summary


def test_cases_are_traced(cli):
    outcome = cli("cases", "--rows=1", "--op=MultiLatentAttention", "--trace=t.json", "--json")
    assert outcome.json["rows"]
    assert outcome.json["trace"]["operators"]


def test_a_trace_replaces_no_other_file_of_the_command(cli):
    Path("mine.csv").write_text("--batch=1\n")
    for argv in (
        ("cases", "."),
        ("run", "--model_config=mine.csv"),
        ("run", "--flagfile=mine.csv"),
    ):
        outcome = cli(*argv, "--trace=./mine.csv")
        assert (outcome.status, "would replace" in outcome.err) == (2, True)
    assert Path("mine.csv").read_text() == "--batch=1\n"
