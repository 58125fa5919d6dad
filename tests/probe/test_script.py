"""The script's handling of processes and of its file, on a make-believe `torch_npu`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sim_npu.probe import assembly
from sim_npu.probe.answers import read_answers
from sim_npu.probe.script.asking import QUESTIONS

TORCH = """
from types import SimpleNamespace as Names
__version__, float16 = "2.1.0", None
class Tensor(int):
    npu = item = lambda self: self
    __add__ = lambda self, other: Tensor(int(self) + other)
full = lambda shape, value, dtype: Tensor(value)
npu = Names(set_device=id, synchronize=int, device_count=lambda: 1)
npu.get_device_name = lambda _: "Ascend910B3"
"""
OTHER_QUESTIONS = """
import os, subprocess, sys, time
import npu_probe as probe
probe.QUESTIONS.clear()
here = os.getcwd()

@probe.question("", risky=True)
def hangs():
    child = subprocess.Popen(["sleep", "60"])
    probe.save(probe.Path(here, "pids"), [os.getpid(), child.pid])
    time.sleep(60)

@probe.question("")
def crashes():
    os.kill(os.getpid(), 9)

@probe.question("")
def raises():
    raise RuntimeError(f"no kernel in {here}/lib.so for {os.environ['USER']}")

@probe.question("")
def answers():
    return os.getpid(), float("nan"), os.environ.get("HCCL_BUFFSIZE", "unset")

sys.exit(probe.main())
"""


def in_the_foreground():
    """A shell's background job ignores Ctrl-C, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a Python that has only the standard library and the files written here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("USER", "wei.zhang")
    monkeypatch.setenv("HCCL_BUFFSIZE", "1")
    Path("npu_probe.py").write_text(assembly.script())
    Path("others.py").write_text(OTHER_QUESTIONS)
    Path("torch.py").write_text(TORCH)
    Path("torch_npu.py").write_text('__version__ = "2.1.0.post10"')
    pipes = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "preexec_fn": in_the_foreground,
    }
    return lambda *argv: subprocess.Popen([sys.executable, "-S", *argv], **pipes)


def finish(child):
    return child.communicate(timeout=50)[0], child.returncode


def saved():
    return read_answers("answers.json").by_name


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def none_is_left():
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    return not any(map(is_alive, json.loads(Path("pids").read_text())))


def test_a_crash_and_a_hang_are_answers_and_the_risky_question_comes_last(start):
    out, status = finish(start("others.py", "--seconds=2"))
    assert status == 0 and "may hang or fault" in out
    assert list(saved()) == ["crashes", "raises", "answers", "hangs"]
    assert [each["kind"] for each in saved().values()] == ["crash", "error", "value", "hang"]
    assert saved()["answers"]["value"][1:] == ["nan", "unset"]
    assert saved()["raises"]["text"] == "RuntimeError: no kernel in ... for ..."
    eventually(none_is_left)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_loses_nothing_and_another_run_goes_on(start, number):
    child = start("others.py")
    eventually(Path("pids").exists)
    child.send_signal(number)
    out, status = finish(child)
    assert status == 130 and "Traceback" not in out
    eventually(none_is_left)
    assert list(before := saved()) == ["crashes", "raises", "answers"]
    assert finish(start("others.py", "--safe"))[1] == 0
    assert saved() == before | {"hangs": {"kind": "not asked", "text": "--safe left it out"}}
    assert finish(start("others.py", "answers"))[1] == 0
    assert saved()["answers"]["value"][0] not in (before["answers"]["value"][0], os.getpid())


def test_a_release_that_lacks_every_call_is_asked_nothing(start):
    assert finish(start("npu_probe.py"))[1] == 0
    record = read_answers("answers.json")
    assert (record.chip, record.versions["torch_npu"]) == ("Ascend910B3", "2.1.0.post10")
    assert {x: y["kind"] for x, y in saved().items()} == dict.fromkeys(QUESTIONS, "not asked")
    assert saved()["triton_not"]["text"] == "it needs Triton"
    assert saved()["both_send"]["text"] == "it needs two devices"


def test_mistakes_get_a_message_and_overwrite_nothing(start):
    Path("answers.json").write_text("mine")
    for argv, words in {(): "another --answers", ("windw",): "--list shows"}.items():
        out, status = finish(start("npu_probe.py", *argv))
        assert status == 2 and words in out and "Traceback" not in out
    Path("torch_npu.py").unlink()
    out, status = finish(start("npu_probe.py"))
    assert status == 2 and "No module named 'torch_npu'" in out
    assert Path("answers.json").read_text() == "mine"
