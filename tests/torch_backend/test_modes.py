"""Generators, autocast, and the stand-ins for vLLM-Ascend's extension and graph compiler."""

import copy
import importlib
import sys
from types import ModuleType

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")


def draw(generator=None):
    return torch.rand(4, generator=generator, device="npu").tolist()


def test_a_generator_has_a_state_of_its_own():
    generator = torch.Generator("npu").manual_seed(7)
    others = torch.get_rng_state(), torch.npu.get_rng_state()
    first, twin, second = draw(generator), copy.deepcopy(generator), draw(generator)
    assert first != second == draw(twin) and generator.initial_seed() == 7
    assert draw(generator.set_offset(generator.get_offset() - 4)) == second
    assert draw(generator.manual_seed(7)) == first != draw(generator.manual_seed(8))
    assert all(map(torch.equal, others, (torch.get_rng_state(), torch.npu.get_rng_state())))


def test_the_default_generator_is_seeded_by_torch_and_leaves_the_cpus_alone():
    def run():
        torch.manual_seed(3)
        return draw(), torch.dropout(torch.ones(32).npu(), 0.5, True).tolist(), draw()

    assert run() == run() and run()[0] != run()[2]
    after = torch.rand(2)
    torch.manual_seed(3)
    assert torch.equal(after, torch.rand(2))


def test_a_replay_draws_afresh():
    graph, seen = torch.npu.NPUGraph(), set()
    with torch.npu.graph(graph):
        x = torch.empty(4, device="npu").exponential_()
    for _ in range(3):
        graph.replay()
        seen.add(tuple(x.tolist()))
    assert len(seen) == 3


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_autocast(dtype):
    layer, x, low = torch.nn.Linear(8, 8).npu(), torch.randn(1, 2, 1, 8).npu(), dtype or torch.half
    with torch.autocast("npu", dtype=dtype):
        y = layer(x)
        attended = torch.ops.npu.npu_fusion_attention(x, x, x, 1, "BSND")[0]
        assert {each.dtype for each in (y, x @ x.mT, y.relu(), attended)} == {low}
        wide = y.softmax(-1), y.exp(), y**2, y.cumsum(0), torch.layer_norm(y, [8]), x + y
        assert {each.dtype for each in (*wide, x.cpu() @ x.cpu().mT)} == {torch.float32}
    y.float().sum().backward()
    assert layer.weight.grad.dtype == layer(x).dtype == torch.float32


def test_a_product_can_be_asked_for_float32():
    x = torch.tensor([[2048.0, 1]]).half().npu()
    assert torch.mm(x, x.new_ones(2, 1), out_dtype=torch.float32).item() == 2049


def test_the_extension_imports_and_names_what_it_lacks(monkeypatch, capsys):
    package = ModuleType("vllm_ascend")
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "vllm_ascend", package)
    with pytest.raises(npu.UnsupportedError, match="sleep mode"):
        importlib.import_module("vllm_ascend.vllm_ascend_C").init_module()
    torch.ops._C_ascend.device_print_tensor(torch.tensor([41]).npu() + 1)
    assert "42" in capsys.readouterr().out
    assert not hasattr(torch.ops._C_ascend, "npu_hc_post")
    with pytest.raises(npu.UnsupportedError, match=r"_C_ascend\.npu_hc_post"):
        torch.ops._C_ascend.npu_hc_post()


def test_the_graph_compiler_runs_each_call_through_the_gate():
    import npugraph_ex

    backend = npugraph_ex.get_npu_backend(compiler_config=npugraph_ex.CompilerConfig())
    compiled = torch.compile(lambda x: torch.ops.npu.npu_swiglu(x) + 1, backend=backend)
    assert (compiled(torch.zeros(2, 8).npu()) == 1).all()
    with pytest.raises(npu.LaunchError, match=r"swiglu\.dtype"):
        compiled(torch.zeros(2, 8).int().npu())
