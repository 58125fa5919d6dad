"""Buffers go when their handles do, with no help from the collector; and what is left is sound."""

import contextlib
import gc
import weakref

import pytest
from helpers import mla

import sim_npu as npu
from sim_npu.device.memory import accounts as memory
from sim_npu.device.tasks.task import Work


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_an_event_does_not_keep_its_recording(device):
    a, b = device.tensor([1]), device.tensor([2])
    stream, event = device.stream(), npu.Event()
    with stream.capture() as recording:
        device.copy(a, b, stream=stream)
        event.record(stream)
    del a, b, recording
    assert device.memory.in_use == 0
    stream.wait_event(event)


def test_a_failure_under_a_trace_keeps_no_buffer(device):
    a, b = device.tensor([1]), device.tensor([2])
    device.free(b)
    with device.trace() as trace, contextlib.suppress(npu.SanitizerError):
        device.copy(a, b, stream=device.default_stream)
    buffer = weakref.ref(a.buffer)
    del a
    assert trace.summary().failures == 1
    assert buffer() is None


def test_a_refused_replay_in_graph_mode_keeps_no_buffer(device):
    params = mla(calc_type="prefill", kv_head_num=16)
    arrays = npu.testing.make_inputs(params, dtype="float16", lengths=[5])
    graph = npu.Context(device, streams=[device.default_stream], launch_mode="graph")
    before = device.memory.in_use
    op, inputs = npu.Operation(params, device), npu.testing.to_device(params, arrays, device)
    with device.default_stream.capture():
        op(*inputs, context=graph)
    inputs[list(op.signature.slots).index("qSeqLen")].host[:] = 0
    with pytest.raises(npu.LaunchError, match="prefill-work"):
        op(*inputs, context=graph)
    del op, inputs
    assert device.memory.in_use == before


def test_a_release_during_an_allocation_is_counted(device, monkeypatch):
    garbage = [device.tensor([1])]

    def collecting_max(*values):
        garbage.clear()
        return max(values)

    monkeypatch.setattr(memory, "max", collecting_max, raising=False)
    device.tensor([2])
    assert device.memory.in_use == 0


def test_an_interrupt_is_not_taken_for_a_hang(device):
    def interrupt():
        raise KeyboardInterrupt

    a, b, stream = device.tensor([1]), device.tensor([2]), device.stream()
    with stream.capture() as recording:
        stream.submit(Work("interrupted", interrupt))
        device.copy(a, b, stream=stream)
    with pytest.raises(KeyboardInterrupt):
        recording.replay()
    device.synchronize()
    assert a.numpy() == [2]


def test_a_stream_that_is_gone_still_orders_what_it_waited_for(device):
    a, b, c = (device.tensor([value]) for value in (1, 2, 3))
    first, second = device.stream(), device.stream()
    device.copy(b, a, stream=first)
    second.wait_stream(first)
    device.copy(c, b, stream=second)
    del second
    gc.collect()
    c.numpy()
    device.copy(a, b, stream=device.default_stream)
    assert not device.findings
