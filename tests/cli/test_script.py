import json
import os
from pathlib import Path

import pytest

pytest.importorskip("torch")

FINDS = """
import sim_npu

sanitizer = sim_npu.torch_backend.install().sanitizer
sanitizer.report([sim_npu.Finding("some.rule", "warning", "Some mistake.")])
"""


@pytest.fixture
def execute(cli):
    def call(source, *flags, args=()):
        Path("script.py").write_text(source)
        return cli("exec", *flags, "script.py", *args)

    return call


def test_the_script_has_its_own_arguments_neighbours_and_status(execute):
    Path("neighbour_of_script.py").write_text("STATUS = 7")
    source = """
import sys, torch, torch_npu, neighbour_of_script
print(__name__, sys.argv[1:], torch.ones(1).npu().neg().device, torch.npu.get_device_name())
sys.exit(neighbour_of_script.STATUS)
"""
    args = ["--help", "--json", "--", "--chip=x"]
    outcome = execute(source, "--chip", "Ascend910B4", args=args)
    verdict = "sim-npu: no findings in 2 launches by 1 process\n"
    assert outcome == (7, f"__main__ {args} npu:0 Ascend910B4\n", verdict)


def test_npu_smi_lists_the_device_for_the_run_only(execute):
    path = os.environ["PATH"]
    source = """
import shutil, subprocess
print(shutil.which("npu-smi"), subprocess.check_output(["npu-smi", "info"], text=True))
assert subprocess.run(["npu-smi", "set"], capture_output=True).returncode == 1
"""
    outcome = execute(source)
    assert (outcome.status, os.environ["PATH"]) == (0, path)
    assert "910B2" in outcome.out
    assert not Path(outcome.out.split()[0]).parent.exists()


def test_a_traceback_starts_in_the_script_and_findings_follow(execute):
    outcome = execute(FINDS + "raise ValueError('mine')")
    first, second, *_, finding, last = outcome.err.splitlines()
    assert (outcome.status, first) == (1, "Traceback (most recent call last):")
    assert 'script.py", line 6' in second
    assert finding.endswith("script.py:5: Some mistake. [warning: some.rule]")
    assert last.startswith("sim-npu: 1 finding; nothing was checked")


def test_json_stays_alone_and_the_trace_survives_a_failure(execute):
    source = "import os, sim_npu as n; print('chatter'); os.chdir('..')\n"
    source += "n.torch_backend.install(n.Device())" + FINDS  # Which stays strict.
    trace = Path("trace.json").absolute()
    outcome = execute(source, "--json", "--sanitize=strict", "--trace=trace.json")
    assert (outcome.status, outcome.json["error"]["type"]) == (1, "SanitizerError")
    assert [finding["rule"] for finding in outcome.json["findings"]] == ["some.rule"]
    assert "chatter" in outcome.err
    assert "some.rule" in [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]


def test_replacing_the_stand_in_fails_the_run(execute):
    outcome = execute("import sys; sys.modules['torch_npu'] = 'a mock'")
    assert outcome.status == 1
    assert "torch_npu was replaced by 'a mock'" in outcome.err


def test_bad_usage_runs_nothing(cli, execute):
    assert cli("exec").status == 2
    assert cli("exec", "missing.py", "--json")[:2] == (2, "")
    assert execute("print('ran')", "--trace=script.py")[:2] == (2, "")
    assert execute("print('ran')", "--chip=none")[:2] == (2, "")
    assert execute("print('ran')", "--allow=stream.rase")[:2] == (2, "")
    assert execute("print('ran')", "--memory=8")[:2] == (2, "")
    assert cli("exec", "-m").status == 2
    assert cli("exec", "-m", "absent").err == "sim-npu: There is no module named 'absent'.\n"
    assert "no script or command named 'absent'" in cli("exec", "absent").err


def test_a_module_has_its_own_flags_and_the_plugins(cli):
    Path("plugged.py").touch()
    source = "import sys; print(__name__, sys.argv[1:], 'plugged' in sys.modules)"
    Path("module_to_run.py").write_text(source)
    outcome = cli("exec", "--plugin=plugged.py", "-m", "module_to_run", "--json")
    assert outcome.out == "__main__ ['--json'] True\n"


def test_a_command_passes_on_its_status(cli):
    assert cli("exec", "sh", "-c", "npu-smi info > listed && exit 7").status == 7
    assert cli("exec", "sh", "-c", "kill -KILL $$").status == 137


def test_an_interrupt_is_followed_by_the_findings(execute):
    outcome = execute(FINDS + "raise KeyboardInterrupt")
    assert outcome.status == 130
    assert outcome.err.splitlines()[-1].startswith("sim-npu: 1 finding")
