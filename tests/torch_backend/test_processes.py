"""Child processes under `sim-npu exec`. Importing torch is slow, so tests share one run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sim_npu._config import DeviceConfig
from sim_npu.torch_backend.processes.children import Run
from sim_npu.verdict.journal import Journal

pytest.importorskip("torch")

FAMILY = """
import importlib.util, multiprocessing, os, signal, subprocess, sys, time

def report(rule, severity="warning"):
    import sim_npu

    sanitizer = sim_npu.torch_backend.install().sanitizer
    try:
        sanitizer.report([sim_npu.Finding(rule, severity, "A mistake.")])
    except sim_npu.SanitizerError:
        pass
    return sanitizer

def work(name):
    assert importlib.util.find_spec("torch_npu")
    import torch_npu, torch

    torch.set_num_threads(2)
    x = torch.ones(1024, 64).npu() * 2  # Large enough for OpenMP's threads.
    assert torch_npu.npu_rms_norm(x, x[0].clone())[0].cpu().mean().round() == 2
    chip = torch.npu.get_device_properties(0)
    print("ran", name, chip.name, chip.total_memory, flush=True)

def forked():
    signal.alarm(90)  # A hang fails the test.
    work("forked")
    report("withdrawn").clear()
    report("forked")
    os._exit(0)

def spawned():
    assert "torch" not in sys.modules
    work("spawned")
    start("fork", grandchild).join()
    report("killed", "error")
    os.kill(os.getpid(), signal.SIGKILL)

def grandchild():
    report("grandchild")

def late():
    time.sleep(0.5)
    report("late")

def start(method, target):
    process = multiprocessing.get_context(method).Process(target=target, name=target.__name__)
    process.start()
    return process

if __name__ == "__main__":
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import torch

    torch.set_num_threads(2)
    torch.ones(1024, 64) * 2
    start("fork", forked).join()
    work("main")
    report("main")
    start("forkserver", spawned).join()
    if pid := os.fork():
        os.waitpid(pid, 0)
        start("fork", late)
"""


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    (folder / "family.py").write_text(FAMILY)
    flags = "--json", "--chip=Ascend910B4", "--memory=3GiB", "--trace=trace.json"
    command = [sys.executable, "-m", "sim_npu", "exec", *flags, "-m", "family"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "JAX is multithreaded" not in done.stderr, done.stderr
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return SimpleNamespace(done=done, report=json.loads(done.stdout), events=events)


def test_every_child_launches_on_the_same_chip(family):
    ran = [line for line in family.done.stderr.splitlines() if line.startswith("ran ")]
    assert ran == [f"ran {name} Ascend910B4 {3 << 30}" for name in ("forked", "main", "spawned")]


def test_findings_are_labelled_however_a_child_ends(family):
    found = {f["rule"]: f.get("process", {}).get("name") for f in family.report["findings"]}
    own_names = {name: name for name in ("forked", "grandchild", "late")}
    assert found == {"main": None, "killed": "spawned", **own_names}


def test_a_finding_raised_in_a_child_fails_the_run(family):
    assert (family.done.returncode, family.report["ok"]) == (1, False)
    assert family.report["processes"] == 3


def test_the_trace_has_each_process_on_one_clock(family):
    names = {e["pid"]: e["args"]["name"] for e in family.events if e["name"] == "process_name"}
    launches = [event for event in family.events if event["name"] == "AclRmsNorm"]
    assert [names[event["pid"]].partition(" (")[0] for event in launches] == [
        f"simulated Ascend910B4{place}" for place in (" in forked", "", " in spawned")
    ]
    assert family.report["trace"]["operators"]["AclRmsNorm"]["count"] == 3


def python(source, *flags):
    command = [sys.executable, *flags, "-c", source]
    done = subprocess.run(command, env=dict(os.environ), capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_child_without_torch_pays_nothing_and_keeps_its_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("RUNS = 1; print('customised')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = """
import importlib.util, sitecustomize, sys
print(sitecustomize.RUNS, bool(importlib.util.find_spec("torch_npu")))
print({"jax", "numpy", "sim_npu", "torch"} & set(sys.modules))
"""
    with Run(DeviceConfig("Ascend910B2")), Run(DeviceConfig("Ascend910B4")):
        assert python(source) == "customised\n1 True\nset()\n"
    assert python(source) == "customised\n1 False\nset()\n"


def test_an_interpreter_without_sim_npu_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("")
    monkeypatch.chdir(tmp_path)
    source = "import sitecustomize, torch, importlib.util as u; print(u.find_spec('torch_npu'))"
    with Run(DeviceConfig("Ascend910B2")):
        assert python(source, "-S") == "None\n"


@pytest.mark.parametrize(
    "start",
    [
        "import torch",
        "import torch_npu.npu.graphs",
        "import sim_npu; sim_npu.Device; import acl.rt",
        "os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'; import torch",
    ],
)
def test_a_child_gets_the_stand_in_whatever_it_imports_first(start):
    source = f"""
import importlib.metadata, os, sys
version = importlib.metadata.version("torch_npu")
{start}
npu, torch_npu = sys.modules["torch"].npu, sys.modules["torch_npu"]
print(npu.get_device_name(), version == torch_npu.__version__, torch_npu.npu_swiglu)
"""
    with Run(DeviceConfig("Ascend910B4")) as run:
        assert python(source) == "Ascend910B4 True npu.npu_swiglu\n"
        assert not run.ledger.entries()


def test_a_child_that_is_handed_the_path_alone_joins_the_run(monkeypatch):
    with Run(DeviceConfig("Ascend910B4")), monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        assert python("import torch; print(torch.npu.get_device_name())") == "Ascend910B4\n"


def test_an_install_that_fails_in_the_entry_point_fails_the_run_and_keeps_its_error():
    source = """
import sim_npu
sim_npu.torch_backend._TESTED = 99, 0
try:
    sim_npu.torch_backend.install()
except sim_npu.UnsupportedError as error:
    print("too old" in str(error))
"""
    with Run(DeviceConfig("Ascend910B2")) as run:
        assert python(source) == "True\n"
        assert "run.no-stand-in" in [x.finding.rule for x in run.ledger.entries() if x.raised]


def test_a_line_cut_short_loses_no_other(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.path.write_text('\n["killed", 1, ["half"]')
    assert not list(journal.read())
    journal.write("whole")
    assert [record for _, record in journal.read()] == [["whole"]]
    assert not list(journal.read())


@pytest.mark.parametrize(
    ("chip", "names"),
    [
        ("Ascend910B4", {"Chip Type": "Ascend", "Chip Name": "910B4"}),
        ("Ascend910_9391", {"Chip Name": "Ascend910", "NPU Name": "9391"}),
    ],
)
def test_npu_smi_names_the_chip_and_refuses_what_cpu_binding_needs(chip, names):
    def ask(query):
        done = subprocess.run(["npu-smi", *query.split()], capture_output=True, text=True)
        pairs = (map(str.strip, line.split(":")) for line in done.stdout.splitlines())
        return done.returncode or dict(map(tuple, pairs))

    with Run(DeviceConfig(chip)):
        assert ask("info -l") == {"Total Count": "1", "NPU ID": "0", "Chip Count": "1"}
        board = {"NPU ID": "0", "Chip ID": "0", **names}
        assert ask("info -t board -i 0") == ask("info -t board -i 0 -c 0") == board
        assert ask("info -m") == ask("info -t topo") == ask("info -t board -i 1") == 1


WAITS = """
import multiprocessing, time
multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("program", [["waits.py"], ["sh", "-c", "sleep 1; echo; exec sleep 600"]])
def test_sigterm_ends_the_program_and_leaves_a_summary(program, tmp_path):
    Path(tmp_path, "waits.py").write_text(WAITS)
    command = [sys.executable, "-m", "sim_npu", "exec", *program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as running:
        running.stdout.readline()
        running.terminate()
        summary = "sim-npu: nothing was checked: 0 launches by 0 processes\n"
        assert running.communicate(timeout=60) == ("", summary)
    assert running.returncode == 128 + signal.SIGTERM
