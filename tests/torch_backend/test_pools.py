"""Captured tensors lie where the allocator has put them, so the graphs of a pool share memory."""

import pytest

from sim_npu.tensor import lazy
from tests.helpers import found
from tests.torch_backend.test_poison import marks

torch = pytest.importorskip("torch")


def test_graphs_of_one_pool_share_host_memory():
    x, pool, addresses = torch.ones(1 << 16).npu(), torch.npu.graph_pool_handle(), set()
    graphs = [torch.npu.NPUGraph() for _ in range(10)]
    for number, graph in enumerate(graphs):
        with torch.npu.graph(graph, pool):
            y = x
            for _ in range(10):
                y = y + number
                addresses.add(y.data_ptr())
            x.copy_(y)
            del y
    for graph in graphs:
        graph.replay()
    assert len(addresses) == 2 and (x.cpu() == 451).all()


def over_a_temporary(make, size=512):
    """The second graph's result lies where the first has a temporary of fives."""
    x, first, second = torch.ones(size).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        address = (x * 5).data_ptr()
    with torch.npu.graph(second, first.pool()):
        y = make(x)
    assert y.data_ptr() == address
    first.input = x  # A replay needs it alive.
    return y, first, second


def partly(x):
    y = torch.empty_like(x)
    y[:100] = x[:100]
    return y


@pytest.mark.parametrize("size", [512, lazy.SMALLEST // 4])
def test_what_a_replay_leaves_unwritten_is_nan(size):
    y, first, second = over_a_temporary(partly, size)
    for _ in range(3):
        first.replay()
        second.replay()
        assert (y[:100].cpu() == 1).all() and y[100:].cpu().isnan().all()
        assert marks(y[:512]).tolist() == [False] * 100 + [True] * 412


def test_a_result_is_nan_until_its_graph_is_replayed():
    y, first, _ = over_a_temporary(lambda x: x * 5)
    first.replay()
    assert y.cpu().isnan().all()


def test_rows_that_an_earlier_replay_wrote_are_not_trusted():
    at, one = torch.tensor([0]).npu(), torch.ones(1).npu()
    y, first, second = over_a_temporary(lambda x: torch.empty_like(x).index_copy_(0, at, one))
    second.replay()
    at.fill_(300)
    first.replay()
    second.replay()
    assert (~marks(y)).nonzero().tolist() == [[300]] and y[0].cpu().isnan()


def test_reading_an_overwritten_tensor_leaves_the_new_one_alone():
    import torch_npu

    x, first, second = torch.ones(4).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        old = torch_npu._C._weak_ref_tensor(x * 2)
    with torch.npu.graph(second, first.pool()):
        new = x * 3
    first.replay()
    second.replay()
    with found("memory.overwritten-by-graph"):
        old.tolist()
    assert old.data_ptr() == new.data_ptr() and new.tolist() == [3] * 4


def test_work_from_one_line_does_not_hide_a_reuse():
    """All the calls of a compiled graph come from one line."""
    x, graphs = torch.ones(4).npu(), [torch.npu.NPUGraph() for _ in range(3)]
    pool, results = torch.npu.graph_pool_handle(), [x]
    for graph in graphs:
        with torch.npu.graph(graph, pool):
            results.append(results[-1] * 2)
            results[1:] = results[1:] if graph is not graphs[0] else []
    for number in (1, 0, 2):
        graphs[number].replay()
    with found("memory.overwritten-by-graph"):
        results[-1].tolist()


def test_a_kernel_finds_by_address_the_tensor_that_lay_there_at_its_launch():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def put(address, value):
        tl.store(address.to(tl.pointer_type(tl.float32)), value)

    out = torch.zeros(3).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        for number in range(3):
            y = torch.empty(1, device="npu")
            put[(1,)](y.data_ptr(), number + 2.0)
            out[number:].copy_(y)
            del y
    for _ in range(2):
        graph.replay()
        assert out.tolist() == [2, 3, 4] and not marks(out).any()


def overwritten(values):
    """A weakly held result of ones, whose bytes a later graph has filled with these values."""
    import torch_npu

    x, first, second = torch.ones(4).npu(), torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        old = torch_npu._C._weak_ref_tensor(x * 1)
    with torch.npu.graph(second, first.pool()):
        new = x * values
    first.input = x
    first.replay()
    second.replay()
    return old, new, first, second


@pytest.mark.parametrize("hide", [lambda x: x.clamp(min=0), lambda x: x * 0])
def test_a_finding_does_not_depend_on_the_other_graphs_values(hide):
    old, new, *_graphs = overwritten(-3)
    with found("memory.overwritten-by-graph"):
        hide(old).tolist()
    assert new.tolist() == [-3] * 4


def test_one_task_reads_both_the_overwritten_tensor_and_the_new_one():
    old, new, *_graphs = overwritten(7)
    assert torch.where(new > 0, new, old).tolist() == [7] * 4


def test_a_graphs_own_output_does_not_pass_for_its_uninitialised_temporary():
    x, total, graph = torch.ones(8).npu(), torch.zeros(()).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        total.copy_(torch.empty_like(x).add_(x).sum())
        result = x * 5
    for _ in range(3):
        graph.replay()
        assert total.cpu().isnan() and result.tolist() == [5] * 8


def test_an_address_stands_for_each_tensor_there_that_is_in_reach():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def double(address):
        first = address.to(tl.pointer_type(tl.float32))
        tl.store(first, 2 * tl.load(first))

    old, _new, first, _second = overwritten(7)
    first.replay()
    double[(1,)](old.data_ptr())
    assert old.tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_padding_that_another_graph_wrote_may_meet_padding_that_nothing_wrote(order):
    y, first, second = over_a_temporary(lambda x: x + 1)
    second.replay()
    first.replay()
    rows, other = y.view(4, 128), torch.empty(4, 128, device="npu")
    rows[:3], other[:3] = 1, 1
    _, _, total = torch.ops.npu.npu_add_rms_norm(*[rows, other][::order], torch.ones(128).npu())
    assert (total[:3].cpu() == 2).all()
    with found("memory.overwritten-by-graph"):
        total.cpu()
