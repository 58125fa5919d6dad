"""The caching allocator's figures, and memory that graphs share."""

import sys
from dataclasses import replace

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
MIB = 1 << 20


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize(
    ("nbytes", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (512, 1024, 2 * MIB),
        (MIB - 32, MIB, 2 * MIB),
        (MIB, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_sizes(nbytes, allocated, reserved):
    x = take(nbytes)
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved()) == (allocated, reserved)
    del x
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved()) == (0, reserved)
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(), torch.npu.max_memory_reserved()) == (0, reserved)


def test_fragments_exhaust_the_device_unless_segments_expand(device, monkeypatch):
    npu.torch_backend.install(npu.Device(replace(device.chip, memory_bytes=50 * MIB)))
    kept = [take(9 * MIB) for _ in range(4)]
    del kept[::2]
    with pytest.raises(
        torch.OutOfMemoryError, match=r"NPU out of memory. Tried to allocate 19 MiB"
    ):
        take(19 * MIB)
    assert torch.npu.memory_stats()["num_ooms"] == 1
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    take(19 * MIB)


def test_a_capture_reuses_its_temporaries_and_its_pool_goes_with_it():
    x, graph, weak = (
        torch.ones(MIB).npu(),
        torch.npu.NPUGraph(),
        sys.modules["torch_npu"]._C._weak_ref_tensor,
    )
    torch.npu.empty_cache()
    before = torch.npu.memory_allocated(), torch.npu.memory_reserved()
    with torch.npu.graph(graph):
        kept = [weak(x * n) for n in range(8)]
    torch.npu.empty_cache()
    assert torch.npu.memory_allocated() == before[0]
    assert torch.npu.memory_reserved() == before[1] + 20 * MIB
    graph.replay()
    assert kept[7][0].item() == 7
    with found("memory.overwritten-by-graph"):
        (kept[0] + 1).cpu()
    del graph
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == before[1]
    with found("memory.dangling"):
        kept[7] + 1


def sharing_a_pool():
    """The second graph's result `y` lies where the first has a temporary."""
    x, first, second = torch.ones(4).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        (x * 2).sum()
    with torch.npu.graph(second, pool=first.pool()):
        y = x * 3
    return x, y, first, second


def test_graphs_that_share_a_pool_replay_in_order():
    x, y, first, second = sharing_a_pool()
    first.replay()
    second.replay()
    assert (y + 0).tolist() == [3] * 4
    first.replay()
    assert torch.where(x > 1, y + 0, x).tolist() == [1] * 4  # Which discards it, as padding.
    reads = y.cpu, (y + 0).tolist, y[0].item, lambda: y.to("cpu", non_blocking=True)
    for read in (*reads, y.argmax, y.sum().item, (y > 0).tolist, lambda: x[y.view(torch.int32)]):
        with found("memory.overwritten-by-graph", match="allocator.py.*mul at .*reused"):
            read()
    second.replay()
    assert y.tolist() == [3] * 4


def test_only_the_bytes_that_another_graph_writes_are_lost():
    x, first, second = torch.ones(512).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        torch.empty(512, device="npu")[:128].fill_(7)
    with torch.npu.graph(second, pool=first.pool()):
        y = x * 3
    second.replay()
    first.replay()
    y.add_(1)
    assert y[128:].tolist() == [4] * 384
    with found("memory.overwritten-by-graph"):
        y[:128].tolist()


def test_a_triton_kernel_that_reads_what_a_graph_has_overwritten():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def move(source, target):
        tl.store(target, tl.load(source))

    x, first, second = torch.ones(4).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        x * 2
    with torch.npu.graph(second, pool=first.pool()):
        y = x * 3
    second.replay()
    move[(1,)](y, x)
    assert x.tolist() == [3, 1, 1, 1]
    first.replay()
    move[(1,)](y, x)
    assert x[1:].tolist() == [1, 1, 1]
    with found("memory.overwritten-by-graph", match="host .*mul at"):
        x.tolist()


def test_a_capture_begins_by_emptying_the_cache():
    take(MIB)
    with torch.npu.graph(torch.npu.NPUGraph()):
        assert torch.npu.memory_reserved() == 0


def test_a_replay_that_writes_to_a_dropped_tensor():
    out, graph = torch.empty(4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out.fill_(1)
    del out
    with found("memory.dangling", match="writes"):
        graph.replay()


@pytest.mark.parametrize("index", [slice(0, 1), [0]])
def test_writing_a_part_of_an_overwritten_tensor_leaves_the_rest_spoiled(index):
    _, y, first, second = sharing_a_pool()
    second.replay()
    first.replay()
    y[index] = 5
    assert y[0].item() == 5
    with found("memory.overwritten-by-graph"):
        y.cpu()


@pytest.mark.parametrize("by_index", [False, True])
def test_padding_in_a_graphs_own_temporary_is_not_blamed_on_reuse(by_index):
    x, rows, graph = torch.ones(4, 2).npu(), torch.arange(2).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = (x + 1) * 2
        padded = torch.empty_like(x)
        padded[rows if by_index else slice(2)] = doubled[:2]
        result, best = padded * 2, padded.argmax(-1)
    for _ in range(3):
        graph.replay()
    assert result.cpu()[:2].eq(8).all() and best.cpu()[:2].tolist() == [0, 0]
