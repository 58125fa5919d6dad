"""Work that waits behind an event, and histories that are longer than the sanitizer's logs."""

from contextlib import nullcontext

import pytest

import sim_npu as npu
from sim_npu.device.sanitizer import races
from sim_npu.device.tasks.task import Work
from tests.helpers import found

torch = pytest.importorskip("torch")
both = pytest.mark.parametrize("fixed", [False, True])


def unless(fixed, rule, match=None):
    return nullcontext() if fixed else found(rule, match=match)


@both
@pytest.mark.parametrize("upload", [False, True])
def test_a_blocking_copy_between_a_replay_and_its_update_hangs(device, upload, fixed):
    device.default_stream.scheduler.hang_seconds = 0.01
    x, other, graph = torch.ones(2).npu(), torch.zeros(2).npu(), torch.npu.NPUGraph()
    updated, updates = torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph):
        updated.wait()
        x.add_(1)
    graph.replay()
    if fixed:
        updated.record(updates)
    with unless(fixed, "stream.hang"):
        other.copy_(torch.ones(2)) if upload else other.cpu()


def test_a_source_may_be_refilled_until_its_copy_is_let_go():
    gate, side, host = torch.npu.ExternalEvent(), torch.npu.Stream(), torch.ones(2).pin_memory()
    gate.wait(side)
    with side:
        x = host.to("npu", non_blocking=True)
    host.fill_(2)
    gate.record()
    side.synchronize()
    assert x.tolist() == [2, 2]


@both
def test_the_destination_of_a_copy_that_has_yet_to_start(fixed):
    gate, side, x = torch.npu.ExternalEvent(), torch.npu.Stream(), torch.ones(2).npu()
    gate.wait(side)
    with side:
        host = x.to("cpu", non_blocking=True)
    if fixed:
        gate.record()
        side.synchronize()
    with unless(fixed, "copy.read-too-soon"):
        assert host.tolist() == [1, 1]


@both
def test_a_dropped_tensor_that_held_work_has_yet_to_read(fixed):
    gate, side, x = torch.npu.ExternalEvent(), torch.npu.Stream(), torch.ones(2).npu()
    gate.wait(side)
    with side:
        y = x * 2
    if fixed:
        x.record_stream(side)
    del x
    new = torch.zeros(2, device="npu")
    with unless(fixed, "memory.reused-too-soon", match="fill_|zero_"):
        gate.record(torch.npu.Stream())
        torch.npu.synchronize()
        assert (y + new).tolist() == [2, 2]


@pytest.mark.parametrize("events", [False, True])
def test_a_log_is_bounded_and_loses_no_race(monkeypatch, events):
    monkeypatch.setattr(races, "_LONGEST_LOG", 64)
    pool, side = torch.zeros(401, 8).npu(), torch.npu.Stream()
    with side:
        for row in range(400):
            pool[row].fill_(1)
            if events:
                side.record_event()
    assert sum(map(len, pool.untyped_storage().allocation.buffer.uses.values())) <= 64
    pool[400].sum()
    for row in (0, 200, 399):
        with found("stream.race", match="fill_ at"):
            pool[row].sum()


def test_merging_uses_respects_the_events_between_them():
    pool, side, events = torch.zeros(200, 8).npu(), torch.npu.Stream(), []
    with side:
        for row in range(200):
            pool[row].fill_(1)
            events += [side.record_event()] if row == 49 else []
    events[0].wait()
    pool[:50].sum()
    with found("stream.race"):
        pool[50].sum()


@pytest.mark.parametrize("events", [False, True])
def test_a_log_of_scattered_uses_stays_small(events):
    table, index = torch.zeros(64, 1 << 13).npu(), torch.arange(0, 1 << 13, 2).npu()
    with torch.npu.Stream() as side:
        for _ in range(300):
            table[:, index]
            side.record_event() if events else None
    logs = table.untyped_storage().allocation.buffer.uses.values()
    kept = [used for log in logs for used in log]
    assert sum(used.indices for used in kept) <= 1.2 * races._MOST_INDICES
    assert all(len(vars(used).get("spans", [[]])[0]) <= races._MOST_RUNS for used in kept)
    with found("stream.race"):
        table[3, 4:5].fill_(1)


def test_merged_columns_leave_the_others_free():
    x = torch.zeros(4096, 128).npu()
    with torch.npu.Stream():
        for column in range(40):
            x[:, column].fill_(1)
    x[:, 100].fill_(2)
    with found("stream.race"):
        x[:, 0].fill_(2)


def test_a_tensor_brings_no_races_along_to_a_new_device():
    x = torch.zeros(4, device="npu")
    for _ in range(50):
        x.add_(1)
    torch.npu.synchronize()
    npu.torch_backend.install(npu.Device())
    torch.ones(4, device="npu")
    with torch.npu.Stream():
        torch.ones(4, device="npu")
    assert (x + 1).tolist() == [51] * 4


def test_an_operator_that_a_finalizer_launches_within_another_task(device):
    x, results = torch.ones(2).npu(), []
    device.default_stream.submit(Work("collecting", lambda: results.append(x + 1)))
    assert results[0].tolist() == [2, 2]
