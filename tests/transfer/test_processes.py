"""A peer in another process, a peer that dies, and where Mooncake may be started."""

import ctypes
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sim_npu import _loopback
from sim_npu.torch_backend.transfer import libraries, loading
from tests.transfer.nodes import is_poison, reported, started, twins, warned

PEER = """
from mooncake import engine  # Before the stand-in.
import sys, sim_npu, torch
sim_npu.torch_backend.install(sim_npu.Device())
from tests.transfer.nodes import Node, is_poison, started
torch.npu.set_device(0)
with Node.registered(started()) as node:
    print(node.name, node.base, flush=True)
    for line in sys.stdin:
        print(repr(eval(line)).splitlines()[0], flush=True)
"""


@pytest.fixture
def peer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", PEER], cwd=root, env={}, **pipes) as process:
        name, base = process.stdout.readline().split()

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield SimpleNamespace(name=name, base=int(base), ask=ask, process=process)
        process.kill()


def test_the_far_end_is_checked_and_marked_in_its_own_process(far, peer):
    assert far.move("write", peer, [2], [1]) == 0
    assert peer.ask("[is_poison(x) for x in node.cache[:2]]") == "[True, False]"
    assert peer.ask("node.cache[1].add_(1).shape")
    with reported("stream.race", "A peer's batch_transfer_sync_read at .*nodes.py.* aten::add_"):
        far.move("read", peer, [0], [1])
    peer.ask("torch.npu.synchronize()")
    assert far.move("read", peer, [0], [1]) == 0
    assert torch.equal(far.cache[0], far.cache[2] + 1)


def test_a_transfer_from_a_killed_peer_fails_soon(far, peer, device):
    assert far.move("write", peer, [2], [1]) == 0
    peer.process.kill(), peer.process.wait()
    start = time.monotonic()
    assert far.move("read", peer, [0], [1]) == -1
    assert time.monotonic() - start < 60
    assert "has gone" in warned(device) and is_poison(far.cache[0])


@twins
def test_mooncake_is_not_started_where_other_machines_could_reach_it(monkeypatch, device, fixed):
    if not fixed:
        monkeypatch.setattr(_loopback, "other_interfaces", lambda: ["eth0"])
    device.sanitizer.mode = "off"
    with reported("transfer.open-network", "eth0.*--loopback", unless=fixed):
        started()


def test_a_missing_library_is_named_with_its_package(monkeypatch):
    def without_verbs(name, load=ctypes.CDLL):
        return load(name.replace("libibverbs", "libabsent"))

    assert not libraries.advice()
    monkeypatch.setattr(ctypes, "CDLL", without_verbs)
    loader = loading._Loader("mooncake.engine", "/absent/engine.so")
    spec = SimpleNamespace(name=loader.name, origin=loader.path)
    with pytest.raises(ImportError, match=r"libibverbs.so.1, .*apt-get install libibverbs1`"):
        loader.create_module(spec)
