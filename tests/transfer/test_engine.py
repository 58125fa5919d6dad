"""Transfers between two engines, and each mistake beside its fixed twin."""

import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from mooncake import engine as mooncake

import sim_npu as npu
from sim_npu.torch_backend.transfer import peers
from tests.transfer.nodes import (
    ALIGNMENT,
    BLOCK_BYTES,
    BLOCKS,
    aligned,
    is_poison,
    reported,
    started,
    twins,
    warned,
)


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("seed", range(3))
def test_random_pulls_and_pushes_move_the_blocks_and_mark_only_those(near, far, device, seed):
    rng, want = np.random.default_rng(seed), {}
    source = far.cache.cpu()
    for _ in range(4):
        ours, theirs = (rng.permutation(BLOCKS)[:3].tolist() for _ in range(2))
        if rng.random() < 0.5:
            assert in_a_thread(near.move, "read", far, ours, theirs) == 0
        else:
            assert far.move("write", near, theirs, ours) == 0
        want |= dict(zip(ours, theirs, strict=True))
    assert not device.findings
    assert all(torch.equal(near.cache[at].cpu(), source[block]) for at, block in want.items())
    assert {at for at in range(BLOCKS) if not is_poison(near.cache[at])} == want.keys()


def test_every_blocking_form_is_a_transfer(near, far):
    pull, push = mooncake.TransferOpcode.Read, mooncake.TransferOpcode.Write
    at = [near.base + block * BLOCK_BYTES for block in range(6)]
    near.engine.transfer_sync_read(far.name, at[0], far.base, BLOCK_BYTES)
    near.engine.transfer_sync(far.name, at[1], far.base, BLOCK_BYTES, pull)
    near.engine.batch_transfer_sync(far.name, [at[2]], [far.base], [BLOCK_BYTES], opcode=pull)
    far.engine.transfer_sync(near.name, far.base, at[3], BLOCK_BYTES, push)
    far.engine.transfer_sync_write(
        target_hostname=near.name, buffer=far.base, peer_buffer_address=at[4], length=BLOCK_BYTES
    )
    assert [is_poison(block) for block in near.cache[:6]] == [False] * 5 + [True]
    assert torch.equal(near.cache[:5].cpu(), far.cache[:1].expand(5, -1).cpu())


def test_a_batch_may_have_more_runs_than_tcp_queues_by_default(near, far):
    offsets = range(0, near.cache.nbytes, 2)
    ours, theirs = ([node.base + offset for offset in offsets] for node in (near, far))
    assert near.engine.batch_transfer_sync_read(far.name, ours, theirs, [2] * len(ours)) == 0
    assert len(ours) > 8000 and torch.equal(near.cache.cpu(), far.cache.cpu())


def test_a_source_may_have_unwritten_rows(near, far, device):
    assert far.move("read", near, [0], [0]) == 0 and not device.findings


def test_a_transfer_is_in_the_trace(near, far, device, tmp_path):
    with device.trace(path := tmp_path / "trace.json"):
        near.move("read", far, [0, 1], [2, 3])
    events = json.loads(path.read_text())["traceEvents"]
    event = next(x for x in events if x["name"] == "batch_transfer_sync_read")
    assert event["args"]["bytes"] == 2 * BLOCK_BYTES


@twins
def test_a_device_must_be_set_in_the_thread_that_initializes(fixed):
    def start():
        if fixed:
            torch.npu.set_device(0)
        with reported("transfer.no-device", "set_device", unless=fixed):
            started()

    in_a_thread(start)


@pytest.mark.parametrize(
    "offset, roce, fixed", [(512, "0", False), (0, "0", True), (512, "1", True)]
)
def test_device_memory_starts_on_a_boundary_unless_the_link_is_roce(
    near, monkeypatch, offset, roce, fixed
):
    monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", roce)
    engine, memory = near.engine, aligned()
    with reported("transfer.alignment", "512 bytes past", unless=fixed):
        assert engine.register_memory(memory.data_ptr() + offset, 1024) == 0


@twins
def test_host_memory_must_be_registered_but_need_not_be_aligned(near, far, fixed):
    engine, host = near.engine, torch.zeros(2, BLOCK_BYTES // 4, dtype=torch.int32)
    assert engine.register_memory(host.data_ptr() + 4, host.nbytes - 4 if fixed else 64) == 0
    with reported("transfer.unregistered", unless=fixed):
        assert engine.transfer_sync_read(far.name, host[1].data_ptr(), far.base, BLOCK_BYTES) == 0
        assert torch.equal(host[1], far.cache[0].cpu())


def test_host_memory_need_not_be_registered_over_tcp(far, device):
    engine, host = mooncake.TransferEngine(), torch.zeros(BLOCK_BYTES // 4, dtype=torch.int32)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.transfer_sync_read(far.name, host.data_ptr(), far.base, BLOCK_BYTES) == 0
    assert torch.equal(host, far.cache[0].cpu()) and not device.findings


def test_a_managed_buffer_counts_as_registered_until_it_is_freed(near, far):
    engine, managed = near.engine, near.engine.allocate_managed_buffer(8)
    assert engine.transfer_sync_read(far.name, managed, far.base + 4, 8) == 0
    assert np.frombuffer(engine.read_bytes_from_buffer(managed, 8), np.int32).tolist() == [1, 2]
    engine.free_managed_buffer(managed, 8)
    with reported("transfer.unregistered"):
        engine.transfer_sync_read(far.name, managed, far.base, 8)


def test_no_mode_lets_a_transfer_use_the_address_of_a_dead_tensor(near, far, device):
    address = aligned().data_ptr()
    with reported("transfer.unregistered", "no live tensor"):
        near.engine.transfer_sync_write(far.name, address, far.base, 64)
    device.sanitizer.mode = "off"
    assert near.engine.transfer_sync_write(far.name, address, far.base, 64) == -1


@twins
def test_a_process_has_256_regions(near, far, fixed):
    first, second, memory = near.engine, far.engine, aligned(255 * ALIGNMENT)
    starts = [memory.data_ptr() + n * ALIGNMENT for n in range(255)]
    assert first.batch_register_memory(starts[1:], [64] * 254) == 0  # Beside the two caches.
    if fixed:
        assert first.batch_unregister_memory(starts[1:2]) == 0
    with reported("transfer.regions", "257 regions", unless=fixed):
        assert second.register_memory(starts[0], 64) == 0


def test_what_mooncake_refuses_is_still_refused(near):
    assert near.engine.register_memory(near.base, 64) == -7
    assert near.engine.unregister_memory(near.base + 64) == -3
    assert near.engine.disconnect_all_peers() == 0


@twins
@pytest.mark.parametrize("verb", ["read", "write"])
def test_the_local_range_must_be_registered(near, far, verb, fixed):
    near.cache.zero_(), torch.npu.synchronize()
    near.engine.unregister_memory(near.base)
    near.engine.register_memory(near.base, (3 if fixed else 2) * BLOCK_BYTES - (not fixed))
    with reported("transfer.unregistered", "1024 bytes", unless=fixed):
        assert near.move(verb, far, [0, 1], [0, 1]) == 0


@twins
def test_a_region_must_end_within_its_allocation(near, fixed):
    engine, memory = near.engine, aligned()
    room = memory.untyped_storage().nbytes() - memory.storage_offset()
    with reported("transfer.outruns-allocation", "1 bytes past", unless=fixed):
        assert engine.register_memory(memory.data_ptr(), room + (not fixed)) == 0


def test_no_mode_lets_a_transfer_write_past_an_allocation(near, far, device):
    device.sanitizer.mode, small = "off", torch.zeros(8, dtype=torch.int32, device="npu")
    assert near.engine.transfer_sync_read(far.name, small.data_ptr(), far.base, BLOCK_BYTES) == -1


@twins
@pytest.mark.parametrize("user", ["itself", "peer", "unregistering"])
def test_a_region_must_not_be_freed_while_it_is_registered(near, far, user, fixed):
    other = aligned()
    near.engine.register_memory(address := other.data_ptr(), other.nbytes)
    if fixed:
        near.engine.unregister_memory(address)
    del other
    with reported("transfer.released", "registered at .*test_engine.py.* freed", unless=fixed):
        if user == "unregistering":
            near.engine.unregister_memory(address)
        elif user == "itself":
            near.move("read", far, [0], [0])
        else:
            far.move("write", near, [0], [0])


def sleeper():
    """Memory, and what puts it to sleep and wakes it."""
    from vllm_ascend import vllm_ascend_C as extension

    handles = []
    extension.init_module(handles.append, print)
    allocator = torch.npu.memory.NPUPluggableAllocator(None, "my_malloc", "my_free")
    with torch.npu.use_mem_pool(torch.npu.MemPool(allocator._allocator)):
        memory = aligned()
    calls = extension.python_unmap_and_release, extension.python_create_and_map
    return memory, *(functools.partial(call, *handles[0]) for call in calls)


@twins
def test_a_region_must_not_sleep_while_it_is_registered(near, fixed):
    engine, (memory, sleep, _) = near.engine, sleeper()
    engine.register_memory(memory.data_ptr(), memory.nbytes)
    if fixed:
        engine.unregister_memory(memory.data_ptr())
    with reported("transfer.released", "put to sleep", unless=fixed):
        sleep()


@twins
def test_a_region_must_have_woken_before_it_is_registered(near, fixed):
    memory, sleep, wake = sleeper()
    sleep()
    if fixed:
        wake()
    with reported("transfer.released", "put to sleep at", unless=fixed):
        assert near.engine.register_memory(memory.data_ptr(), memory.nbytes) == 0


@twins
@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.parametrize("end", ["near", "far"])
@pytest.mark.parametrize("writes", [False, True])
def test_the_host_must_wait_for_a_stream_at_either_end(near, far, verb, end, writes, fixed):
    near.cache.zero_(), torch.npu.synchronize()
    block = (near if end == "near" else far).cache[1]
    block.add_(1) if writes else block.clone()
    if fixed:
        torch.npu.current_stream().record_event().synchronize()
    assert near.move(verb, far, [0], [0]) == 0  # Other blocks are free.
    clash = writes or (verb == "read") == (end == "near")
    with reported("stream.race", "test_engine.py", unless=fixed or not clash):
        assert near.move(verb, far, [1], [1]) == 0


@twins
def test_a_copy_to_the_host_must_be_waited_for_before_that_is_sent(near, far, fixed):
    host = torch.zeros(BLOCK_BYTES // 4, dtype=torch.int32).pin_memory()
    far.engine.register_memory(host.data_ptr(), host.nbytes)
    host.copy_(far.cache[3], non_blocking=True)
    if fixed:
        torch.npu.synchronize()
    with reported("copy.read-too-soon", unless=fixed):
        assert (
            far.engine.transfer_sync_write(near.name, host.data_ptr(), near.base, host.nbytes) == 0
        )
        assert torch.equal(near.cache[0].cpu(), far.cache[3].cpu())


@pytest.mark.parametrize("verb", ["read", "write"])
def test_the_chosen_transfer_fails_and_poisons_its_destination(
    near, far, device, monkeypatch, verb
):
    monkeypatch.setenv("SIM_NPU_FAIL_TRANSFER", "2, 4")
    near.cache.zero_(), torch.npu.synchronize()
    source, target = (far, near) if verb == "read" else (near, far)
    assert [near.move(verb, far, [n], [n]) for n in range(5)] == [0, -1, 0, -1, 0]
    assert "number 2, which SIM_NPU_FAIL_TRANSFER names" in warned(device)
    assert target.cache[1].tolist() == [-1] * (BLOCK_BYTES // 4)
    assert [is_poison(block) for block in target.cache[:5]] == [False, True, False, True, False]
    assert not is_poison(source.cache[:5])
    assert near.move(verb, far, [1], [1]) == 0 and not is_poison(target.cache[1])


@pytest.mark.parametrize("text", ["0", "two", "1,,2", "-1"])
def test_a_bad_choice_is_refused_at_the_start(monkeypatch, text):
    monkeypatch.setenv("SIM_NPU_FAIL_TRANSFER", text)
    with pytest.raises(ValueError, match="SIM_NPU_FAIL_TRANSFER to list numbers from 1"):
        started()


def test_a_remote_range_that_is_not_registered_fails(near, far, device):
    near.cache.zero_(), torch.npu.synchronize()
    assert near.move("read", far, [0], [BLOCKS]) == -1
    assert "has not registered" in warned(device) and is_poison(near.cache[0])


def test_a_call_that_is_not_checked_is_refused_on_device_memory(near, far):
    with pytest.raises(npu.UnsupportedError, match="batch_transfer_async_read"):
        near.engine.batch_transfer_async_read(far.name, [near.base], [far.base], [64])
    managed = near.engine.allocate_managed_buffer(64)
    near.engine.write_bytes_to_buffer(managed, b"host", 4)
    assert near.engine.read_bytes_from_buffer(managed, 4) == b"host"


def test_addresses_may_be_numpys_and_pytorchs_integers(near, far):
    engine, ours, theirs = near.engine, np.array([near.base]), np.array([far.base], np.uint64)
    assert engine.batch_transfer_sync_read(far.name, ours, theirs, [np.int32(BLOCK_BYTES)]) == 0
    second = torch.tensor(near.base + BLOCK_BYTES)
    assert engine.transfer_sync_read(far.name, second, np.array(far.base), BLOCK_BYTES) == 0
    assert [is_poison(block) for block in near.cache[:3]] == [False, False, True]
    for form in (ours, [*ours]):
        with pytest.raises(npu.UnsupportedError, match="batch_transfer_async_read"):
            engine.batch_transfer_async_read(far.name, form, theirs, [64])
    with pytest.raises(TypeError, match="batch_transfer_sync_read is called without lengths"):
        engine.batch_transfer_sync_read(far.name, ours, theirs)


def test_transfers_do_not_each_add_a_stream_to_the_trace(near, far, device, tmp_path):
    with device.trace(path := tmp_path / "trace.json"):
        assert not any(in_a_thread(near.move, "read", far, [0], [0]) for _ in range(10))
    events = json.loads(path.read_text())["traceEvents"]
    assert len({x["tid"] for x in events if x["name"].endswith("transfer_sync_read")}) == 2


@twins
def test_synchronising_the_device_does_not_wait_for_a_peers_push(far, fixed):
    torch.npu.synchronize()
    with peers.far_end(far.name, "push", "", [far.base], [BLOCK_BYTES], writes=True) as tell:
        if fixed:
            tell(True)
        torch.npu.synchronize()
        with reported("stream.race", "A peer's push", unless=fixed):
            far.cache[0].clone()
        if not fixed:
            tell(True)


@pytest.mark.parametrize("moved", [False, True])
def test_a_peer_that_goes_fails_a_transfer_only_until_the_bytes_have_moved(
    near, far, device, monkeypatch, moved
):
    def send(line, message, real=peers._send):
        if message is True or not moved:
            raise BrokenPipeError
        real(line, message)

    monkeypatch.setattr(peers, "_send", send)
    assert near.move("read", far, [0], [0]) == (0 if moved else -1)
    assert ("does not answer" in warned(device)) == is_poison(near.cache[0]) == (not moved)


def test_a_block_may_be_used_once_its_notification_has_come(near, far, monkeypatch):
    def slowly(line, message, real=peers._send):
        time.sleep(0.3 * (message is True))
        real(line, message)

    monkeypatch.setattr(peers, "_send", slowly)
    torch.npu.synchronize()
    push = mooncake.TransferOpcode.Write, mooncake.TransferNotify("block", "0")
    with ThreadPoolExecutor(1) as pool:
        where = near.name, far.base, near.base, BLOCK_BYTES
        sent, deadline = pool.submit(far.engine.transfer_sync, *where, *push), time.time() + 20
        while not near.engine.get_notifies():
            assert time.time() < deadline
        assert not is_poison(near.cache[0]) and near.cache[0, 5].item() == 5
    assert sent.result() == 0
