"""What a kernel may touch, and kernels as stream tasks."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.tensor.shadow import Mark, Shadow
from sim_npu.tensor.sparse_shadow import SparseShadow
from tests.helpers import found, line_of

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from tests.torch_backend.test_poison import marks  # noqa: E402


@triton.jit
def copy(source, target, loaded, stored, step=1, N: tl.constexpr = 8):
    lanes = tl.arange(0, N)
    values = tl.load(source + lanes, mask=lanes < loaded, other=0)
    tl.store(target + lanes * step, values, mask=lanes < stored)


@triton.jit
def gather(table, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, tl.load(tl.load(table + lanes).to(tl.pointer_type(tl.float32))))


def ramp(size=8):
    return torch.arange(size, dtype=torch.float32).npu()


def zeros(size=8):
    return torch.zeros(size, device="npu")


@pytest.mark.parametrize("step", [2, -1, 1 << 40])
def test_a_stray_store_names_the_kernel_and_line_and_is_left_out(step):
    target = zeros()
    with pytest.raises(npu.SanitizerError) as error:
        copy[(1,)](ramp() + 1, target, 8, 8, step)
    (finding,) = error.value.findings
    assert (finding.rule, finding.severity) == ("triton.stray-store", "error")
    assert "Triton kernel copy stores" in finding.message
    assert f"{line_of(copy.fn, 'tl.store')} outside the storage of target" in finding.message
    assert target[0].item() == 1


def test_a_pointer_may_not_stray_into_another_argument():
    source, target = ramp(), zeros()
    with pytest.raises(npu.SanitizerError, match=r"triton\.stray-store"):
        copy[(1,)](source, target, 8, 2, (source.data_ptr() - target.data_ptr()) // 4)
    assert source.tolist() == list(range(8))


def test_a_storage_is_named_by_all_the_arguments_that_share_it():
    with found("triton.stray-store", match=r"storage of source and target \(element 12 of 12"):
        copy[(1,)](*zeros(12).split(8), 8, 8)
    with found("triton.stray-store", match=r"storage of target \(element 0 of 0"):
        copy[(1,)](zeros(0), zeros(0), 0, 8)


def test_nothing_crashes_with_the_sanitizer_off(device):
    @triton.jit
    def wild(x):
        far = x + (1 << 40)
        tl.store(x, tl.load(far) + tl.atomic_add(far, 1) + tl.atomic_cas(far, 0, 1) + 3)

    device.sanitizer.mode = "off"
    x = torch.zeros(1, dtype=torch.int32, device="npu")
    wild[(1,)](x)
    assert x.item() == 3


@triton.jit
def window(source, out, first, HOW: tl.constexpr):
    """Of eight lanes, the first four are meant."""
    lanes = tl.arange(0, 8)
    values = tl.load(source + first + lanes)
    if HOW == "discarded":
        tl.store(out + lanes, tl.where(lanes < 4, values, 0))
    elif HOW == "masked":
        tl.store(out + lanes, values, mask=lanes < 4)
    elif HOW == "negated":
        tl.store(out + lanes, -values)
    elif HOW == "atomic":
        tl.atomic_add(out, tl.sum(values))
    elif HOW == "address":
        tl.store(out + lanes, tl.load(source + values.to(tl.int32)), mask=lanes < 4)
    elif tl.sum(values) > 0:
        tl.store(out, 1)


# With its 32 spare bytes, a tensor of 120 floats fills a block of 512, and one of 121 takes two.
@pytest.mark.parametrize(
    ("size", "first", "outside"),
    [(8, -1, 1), (120, 120, 0), (120, 121, 1), (121, 248, 0), (121, 252, 4), (8, 1 << 40, 8)],
)
def test_a_load_outside_the_allocators_block_is_an_error_though_it_is_discarded(
    size, first, outside, device
):
    device.sanitizer.mode = "warn"
    window[(1,)](zeros(size), zeros(), first, "masked")
    strays = [each for each in device.findings if each.rule == "triton.stray-load"]
    assert [each.severity for each in strays] == ["error"] * (outside > 0)
    for each in strays:
        assert f"window loads {outside} element" in each.message
        assert f"{line_of(window.fn, 'values =')} outside the storage of source" in each.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_padding_may_be_loaded_but_not_used(dtype):
    source, out = ramp(4).to(dtype), zeros().to(dtype)
    for how in ("discarded", "masked"):
        window[(1,)](source, out, 0, how)
        assert out.tolist() == [0, 1, 2, 3, 0, 0, 0, 0]
    loads = f"loads 4 elements at {line_of(window.fn, 'values =')} outside the storage of source"
    for how in ("negated", "atomic", "address", "branch"):
        with found("triton.stray-value", match=loads):
            window[(1,)](source, out, 0, how)


def test_what_comes_from_the_padding_is_stored_as_poison(device):
    device.sanitizer.mode = "warn"
    window[(1,)](ramp(6).int(), out := zeros().int(), 0, "negated")
    assert marks(out).tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize(
    ("how", "rule"), [("gather", "value"), ("extract", "value"), ("insert", "slice")]
)
def test_an_index_must_stay_inside_its_block(how, rule):
    @triton.jit
    def index(x, at, HOW: tl.constexpr):
        block = tl.load(x + tl.arange(0, 8))
        if HOW == "gather":
            tl.store(x + tl.arange(0, 2), tl.gather(block, at + tl.arange(0, 2), 0))
        elif HOW == "extract":
            tl.store(x + tl.arange(0, 2), tl.extract_slice(block, [at], [2], [1]))
        else:
            ones = tl.full((2,), 1, tl.float32)
            tl.store(x + tl.arange(0, 8), tl.insert_slice(block, ones, [at], [2], [1]))

    index[(1,)](ramp(), 6, how)
    with found(f"triton.stray-{rule}", match="outside its block"):
        index[(1,)](ramp(), 7, how)


def test_an_nz_tensor_is_neither_read_nor_written_as_if_it_were_nd():
    import torch_npu

    tiled = torch_npu.npu_format_cast(zeros(1024).half().view(32, 32), 29)
    for source, target, name in ((tiled, zeros(), "source"), (ramp(), tiled[1], "target")):
        with found("triton.nz-tensor", match=f"uses {name}, which is in the NZ format"):
            copy[(1,)](source, target, 8, 8)
    with found("triton.nz-tensor", match="by address"):
        gather[(1,)](torch.tensor([tiled.data_ptr()]).npu(), zeros(), 1)
    copy[(1,)](tiled, zeros(), 0, 8)
    copy[(1,)](torch_npu.npu_format_cast(tiled, 2), zeros(), 8, 8)


def test_masked_lanes_the_rest_of_a_storage_and_empty_tensors_are_no_findings():
    target = zeros(12)
    copy[(1,)](ramp(6)[2:3], target[4:5], 4, 8)
    copy[(1,)](zeros(0), zeros(0), 0, 0)
    assert target.tolist() == [0] * 4 + [2, 3, 4, 5] + [0] * 4


def test_addresses_in_a_table_may_point_into_any_live_device_or_pinned_tensor():
    first, second, pinned, out = ramp(), ramp() * 10, torch.full((2,), 7.0).pin_memory(), zeros(3)
    table = torch.tensor([each[1:].data_ptr() for each in (first, second, pinned)]).npu()
    gather[(1,)](table, out, 3)
    assert out.tolist() == [1, 10, 7]
    table[1] = 64
    with pytest.raises(npu.SanitizerError, match=r"outside every live tensor \(address 0x40,"):
        gather[(1,)](table, out, 3)


def test_a_host_tensor_must_be_pinned(device):
    target = torch.zeros(8).pin_memory()
    copy[(1,)](ramp(), target, 8, 8)
    torch.npu.synchronize()
    assert target.tolist() == list(range(8))
    device.sanitizer.mode = "raise"
    for loaded in (8, 0):
        with found("triton.host-tensor", match="uses source, which is on the host"):
            copy[(1,)](torch.ones(8), zeros(), loaded, 8)
    copy[(1,)](torch.ones(0), zeros(), 0, 8)


def test_any_object_with_an_address_and_a_dtype_is_a_pointer():
    source, target = ramp(), zeros()
    copy[(1,)](SimpleNamespace(data_ptr=source.data_ptr, dtype=source.dtype), target, 8, 8)
    assert target.tolist() == list(range(8))


@pytest.mark.parametrize("size", [16, 1 << 26])
def test_only_what_is_stored_counts_as_written(size):
    from sim_npu.torch_backend.tensors import memory

    target = torch.empty(size * 8, device="npu")
    copy[(1,)](ramp(), target, 8, 3, 16)
    marks = memory.buffer(target).shadow.read(4, torch.arange(0, 64, 8).numpy())
    assert marks.tolist() == [Mark.WRITTEN, Mark.POISON] * 3 + [Mark.POISON] * 2


@triton.jit
def put_evens(source, target, N: tl.constexpr = 1024):
    lanes = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(target + 2 * lanes, tl.load(source + lanes))


def test_a_store_of_too_many_runs_to_keep_has_exact_marks_and_still_races(device, monkeypatch):
    from sim_npu.torch_backend.triton import uses

    monkeypatch.setattr(uses, "_MOST_RUNS", 1 << 12)
    device.sanitizer.mode, size = "warn", 1 << 20
    source, target = (torch.empty(n * size, dtype=torch.int8, device="npu") for n in (1, 3))
    source[:-5].fill_(1)
    target[-1].fill_(1)
    put_evens[(1,)](source, target)
    torch.npu.synchronize()
    tracemalloc.start()
    try:
        put_evens[(size // 1024,)](source, target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 32 * size, "That is what the ledger's rows alone would take."
    with torch.npu.stream(torch.npu.Stream()):
        target[-1].clone()
        assert not device.findings
        target[2 * size - 2].clone()
    assert [each.rule for each in device.findings] == ["stream.race"]
    torch.npu.synchronize()
    expected = torch.ones(3 * size, dtype=torch.bool)
    expected[: 2 * (size - 5) : 2] = expected[-1] = False
    assert torch.equal(marks(target), expected)


@pytest.mark.parametrize("lengths", [[3] * 40, [70_001] * 20, [1, 70_001, 30_000] * 8])
@pytest.mark.parametrize("kind", [Shadow, SparseShadow])
def test_spans_are_marked_exactly_whatever_their_lengths(kind, lengths):
    stops = np.cumsum(np.add(lengths, 5))
    shadow, expected = kind(int(stops[-1]) + 9, Mark.POISON), np.ones(stops[-1] + 9)
    shadow.write_spans(stops - lengths, stops, Mark.WRITTEN)
    for stop, length in zip(stops, lengths, strict=True):
        expected[stop - length : stop] = 0
    assert np.array_equal(shadow.read(1, np.arange(len(expected))), expected)


def test_a_launch_is_traced_under_its_name_and_keeps_no_memory(device, tmp_path):
    before = device.memory.in_use
    with device.trace() as trace:
        copy[(1,)](ramp(), zeros(), 8, 8)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events].count("copy") == 1
    assert device.memory.in_use == before


def test_a_capture_records_the_launch_and_a_replay_reads_new_data():
    source, target, graph = ramp(), zeros(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        copy[(1,)](source, target, 8, 8)
    assert not target.any()
    source.fill_(3)
    graph.replay()
    assert target.tolist() == [3] * 8
    del source
    with pytest.raises(npu.SanitizerError, match=r"replay\.replaced-buffer"):
        graph.replay()


def test_races_follow_what_was_really_read_and_written():
    source, target = ramp(), zeros(16)
    torch.npu.synchronize()
    copy[(1,)](source, target, 8, 8, 2)
    with torch.npu.stream(torch.npu.Stream()):
        copy[(1,)](source, target[1:], 8, 8, 2)
        with pytest.raises(npu.SanitizerError, match=r"copy at .* reads .* that copy at .* writes"):
            copy[(1,)](target, zeros(), 8, 8)
