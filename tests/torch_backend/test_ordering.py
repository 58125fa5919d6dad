"""Streams, captures and host copies: what races is told, and what does not is left alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import sim_npu as npu
from tests.helpers import found, refused

torch = pytest.importorskip("torch")


def test_a_race_within_a_capture_shows_in_its_replay():
    x, graph, side = torch.ones(3).npu(), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        side.wait_stream(torch.npu.current_stream())
        with side:
            y = x + 1
        y * 2
        torch.npu.current_stream().wait_stream(side)
    with found("stream.race", match="mul at .*ordering.py.*add at .*ordering.py"):
        graph.replay()


def test_clocks_do_not_grow_with_the_number_of_streams(device):
    x, main = torch.ones(4, device="npu"), torch.npu.current_stream()
    for joined in (True, False):
        for _ in range(300):
            (side := torch.npu.Stream()).wait_stream(main)
            with side:
                x + 1
            if joined:
                main.wait_stream(side)
        for _ in range(0 if joined else 2):
            torch.npu.synchronize()
        assert len(device.default_stream.scheduler.timeline.finished) <= 2


@pytest.mark.parametrize("inside", [True, False])
def test_backward_runs_on_the_stream_of_the_forward(device, inside):
    layer, x, side = torch.nn.Linear(4, 4).npu(), torch.ones(2, 4).npu(), torch.npu.Stream()
    with device.trace(), side:
        hidden = layer(x)
        hidden.register_hook(lambda _: seen.append(torch.npu.current_stream()))
        loss, seen = hidden.sum(), []
    with torch.npu.stream(side if inside else None):
        loss.backward()
        assert layer.weight.grad.cpu().eq(2).all() and seen == [side]


def test_backward_is_captured():
    layer, x, graph = torch.nn.Linear(4, 4).npu(), torch.ones(2, 4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        layer(x).sum().backward()
    x.mul_(3)
    graph.replay()
    assert layer.weight.grad.cpu().eq(6).all()


def test_branching_on_a_result_in_a_relaxed_capture():
    x = torch.ones(1).npu()
    with torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode="relaxed"):
        assert x.item() == 1
        with found("capture.host-read", match="aten::gt at"):
            bool(x > 0)


def test_a_result_of_unknown_shape_makes_the_host_wait():
    x, side = torch.ones(2).npu(), torch.npu.Stream()
    x.add_(1).nonzero()
    with side:
        assert x.sum().item() == 4


def test_a_pending_download_holds_poison_for_numpy_and_its_views_are_watched(device):
    host = torch.tensor([0.0, 5.0, 7.0, 9.0]).pin_memory()
    host[:2].copy_(torch.arange(2.0).npu(), non_blocking=True)
    assert str(host.numpy().tolist()) == "[0.0, nan, 7.0, 9.0]" and host[2:].sum() == 16
    device.sanitizer.mode = "warn"
    assert host.view(2, 2)[0].double().tolist() == [0, 1] and type(host) is torch.Tensor
    assert [finding.rule for finding in device.findings] == ["copy.read-too-soon"]


def test_an_upload_that_is_replaced_unread_is_no_mistake():
    host, x = torch.zeros(2).pin_memory(), torch.zeros(2).npu()
    for _ in range(2):
        x.copy_(host.add_(1), non_blocking=True)
    assert x.tolist() == [2, 2]


def test_settling_reports_refilled_sources_and_delivers_the_rest(device):
    from sim_npu.torch_backend.tensors import transfers

    x, hosts = torch.ones(2).npu(), [torch.zeros(2, pin_memory=True) for _ in range(4)]
    uploaded = [host.to("npu", non_blocking=True) for host in hosts]
    down = x.to("cpu", non_blocking=True)
    hosts[0].add_(1), hosts[1].untyped_storage().resize_(0), hosts.pop()
    with found("copy.source-refilled"):
        transfers.settle()
    assert down.tolist() == [1, 1] and type(down) is torch.Tensor
    hosts[2].add_(1)
    transfers.settle()
    assert [each.tolist() for each in uploaded] == [[0, 0]] * 4


def test_a_wait_that_finds_a_refilled_source_still_delivers_what_follows():
    host, x = torch.zeros(2).pin_memory(), torch.ones(2).npu()
    host.to("npu", non_blocking=True)
    down = x.to("cpu", non_blocking=True)
    host.add_(1)
    with found("copy.source-refilled"):
        torch.npu.synchronize()
    assert down.tolist() == [1, 1]


def test_the_host_may_use_what_a_pending_download_leaves_alone():
    host = torch.zeros(2, 2).pin_memory()
    host[0].copy_(torch.ones(2).npu(), non_blocking=True)
    host[1] = 5
    host[[1], [0]] += 1
    assert host[[1]].tolist() == host.index_select(0, torch.tensor([1])).tolist() == [[6, 5]]
    with found("copy.read-too-soon"):
        host[:, 0] = 7
    assert host.tolist() == [[1, 1], [6, 5]]
    host[0].copy_(torch.ones(2).npu(), non_blocking=True)
    with found("copy.read-too-soon"):
        host[[1, 0], [1]]


@pytest.mark.parametrize(
    ("mode", "own", "other"),
    [("global", False, False), ("thread_local", False, True), ("relaxed", True, True)],
)
def test_which_threads_may_make_a_blocking_copy_during_a_capture(mode, own, other):
    def may_upload():
        with torch.npu.Stream():
            try:
                return torch.ones(2).npu() is not None
            except npu.LaunchError as error:
                assert error.status == 107030
                return False

    with ThreadPoolExecutor(1) as pool:
        with torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode=mode):
            assert (may_upload(), pool.submit(may_upload).result()) == (own, other)
        assert pool.submit(may_upload).result()


def test_a_refused_capture_leaves_its_graph_and_streams_usable():
    x, graph, own, side = (
        torch.ones(2).npu(),
        torch.npu.NPUGraph(),
        *(torch.npu.Stream() for _ in "ab"),
    )

    def capture(finish):
        with torch.npu.graph(graph, stream=own):
            side.wait_stream(own)
            with side:
                x.add_(1)
            finish()

    with refused("STREAM_UNJOINED", "runtime", "capture.unjoined-stream"):
        capture(lambda: None)
    with pytest.raises(npu.NpuError, match="holds no capture"):
        graph.replay()
    with pytest.raises(ZeroDivisionError):
        capture(lambda: 1 / 0)
    capture(lambda: own.wait_stream(side))
    graph.replay()
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("TASK_QUEUE_ENABLE", "2", "1"),
        (
            "PYTORCH_NPU_ALLOC_CONF",
            "pin_memory_expandable_segments:True",
            "expandable_segments:True",
        ),
    ],
)
def test_settings_that_forbid_a_capture(monkeypatch, name, bad, good):
    graph = torch.npu.NPUGraph()
    monkeypatch.setenv(name, bad)
    with refused("", "runtime", "capture.setting", match=name), torch.npu.graph(graph):
        pass
    monkeypatch.setenv(name, good)
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()


def test_emptying_the_cache_waits_for_every_stream():
    with torch.npu.Stream():
        x = torch.ones(2, device="npu")
    with found("stream.race", match="blocking copy"):
        x.cpu()
    torch.npu.empty_cache()
    assert x.tolist() == [1, 1]


def test_elapsed_time_is_the_timing_models(device):
    from sim_npu.device.tasks.task import Demand
    from sim_npu.device.timing import model as timing

    x, start, end = (
        torch.ones(1024, 1024).npu(),
        *(torch.npu.Event(enable_timing=True) for _ in "ab"),
    )
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        for _ in range(10):
            x @ x
    start.record()
    graph.replay()
    end.record()
    product = Demand(2 << 30, 12 << 20, False, "matmul", 1024, "float32")
    each = timing.current().estimate(device.chip, product)
    assert start.elapsed_time(end) == pytest.approx(0.035 + 10 * 1e3 * each.seconds)
    with refused("RT_PARAM_INVALID", "runtime", match="enable_timing"):
        start.elapsed_time(torch.npu.current_stream().record_event())


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("same", [True, False])
def test_backward_of_nodes_that_two_threads_have_numbered_alike(same):
    x, side = torch.ones(2).npu().requires_grad_(), torch.npu.Stream()

    def step(stream, backward):
        with stream:
            loss = (x * 2).sum()
            return torch.autograd.grad(loss, x)[0].tolist() if backward else loss

    other = side if same else torch.npu.Stream()
    assert in_a_new_thread(step, other, True) == in_a_new_thread(step, side, True) == [2, 2]
    loss = in_a_new_thread(step, other, False)
    with nullcontext() if same else pytest.raises(npu.UnsupportedError, match="which thread"):
        assert in_a_new_thread(step, side, True) == [2, 2] and loss.requires_grad


def test_backward_ignores_the_stream_of_a_thread_that_only_copies():
    x, seen = torch.ones(2).npu().requires_grad_(), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(
            lambda: torch.npu.set_stream(torch.npu.Stream()) or torch.ones(2).npu()
        ).result()
        (y := x * 2).register_hook(lambda _: seen.append(torch.npu.current_stream()))
        y.sum().backward()
    assert x.grad.tolist() == [2, 2] and seen == [torch.npu.default_stream()]


@pytest.mark.parametrize("computes", [False, True])
def test_backward_after_many_changes_of_stream(computes):
    y = x = torch.ones(1).npu().requires_grad_()
    side = torch.npu.Stream()
    for _ in range(260):
        y = y * 1
        side.wait_stream(torch.npu.current_stream())
        with side:
            y = y * 1 if computes else y
        torch.npu.synchronize()
    with pytest.raises(npu.UnsupportedError, match="last 256") if computes else nullcontext():
        y.backward()
        assert x.grad.item() == 1


def test_an_update_reaches_a_keyword_that_was_captured_at_its_default():
    import torch_npu

    def attend(**keywords):
        return torch_npu.npu_fused_infer_attention_score(
            q, q, q, num_heads=2, input_layout="BNSD", **keywords
        )[0]

    q, graph = torch.randn(1, 2, 4, 128).half().npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out = attend(scale=1.0)
    graph.update([{"scale": 0.01}])
    graph.replay()
    assert out.equal(attend(scale=0.01)) and not out.equal(attend())
    with found("capture.unused-update", "warning", match="sparse_mode"):
        graph.update([{"sparse_mode": 0}])


def test_a_finding_has_the_callers_line_through_a_compiler_and_a_pool(device):
    x, double = torch.ones(4).npu(), torch.compile(lambda x: x * 2, backend="aot_eager")
    double(x)
    with torch.npu.stream(side := torch.npu.Stream()):
        side.wait_stream(torch.npu.default_stream())
        x.add_(1)
    with ThreadPoolExecutor() as pool:
        for read in (lambda: double(x), lambda: pool.submit(x.cpu).result()):
            with found("stream.race") as caught:
                read()
            assert caught.value.findings[0].file == __file__
