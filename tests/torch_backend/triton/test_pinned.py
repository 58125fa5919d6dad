"""A kernel's use of pinned memory gets the verdicts that a copy's does."""

import pytest

from tests.helpers import found

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from sim_npu.torch_backend.tensors import transfers  # noqa: E402
from tests.torch_backend.triton.test_accesses import copy, gather, ramp, zeros  # noqa: E402

RAMP = list(range(8))
USES = {
    "load": lambda host, x: copy[(1,)](host, x, 8, 8),
    "store": lambda host, x: copy[(1,)](x, host, 8, 8),
    "upload": lambda host, x: x.copy_(host, non_blocking=True),
    "download": lambda host, x: host.copy_(x, non_blocking=True),
}
WRITES = ("store", "download")


def pinned(size=8):
    return torch.zeros(size).pin_memory()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("second", USES)
@pytest.mark.parametrize("first", USES)
def test_two_streams_need_an_order_if_either_writes(first, second, ordered, device):
    device.sanitizer.mode = "warn"
    host, one, other, side = pinned(), ramp(), ramp() + 1, torch.npu.Stream()
    torch.npu.synchronize()
    USES[first](host, one)
    if ordered:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        USES[second](host, other)
    torch.npu.synchronize()
    rules = [each.rule for each in device.findings]
    if ordered or not (first in WRITES or second in WRITES):
        assert not rules
        last = [*range(1, 9)] if second in WRITES else RAMP if first in WRITES else [0] * 8
        assert host.tolist() == other.tolist() == last
    else:
        assert rules == ["stream.race" if second in WRITES else "copy.read-too-soon"]


def test_only_the_bytes_that_were_used_count():
    host, x, out = pinned(24), ramp(), zeros()
    torch.npu.synchronize()
    copy[(1,)](x, host, 8, 8, 2)
    with torch.npu.stream(torch.npu.Stream()):
        copy[(1,)](x, host[1:], 8, 4, 2)
        host[16:].copy_(x, non_blocking=True)
        copy[(1,)](host[9:], out, 1, 8)
    assert host[11].item() == 0
    with found("copy.read-too-soon"):
        host[10].item()


def test_memory_that_is_reached_by_address_counts():
    host, x, out = pinned(), ramp(), zeros()
    table = torch.tensor([host[3:].data_ptr()]).npu()
    torch.npu.synchronize()
    host.copy_(x, non_blocking=True)
    gather[(1,)](table, out, 1)
    with torch.npu.stream(torch.npu.Stream()), found("copy.read-too-soon", match="gather at"):
        gather[(1,)](table, zeros(), 1)
    assert out[0].item() == 3


@pytest.mark.parametrize("replayed", [False, True])
def test_the_host_must_wait_for_what_a_kernel_stores(replayed):
    host, x, graph = pinned(16), ramp(), torch.npu.NPUGraph()

    def launch():
        copy[(1,)](x, host[8:], 8, 8)

    if replayed:
        with torch.npu.graph(graph):
            launch()
        launch = graph.replay
    launch()
    assert host[:8].tolist() == [0] * 8
    with found("copy.read-too-soon", match="tolist at .* uses the pinned output of copy at"):
        host.tolist()
    launch()
    torch.npu.current_stream().record_event().synchronize()
    assert type(host) is torch.Tensor
    assert host[8:].tolist() == RAMP


def test_a_launch_does_not_count_as_waiting_for_a_copy():
    host, x = pinned(), ramp()
    USES["download"](host, x)
    USES["load"](host, zeros())
    with found("copy.read-too-soon", match="destination of device to host"):
        host.tolist()


def test_the_host_may_refill_what_kernels_load_and_their_uses_do_not_pile_up():
    host, out = pinned(), zeros()
    for step in range(5):
        host.fill_(step)
        USES["load"](host, out)
    assert len(transfers.pinned_of(host).transfers) == 1
    assert out.tolist() == [4] * 8
    assert transfers.pinned_of(host) is None
