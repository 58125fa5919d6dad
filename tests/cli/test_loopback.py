"""`sim-npu exec --loopback`: a network of the program's own, which ends with the run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sim_npu import _compile_cache, _loopback

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such networks")

LOOKS_AROUND = """
import json, os, socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
names = [line.split(":")[0].strip() for line in open("/proc/net/dev") if ":" in line]
print(json.dumps([names, os.getuid(), os.readlink("/proc/self/ns/net")]))
"""
LEAVES_A_DAEMON = "setsid sleep 600 >/dev/null 2>&1 & echo $!"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def ends_soon(pid):
    deadline = time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_running(pid)


def assert_isolated(output, user):
    names, inside, network = json.loads(output)
    assert "lo" in names and not set(names) & set(_loopback.other_interfaces())
    assert inside == user and network != os.readlink("/proc/self/ns/net")


def test_the_program_has_loopback_and_nothing_else(cli):
    outcome = cli("exec", "--loopback", sys.executable, "-c", LOOKS_AROUND)
    assert outcome.status == 0
    assert_isolated(outcome.out, os.getuid())


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="the test above has done this")
def test_a_user_who_is_not_root_gets_one_too_and_stays_that_user():
    python = shutil.which("python3", path=os.defpath) or pytest.skip("no Python that all may run")
    source = Path(_loopback.__file__).read_text().partition("if __name__")[0]
    source += "_enter()" + LOOKS_AROUND
    nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
    assert_isolated(subprocess.check_output([python, "-c", source], **nobody), 65534)


def test_what_the_program_leaves_there_is_killed_and_nothing_else(cli):
    with _loopback.start([shutil.which("sleep"), "600"]) as neighbour:
        outcome = cli("exec", "--loopback", "sh", "-c", f"{LEAVES_A_DAEMON}; exit 3")
        assert outcome.status == 3 and ends_soon(int(outcome.out)) and neighbour.poll() is None
    assert neighbour.wait() == -signal.SIGKILL


def test_killing_the_run_kills_its_network():
    command = [sys.executable, "-m", "sim_npu", "exec", "--loopback", "sh", "-c"]
    with subprocess.Popen([*command, f"{LEAVES_A_DAEMON}; wait"], stdout=subprocess.PIPE) as run:
        daemon = int(run.stdout.readline())
        assert is_running(daemon)
        run.kill()
    assert ends_soon(daemon)


@pytest.mark.parametrize("others", [["eth0"], []])
def test_if_the_system_refuses_only_a_closed_network_will_do(cli, monkeypatch, others):
    refusing = f"""
def _enter():
    raise PermissionError(1, "Operation not permitted")
other_interfaces = lambda: {others}
if __name__"""
    script = Path("refused.py")
    script.write_text(Path(_loopback.__file__).read_text().replace("\nif __name__", refusing))
    monkeypatch.setattr(_loopback, "__file__", str(script))
    outcome = cli("exec", "--loopback", "echo", "ran")
    assert (outcome.status, outcome.out) == ((2, "") if others else (0, "ran\n"))
    assert ("not permitted. Allow user namespaces" in outcome.err) == bool(others)


def test_a_cache_that_was_safe_outside_is_trusted_where_root_looks_like_a_stranger(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    vouchers = _compile_cache.vouchers()
    monkeypatch.setattr(_compile_cache, "_exposures", lambda *_: iter(["another user owns '/'"]))
    assert _compile_cache.triton_folder() is None and not any(_compile_cache.vouchers().values())
    for name, value in vouchers.items():
        monkeypatch.setenv(name, value)
    assert _compile_cache.triton_folder() == tmp_path / "sim-npu"
