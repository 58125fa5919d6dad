"""Questions on memory, streams, events and graphs."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from sim_npu.probe.script.asking import control, full, question, torch, zeros


def elapsed(*, timing: bool, stream: Any = None) -> bool:
    start, end = torch.npu.Event(enable_timing=timing), torch.npu.Event(enable_timing=timing)
    start.record()
    end.record(stream)
    torch.npu.synchronize()
    return start.elapsed_time(end) >= 0


def captured(work: Callable[[], Any]) -> Any:
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        return graph, work()


def replays_differ(draw: Callable[[Any], Any]) -> bool:
    x = full([64], 0.5, "float32")
    with control():
        captured(lambda: x + 1)
    graph, y = captured(lambda: draw(x))
    graph.replay()
    before = y.cpu()
    graph.replay()
    return not torch.equal(before, y.cpu())


@question("differences.md: The memory on offer is one figure for each chip", within=0.25)
def total_memory() -> Any:
    """A program is offered the GiB that the chip's profile gives, which is less than nominal."""
    return torch.npu.mem_get_info()[1] / 2**30


@question("torch.md: a request gains 32 bytes and is rounded up to 512")
def block_size() -> Any:
    """Tensors of 480 and 481 bytes take blocks of 512 and 1024."""

    def taken(size: int) -> int:
        before = torch.npu.memory_allocated()
        _held = torch.empty(size, dtype=torch.uint8, device="npu")
        return torch.npu.memory_allocated() - before

    return [taken(480), taken(481)]


@question("probe.md: Attribute 601 of `acl.rt.get_device_info`")
def architecture() -> Any:
    """`acl.rt.get_device_info(0, 601)` gives 2201 on an A2 or A3, and 2002 on a 310P."""
    with control():
        value, status = importlib.import_module("acl").rt.get_device_info(0, 601)
        if status:
            raise LookupError(f"this CANN answers with the status {status}")
    return value


@question("torch.md: only if it is `non_blocking` and the host side is pinned")
def pageable_copy() -> Any:
    """A non-blocking copy from memory that is not pinned has read its source when it returns.

    If not, a client that refills a NumPy buffer has a race that sim-npu misses. The copy takes
    milliseconds to reach the last element, which the host changes in microseconds.
    """
    host = torch.zeros(2**24)
    copy = host.to("npu", non_blocking=True)
    host[-1] = 1
    return copy.cpu()[-1].item()


@question("torch.md: new ones come in turn from a pool of 32")
def stream_pool() -> Any:
    """New streams come from a pool of 32, so the 33rd is the first again."""
    streams = [torch.npu.Stream() for _ in range(100)]
    return len({stream.npu_stream for stream in streams})


@question("event.elapsed")
def untimed_events() -> Any:
    """Elapsed time is refused unless the events were made with `enable_timing`."""
    with control():
        elapsed(timing=True)
    return elapsed(timing=False)


@question("event.elapsed")
def events_on_two_streams() -> Any:
    """Elapsed time is refused for events on two streams, which CUDA allows."""
    with control():
        elapsed(timing=True)
    return elapsed(timing=True, stream=torch.npu.Stream())


@question("capture.generator")
def random_replay() -> Any:
    """`exponential_` draws afresh at each replay, as sampling inside a graph needs."""
    return replays_differ(lambda x: x.exponential_())


@question("capture.uncapturable")
def captured_bernoulli() -> Any:
    """`bernoulli` cannot be captured."""
    return replays_differ(torch.bernoulli)


@question("capture.too-many-graphs", within=256, risky=True)
def graph_count() -> Any:
    """About 2048 graphs can be alive at once. Asking takes every stream that the device has."""
    x, stream, graphs = zeros(1), torch.npu.Stream(), []

    def capture() -> None:  # `torch.npu.graph` would collect garbage each time.
        graph = torch.npu.NPUGraph()
        graph.capture_begin()
        x.add_(1)
        graph.capture_end()
        graphs.append(graph)

    torch.npu.synchronize()
    with torch.npu.stream(stream):
        with control():
            capture()
        try:
            while len(graphs) < 2400:
                capture()
        except RuntimeError:
            return len(graphs)
    return "no limit"
