"""Copies by bare address: `acl.rt.memcpy` and `swap_blocks_batch`, each mistake beside its fix."""

import contextlib
import ctypes
import gc
import json
import mmap
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.tensor.marked import marked_runs
from sim_npu.tensor.shadow import Mark, Shadow
from sim_npu.tensor.sparse_shadow import SparseShadow

torch = pytest.importorskip("torch")

from sim_npu.torch_backend.tensors import memory  # noqa: E402
from sim_npu.torch_backend.tensors.raw.holders import Holder  # noqa: E402

TO_DEVICE, TO_HOST, WITHIN = 0, 1, 2
BLOCK = 256


@pytest.fixture
def rt():
    import acl

    return acl.rt


@contextlib.contextmanager
def finds(rule, match=None):
    with pytest.raises(npu.SanitizerError, match=match) as caught:
        yield
    assert {each.rule for each in caught.value.findings} == {rule}


def mapped(nbytes, **options):
    return torch.frombuffer(mmap.mmap(-1, nbytes, **options), dtype=torch.uint8)


def down(rt, host, x):
    torch.npu.synchronize()
    assert rt.memcpy(host.data_ptr(), host.nbytes, x.data_ptr(), x.nbytes, 2) == 0


def up(rt, x, host):
    torch.npu.synchronize()
    assert rt.memcpy(x.data_ptr(), x.nbytes, host.data_ptr(), x.nbytes, 1) == 0


def marks(x):
    return memory.buffer(x).shadow.read(1, np.arange(x.nbytes))


def swap(source, rows, target, to, direction):
    def addresses(x, at):
        return x.data_ptr() + torch.as_tensor(at) * x.stride(0) * x.itemsize

    sizes = torch.full((len(rows),), source.stride(0) * source.itemsize)
    lists = addresses(source, rows), addresses(target, to), sizes
    torch.ops._C_ascend.swap_blocks_batch(*lists, direction)


@pytest.fixture
def cache():
    return torch.arange(8 * BLOCK // 4, dtype=torch.float32).view(8, -1).npu()


@pytest.fixture(params=["pinned", "pageable", "mapped"])
def host(request):
    if request.param == "mapped":
        return mapped(8 * BLOCK).view(torch.float32).view(8, -1)
    return torch.zeros(8, BLOCK // 4, pin_memory=request.param == "pinned")


# Bytes and marks.


def test_memcpy_moves_bytes_in_each_direction(rt, cache, host):
    other, back, array = torch.empty_like(cache), torch.empty_like(cache), np.zeros(512, "f4")
    assert rt.memcpy(host.data_ptr(), host.data_ptr() + 4096, cache.data_ptr(), 2048, 2) == 0
    assert rt.memcpy(array.ctypes.data, 2048, host.data_ptr(), 2048, 0) == 0
    assert rt.memcpy(other.data_ptr(), 2048, array.ctypes.data, 2048, 1) == 0
    assert rt.memcpy(back.data_ptr(), 2048, other.data_ptr(), 2048, 3) == 0
    assert back.cpu().flatten().tolist() == [*range(512)] and not marks(back).any()


def test_a_round_trip_keeps_poison_and_its_origin(rt):
    index = torch.empty(64, dtype=torch.int64, device="npu")
    origin = memory.buffer(index).shadow.origin
    index[:32], backup, table = 0, mapped(512), torch.ones(4).npu()
    down(rt, backup, index)
    up(rt, woken := torch.zeros_like(index), backup)
    assert table[woken[:32]].sum() == 32
    with finds("memory.poisoned-index", origin):
        table[woken[32:]]


def test_what_the_host_rewrites_loses_its_marks_and_the_rest_keeps_them(rt):
    x, host = torch.empty(1024, device="npu"), torch.zeros(1024)
    down(rt, host, x)
    host.numpy()[:512] = 1
    up(rt, x, host)
    assert marks(x).tolist() == [0] * 2048 + [Mark.POISON] * 2048


def test_marks_end_with_the_host_tensor(rt):
    """The same bytes, in a tensor at the same address, are the host's own."""
    from sim_npu.torch_backend import backend
    from sim_npu.torch_backend.tensors.raw.marks import HostMarks

    x, host = torch.empty(64, dtype=torch.int32, device="npu"), torch.zeros(64, dtype=torch.int32)
    down(rt, host, x)
    span = np.array([[host.data_ptr()], [host.data_ptr() + 256]])
    assert len(backend.state(HostMarks)._meeting(*span)[0])
    del host
    up(rt, x, torch.full((64,), -1, dtype=torch.int32))
    assert not marks(x).any() and not len(backend.state(HostMarks)._meeting(*span)[0])


@pytest.mark.parametrize("seed", range(4))
def test_runs_of_marks_are_those_of_each_byte(seed):
    random, size = np.random.default_rng(seed), 3000
    shadow = SparseShadow(size, 1, page=256) if seed % 2 else Shadow(size, 1)
    for _ in range(12):
        starts, stops = np.sort(random.choice(size + 1, (2, 9), replace=False), axis=0)
        got = np.zeros((9, size), np.uint8)
        for span, start, stop, mark in marked_runs(shadow, starts, stops):
            got[span, start:stop] += np.uint8(mark)
        inside = (starts[:, None] <= np.arange(size)) & (np.arange(size) < stops[:, None])
        np.testing.assert_array_equal(got, shadow.read(1, np.arange(size)) * inside)
        shadow.fill_range(*np.sort(random.integers(0, size // 4, 2) * 4), random.choice([0, 1, 2]))


@pytest.mark.parametrize("seed", range(3))
def test_random_batches_agree_with_a_model_of_each_byte(rt, seed):
    random, size = np.random.default_rng(seed), 4096
    tensors = [torch.zeros(size, dtype=torch.uint8, device="npu") for _ in range(2)]
    tensors += [torch.zeros(size, dtype=torch.uint8).pin_memory(), mapped(size)]
    model = np.zeros((4, size, 2), np.uint8)
    for _ in range(40):
        which, start, stop = random.integers(2), *np.sort(random.choice(size, 2, replace=False))
        model[which, start:stop, 0] = values = random.integers(0, 256, stop - start, np.uint8)
        model[which, start:stop, 1] = mark = random.choice([0, Mark.POISON, Mark.ND, Mark.NZ])
        tensors[which][start:stop] = torch.from_numpy(values)
        memory.buffer(tensors[which]).shadow.fill_range(start, stop, mark)
        direction = random.integers(3)
        sources, targets = [([2, 3], [0, 1]), ([0, 1], [2, 3]), ([0], [1])][direction]
        rows = []
        for to, end in np.sort(random.choice(size, 10, replace=False)).reshape(5, 2):
            source, target, count = random.choice(sources), random.choice(targets), end - to
            at = random.integers(size - count + 1)
            model[target, to:end] = model[source, at : at + count]
            rows += [(tensors[source].data_ptr() + at, tensors[target].data_ptr() + to, count)]
        if random.integers(3):
            torch.ops._C_ascend.swap_blocks_batch(*torch.tensor(rows[::-1]).T, direction)
            rows = []
        torch.npu.synchronize()
        for at, to, count in rows:
            assert rt.memcpy(to, count, at, count, direction + 1) == 0
        for tensor, expected in zip(tensors, model, strict=True):
            np.testing.assert_array_equal(tensor.cpu().numpy(), expected[:, 0])
        np.testing.assert_array_equal([*map(marks, tensors[:2])], model[:2, :, 1])


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="It asks Linux.")
@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
def test_a_vast_cache_goes_to_the_host_and_back_in_little_memory(rt, make):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    size, middle = 256 << 20, slice(100 << 20, (100 << 20) + 64)
    x, woken = make(size, dtype=torch.uint8, device="npu"), torch.empty(size // 4, device="npu")
    x[middle] = 7
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    backup, before = torch.frombuffer(pages, dtype=torch.uint8), resident()
    down(rt, backup, x)
    up(rt, woken := woken.view(torch.uint8), backup)
    assert resident() - before < size // 4
    assert woken[middle].tolist() == [7] * 64 and not marks(woken[middle]).any()
    assert woken[-1].item() == x[-1].item() and marks(woken[-8:]).all() == (make is torch.empty)
    backup[-1 << 20 :] = 0
    up(rt, woken, backup)
    assert not marks(woken[-8:]).any()


# Addresses.


def test_a_device_range_must_lie_in_one_live_allocation(device, rt, cache):
    host = torch.zeros(9, BLOCK // 4)
    swap(cache, [7], host, [0], TO_HOST)
    with finds("copy.bad-address", "source 1, 256 bytes .* no live allocation"):
        swap(cache, [0, 8], host, [1, 2], TO_HOST)
    with finds("copy.bad-address", "ends 1 bytes past a tensor"):
        rt.memcpy(cache.data_ptr(), 4096, host.data_ptr(), 2049, 1)
    address = torch.zeros(64, device="npu").data_ptr()
    with finds("copy.bad-address", "no live allocation"):
        rt.memcpy(address, 4, host.data_ptr(), 4, 1)


@pytest.mark.parametrize("mode", ["strict", "warn", "off"])
@pytest.mark.parametrize("address", [0, 4096, -8, 1 << 62, 1 << 70])
def test_a_wild_host_address_is_not_followed(device, rt, cache, mode, address):
    device.sanitizer.mode = mode
    with finds("copy.bad-address", "not memory that this process can write"):
        rt.memcpy(address, 8, cache.data_ptr(), 8, 2)


def test_host_memory_must_be_mapped_writable_and_large_enough(rt, cache):
    pages = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    assert rt.memcpy(cache.data_ptr(), 8, address, 8, 1) == 0
    with finds("copy.bad-address", "can write"):
        rt.memcpy(address, 8, cache.data_ptr(), 8, 2)
    pages.close()
    with finds("copy.bad-address", "can read"):
        rt.memcpy(cache.data_ptr(), 8, address, 8, 1)
    small = torch.zeros(4, BLOCK // 4)
    with finds("copy.bad-address", "ends 1024 bytes past a CPU tensor"):
        rt.memcpy(small.data_ptr(), 2048, cache.data_ptr(), 2048, 2)
    with finds("copy.bad-address", "destination 0, .* ends 256 bytes past"):
        swap(cache, [0], small, [4], TO_HOST)


def test_a_backup_does_not_look_at_the_earlier_ones(rt, monkeypatch):
    x, kept, looks, storage = torch.ones(4, device="npu"), [], [], Holder.storage
    monkeypatch.setattr(Holder, "storage", lambda self: looks.append(self) or storage(self))
    for _ in range(30):
        looks.clear()
        kept.append(torch.empty(4))
        down(rt, kept[-1], x)
    assert {each.start for each in looks} == {kept[-1].data_ptr()}


def test_a_tensor_is_found_although_the_program_has_frozen_it(rt, cache):
    small = torch.zeros(4)
    gc.freeze()
    try:
        with finds("copy.bad-address", "past a CPU tensor"):
            rt.memcpy(small.data_ptr(), 20, cache.data_ptr(), 20, 2)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("direction", [TO_DEVICE, WITHIN])
def test_the_direction_must_agree_with_the_addresses(cache, host, direction):
    with finds("copy.wrong-direction"):
        swap(cache, [0], host, [0], direction)


def test_memcpy_has_other_numbers_than_a_batch(rt, cache, host):
    with finds("copy.wrong-direction", "destination, .* is on the device"):
        rt.memcpy(cache.data_ptr(), 8, host.data_ptr(), 8, TO_DEVICE)


def test_the_copies_of_a_batch_must_not_overlap(cache):
    swap(cache, [0, 0, 1, 5], cache, [2, 2, 3, 5], WITHIN)
    assert cache[:, 0].tolist() == [0, 64, 0, 64, 256, 320, 384, 448]
    with finds("copy.overlap", "another destination"):
        swap(cache, [0, 1], cache, [2, 2], WITHIN)
    with finds("copy.overlap", "destination 0, .* a source"):
        swap(cache, [0, 1], cache, [1, 2], WITHIN)


# Refusals.


@contextlib.contextmanager
def refused(device, rule, match):
    with pytest.raises(npu.LaunchError, match=match) as caught:
        yield
    assert caught.value.rule == rule and Path(__file__).name in str(caught.value)
    assert [each.rule for each in device.sanitizer.findings] == ["copy.refused"]
    device.sanitizer.clear()


def test_a_batch_that_is_refused_is_a_finding_too(device):
    call, good = torch.ops._C_ascend.swap_blocks_batch, torch.zeros(2, dtype=torch.int64)
    call(good, good, good, 0, True)
    call(good[:0], good[:0], good[:0], 1)
    for rule, match, arguments in [
        ("copy.direction", "got 3", (good, good, good, 3)),
        ("copy.lists", "y .*int32", (good, good.int(), good, 0)),
        ("copy.lists", "z .*npu", (good, good, good.npu(), 0)),
        ("copy.lists", "2 entries", (good, good[:1], good, 0)),
        ("copy.size", "-1 in entry 0", (good, good, good - 1, 0)),
    ]:
        with refused(device, rule, match):
            call(*arguments)


@pytest.mark.parametrize("room, count, kind", [(4, 8, 2), (8, -1, 2), (8, 8, 9)])
def test_memcpy_reports_what_it_refuses(device, rt, cache, room, count, kind):
    host = torch.ones(2)
    with finds("copy.refused"):
        rt.memcpy(host.data_ptr(), room, cache.data_ptr(), count, kind)
    device.sanitizer.mode = "warn"
    assert rt.memcpy(host.data_ptr(), room, cache.data_ptr(), count, kind) == 100000
    assert host.tolist() == [1, 1]


def test_registration(device):
    calls, pages = torch.ops._C_ascend, mapped(8192)
    assert calls.supports_eccpu_offload() is True
    calls.register_pinned_host_mmap(first := pages[:4096])
    assert not first.is_pinned()
    for match, tensor in {
        "elements": pages[4096:4096],
        "contiguous": pages[4096::2],
        "CPU tensor": pages.npu(),
        "multiple of 4096": pages[4100:],
        "not registered": first,
    }.items():
        with refused(device, "copy.register", match):
            calls.register_pinned_host_mmap(tensor)
    for match, tensor in {"registered address": pages[4096:], "the 4096 bytes": pages}.items():
        with refused(device, "copy.unregister", match):
            calls.unregister_pinned_host_mmap(tensor)
    calls.unregister_pinned_host_mmap(first)
    calls.register_pinned_host_mmap(pages)


# Order.


def test_memcpy_waits_for_no_stream(rt, cache, host):
    cache += 1
    with finds("stream.race"):
        rt.memcpy(host.data_ptr(), 8, cache.data_ptr(), 8, 2)
    down(rt, host, cache)
    assert host[0, 0] == 1


def test_a_batch_races_only_with_the_blocks_that_it_names(cache, host):
    with torch.npu.stream(side := torch.npu.Stream()):
        swap(cache, [1, 5], host, [0, 1], TO_HOST)
    cache[2:5] = 0
    with finds("stream.race"):
        cache[5, :2] = 0
    torch.npu.current_stream().wait_stream(side)
    cache[1] = 0


def test_cache_writes_and_attention_race_only_with_the_blocks_that_they_use():
    import torch_npu

    keys, values = (torch.zeros(4, 128, 1, 128, dtype=torch.float16).npu() for _ in range(2))
    token, host = torch.ones(1, 1, 128).half().npu(), torch.zeros(4, 128, 1, 128).half()
    slots, lengths = torch.tensor([[128], [0]], dtype=torch.int32).npu(), torch.tensor([1]).int()
    tables, out = torch.tensor([[[1, 2]], [[2, 1]]], dtype=torch.int32).npu(), token.clone()

    def attend(table):
        torch_npu._npu_paged_attention(token, keys, values, 1, 1, 1.0, table, lengths, out)

    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        swap(keys, [0, 3], host, [0, 1], TO_HOST)
        swap(host, [2], keys, [2], TO_DEVICE)
    torch_npu.npu_scatter_pa_kv_cache(token, token, keys, values, slots[0], cache_mode="Norm")
    attend(tables[0])
    with finds("stream.race", "ScatterPaKvCache"):
        torch_npu.npu_scatter_pa_kv_cache(token, token, keys, values, slots[1], cache_mode="Norm")
    with finds("stream.race", "PagedAttention"):
        attend(tables[1])


def test_a_load_must_be_waited_for(cache, host):
    with torch.npu.stream(side := torch.npu.Stream()):
        swap(host, [0, 1], cache, [1, 5], TO_DEVICE)
    cache[2].sum()
    with finds("stream.race"):
        cache[5].sum()
    side.synchronize()
    assert cache[5].sum() == 0


def test_the_host_must_wait_before_it_uses_a_destination(cache, host):
    swap(cache, [1, 2], host, [0, 7], TO_HOST)
    assert host[3].sum() == 0 and np.isnan(host.numpy()[7]).all()
    with finds("copy.read-too-soon"):
        host[7].sum()
    swap(cache, [3], host, [7], TO_HOST)
    (done := torch.npu.Event()).record()
    assert done.query() and host[7, 0] == 192 and type(host) is torch.Tensor


def test_the_host_must_wait_before_it_refills_a_source(cache, host):
    swap(host, [0, 7], cache, [1, 2], TO_DEVICE)
    host[3] = 1
    torch.npu.synchronize()
    swap(host, [0, 7], cache, [1, 2], TO_DEVICE)
    host.numpy()[7, 5] = 1
    with finds("copy.source-refilled"):
        torch.npu.synchronize()


def test_streams_must_be_ordered_on_the_hosts_side_too(cache, host):
    side, other = torch.npu.Stream(), torch.zeros(8, BLOCK // 4).npu()
    swap(cache, [1], host, [0], TO_HOST)
    side.wait_stream(torch.npu.current_stream())
    swap(cache, [2], host, [4], TO_HOST)
    with torch.npu.stream(side):
        swap(host, [0, 7], other, [0, 1], TO_DEVICE)
        assert other[0, 0].item() == 64
        with finds("copy.read-too-soon"):
            swap(host, [4], other, [2], TO_DEVICE)
        swap(host, [6], other, [3], TO_DEVICE)
    with finds("stream.race", "pinned memory"):
        swap(cache, [2], host, [6], TO_HOST)


@pytest.mark.parametrize("direction", [TO_DEVICE, TO_HOST])
@pytest.mark.parametrize("unmaps", [False, True])
def test_host_memory_must_outlive_the_copy(cache, direction, unmaps):
    pages = mmap.mmap(-1, 4096)
    host = torch.frombuffer(pages, dtype=torch.float32) if unmaps else torch.zeros(1024)
    sides = [(host.view(16, -1), [0]), (cache, [0])][:: -1 if direction else 1]
    swap(*sides[0], *sides[1], direction)
    del host, sides
    pages.close()
    with finds("copy.host-released"):
        torch.npu.synchronize()


def test_borrowed_memory_is_filled_without_its_tensor_unless_it_is_used_again(cache):
    array = np.zeros((1, BLOCK // 4), np.float32)
    swap(cache, [1], torch.from_numpy(array), [0], TO_HOST)
    torch.npu.synchronize()
    assert array[0, 0] == 64
    swap(cache, [2], torch.from_numpy(array), [0], TO_HOST)
    array[0, 0] = 1
    with finds("copy.host-released"):
        torch.npu.synchronize()
    assert array[0, 0] == 1


def test_memory_must_stay_registered_until_the_wait(cache):
    calls, host = torch.ops._C_ascend, mapped(8 * BLOCK).view(8, -1)
    for expected in (contextlib.nullcontext(), finds("copy.host-released")):
        calls.register_pinned_host_mmap(host)
        swap(host, [0], cache, [0], TO_DEVICE)
        if isinstance(expected, contextlib.nullcontext):
            torch.npu.synchronize()
        with expected:
            calls.unregister_pinned_host_mmap(host)


def test_memcpy_async_goes_to_the_stream_that_it_is_given(rt, cache, host):
    side = torch.npu.Stream()
    assert rt.memcpy_async(host.data_ptr(), 8, cache[1].data_ptr(), 8, 2, side.npu_stream) == 0
    torch.npu.current_stream().synchronize()
    assert np.isnan(host.numpy()[0, 0])
    side.synchronize()
    assert host[0, 0] == 64
    with finds("copy.refused", "live stream"):
        rt.memcpy_async(host.data_ptr(), 8, cache.data_ptr(), 8, 2, 12345)


def test_a_copy_that_is_held_back_has_not_written_its_destination(cache, host):
    side, gate = torch.npu.Stream(), torch.npu.ExternalEvent()
    gate.wait(side)
    with torch.npu.stream(side):
        swap(cache, [1], host, [0], TO_HOST)
    with finds("copy.read-too-soon"):
        host[0].sum()
    gate.record()
    side.synchronize()
    assert host[0, 0] == 64


def test_memory_that_no_tensor_holds_is_copied(cache):
    array = (ctypes.c_float * 64)()
    lists = [cache[2].data_ptr()], [ctypes.addressof(array)], [BLOCK]
    torch.ops._C_ascend.swap_blocks_batch(*torch.tensor(lists), TO_HOST)
    torch.npu.synchronize()
    assert [*array] == [*range(128, 192)]


# Graphs and traces.


def test_a_replay_copies_again_between_the_same_addresses(cache, shortcut):
    host, graph = torch.zeros(8, BLOCK // 4).pin_memory(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        swap(host, [0], cache, [3], TO_DEVICE)
        swap(cache * 2, [3, 1], host, [1, 2], TO_HOST)
    assert not host.any()
    for value in (1, 2):
        host[0] = value
        graph.replay()
        torch.npu.synchronize()
        assert host[1:3, 0].tolist() == [2 * value, 128]
    del host
    with finds("copy.host-released"):
        graph.replay()


def test_a_replay_keeps_the_lists_that_were_captured(cache):
    lists, graph = (
        torch.tensor([[cache[1].data_ptr()], [cache.data_ptr()], [4]]),
        torch.npu.NPUGraph(),
    )
    with torch.npu.graph(graph):
        torch.ops._C_ascend.swap_blocks_batch(*lists, WITHIN)
    graph.replay()
    assert cache[0, 0] == 64
    lists[0] += BLOCK
    with finds("launch.stale-host-data", "swap_blocks_batch x"):
        graph.replay()


def test_copies_that_repeat_without_a_wait_do_not_pile_up(device, cache, host):
    for _ in range(20):
        swap(host, [0], cache, [1], TO_DEVICE)
        swap(cache, [2], host, [3], TO_HOST)
    assert len(device.current_stream.scheduler.unawaited) == 2
    host[0] = 5
    swap(host, [0], cache, [1], TO_DEVICE)
    with finds("copy.source-refilled"):
        torch.npu.synchronize()


def test_a_batch_is_one_timed_copy_in_a_trace(device, cache, tmp_path):
    host, file = torch.zeros(8, BLOCK // 4), tmp_path / "trace.json"
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    with device.trace(file):
        start.record()
        swap(cache, [0, 2, 4], host, [0, 1, 2], TO_HOST)
        end.record()
        end.synchronize()
    events = json.loads(file.read_text())["traceEvents"]
    (copy, *_) = (each for each in events if each["name"] == "device to host")
    assert copy["args"]["bytes"] == 3 * BLOCK and start.elapsed_time(end) > 0


def test_a_capture_refuses_pageable_memory_and_memcpy(device, rt, cache):
    host = mapped(8 * BLOCK).view(8, -1)
    with torch.npu.graph(torch.npu.NPUGraph()):
        with refused(device, "capture.pageable-copy", "destination"):
            swap(cache, [0], host, [0], TO_HOST)
        torch.ops._C_ascend.register_pinned_host_mmap(host)
        swap(cache, [0], host, [0], TO_HOST)
        with finds("copy.refused", "blocking copy"):
            rt.memcpy(host.data_ptr(), 8, cache.data_ptr(), 8, 2)
