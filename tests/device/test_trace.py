"""Traces and their summaries."""

import dataclasses
import json
import threading

import numpy as np
import pytest
from helpers import Decode, mla

import sim_npu as npu
from sim_npu.device.tasks.task import Work


def load(path):
    """The events, each with its track's name."""
    events = json.loads(path.read_text("ascii"), parse_constant=pytest.fail)["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [event | {"track": tracks[event["tid"]]} for event in events if event["ph"] != "M"]


def test_tracks_replays_and_totals(device, tmp_path):
    it, side = Decode(device), device.stream()
    with side.capture() as recording:
        it.op(*it.inputs, out=it.out)
    with device.trace(tmp_path / "t.json") as trace:
        it.op(*it.inputs, out=it.out)
        it.out.numpy()
        recording.replay(side)
        device.copy(device.empty(it.out.desc), it.out, stream=side)
        device.synchronize()
    it.out.numpy()
    events = load(tmp_path / "t.json")
    spans = [event for event in events if event["ph"] == "X"]
    assert [(span["track"], span["name"]) for span in spans] == [
        ("stream 0", it.params.name),
        ("host", "device to host"),
        ("stream 1", f"{it.params.name} (replay)"),
        ("stream 1", "device to device"),
        ("host", "synchronize device"),
    ]
    flops, nbytes = 2 * 16 * (576 + 512) * 135, 2 * (135 * 576 + 2 * 16 * (576 + 512))
    args, summary = spans[0]["args"], trace.summary()
    assert (args["flops"], args["bytes"]) == (flops, nbytes)
    assert args["lower_bound_us"] == pytest.approx(nbytes / 1.6e6)
    assert __file__ in args["from"]
    totals = summary.operators[it.params.name]
    assert (totals.count, totals.flops, totals.bytes) == (2, 2 * flops, 2 * nbytes)
    assert summary.blocking_transfers == 1
    assert summary.blocking_bytes == spans[3]["args"]["bytes"] == it.out.desc.nbytes
    memory = [event["args"]["bytes"] for event in events if event["ph"] == "C"]
    assert memory[0] == memory[-1] == device.memory.in_use
    assert summary.peak_memory_bytes == max(memory) == memory[0] + it.out.desc.nbytes + 32


@pytest.mark.parametrize(("mode", "peak"), [("krope_ctkv", 353.9e12), ("int8_nzcache", 707.8e12)])
def test_without_a_bandwidth_the_bound_is_arithmetic_at_the_operands_peak(device, mode, peak):
    device = npu.Device(dataclasses.replace(device.chip, bandwidth=None))
    params = mla(cache_mode=mode)
    inputs = npu.testing.make_inputs(params, dtype="float16", lengths=[130, 5])
    with device.trace() as trace:
        npu.testing.launch(params, inputs, device)
    totals = trace.summary().operators[params.name]
    assert totals.flops / totals.lower_bound_seconds == pytest.approx(peak, rel=1e-3)
    assert "arithmetic alone" in str(trace.summary())


def test_a_failure_is_marked_once_and_saved_even_when_the_trace_is_full(device, tmp_path):
    it = Decode(device)
    device.free(it.inputs[0])
    with pytest.raises(npu.SanitizerError), device.trace(tmp_path / "t.json", max_events=0):
        it.op(*it.inputs)
    assert [(e["ph"], e["track"], e["name"]) for e in load(tmp_path / "t.json")] == [
        ("i", "stream 0", "memory.use-after-free"),
        ("i", "stream 0", "SanitizerError"),
    ]


def test_a_refusal_that_ends_the_block_is_marked(device, tmp_path):
    with pytest.raises(npu.LaunchError), device.trace(tmp_path / "t.json"):
        npu.Operation(mla(), device)()
    assert load(tmp_path / "t.json")[-1]["args"]["rule"] == "tensor.count"


def test_threads_overflow_the_events_and_not_the_totals(device, tmp_path):
    def work():
        for _ in range(50):
            device.tensor(np.zeros(4, np.int32))

    threads = [threading.Thread(target=work) for _ in range(4)]
    before = device.memory.in_use
    with device.trace(tmp_path / "t.json", max_events=10) as trace:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    summary = trace.summary()
    assert summary.blocking_transfers == 200
    assert len(load(tmp_path / "t.json")) + sum(summary.dropped_events.values()) == 1 + 3 * 200
    assert "Dropped events" in str(summary)
    assert device.memory.in_use == before


def test_text_stays_text(device, tmp_path):
    with device.trace(tmp_path / "t.json") as trace:
        (task := Work('"\x1b[2J\n', lambda: None)).place = "\udcff.py:1"
        device.default_stream.submit(task)
    event = load(tmp_path / "t.json")[-1]
    assert (event["name"], event["args"]["from"]) == ('"\x1b[2J\n', r"\udcff.py:1")
    assert "\x1b" not in str(trace.summary())


def test_a_bad_destination_is_refused_before_the_work(device, tmp_path):
    with pytest.raises(ValueError, match="no directory"), device.trace(tmp_path / "no" / "t"):
        pytest.fail("The block ran.")
