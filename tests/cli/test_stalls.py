"""A run whose Mooncake peer is killed ends, and no peer outlives a run."""

import json
import sys

import pytest

from sim_npu.torch_backend.transfer import checks
from tests.cli.test_loopback import ends_soon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Mooncake runs only on Linux")

PROGRAM = """
import subprocess, sys, time
PEER = '''
import sys, time
from sim_npu.torch_backend.transfer import presence
presence.announce()
print(flush=True)
sys.stdin.readline() or time.sleep(600)
'''
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
first, second = (subprocess.Popen([sys.executable, "-c", PEER], **pipes) for _ in range(2))
first.stdout.readline(), second.stdout.readline()
print(second.pid, file=open("survivor", "w"), flush=True)
first.kill() if sys.argv[1] == "killed" else first.communicate(b"exit\\n")
time.sleep(float(sys.argv[2]))
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("end", "allow", "stopped"),
    [("killed", [], True), ("exits", [], False), ("killed", ["--allow=transfer.dead-peer"], False)],
)
def test_a_run_that_idles_after_a_peer_was_killed_is_stopped(cli, monkeypatch, end, allow, stopped):
    monkeypatch.setattr(checks, "STALL_SECONDS", 0.1)
    seconds = "600" if stopped else "2"
    outcome = cli("exec", "--json", *allow, sys.executable, "-c", PROGRAM, end, seconds)
    rules = [each["rule"] for each in json.loads(outcome.out)["findings"]]
    assert (outcome.status, rules) == ((143, ["transfer.dead-peer"]) if stopped else (3, []))
    with open("survivor") as file:
        assert ends_soon(int(file.read()))
