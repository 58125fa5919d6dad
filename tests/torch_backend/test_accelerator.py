"""PyTorch's device-neutral API, one-rank HCCL, and the names that clients only import."""

import importlib

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
dist = torch.distributed


def test_the_accelerator_reports_the_devices_memory(device):
    free, total = torch.accelerator.get_memory_info()
    held = torch.empty(1 << 20, dtype=torch.uint8, device="npu")
    assert torch.accelerator.get_memory_info() == torch.npu.mem_get_info()
    assert free - torch.accelerator.get_memory_info()[0] >= held.numel()
    assert torch.accelerator.memory_allocated() == device.memory.in_use
    assert total == device.memory.capacity


def test_a_neutral_stream_is_one_of_the_devices(device):
    side, default = torch.Stream(), torch.accelerator.current_stream()
    torch.accelerator.set_stream(side)
    assert device.current_stream.id == side.stream_id != default.stream_id
    torch.accelerator.set_stream(default)
    assert isinstance(torch.npu.Stream(), torch.Stream)
    assert isinstance(torch.npu.Event(), torch.Event)
    assert torch.Stream("cpu").device.type == "cpu"


@pytest.mark.parametrize("waits", [True, False])
def test_a_neutral_event_orders_two_streams(device, waits):
    device.sanitizer.mode = "warn"
    x, event = torch.zeros(4, device="npu"), torch.Event()
    event.record()
    with torch.Stream("npu") as side:
        if waits:
            side.wait_event(event)
        x.add_(1)
    assert bool(device.findings) != waits


def test_a_generator_has_its_own_state():
    first, second = (torch.Generator(device="npu").manual_seed(3) for _ in range(2))
    drawn = torch.randn(5, generator=first, device="npu")
    torch.randn(5, device="npu")
    assert torch.equal(drawn, torch.randn(5, generator=second, device="npu"))
    assert (first.device.type, torch.Generator().device.type) == ("npu", "cpu")
    assert isinstance(torch.default_generator, torch.Generator)


@pytest.mark.parametrize(
    "name",
    [
        "torch_npu.profiler.dynamic_profile.step",
    ],
)
def test_a_name_that_is_only_imported_refuses_to_run(name):
    module, _, leaf = name.rpartition(".")
    with pytest.raises(npu.UnsupportedError, match=leaf):
        getattr(importlib.import_module(module), leaf)()


def test_a_function_with_dynamic_shapes_may_ask_for_the_stream_between_graphs():
    """Without `fullgraph`, the compiler also takes up the frames that its own code calls."""
    compiled = torch.compile(lambda x: x + 1, backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(2, 4).npu()).sum() == 16
