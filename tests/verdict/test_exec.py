"""What fails a run of `sim-npu exec`. Most programs here skip torch, whose import is slow."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sim_npu.cli import main

START = """
import contextlib, multiprocessing, os, resource, shutil, signal, subprocess, sys, threading
import numpy as np, sim_npu as npu

def mistake(device=None):
    device = device or npu.Device()
    tensor = device.tensor(np.ones(1))
    device.free(tensor)
    device.free(tensor)

def swallow(work=mistake, *args):
    with contextlib.suppress(Exception):
        work(*args)

def lacking():
    raise npu.UnsupportedError("torch_npu.npu_future is not modelled.")

def forked(work):
    child = multiprocessing.get_context("fork").Process(target=work, name="worker")
    child.start()
    child.join()
"""
MISTAKE_LINE = 9


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(source, *flags, as_json=True):
        Path("program.py").write_text(START + source)
        status = main(["exec", *["--json"] * as_json, *flags, sys.executable, "program.py"])
        out, err = capfd.readouterr()
        report = json.loads(out) if as_json else {}
        failing = [each["rule"] for each in report.get("findings", ()) if each["fails"]]
        return SimpleNamespace(**report | {"status": status, "err": err, "failing": failing})

    return call


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("swallow()", 1),
        ("npu.Device; threading.Timer(0.5, mistake).start()", 1),
        ("forked(mistake)", 1),
        ("swallow(); npu.Device().sanitizer.clear()", 1),
        ("forked(swallow); npu.Device().sanitizer.clear()", 1),
        ("swallow(mistake, device := npu.Device()); assert device.findings", 1),
        ("swallow(); os._exit(0)", 1),
        ("swallow(); os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("os.fork() and os._exit(0); import time; time.sleep(1); swallow()", 1),
    ],
)
def test_an_error_fails_the_run_whatever_the_program_does_next(run, source, status):
    outcome = run(source)
    assert (outcome.status, outcome.ok, outcome.failing) == (status, False, ["memory.double-free"])
    (finding,) = outcome.findings
    assert (Path(finding["file"]).name, finding["line"]) == ("program.py", MISTAKE_LINE)
    assert (outcome.launches, outcome.processes) == (1, 1)


def test_a_swallowed_refusal_fails_the_run_and_a_copy_of_it_does_not_count(run):
    source = """
import pickle
try:
    lacking()
except RuntimeError as error:
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
"""
    outcome = run(source, "--sanitize=off")
    assert (outcome.status, outcome.failing) == (1, ["torch_npu.npu_future"])


def test_cleared_errors_and_caught_launch_errors_pass(run):
    source = """
swallow(mistake, device := npu.Device())
swallow(lacking)
device.sanitizer.clear()
swallow(device.free, npu.Tensor())
mistake(npu.Device(sanitize="warn"))
"""
    outcome = run(source, as_json=False)
    assert outcome.status == 0
    assert outcome.err.endswith("double-free]\nsim-npu: 1 finding in 2 launches by 1 process\n")


@pytest.mark.parametrize(
    "source",
    [
        "forked(lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50)), swallow()))",
        "swallow(); shutil.rmtree(os.environ['SIM_NPU_RUN'])",
    ],
)
def test_lost_records_fail_the_run(run, source):
    outcome = run(source)
    assert (outcome.status, outcome.failing) == (1, ["run.lost-records"])


def test_the_last_line_says_when_nothing_was_checked(run):
    nothing = "sim-npu: nothing was checked: 0 launches by 0 processes"
    assert run("", as_json=False).err == f"{nothing}\n"
    unchecked = run("mistake(npu.Device(sanitize='off'))", as_json=False)
    assert unchecked.err.startswith(nothing.removesuffix("0 processes"))
    assert unchecked.err.endswith("by 1 process; the sanitizer was off for 1 other launch\n")


def test_an_allowed_finding_is_counted_and_one_elsewhere_still_fails(run):
    Path("other.py").write_text("def again(device, tensor):\n    device.free(tensor)\n")
    Path("pyproject.toml").write_text('[tool.sim-npu]\nallow = ["npu_future"]\n')
    source = "mistake(); swallow(lacking)\n"
    passed = run(source, "--allow=memory.double-free@program.py", as_json=False)
    assert passed.status == 0
    assert passed.err == "sim-npu: no findings in 1 launch by 1 process; 2 allowed\n"
    source += """
import other
(device := npu.Device()).free(tensor := device.tensor(np.ones(1)))
other.again(device, tensor)
"""
    failed = run(source, "--allow=memory.double-free@program.py")
    assert [Path(each["file"]).name for each in failed.findings] == ["other.py"]
    assert (failed.status, len(failed.allowed)) == (1, 2)


def test_tracebacks_leave_out_our_frames_unless_asked(run, monkeypatch):
    monkeypatch.setenv("SIM_NPU_DEBUG", "")
    source = """
forked(mistake)
(thread := threading.Thread(target=mistake)).start()
thread.join()
mistake()
"""
    shown = run(source).err
    assert shown.count(f'program.py", line {MISTAKE_LINE}, in mistake') == 3
    assert "sim_npu/" not in shown
    assert "sim_npu/device/sanitizer/" in run("mistake()", "--debug").err


def test_a_child_that_cannot_install_the_stand_in_fails_the_run(run):
    Path("torch.py").write_text("__version__ = '1.0'")
    outcome = run("swallow(__import__, 'torch')")
    assert outcome.status == 1 and "run.no-stand-in" in outcome.failing
