"""What needs a JAX of its own: several devices, and several processes on 127.0.0.1."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

RUN = ("-m", "sim_npu", "run", "--json", "--mode=spec", "--lengths=129,5", "--repeats=1")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    started = []

    def start(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, *words], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status):
    out, err = process.communicate(timeout=180)
    assert process.returncode == status, err
    return out


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def one_of_two(address, index, mesh="context=2"):
    hosts = f"--coordinator={address}", "--num_processes=2", f"--process_id={index}"
    return *RUN, f"--mesh={mesh}", *hosts


def test_splits_on_four_devices_equal_one_device(start):
    assert finish(start(Path(__file__).with_name("on_four_devices.py")), 0).split() == ["ok"] * 5


def test_two_processes_each_get_the_whole_result(start):
    address = free_address()
    for process in [start(*one_of_two(address, i, "heads=2,context=2")) for i in range(2)]:
        report = json.loads(finish(process, 0))
        assert [check["passed"] for check in report["checks"]] == [True]
        assert (report["processes"], len(report["shards"])) == (2, 4)


def test_a_lost_or_absent_peer_is_an_error(start):
    address = free_address()
    join = f"npu.parallel.join({address!r}, num_processes=2, process_id=1)"
    bereft = start(*one_of_two(address, 0), "--timeout=8")
    peer = start("-c", f"import os, sim_npu as npu; {join}; os._exit(7)")
    alone = start(*one_of_two(free_address(), 0), "--timeout=1")
    finish(peer, 7)
    for process, doing in ((bereft, "a launch"), (alone, "joining 2 processes")):
        error = json.loads(finish(process, 1))["error"]
        assert error["type"] == "PeerError"
        assert doing in error["message"]
