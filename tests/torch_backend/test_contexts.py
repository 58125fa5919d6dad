"""Contexts that are classes on the device, which a program may keep and enter many times."""

import contextlib
import random
import threading

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def two_devices():
    npu.torch_backend.install(npu.Device(), devices=2)
    yield
    npu.torch_backend.install(npu.Device(), devices=1)


def where():
    return torch.npu.current_device(), torch.npu.current_stream(0), torch.npu.current_stream(1)


@pytest.mark.parametrize("seed", range(4))
def test_kept_contexts_nest_in_any_order_and_restore_what_they_found(seed):
    streams = [torch.npu.Stream(index) for index in (0, 0, 1)]
    effects = [
        *((torch.npu.stream(each), each.device_index, each) for each in streams),
        *((torch.npu.StreamContext(each), each.device_index, each) for each in streams),
        *((each, each.device_index, each) for each in streams),
        (torch.npu.device(0), 0, None),
        (torch.npu.device("npu:1"), 1, None),
        (torch.npu.device_of(torch.ones(1, device="npu:1")), 1, None),
        (torch.npu.device_of(torch.ones(1, device="npu:1").untyped_storage()), 1, None),
        *((each, None, None) for each in (torch.npu.stream(None), torch.npu.device(-1))),
        (torch.npu.device_of(torch.ones(1)), None, None),
    ]
    draw = random.Random(seed)

    def descend(depth):
        for context, index, stream in draw.choices(effects, k=2 * bool(depth)):
            before = where()
            expected = [before[0] if index is None else index, *before[1:]]
            if stream is not None:
                expected[1 + index] = stream
            with contextlib.suppress(KeyError), context:
                assert where() == tuple(expected)
                descend(depth - 1)
                if draw.random() < 0.3:
                    raise KeyError
            assert where() == before

    descend(6)


def test_they_are_classes():
    assert isinstance(torch.npu.stream(None), torch.npu.StreamContext)
    assert isinstance(torch.npu.device_of(torch.ones(1)), torch.npu.device)
    assert isinstance(torch.npu.graph(torch.npu.NPUGraph()), torch.npu.graph)
    assert not isinstance(torch.device("npu"), torch.npu.device)
    assert torch.npu.device("npu:1").idx == 1


def test_two_threads_can_be_inside_one_context():
    context, inside, leave = torch.npu.device(1), threading.Event(), threading.Event()

    def work():
        with context:
            inside.set()
            leave.wait()

    with context:
        (thread := threading.Thread(target=work)).start()
        inside.wait()
    index = torch.npu.current_device()
    leave.set()
    thread.join()
    assert index == 0


def test_a_graphs_context_captures_again_after_a_reset():
    x, graph = torch.zeros(2).npu(), torch.npu.NPUGraph()
    capture = torch.npu.graph(graph)
    for step in (1, 10):
        graph.reset()
        with capture:
            x += step
        graph.replay()
    assert x.tolist() == [11, 11]


@pytest.mark.parametrize("other", ["cpu", "cuda:0", torch.device("cuda", 1)])
def test_a_device_of_another_type_is_refused(other):
    names = """set_device device synchronize Stream current_stream default_stream get_device_name
        get_device_properties get_device_limit mem_get_info memory_allocated memory_stats"""
    for name in names.split():
        with pytest.raises(ValueError, match=f"npu device, but got: {other}"):
            getattr(torch.npu, name)(other)
    assert torch.npu.current_device() == 0
