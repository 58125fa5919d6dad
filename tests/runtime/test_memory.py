"""The memory sanitizer: each finding, beside a twin that stays silent."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import Decode, found, mla, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.runtime import hazards

HERE = r"allocated at .*test_memory.py:\d+"


def test_poison_in_a_used_table_entry_is_reported_and_in_a_spare_one_is_not(it, device):
    it.inputs[4] = table = device.empty(it.inputs[4].desc)
    device.copy(table, it.arrays["blockTables"].ravel()[:2])
    with found("memory.poisoned-index", match=f"sequence 1, position 0 is .*{HERE}"):
        it.op(*it.inputs)
    device.copy(table, it.arrays["blockTables"].ravel()[:3])
    testing.assert_close(it.op(*it.inputs), it.expected)


def test_poison_follows_copies_into_attended_keys(it, device):
    device.copy(it.inputs[2], device.empty(it.inputs[2].desc))
    with found("cache.unwritten-slot", match=f"sequence 0, position 0 .*{HERE}"):
        it.op(*it.inputs)


def test_poison_passes_through_a_query_row_and_is_reported_as_a_key(device):
    params = mla(1, calc_type="prefill")
    op, inputs = npu.Operation(params, device), testing.make_inputs(params, lengths=[3, 4])
    q, q_rope, k, *rest = testing.to_device(params, inputs, device)
    op(q, q_rope, op(q, q_rope, k, *rest)[0], *rest)
    partly = device.empty(q.desc)
    device.copy(partly, inputs["query"][:5])
    (out,) = op(partly, q_rope, k, *rest)
    with found("memory.poisoned-key", match=f"sequence 1, position 2 .*{HERE}"):
        op(q, q_rope, out, *rest)


def test_a_replay_checks_its_memory_again_only_once_a_buffer_is_freed(it, device, monkeypatch):
    checks, real = [], hazards.memory_hazards
    monkeypatch.setattr(hazards, "memory_hazards", lambda *a: checks.append(a) or real(*a))
    with device.stream().capture() as recording:
        outputs = it.op(*it.inputs)
    for _ in range(3):
        recording.replay()
    testing.assert_close(outputs, it.expected)
    assert len(checks) == 1
    device.free(it.inputs[2])
    for _ in range(2):
        with found("memory.use-after-free"):
            recording.replay()


def test_free(it, device):
    it.op(*it.inputs)
    cache, before = it.inputs[2], device.memory.in_use
    device.free(cache)
    assert before - device.memory.in_use == cache.data_size + 32
    for use in (lambda: it.op(*it.inputs), cache.numpy, lambda: device.copy(cache, [1])):
        with found("memory.use-after-free", match=r"freed at .*test_memory.py:\d+"):
            use()
    with found("memory.double-free"):
        device.free(cache)
    with refused("ACL_ERROR_INVALID_PARAM", "runtime"):
        device.free(npu.Tensor())
    with refused("RT_PARAM_INVALID", "runtime"):
        device.free(npu.Device().tensor([1]))
    device.memory.reset_peak()
    assert device.memory.peak == device.memory.in_use < before


def test_an_output_may_not_overlap_an_input(it):
    with found("memory.overlap", match=r"attenOut\): overlaps input 0 \(query"):
        it.op(*it.inputs, out=it.inputs[0])
    testing.assert_close(it.op(*it.inputs, out=it.out), it.expected)


def test_host_lengths_edited_between_setup_and_execute(it):
    it.op.setup(it.pack)
    it.op.execute(it.pack)
    it.arrays["contextLens"][1] = 4
    with found("launch.stale-host-data", "warning", "position 1 is now 4, but the launch has 5"):
        it.op.execute(it.pack)
    it.op.setup(it.pack)
    it.op.execute(it.pack)


def test_a_descriptor_that_differs_at_execute(it):
    it.op.setup(it.pack)
    it.inputs[0].desc = npu.TensorDesc("float16", (32, 512))
    with found("launch.changed-descriptor", "warning", r"\[2, 16, 512\].*\[32, 512\]"):
        it.op.execute(it.pack)


def test_launches_on_two_streams_race_unless_ordered(it, device):
    side = device.stream()
    (out,) = it.op(*it.inputs)
    with side:
        with found("stream.race", match="MultiLatentAttention at .* MultiLatentAttention at"):
            it.op(out, *it.inputs[1:])
        side.wait_stream(device.default_stream)
        it.op(out, *it.inputs[1:])


def test_ten_thousand_launches_leave_memory_flat():
    device, params = npu.Device(), mla(8)
    op = npu.Operation(params, device)
    *tensors, _ = testing.to_device(params, testing.make_inputs(params, lengths=[128]), device)

    def after(launches):
        for step in range(launches):
            op(*tensors, npu.host_tensor([1 + step % 128]))
        gc.collect()
        return device.memory.in_use, len(jax.live_arrays()), len(gc.get_objects())

    *settled, objects = after(200)
    *later, more_objects = after(9000)
    tracemalloc.start()
    after(800)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert later == settled
    assert more_objects - objects < 500 and grown < 256 << 10


@pytest.mark.parametrize("own_streams", [False, True])
def test_eight_threads_get_the_results_of_one(device, own_streams):
    it = Decode(device)

    def launch(length):
        with device.stream() if own_streams else device.default_stream:
            return it.op(*it.inputs[:5], npu.host_tensor([length, 5]))[0].numpy()

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(launch, range(1, 130)))
    np.testing.assert_array_equal(together, [launch(length) for length in range(1, 130)])


def test_a_whole_launch_keeps_no_tensor_alive(it, device):
    it.op(*it.inputs)
    before = device.memory.in_use
    it.op(device.tensor(it.arrays["query"]), *it.inputs[1:])
    assert device.memory.in_use == before
    assert it.op.cost().flops == 2 * 16 * 1088 * 135
