"""Streams, events and the race detector, on copies."""

import contextlib
import threading
from dataclasses import replace

import numpy as np
import pytest
from helpers import found, mla, refused

import sim_npu as npu


@pytest.fixture
def abc(device):
    return [device.tensor([value]) for value in (1, 2, 3)]


def by_event(device, first, second):
    event = npu.Event()
    event.record(first)
    second.wait_event(event)


def by_host_event(device, first, second):
    event = npu.Event()
    event.record(first)
    event.synchronize()


def by_third_stream(device, first, second):
    third = device.stream()
    third.wait_stream(first)
    second.wait_stream(third)


ORDERINGS = [
    by_event,
    by_host_event,
    by_third_stream,
    lambda device, first, second: first.synchronize(),
    lambda device, first, second: device.synchronize(),
]


@pytest.mark.parametrize("order", ORDERINGS)
def test_ordered_streams_are_silent(device, abc, order):
    (a, b, c), first, second = abc, device.stream(), device.stream()
    device.copy(b, a, stream=first)
    order(device, first, second)
    device.copy(c, b, stream=second)
    assert c.numpy() == 1


@pytest.mark.parametrize("then", ["read", "write", "overwrite its source"])
def test_a_race_names_both_launches(device, abc, then):
    (a, b, c), first, second = abc, device.stream(), device.stream()
    by_event(device, first, second)  # Too early to order the copy below.
    device.copy(b, a, stream=first)
    sides = {"read": (c, b), "write": (b, c), "overwrite its source": (a, c)}[then]
    with found("stream.race", match=r"streams.py:\d+ on stream 2 .*streams.py:\d+ on stream 1"):
        device.copy(*sides, stream=second)
    assert [each.numpy() for each in abc] == [1, 1, 3]


def test_two_readers_do_not_race(device, abc):
    a, b, c = abc
    device.copy(b, a, stream=device.stream())
    device.copy(c, a, stream=device.stream())
    assert b.numpy() == c.numpy() == 1


def test_an_external_event_holds_back_the_stream_and_not_the_host(device, abc):
    (a, b, c), stream, gate, done = abc, device.stream(), npu.Event(external=True), npu.Event()
    gate.wait(stream)
    device.copy(b, a, stream=stream)
    done.record(stream)
    assert not done.query()
    device.copy(a, c, stream=device.default_stream)
    gate.record(device.default_stream)
    assert done.query() and b.numpy() == 3


def test_waiting_for_what_nobody_records_raises(device, abc, monkeypatch):
    (a, b, _), stream, gate = abc, device.stream(), npu.Event(external=True)
    monkeypatch.setattr(stream.scheduler, "hang_seconds", 0.01)
    gate.record(stream)
    gate.wait(stream)
    gate.wait(stream)  # The first wait used the record up.
    device.copy(b, a, stream=stream)
    for wait in (stream.synchronize, device.synchronize, b.numpy):
        with found("stream.hang"):
            wait()


def test_another_thread_may_record_while_the_host_waits(device, abc):
    (a, b, _), stream, gate = abc, device.stream(), npu.Event(external=True)
    gate.wait(stream)
    device.copy(b, a, stream=stream)
    threading.Timer(0.05, gate.record, [device.stream()]).start()
    assert b.numpy() == 1


def test_elapsed_time_needs_one_stream(device):
    start, end, other = npu.Event(), npu.Event(), npu.Event()
    start.record(device.default_stream)
    end.record(device.default_stream)
    other.record(device.stream())
    assert start.elapsed_time(end) == -end.elapsed_time(start) != 0
    with refused("RT_PARAM_INVALID", "runtime"):
        start.elapsed_time(other)


def test_elapsed_time_counts_the_hosts_queueing_and_not_this_machines_time(device):
    big, stream = npu.TensorDesc("uint8", (1 << 22,)), device.default_stream
    (a, b), start, end = (device.zeros(big) for _ in "ab"), npu.Event(), npu.Event()
    start.record(stream)
    device.copy(b, a, stream=stream)
    end.record(stream)
    # The host takes 35 µs to queue each, and the copy has ended before the second record.
    assert start.elapsed_time(end) == pytest.approx(0.07)


def test_a_stream_does_not_copy_between_host_arrays(device):
    with refused("RT_FEATURE_NOT_SUPPORT", "runtime"):
        device.copy(npu.host_tensor([0]), np.int32([1]), stream=device.default_stream)


def test_what_a_capture_forbids(device, abc):
    (a, b, _), stream, event = abc, device.stream(), npu.Event()
    with refused("RT_STREAM_NOT_CAPTURED", "runtime"):
        stream.end_capture()
    with stream.capture() as recording:
        event.record(stream)
        for status, action in [
            ("RT_STREAM_CAPTURED", stream.begin_capture),
            ("RT_STREAM_CAPTURED", stream.synchronize),
            ("RT_STREAM_CAPTURED", device.synchronize),
            ("RT_STREAM_CAPTURED", recording.replay),
            ("RT_EVENT_CAPTURED", event.synchronize),
            ("RT_CAPTURE_MODE_NOT_SUPPORT", a.numpy),
            ("RT_CAPTURE_MODE_NOT_SUPPORT", lambda: device.tensor([1])),
            ("RT_CAPTURE_MODE_NOT_SUPPORT", lambda: device.copy(b, a)),
        ]:
            with refused(status, "runtime"):
                action()
    with stream.capture(relaxed=True):
        assert a.numpy() == 1


def test_a_stream_that_waits_for_a_capturing_one_joins_the_capture(device, abc):
    (a, b, c), stream, side = abc, device.stream(), device.stream()
    with stream.capture() as recording:
        device.copy(b, a, stream=stream)
        side.wait_stream(stream)
        device.copy(c, b, stream=side)
        stream.wait_stream(side)
    assert c.numpy() == 3
    recording.replay()
    assert (c.numpy(), side.recording) == (1, None)


def test_elapsed_time_depends_on_the_chip():
    def elapsed(chip):
        device, start, end = npu.Device(chip), npu.Event(), npu.Event()
        a, b = (device.zeros(npu.TensorDesc("uint8", (1 << 24,))) for _ in "ab")
        with device.stream().capture() as recording:
            for _ in range(4):
                device.copy(b, a, stream=device.current_stream)
        start.record(device.default_stream)
        recording.replay()
        end.record(device.default_stream)
        return start.elapsed_time(end)

    chip = npu.Device().chip
    assert elapsed(replace(chip, bandwidth=chip.bandwidth / 4)) > 2 * elapsed(chip)


@pytest.mark.parametrize("meets", [False, True])
def test_latent_attention_races_only_with_writes_to_its_tokens(device, meets):
    params = mla()
    arrays = npu.testing.make_inputs(params, dtype="float16", lengths=[5])
    inputs = npu.testing.to_device(params, arrays, device)
    tokens = [device.tensor(np.ones((1, 1, width), np.float16)) for width in (512, 64)]
    slots = device.tensor(np.int32([arrays["blockTables"][0, 0] * 128 + 5 - meets]))
    write = npu.Operation(npu.ops.ReshapeAndCache(), device)
    with device.stream():
        npu.Operation(params, device)(*inputs)
    with found("stream.race") if meets else contextlib.nullcontext():
        write(*tokens, *inputs[2:4], slots)
