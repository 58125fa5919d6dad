"""The back ends of `torch.compile` that `torch_npu` brings, and their settings."""

import contextlib
import copy

import pytest
import torch

import sim_npu as npu

npu.torch_backend.install()
import npugraph_ex  # noqa: E402
import torchair  # noqa: E402

runs = []


@torch.library.custom_op("back_ends::doubled", mutates_args=())
def doubled(x: torch.Tensor, waits: bool) -> torch.Tensor:
    runs.append(torch.npu.is_current_stream_capturing())
    return x * torch.tensor([2.0], device="npu") if waits else x * 2


doubled.register_fake(lambda x, waits: torch.empty_like(x))


@pytest.fixture(autouse=True)
def _afresh():
    runs.clear()
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["npu", "npugraph_ex", "npugraphs"])
def test_a_compiled_module_trains_as_on_the_cpu(backend):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.SiLU())
    ours = copy.deepcopy(plain).npu()
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for x, y in torch.randn(3, 2, 5, 4):
        for model, device in (plain, "cpu"), (compiled, "npu"):
            (model(x.to(device)) * model(y.to(device))).mean().backward()  # Both are pending.
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), check_device=False)


def test_npugraphs_warms_up_captures_and_replays_for_each_size():
    compiled = torch.compile(lambda x: doubled(x, False) + 1, backend="npugraphs", dynamic=True)
    inputs = [torch.arange(size) + 10.0 * step for step in range(4) for size in (2, 3)]
    results = [compiled(x.npu()) for x in inputs]
    assert [x.tolist() for x in results] == [(2 * x + 1).tolist() for x in inputs]
    assert runs == [False, False, True, True]


def test_npugraphs_refuses_what_a_capture_forbids():
    compiled = torch.compile(lambda x: doubled(x, True), backend="npugraphs")
    x = torch.ones(2).npu()
    assert compiled(x).tolist() == [2, 2]
    with pytest.raises(npu.LaunchError, match="captur"):
        compiled(x)


def test_npugraphs_does_not_capture_a_graph_that_uses_the_host():
    compiled = torch.compile(lambda x: doubled(x.npu(), False), backend="npugraphs")
    assert [compiled(torch.tensor([x])).item() for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert runs == [False] * 3


def test_npugraphs_reads_a_parameter_that_has_moved():
    layer, x = torch.nn.Linear(1, 1, bias=False).npu().requires_grad_(False), torch.ones(1).npu()
    compiled = torch.compile(layer, backend="npugraphs")
    for value in (2.0, 3.0):
        layer.weight.data = torch.full((1, 1), value).npu()
        assert [compiled(x).item() for _ in range(3)] == [value] * 3


def test_npugraphs_keeps_strides_and_what_shares_memory():
    def views(x, wide):
        y = x.as_strided((2, 2), (6, 1)) + wide
        return y, y[0], y[:, :1].expand(2, 3)

    def outcome(function, device):
        x = torch.arange(24.0, device=device).view(4, 6)
        results = function(x[:, :2], x[0, 1:3].expand(2, 2))
        results[1].neg_()
        return [(each.tolist(), each.stride()) for each in results]

    compiled = torch.compile(views, backend="npugraphs")
    assert [outcome(compiled, "npu") for _ in range(3)] == [outcome(views, "cpu")] * 3


def test_npugraphs_saves_no_copy_of_a_parameter_for_backward():
    layer, x = torch.nn.Linear(256, 256).npu(), torch.ones(1, 256).npu().requires_grad_()
    compiled = torch.compile(layer, backend="npugraphs")
    before = torch.npu.memory_allocated()
    pending = [compiled(x) for _ in range(3)]
    assert pending[-1].grad_fn and torch.npu.memory_allocated() - before < layer.weight.nbytes


def test_a_list_of_numbers_is_a_constant_and_no_copy_in_the_capture():
    def step(x):
        y = x[[1, 0]] * torch.tensor([1.0, 2.0], device=x.device) + x.new_tensor([3.0])
        y[:, [0]] = torch.as_tensor(x)[:, 1:]
        return y

    x, compiled = torch.rand(2, 2), torch.compile(step, backend="npugraph_ex", fullgraph=True)
    torch.testing.assert_close(compiled(x.npu()).cpu(), step(x))


@pytest.mark.parametrize("change", ["weight.data = weight + 1", "weight.add_(1)"])
@pytest.mark.parametrize(
    ("compiler", "group"), [(npugraph_ex, ""), (torchair, ".experimental_config")]
)
def test_frozen_parameters_must_stay_as_they_were(compiler, group, change):
    exec(
        f"config{group}.frozen_parameter = True", {"config": (config := compiler.CompilerConfig())}
    )
    layer = torch.nn.Linear(2, 2).npu().requires_grad_(False)
    compiled = torch.compile(layer, backend=compiler.get_npu_backend(compiler_config=config))
    for x in torch.rand(2, 2).npu():
        assert torch.equal(compiled(x), layer(x))
    exec(change, {"weight": layer.weight})
    with pytest.raises(npu.UnsupportedError, match="frozen_parameter"):
        compiled(x)


@pytest.mark.parametrize(
    ("compiler", "line", "captures"),
    [
        (npugraph_ex, "clone_input = False", True),
        (npugraph_ex, "force_eager = True", False),
        (torchair, "mode = 'reduce-overhead'", True),
        (torchair, "mode = 'reduce-overhead'; config.debug.run_eagerly = True", False),
    ],
)
def test_a_compiler_that_captures_refuses_what_a_capture_forbids(compiler, line, captures):
    exec(f"config.{line}", {"config": (config := compiler.CompilerConfig())})
    backend, x = compiler.get_npu_backend(compiler_config=config), torch.ones(1).npu()
    compiled = torch.compile(lambda x, waits: doubled(x.add_(1), waits), backend=backend)
    assert [compiled(x, False).item() for _ in range(2)] == [4, 6]
    assert runs == [False, *[True] * captures, False]
    with pytest.raises(npu.LaunchError, match="captur") if captures else contextlib.nullcontext():
        compiled(x, True)


def test_torchair_runs_each_call_through_the_gate():
    config = torchair.CompilerConfig()
    config.mode, config.debug.run_eagerly = "reduce-overhead", True
    backend = torchair.get_npu_backend(compiler_config=config)
    compiled = torch.compile(lambda x: torch.ops.npu.npu_swiglu(x) + 1, backend=backend)
    assert (compiled(torch.zeros(2, 8).npu()) == 1).all()
    with pytest.raises(npu.LaunchError, match=r"swiglu\.dtype"):
        compiled(torch.zeros(2, 8).int().npu())
    assert config.debug.run_eagerly and not torchair.CompilerConfig().debug.run_eagerly


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("debug.run_eager = True", npu.UnsupportedError, "debug.run_eager is.*mean run_eagerly"),
        ("debugging.run_eagerly = True", npu.UnsupportedError, "CompilerConfig.debugging"),
        ("debug.graph_dump.type = 'py'", npu.UnsupportedError, "graph_dump.type = 'py'"),
        ("mode = 'fast'", ValueError, "reduce-overhead"),
        ("debug = True", TypeError, "run_eagerly"),
    ],
)
def test_a_setting_that_is_misspelt_or_not_modelled_is_refused_by_name(line, error, words):
    with pytest.raises(error, match=words):
        exec(f"config.{line}", {"config": torchair.CompilerConfig()})


def test_options_are_checked_by_whichever_way_they_come():
    with pytest.raises(npu.UnsupportedError, match="custom_decompositions"):
        npugraph_ex.get_npu_backend(custom_decompositions={torch.ops.aten.silu: None})
    compiled = torch.compile(lambda x: x + 1, backend="npugraph_ex", options={"force_eagre": True})
    with pytest.raises(Exception, match="Did you mean force_eager"):
        compiled(torch.ones(1).npu())
