"""The pool of caches, behind Mooncake's own master."""

import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
from mooncake.store import MooncakeDistributedStore

import sim_npu as npu
from tests.transfer.nodes import BLOCK_BYTES, addresses, aligned, is_poison, reported, twins, warned

MASTER = "127.0.0.1:50051"


@pytest.fixture(scope="module", autouse=True)
def master():
    command = [Path(sys.executable).with_name("mooncake_master"), "--rpc_port=50051"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while socket.socket().connect_ex(("127.0.0.1", 50051)):
            assert process.poll() is None
            time.sleep(0.05)
        yield
        process.kill()


@pytest.fixture
def store(far):
    """It shares the engine of `far`, as the plug-in's does."""
    store, size = MooncakeDistributedStore(), 16 << 20
    options = far.name, "P2PHANDSHAKE", size, size, "ascend", "", MASTER, far.engine.get_engine()
    assert store.setup(*options) == 0
    yield store
    store.close()


@pytest.fixture
def key():
    return uuid.uuid4().hex


def blocks(node, *numbers):
    return [addresses(node.base, numbers)], [[BLOCK_BYTES] * len(numbers)]


@pytest.fixture
def fresh(far):
    """Uninitialised blocks that the store may use."""
    cache = aligned().view(torch.int32).view_as(far.cache)
    far.engine.register_memory(cache.data_ptr(), cache.nbytes)
    return type("Fresh", (), {"cache": cache, "base": cache.data_ptr()})


def test_a_get_marks_what_it_has_brought_and_no_more(store, far, fresh, key, device):
    assert store.batch_put_from_multi_buffers([key], *blocks(far, 3, 5)) == [0]
    assert store.batch_get_into_multi_buffers([key], *blocks(fresh, 1, 0)) == [2 * BLOCK_BYTES]
    assert store.batch_get_into_multi_buffers(["absent"], *blocks(fresh, 0))[0] < 0
    assert store.get_into(key, fresh.cache[4].data_ptr(), 3 * BLOCK_BYTES) == 2 * BLOCK_BYTES
    assert torch.equal(fresh.cache[[1, 0, 4, 5]].cpu(), far.cache[[3, 5, 3, 5]].cpu())
    assert not device.findings
    assert [at for at in range(7) if is_poison(fresh.cache[at])] == [2, 3, 6]


@twins
def test_the_host_must_wait_before_a_put(store, far, key, fixed):
    far.cache[3].add_(1)
    if fixed:
        torch.npu.synchronize()
    with reported("stream.race", "batch_put_from_multi_buffers", unless=fixed):
        assert store.batch_put_from_multi_buffers([key], *blocks(far, 3)) == [0]


@twins
def test_the_host_must_wait_before_a_get(store, far, key, fixed):
    assert store.put_from(key, far.base, BLOCK_BYTES) == 0
    far.cache[3].clone()
    if fixed:
        torch.npu.synchronize()
    with reported("stream.race", "batch_get_into", unless=fixed):
        assert store.batch_get_into([key], [far.cache[3].data_ptr()], [BLOCK_BYTES]) == [
            BLOCK_BYTES
        ]


@twins
def test_a_store_with_an_engine_of_its_own_has_its_own_regions(far, key, fixed):
    store = MooncakeDistributedStore()
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", 16 << 20, 0, "ascend", "", MASTER) == 0
    if fixed:
        assert store.register_buffer(far.base, far.cache.nbytes) == 0
    with reported("transfer.unregistered", unless=fixed):
        assert store.batch_put_from_multi_buffers([key], *blocks(far, 3)) == [0]
    store.close()


def test_the_chosen_get_fails_and_poisons_its_destination(store, far, key, device, monkeypatch):
    monkeypatch.setenv("SIM_NPU_FAIL_TRANSFER", "2")
    assert store.batch_put_from_multi_buffers([key], *blocks(far, 3)) == [0]
    assert store.batch_get_into_multi_buffers([key], *blocks(far, 4))[0] < 0
    assert "number 2" in warned(device) and is_poison(far.cache[4]) and not is_poison(far.cache[3])


def test_a_call_that_is_not_checked_is_refused_on_device_memory(store, far, key):
    with pytest.raises(npu.UnsupportedError, match="put_tensor"):
        store.put_tensor(key, far.cache)
    assert store.put_tensor(key, torch.ones(4)) == 0


def test_clients_can_still_read_the_version_from_a_docstring():
    assert "enable_ssd_offload" in MooncakeDistributedStore.setup.__doc__
