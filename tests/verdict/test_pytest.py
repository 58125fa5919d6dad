"""What fails a test under `pytest --sim-npu`. The cases share one run, since a run is slow."""

import re
import subprocess
import sys

import pytest

pytest.importorskip("torch")

HELPERS = """
import contextlib, glob, os, shutil, sys, threading, time, unittest
import pytest, sim_npu, torch, torch_npu

def race():
    x = torch.ones(4).npu()
    with torch.npu.stream(torch.npu.Stream()):
        x.add_(1)
    x.cpu()

def swallow(work):
    with contextlib.suppress(Exception):
        work()
"""

CASES = """
def test_fails_plainly():
    race()

def test_fails_swallowed():
    swallow(race)

def test_fails_in_a_thread():
    (thread := threading.Thread(target=race)).start()
    thread.join()

def test_fails_after_replacing_the_device():
    swallow(race)
    sim_npu.torch_backend.install(sim_npu.Device())

def test_fails_although_it_looks(npu_device):
    swallow(race)
    assert npu_device.findings

def test_fails_although_it_skips():
    swallow(race)
    pytest.skip()

def test_fails_once_expected_and_once_not():
    swallow(race)
    with pytest.raises(sim_npu.SanitizerError):
        race()

def test_fails_expecting_something_else():
    with pytest.raises(ZeroDivisionError):
        try:
            race()
        except RuntimeError:
            1 / 0

def test_fails_calling_what_is_missing():
    swallow(lambda: torch_npu.npu_called(1))

def test_fails_calling_a_missing_operator():
    try:
        torch.ops.npu.npu_operator(1)
    except AttributeError:
        pass

def test_fails_fetching_what_is_missing():
    swallow(lambda name="npu_fetched": getattr(torch_npu, name))

def test_fails_refilling_a_source():
    host = torch.ones(4).pin_memory()
    host.to("npu", non_blocking=True)
    host.zero_()

def test_passes_leaving_work_on_a_stream():
    x = torch.ones(4).npu()
    (side := torch.npu.Stream()).wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.add_(1)

def test_passes_after_that():
    torch.ones(4).npu()
    torch.npu.synchronize()

def test_passes_expecting():
    with pytest.raises(sim_npu.SanitizerError, match="stream.race"):
        race()
    with pytest.raises(sim_npu.UnsupportedError):
        torch_npu.npu_expected()

class TestCase(unittest.TestCase):
    def test_passes_expecting_in_unittest(self):
        self.assertRaises(sim_npu.SanitizerError, race)

def test_passes_clearing(npu_device):
    swallow(race)
    swallow(lambda: torch_npu.npu_cleared())
    npu_device.sanitizer.clear()

def test_passes_judging_a_device_of_its_own():
    before, own = sim_npu.torch_backend.install(), sim_npu.torch_backend.install(sim_npu.Device())
    swallow(race)
    assert [finding.rule for finding in own.findings] == ["stream.race"]
    sim_npu.torch_backend.install(before)

def test_passes_catching_a_refusal():
    swallow(lambda: torch.npu.set_device(9))

def test_passes_allowed():
    swallow(lambda: torch_npu.npu_allowed())
    x = torch.ones(2, 2, dtype=torch.float64).npu()
    swallow(lambda: x @ x)

def test_passes_probing():
    assert not any(hasattr(x, "anywhere") for x in [*sys.modules.values()] if "npu" in repr(x))
    assert not hasattr(torch_npu, "npu_probed") and getattr(torch.npu, "asked", len)([]) == 0
    with contextlib.suppress(Exception):
        torch.ops._C_ascend.tried
    with contextlib.suppress(Exception):
        _ = torch.ops._C_ascend.tried
    with contextlib.suppress(ImportError):
        from torch_npu import imported
    with contextlib.suppress(ImportError):
        import torch_npu.profiler.module as _

def test_fails_cleaning_the_folder():
    shutil.rmtree(os.environ["SIM_NPU_RUN"])

def test_passes_in_the_repaired_folder():
    assert shutil.which("npu-smi") and torch.ones(1).npu().item()
"""

NO_FAILURE = """
@pytest.mark.xfail
def test_known():
    race()

def test_skips_what_is_unsupported():
    swallow(lambda: torch_npu.npu_missing())
    pytest.skip()
"""

SKIPS = """
class TestCase(unittest.TestCase):
    def test_skips(self):
        swallow(race)
        self.skipTest("No device.")
"""

SHARES = """
@pytest.fixture(scope="module")
def shared():
    swallow(race)

@pytest.mark.xfail
def test_first(shared):
    assert False
"""


def run(folder, source, *flags):
    (folder / "test_user.py").write_text(HELPERS + source)
    command = [sys.executable, "-m", "pytest", "--sim-npu", "-v", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    allow = (f"--sim-npu-allow={rule}@test_*.py" for rule in ("npu_allowed", "aten.mm"))
    return run(tmp_path_factory.mktemp("cases"), CASES, *allow)


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", CASES))
def test_each_case_ends_as_its_name_says(cases, name):
    outcome = "FAILED" if name.startswith("test_fails") else "PASSED"
    assert re.findall(rf"::{name} ([A-Z]+)", cases.stdout) == [outcome], cases.stdout


def test_the_summary_lists_absent_names_and_counts(cases):
    names = (
        "torch.ops._C_ascend.tried, torch_npu.imported, torch_npu.npu.asked, torch_npu.npu_probed"
    )
    assert f"absent here: {names}, torch_npu.profiler.module\n" in cases.stdout
    assert re.search(r"\nsim-npu: \d+ findings in .*; 13 fail the run; 2 allowed\n", cases.stdout)


def test_a_traceback_ends_in_the_test(cases):
    failure = cases.stdout.partition("_ test_fails_plainly _")[2].partition("_ test_fails")[0]
    assert "test_user.py:9: SanitizerError" in failure and "sim_npu/" not in failure


@pytest.mark.parametrize(
    ("source", "flags", "status"),
    [
        (NO_FAILURE, (), 0),
        (SKIPS, (), 1),
        (SHARES, (), 1),
        ("swallow(race)\ndef test_nothing(): pass", ("-n1",), 1),
        ("def test_exits():\n    swallow(race)\n    os._exit(0)", (), 1),
        ("def test_leaves():\n    threading.Timer(2, race).start()", (), 1),
    ],
    ids=["expected", "skip", "fixture", "on import", "exit", "after the last test"],
)
def test_the_runs_status(tmp_path, source, flags, status):
    done = run(tmp_path, source, *flags)
    assert done.returncode == status and "[error: stream.race]" in done.stdout, done.stdout
