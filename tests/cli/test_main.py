import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sim_npu import __version__
from sim_npu.cli import COMMANDS
from sim_npu.cli.commands.run import command as run
from sim_npu.cli.options import parse_options
from sim_npu.cli.output import Result


def test_help_imports_neither_jax_nor_torch():
    code = """
import sys
from sim_npu.cli import COMMANDS, main
for argv in [["--help"], ["--version"], *([command, "--help"] for command in COMMANDS)]:
    assert main(argv) == 0
assert not {"jax", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_closed_pipe_ends_the_process_in_silence():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "sim_npu", "run", "--help"]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help_and_version(cli):
    assert cli("--version", "--json").json == {"version": __version__}
    for command, summary in COMMANDS.items():
        assert summary in cli().out
        assert "Example" in cli(command, "-h").out


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (MemoryError(), 2), (KeyError("x"), 1)]
)
def test_no_failure_prints_a_traceback_unasked(cli, monkeypatch, error, status):
    def fail(_):
        raise error

    monkeypatch.setattr(run, "main", fail)
    outcome = cli("run", "--json")
    assert (outcome.status, outcome.json["ok"]) == (status, False)
    assert "Traceback" not in outcome.err
    assert "Traceback" in cli("run", "--debug").err


def test_json_is_strict(cli, monkeypatch):
    value = {"x": [np.float32("nan"), -np.inf, np.arange(2)]}
    monkeypatch.setattr(run, "main", lambda _: Result.text("", value))
    assert cli("run", "--json").json == {"x": ["nan", "-inf", [0, 1]]}


def test_users_text_is_neither_markup_nor_escapes(cli):
    assert "[bold]:smile:\\x1b[2J" in cli("run", "--flagfile=[bold]:smile:\x1b[2J").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# A comment.\r\n--batch 8", "a.flags, line 2: Expected --flag=value"),
        ("batch=8", "line 1: expected --flag=value"),
        ("--batch=8 # eight", "line 1: flag --batch"),
        ("--flagfile=a.flags", "includes itself"),
    ],
)
def test_a_bad_flag_file_names_the_line(cli, text, message):
    Path("a.flags").write_bytes(text.encode("utf-16"))
    outcome = cli("run", "--flagfile", "a.flags")
    assert outcome.status == 2
    assert message in outcome.err


def test_options_take_numbers_words_and_lists():
    got = parse_options("param", "a=1, b=.5,c=nz d=1,2,e=[3],f=True")
    assert got == {"a": 1, "b": 0.5, "c": "nz", "d": [1, 2], "e": [3], "f": True}
