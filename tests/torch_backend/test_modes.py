"""Generators, autocast, and the stand-ins for vLLM-Ascend's extension and graph compiler."""

import copy
import importlib
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import sim_npu as npu
from sim_npu.torch_backend.aten import fallback
from sim_npu.torch_backend.internals import private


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


DRAWS = {
    "rand_like": torch.rand_like,
    "randperm": lambda x: torch.randperm(len(x), device=x.device),
    "normal": lambda x: torch.normal(x, x),
    "dropout": lambda x: torch.dropout(x, 0.5, True),
    "rrelu": lambda x: torch.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 8, 8)] * 3, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_neither_uses_nor_disturbs_the_cpus_generator(name):
    x, states = torch.ones(64).npu(), set()

    def run(cpu_seed):
        torch.default_generator.manual_seed(cpu_seed)
        torch.npu.manual_seed(5)
        states.clear()
        sys.setprofile(lambda *_: states.add(hash(torch.get_rng_state().numpy().tobytes())))
        try:
            return DRAWS[name](x)
        finally:
            sys.setprofile(None)

    assert torch.equal(run(1), run(2)) and len(states) == 1
    assert not torch.equal(run(1), DRAWS[name](x))


def test_every_random_kernel_is_given_a_generator():
    """Attention is taken apart when it has dropout."""
    names = [name[6:].partition(".") for name in private.kernels_for("CPU") if name[:6] == "aten::"]
    ops = [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in names]
    seeded = [fallback.described(op) for op in ops if torch.Tag.nondeterministic_seeded in op.tags]
    assert {each.name for each in seeded if not each.is_random} == {
        "aten::_fused_sdp_choice",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
    }


@pytest.mark.parametrize("p", [0.25, 1])
def test_dropout_keeps_and_scales_its_share(p):
    x = torch.ones(4000, device="npu", requires_grad=True)
    (y := torch.native_dropout(x, p, True)[0]).sum().backward()
    assert (y != 0).float().mean().item() == pytest.approx(1 - p, abs=0.03)
    assert torch.equal(x.grad, y) and y.max().item() == pytest.approx(4 / 3 * (p < 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda _: torch.Generator("npu"),
        lambda _: torch.manual_seed(2),
        lambda _: torch.npu.seed(),
        lambda generator: generator.clone_state(),
        lambda generator: generator.get_offset(),
        lambda generator: generator.set_offset(0),
        lambda generator: torch.npu.set_rng_state(generator.get_state()),
    ],
)
def test_a_capture_refuses_to_make_reseed_or_move_a_generator(call):
    generator = torch.Generator("npu").manual_seed(2)
    torch.manual_seed(1)
    with torch.npu.graph(torch.npu.NPUGraph()):
        torch.manual_seed(1)
        with pytest.raises(npu.LaunchError, match=r"test_modes.py.*capture\.generator"):
            call(generator)
    assert torch.npu.initial_seed() == 1
    call(generator)


def test_replays_draw_what_eager_calls_would_even_after_rewinding():
    def step():
        first, state = torch.rand(4, device="npu"), torch.npu.get_rng_state()
        second = torch.rand(4, device="npu")
        torch.npu.set_rng_state(state)
        return torch.stack([first, second, torch.rand(4, device="npu")])

    torch.manual_seed(0)
    want = [step().tolist(), draw(), step().tolist(), draw()]
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        drawn = step()
    torch.manual_seed(0)
    got = []
    for _ in range(2):
        graph.replay()
        got += [drawn.tolist(), draw()]
    assert got == want and got[0][0] != got[0][1] == got[0][2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_cpus_autocast_changes_nothing(dtype):
    x, w = (torch.randn(16, 16, dtype=dtype).npu().requires_grad_() for _ in range(2))

    def step():
        attended = F.scaled_dot_product_attention(*[x.detach()[None, None]] * 3)
        y = torch.cat([x @ w, F.conv1d(x, w[..., None])])
        return attended, y, y.prod(0), *torch.autograd.grad(y.sum(), (x, w))

    want = step()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        replayed = step()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        eager = step()
        graph.replay()
    torch.testing.assert_close((eager, replayed), (want, want), rtol=0, atol=0, equal_nan=True)


def test_autocast_widens_losses_and_norms_and_refuses_probabilities():
    half = torch.full((4, 4), 0.5, dtype=torch.float16, device="npu")
    full, labels = half.float(), torch.zeros(4, 4, dtype=torch.int64, device="npu")
    with torch.autocast("npu"):
        wide = [
            *(loss(half, half) for loss in (F.hinge_embedding_loss, F.soft_margin_loss)),
            *(loss(half, half, half) for loss in (F.margin_ranking_loss, F.triplet_margin_loss)),
            *(F.multi_margin_loss(half, labels[0]), F.multilabel_margin_loss(half, labels)),
            *(F.poisson_nll_loss(half, half), F.pdist(half), torch.linalg.matrix_norm(half)),
            *(half.norm(), torch.nuclear_norm(half), torch.linalg.vecdot(full, full)),
        ]
        low = [
            torch.conv_tbc(full[None], full[None], full[0]),
            torch.rnn_tanh_cell(full, full, full, full),
        ]
        with pytest.raises(npu.LaunchError, match=r"with_logits.*aten\.autocast"):
            F.binary_cross_entropy(full, full)
    assert {x.dtype for x in wide} == {torch.float32} and {x.dtype for x in low} == {torch.float16}
    assert F.binary_cross_entropy(full, full).item() == pytest.approx(0.693147)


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
    with pytest.raises(npu.UnsupportedError, match="python_share_handle"):
        importlib.import_module("vllm_ascend.vllm_ascend_C").python_share_handle()
    torch.ops._C_ascend.device_print_tensor(torch.tensor([41]).npu() + 1)
    assert "42" in capsys.readouterr().out
    assert not hasattr(torch.ops._C_ascend, "mega_post_sfa_gate")
    with pytest.raises(npu.UnsupportedError, match=r"_C_ascend\.mega_post_sfa_gate"):
        torch.ops._C_ascend.mega_post_sfa_gate()


@pytest.mark.parametrize("name", [None, "npugraph_ex"])
def test_the_graph_compiler_runs_each_call_through_the_gate(name):
    import npugraph_ex

    backend = name or npugraph_ex.get_npu_backend(compiler_config=npugraph_ex.CompilerConfig())
    compiled = torch.compile(lambda x: torch.ops.npu.npu_swiglu(x) + 1, backend=backend)
    assert (compiled(torch.zeros(2, 8).npu()) == 1).all()
    with pytest.raises(npu.LaunchError, match=r"swiglu\.dtype"):
        compiled(torch.zeros(2, 8).int().npu())
