"""A hazard is not forgotten because other things happen first, and remembering it is cheap."""

import gc
import sys
import tracemalloc
import weakref
from contextlib import nullcontext

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
both_ways = pytest.mark.parametrize("fixed", [False, True], ids=["wrong", "fixed"])


def found_unless(fixed, rule):
    return nullcontext() if fixed else found(rule)


@pytest.fixture(autouse=True)
def device(device):
    """Two devices in the default mode, where only errors raise."""
    yield npu.torch_backend.install(npu.Device(), devices=2)
    npu.torch_backend.install(npu.Device(), devices=1)


@both_ways
@pytest.mark.parametrize("row", [0, 150, 299])
def test_a_race_with_one_of_many_slices(row, fixed):
    pool, side = torch.zeros(301, 2).npu(), torch.npu.Stream()
    with side:
        for each in range(300):
            pool[each].fill_(each)
            if each == row - 1 + fixed:
                torch.npu.default_stream().wait_stream(side)
    assert pool[300].sum().item() == 0
    with found_unless(fixed, "stream.race"):
        assert pool[row].sum().item() == 2 * row


@both_ways
def test_a_race_with_the_first_of_many_streams(fixed):
    first = torch.npu.Stream(priority=-1)  # The pool of the others never comes round to it.
    x, sides = torch.ones(2).npu(), [first, *(torch.npu.Stream() for _ in range(299))]
    results = []
    for side in sides:
        with side:
            results.append(x + 1)
    for side in sides[not fixed :]:
        torch.npu.current_stream().wait_stream(side)
    with found_unless(fixed, "stream.race"):
        assert x.zero_().add_(results[1]).tolist() == [2, 2]


@both_ways
@pytest.mark.parametrize("rule", ["copy.read-too-soon", "copy.source-refilled"])
def test_the_first_of_many_pending_copies(rule, fixed):
    x, hosts = torch.ones(300, 2).npu(), [torch.zeros(2).pin_memory() for _ in range(300)]
    for row, host in enumerate(hosts):
        target, source = (host, x[row]) if "read" in rule else (x[row], host)
        target.copy_(source, non_blocking=True)
        if fixed and row == 0:
            torch.npu.synchronize()
    with found_unless(fixed, rule):
        hosts[0].add_(5)
        torch.npu.synchronize()
        assert hosts[0].tolist() == [5 + ("read" in rule)] * 2


@both_ways
def test_item_waits_for_the_current_stream_alone(fixed):
    x, length = torch.zeros(4).npu(), torch.ones(1).npu()
    x.add_(1)
    if fixed:
        length.item()
    with torch.npu.Stream():
        length.item()
        with found_unless(fixed, "stream.race"):
            assert x.sum().item() == 4


@both_ways
def test_synchronize_waits_for_the_copies_of_one_device(fixed):
    host = torch.zeros(2).pin_memory()
    host.copy_(torch.ones(2, device="npu:1"), non_blocking=True)
    torch.npu.synchronize(1 if fixed else 0)
    with found_unless(fixed, "copy.read-too-soon"):
        assert host.tolist() == [1, 1]


@both_ways
def test_synchronize_orders_the_streams_of_one_device(fixed):
    x = torch.zeros(2).npu()
    with torch.npu.Stream():
        x.add_(1)
    torch.npu.synchronize(0 if fixed else 1)
    with found_unless(fixed, "stream.race"):
        assert (x + 1).tolist() == [2, 2]


@both_ways
def test_one_stream_fills_a_pinned_buffer_that_another_uploads(fixed):
    a, b, staging = torch.ones(2).npu(), torch.full((2,), 3.0).npu(), torch.zeros(2).pin_memory()
    a.copy_(staging, non_blocking=True)
    side = torch.npu.Stream()
    if fixed:
        side.wait_stream(torch.npu.current_stream())
    rules = r"stream\.race|copy\.source-refilled"
    with side, nullcontext() if fixed else pytest.raises(npu.SanitizerError, match=rules):
        staging.copy_(b, non_blocking=True)
        torch.npu.synchronize()
        assert (a.tolist(), staging.tolist()) == ([0, 0], [3, 3])


@both_ways
def test_a_write_beside_a_pending_download(device, fixed):
    host = torch.zeros(2, 2).pin_memory()
    host[0].copy_(torch.ones(2).npu(), non_blocking=True)
    with found_unless(fixed, "copy.read-too-soon"):
        host[int(fixed)] = 5
        torch.npu.synchronize()
        assert host.tolist() == [[1, 1], [5, 5]] and not device.findings


@both_ways
def test_a_later_copy_does_not_hide_a_pending_download(fixed):
    host, x = torch.zeros(2, 2).pin_memory(), torch.ones(2, 2).npu()
    host.copy_(x, non_blocking=True)
    if fixed:
        torch.npu.synchronize()
    host[0].copy_(x[0], non_blocking=True)
    with found_unless(fixed, "copy.read-too-soon"):
        assert host[1].tolist() == [1, 1]


@both_ways
@pytest.mark.parametrize(
    "road",
    [
        pytest.param(lambda x: x.cumsum(0).int(), id="cumsum"),
        pytest.param(lambda x: x.diag().sum(0).int(), id="sum"),
        pytest.param(lambda x: (x.float()[None] @ torch.eye(4).npu())[0].int(), id="product"),
    ],
)
def test_slots_that_are_computed_from_uninitialised_memory(road, fixed):
    import torch_npu

    x = torch.empty(4, dtype=torch.int32, device="npu")
    if fixed:
        x.copy_(torch.tensor([1, 2, 3, 4]))
    keys, cache = torch.ones(4, 1, 64).half().npu(), torch.zeros(1, 128, 1, 64).half().npu()
    with found_unless(fixed, "memory.poisoned-index"):
        torch_npu._npu_reshape_and_cache_siso(keys, cache, road(x))
    assert cache.sum().item() == 256 * fixed


@both_ways
def test_an_uninitialised_index_does_not_overwrite_the_last_row(fixed):
    cache = torch.zeros(4).npu()
    index = (torch.ones if fixed else torch.empty)(1, dtype=torch.int64, device="npu")
    with found_unless(fixed, "memory.poisoned-index"):
        cache[index] = 1.0
    assert cache.tolist() == [0, fixed, 0, 0]


def test_a_shape_error_in_a_capture_is_pytorchs_own():
    x = torch.ones(4, 4).npu()
    with (
        pytest.raises(RuntimeError, match=r"4.*3") as caught,
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        x @ x[:3]
    assert not isinstance(caught.value, npu.NpuError) and "synchronize" not in str(caught.value)


def lines_run(function):
    """Counts lines and not calls, since a loop need not call anything."""
    count, old = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    gc.collect()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(old)
    return count


def test_a_blocking_copy_costs_the_same_however_much_work_is_held_back():
    def cost(held):
        x, event, side = torch.zeros(1).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
        event.wait(side)
        with side:
            for _ in range(held):
                x.add_(1)
        torch.ones(1).npu()
        lines = lines_run(lambda: torch.ones(1).npu())
        event.record()
        side.synchronize()
        assert x.item() == held
        return lines

    assert cost(500) < cost(5) + 100


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_pending_copy_does_not_keep_ends_that_were_dropped(direction):
    size, storages = 1 << 16, []
    tracemalloc.start()  # It sees the arrays that NumPy holds, and not PyTorch's storages.
    try:
        for _ in range(40):
            ends = torch.ones(size).pin_memory(), torch.ones(size, device="npu")
            source, target = ends if direction == "upload" else reversed(ends)
            target.copy_(source, non_blocking=True)
            storages += [weakref.ref(each.untyped_storage()) for each in ends]
        del ends, source, target
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(each() is not None for each in storages) <= 8
    assert held < 8 * 4 * size
