"""Static and super kernels, deterministic levels, and what needs the right chip or environment."""

import contextlib
import os
from pathlib import Path

import pytest

import sim_npu as npu
from sim_npu._config import DeviceConfig
from sim_npu.torch_backend.processes.children import Run
from tests.torch_backend.conversions import unwritten
from tests.torch_backend.test_large_memory import GIB, MIB, resident

torch = pytest.importorskip("torch")
npu.torch_backend.install()

from npugraph_ex._acl_concrete_graph import static_kernel  # noqa: E402

begin, end = torch.npu.super_kernel_scope_begin, torch.npu.super_kernel_scope_end


@contextlib.contextmanager
def refused(rule, match=None):
    with pytest.raises(npu.LaunchError, match=match) as caught:
        yield
    assert caught.value.rule == rule


def test_static_kernels_collect_once():
    x = torch.zeros(2, device="npu")
    static_kernel._set_static_kernel_blacklist(["TopKV2"])
    static_kernel.compile_static_kernel(lambda: x.add_(1), config={"static_kernel_compile": True})
    assert x.tolist() == [1, 1]
    with pytest.raises(TypeError, match="list of operators"):
        static_kernel._set_static_kernel_blacklist("TopKV2")


def test_an_optimised_graph_gives_the_same_results():
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        begin("model")
        y = x * 2
        begin(None)
        y += 1
        end(None)
        end("model")
    graph.super_kernel_optimize()
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [7, 7]


def test_a_scope_ends_once_by_its_name_and_in_its_capture():
    begin("model")
    with refused("super-kernel.scope", "'other'"):
        end("other")
    with refused("super-kernel.scope"), torch.npu.graph(torch.npu.NPUGraph()):
        end("model")
    end("model")
    with refused("super-kernel.scope"):
        end("model")
    with pytest.raises(TypeError, match="name or None"):
        begin(1)


def test_a_graph_with_an_open_scope_is_not_optimised():
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        begin("model")
    with refused("super-kernel.scope", r"'model' begins at .*test_switches.py"):
        graph.super_kernel_optimize()


def test_only_a_finished_capture_is_optimised():
    graph = torch.npu.NPUGraph()
    with refused("super-kernel.graph", "no capture"):
        graph.super_kernel_optimize()
    with torch.npu.graph(graph), refused("super-kernel.graph", "has not ended"):
        graph.super_kernel_optimize()
    graph.super_kernel_optimize()


@pytest.mark.parametrize("toolkit", [None, "/opt/toolkit"])
def test_a_run_has_an_empty_toolkit_of_its_own(monkeypatch, toolkit):
    monkeypatch.delenv(name := "ASCEND_HOME_PATH", raising=False)
    if toolkit:
        monkeypatch.setenv(name, toolkit)
    with Run(DeviceConfig("Ascend910B2")) as run:
        home = Path(os.environ[name])
        assert home.parent == run.folder and not any(home.iterdir())
    assert os.environ.get(name) == toolkit


def test_an_a2_has_no_fused_experts():
    x = torch.zeros(1, device="npu")
    with refused("dispatch-ffn-combine.chip", "enable_fused_mc2 to 0"):
        torch.ops._C_ascend.dispatch_ffn_combine(x, [x], [x], x, [], [], [], [], x, "", 1, x, x)


@pytest.fixture
def deterministic():
    torch.npu.set_deterministic_level(3)
    yield
    torch.use_deterministic_algorithms(False)


def test_levels_set_the_mode_of_pytorch(deterministic):
    for level in (0, 1, 0, 2, 3):
        torch.npu.set_deterministic_level(level)
        assert torch.are_deterministic_algorithms_enabled() == (level > 0)
    for level in (-1, 4, "1"):
        with refused("device.deterministic-level"):
            torch.npu.set_deterministic_level(level)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.empty(4, device="npu"),
        lambda x: torch.empty(4, out=x.new_empty(0)),
        lambda x: torch.empty_permuted((2, 2), (0, 1), device="npu"),
        lambda x: x.new_empty_strided((4,), (1,)),
        lambda x: x.resize_(8)[4:],
        torch.empty_like,
    ],
)
def test_deterministic_mode_leaves_new_memory_unwritten(deterministic, make):
    assert unwritten(make(torch.zeros(4, device="npu")) + 1).all()


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="It reads /proc.")
def test_deterministic_mode_takes_no_memory_for_a_cache(deterministic):
    start = resident()
    caches = [make(GIB, dtype=torch.int8, device="npu") for make in (torch.empty, torch.zeros)]
    caches += [torch.empty_like(caches[0]), torch.empty(GIB, out=caches[0].new_empty(0))]
    assert resident() - start < 100 * MIB


def test_deterministic_mode_refuses_nothing_for_the_cpu_s_sake(deterministic):
    x, at = torch.zeros(3, device="npu"), torch.tensor([2], device="npu")
    assert x.put_(at, x[:1] + 5).tolist() == [0, 0, 5]
    with pytest.raises(RuntimeError, match="deterministic implementation"):
        x.cpu().put_(at.cpu(), x[:1].cpu())
