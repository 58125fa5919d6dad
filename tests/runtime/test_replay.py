"""Capture and replay: by the caller round ordinary launches, and in graph launch mode."""

import numpy as np
import pytest
from helpers import Decode, found, mla, refused

import sim_npu as npu
from sim_npu import testing


def expected(it, **changes):
    return testing.reference(it.params, it.arrays | changes)


def test_a_capture_runs_nothing_and_a_replay_reads_the_buffers_as_they_are_then(it, device):
    with device.stream().capture() as recording:
        (out,) = it.op(*it.inputs)
    assert not out.numpy().any()
    for query in (it.arrays["query"], -it.arrays["query"]):
        device.copy(it.inputs[0], query)
        recording.replay()
        testing.assert_close(out, expected(it, query=query))


def test_lengths_are_frozen_until_the_task_is_updated():
    device = npu.Device()
    it, stream = Decode(device), device.stream()
    with stream.capture() as recording, stream.group() as group:
        it.op(*it.inputs, out=it.out)
    it.arrays["contextLens"][0] = 7
    recording.replay()
    testing.assert_close(it.out, it.expected)
    assert [(f.rule, f.severity) for f in device.findings] == [
        ("launch.stale-host-data", "warning")
    ]
    device.sanitizer.clear()
    with device.stream().update(group):
        it.op(*it.inputs, out=it.out)
    testing.assert_close(it.out, it.expected)
    recording.replay()
    testing.assert_close(it.out, expected(it))
    assert device.findings == []


def test_a_replay_may_come_before_its_update(it, device):
    stream, side, event = device.stream(), device.stream(), npu.Event(external=True)
    with stream.capture() as recording:
        event.wait(stream)
        with stream.group() as group:
            it.op(*it.inputs, out=it.out)
    for length in (3, 129):
        lengths = np.int32([length, 2])
        recording.replay()
        with side.update(group):
            it.op(*it.inputs[:5], npu.host_tensor(lengths), out=it.out)
        event.record(side)
        testing.assert_close(it.out, expected(it, contextLens=lengths))
    with refused("RT_PARAM_INVALID", "runtime", "capture.update"), side.update(group):
        pass


def test_a_replaced_buffer_is_a_finding(it, device):
    it.op.setup(it.pack)
    with device.stream().capture() as recording:
        it.op.execute(it.pack)
    recording.replay()
    it.pack.inputs[0] = device.tensor(it.arrays["query"])
    with found("replay.other-buffer", "warning", "query"):
        recording.replay()
    del it.inputs[0]
    with found("replay.replaced-buffer", match="query"):
        recording.replay()


def test_what_a_capture_allocated_is_its_own_to_keep(it, device):
    with device.stream().capture() as recording:
        (out,) = it.op(it.op(*it.inputs)[0], *it.inputs[1:])
    recording.replay()
    np.testing.assert_array_equal(
        out.numpy(), it.op(it.op(*it.inputs)[0], *it.inputs[1:])[0].numpy()
    )


@pytest.fixture
def graph(it, device):
    context = npu.Context(device, streams=[device.default_stream], launch_mode="graph")
    it.op.setup(it.pack, context=context)
    it.op.execute(it.pack, context=context)
    testing.assert_close(it.out, it.expected)
    return context


def test_graph_mode_reads_lengths_at_every_execute(it, graph):
    it.arrays["contextLens"][:] = 129, 1
    it.op.execute(npu.VariantPack())
    testing.assert_close(it.out, expected(it))


def test_graph_mode_takes_addresses_from_setup_and_not_from_execute(it, graph, device):
    other = npu.VariantPack(it.inputs, [device.empty(it.out.desc)])
    with found("replay.other-buffer", "warning", "attenOut"):
        it.op.execute(other)
    with found("launch.stale-host-data", "warning"):
        it.op.execute(npu.VariantPack([*it.inputs[:5], npu.host_tensor([1, 1])], [it.out]))
    it.op.setup(other, context=graph)
    it.op.execute(other)
    testing.assert_close(other.outputs[0], it.expected)


def test_graph_mode_refuses_new_descriptors_and_stays_usable(it, graph, device):
    wider = [*it.inputs[:4], device.tensor(np.zeros((2, 9), np.int32)), it.inputs[5]]
    for pack in (npu.VariantPack(wider, [it.out]), npu.VariantPack(it.inputs, [])):
        with refused("TENSOR_DIM", "setup", "replay.descriptors"):
            it.op.setup(pack, context=graph)
    it.op.execute(it.pack)
    hostless = npu.VariantPack([*it.inputs[:5], device.tensor([1, 1])], [it.out])
    it.op.setup(hostless, context=graph)
    with refused("INVALID_PARAM", "execute", "mla.host-lengths"):
        it.op.execute(hostless)


def test_lengths_that_call_for_another_kernel_than_the_captured_one():
    device, params = npu.Device(), mla(calc_type="spec", cache_mode="int8_nzcache")
    context = npu.Context(device, streams=[device.default_stream], launch_mode="graph")
    inputs = testing.make_inputs(params, lengths=[9, 9], q_lengths=1)
    op, tensors = npu.Operation(params, device), testing.to_device(params, inputs, device)
    op(*tensors, context=context)
    op(*tensors, context=context)
    assert device.findings == []
    inputs["qSeqlen"][:] = 2, 0
    with pytest.raises(npu.UnsupportedError, match="captured on the table path"):
        op(*tensors, context=context)
    inputs["qSeqlen"][:] = 1
    op(*tensors, context=context)


@pytest.mark.parametrize("options", [{"launch_mode": 2}, {"tiling_blocks": 31}])
def test_bad_context_options(device, options):
    with refused("INVALID_PARAM", "runtime"):
        npu.Context(device, **options)
