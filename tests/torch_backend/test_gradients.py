"""The backward passes of `torch_npu`'s calls: their numbers, and their conduct as tasks."""

import inspect
import tracemalloc

import pytest

import sim_npu as npu
from sim_npu import ops
from tests.helpers import found
from tests.torch_backend.conversions import unwritten

torch = pytest.importorskip("torch")

from tests.torch_backend.every_call import sample  # noqa: E402
from tests.torch_backend.gradient_references import REFERENCES  # noqa: E402
from tests.torch_backend.gradient_table import floats, listed, table  # noqa: E402

calls = torch.ops.npu
LISTED = [call for call, arguments in table().items() if arguments]


def moved(arguments, move):
    return torch.utils._pytree.tree_map_only(torch.Tensor, move, arguments)


def leaf(x):
    return x.requires_grad_(x.is_floating_point())


@pytest.mark.parametrize("call", LISTED)
def test_gradients_agree_with_float64(call):
    names = [name for name in REFERENCES if name.partition(".")[0] == call]
    assert names, f"{call} needs a reference in gradient_references.py."
    for name in names:
        reference, variants = REFERENCES[name]
        for label, variant in variants.items():
            op, arguments = sample(name)
            torch.manual_seed(0)
            arguments |= moved(variant(moved(arguments, torch.Tensor.cpu)), torch.Tensor.npu)
            exact = moved(arguments, lambda x: x.cpu().double() if floats(x) else x.cpu())
            exact = {x.name: x.default_value for x in op._schema.arguments} | moved(exact, leaf)
            want = reference(**{key: exact[key] for key in inspect.signature(reference).parameters})
            got = floats(op(**moved(arguments, leaf)))[0]
            grad = torch.randn(got.shape).to(got.dtype)
            got.backward(grad.npu()), want.backward(grad.double())
            for key in (key for key in listed(name) if exact[key] is not None):
                ours, theirs = arguments[key].grad.cpu(), exact[key].grad
                assert theirs.any(), f"{label} does not try {key}."
                band = torch.finfo(ours.dtype).eps  # One rounding, of sums that are float32.
                torch.testing.assert_close(
                    {(label, key): ours.double()},
                    {(label, key): theirs},
                    rtol=band,
                    atol=1e-5 * theirs.abs().max().item(),
                )


def test_no_reference_is_of_a_call_that_is_not_listed():
    assert [name for name in REFERENCES if not listed(name)] == []


def block(x, gamma, cos, sin):
    """Every kind of backward pass, one after another, for x [tokens, 32]."""
    x = calls.npu_format_cast(calls.npu_rms_norm(x, gamma)[0], 2)
    heads = calls.npu_rotary_mul(x.view(1, -1, 2, 16), cos, sin)
    x = x + calls.npu_fusion_attention(heads, heads, heads, 2, "BSND")[0].view_as(x)
    weights, ids, _ = calls.npu_moe_gating_top_k(x, 2, norm_type=1)
    rows, index = calls.npu_moe_token_permute(x, ids)
    return calls.npu_moe_token_unpermute(calls.npu_swiglu(rows), index, weights)


def operands(seed=0, tokens=6, device="npu"):
    torch.manual_seed(seed)
    shapes = (tokens, 32), (32,), *[(1, tokens, 1, 16)] * 2
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def step(given, function=block):
    """The gradient of a sum has strides of 0."""
    return torch.autograd.grad(function(*given).sum(), given)


def same(got, want):
    torch.testing.assert_close(*moved([got, want], torch.Tensor.cpu), rtol=0, atol=0)


def test_a_backward_step_runs_on_the_device_and_stream_of_its_forward_step():
    npu.torch_backend.install(npu.Device(sanitize="strict"), devices=2)
    try:
        want, given, side = step(operands()), operands(device="npu:1"), torch.npu.Stream(1)
        side.wait_stream(torch.npu.current_stream(1))
        with torch.npu.stream(side):
            loss = block(*given).sum()
        got = torch.autograd.grad(loss, given, torch.ones((), device="npu:1"))
        assert {x.device.index for x in got} == {1}
        same(got, want)
    finally:
        npu.torch_backend.install(npu.Device(), devices=1)


@pytest.mark.parametrize("changed", ["rows", "index"])
def test_a_write_that_races_with_a_backward_step_is_found(changed):
    t = {"rows": leaf(torch.ones(2, 16).npu()), "index": torch.tensor([1, 0]).int().npu()}
    y, side = calls.npu_moe_token_unpermute(*t.values()), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        t[changed].data.zero_()
    with found("stream.race", match="MoeTokenUnpermute backward"):
        y.sum().backward()


@pytest.mark.parametrize("changed", ["rows", "index", "probs"])
def test_an_input_that_has_changed_since_the_forward_step_is_refused(changed):
    t = {"rows": leaf(torch.ones(2, 16).npu()), "index": torch.tensor([1, 0]).int().npu()}
    t["probs"] = torch.ones(2, 1).npu()
    y = calls.npu_moe_token_unpermute(*t.values())
    t[changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_routers_bias_is_a_constant_that_may_change_before_the_backward_pass():
    x, bias = leaf(torch.zeros(1, 4).npu()), leaf(torch.tensor([1.0, 0, 0, 0]).npu())
    y = calls.npu_moe_gating_top_k(x, 1, bias=bias)[0]
    bias.detach().neg_()
    y.sum().backward()
    assert bias.grad is None and (16 * x.grad).tolist() == [[3, -1, -1, -1]]


def test_a_cast_keeps_nothing_and_its_result_may_be_changed():
    x = leaf(torch.ones(16, 32).npu())
    y = calls.npu_format_cast(source := x * 2, 29)
    source.zero_()
    calls.npu_format_cast_(y.mul_(3), 2).sum().backward()
    assert (x.grad == 6).all()


def test_poison_reaches_only_the_gradients_that_depend_on_it():
    """Row 2 is unwritten, and its token gives it a weight of 0."""
    rows = leaf(torch.cat([torch.ones(2, 16).npu(), torch.empty(1, 16, device="npu")]))
    index, probs = torch.tensor([0, 1, 2]).int().npu(), leaf(torch.tensor([[1.0], [2], [0]]).npu())
    y = calls.npu_moe_token_unpermute(rows, index, probs)
    of_rows, of_probs = torch.autograd.grad(y.sum(), (rows, probs))
    assert not unwritten(of_rows).any() and of_rows[:, 0].tolist() == [1, 2, 0]
    assert unwritten(of_probs).ravel().tolist() == [False, False, True]


def test_poison_that_looks_like_a_number_is_passed_on():
    x, gamma, *_ = operands()
    grad = torch.ones_like(x)
    grad[1] = torch.empty(32, dtype=torch.int32, device="npu")
    of_x, of_gamma = torch.autograd.grad(calls.npu_rms_norm(x, gamma)[0], (x, gamma), grad)
    assert unwritten(of_x).any(1).nonzero()[0].tolist() == [1] and unwritten(of_gamma).all()


def test_strided_inputs_and_gradients():
    given, grad = operands(), torch.randn(16, 6).npu().T
    strided = [leaf(torch.stack([x.detach()] * 2, -1)[..., 1]) for x in given]
    got = torch.autograd.grad(block(*strided), strided, grad)
    same(got, torch.autograd.grad(block(*given), given, grad.contiguous()))


def test_a_result_that_gets_no_gradient_gives_zeros():
    class Drops(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    assert not any(x.any() for x in step(operands(), lambda *x: Drops.apply(block(*x))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    given = operands()
    torch.utils.checkpoint.checkpoint(block, *given, use_reentrant=reentrant).sum().backward()
    same([x.grad for x in given], step(operands()))


def test_a_compiled_step_for_any_number_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((6, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = step(operands(tokens=tokens), compiled)
        torch.testing.assert_close(got, step(operands(tokens=tokens)))


def test_autocast_lowers_attention_alone():
    def attend(x):
        return calls.npu_fusion_attention(x, x, x, 2, "BSND")[0]

    x = leaf(torch.randn(1, 6, 2, 16).npu())
    with torch.autocast("npu", torch.bfloat16):
        y = calls.npu_swiglu(x)
        got = step([x], attend), torch.autograd.grad(y.sum(), x)
    want = step([x], lambda x: attend(x.bfloat16())), step([x], calls.npu_swiglu)
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
    assert y.dtype == got[0][0].dtype == torch.float32


def test_a_captured_training_step_follows_new_data(shortcut):
    given, graph = operands(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        got = step(given)
    for seed in (1, 2):
        for old, new in zip(given, fresh := operands(seed), strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        same(got, step(fresh))


def test_no_tokens():
    x, gamma, *_ = operands(tokens=0)
    weights, ids, _ = calls.npu_moe_gating_top_k(calls.npu_rms_norm(x, gamma)[0], 2)
    rows, index = calls.npu_moe_token_permute(x, ids)
    calls.npu_moe_token_unpermute(calls.npu_swiglu(rows), index, weights).sum().backward()
    assert x.grad.shape == (0, 32) and gamma.grad.tolist() == [0] * 32


def test_tokens_whose_rows_were_all_dropped():
    rows, probs = leaf(torch.ones(0, 16).npu()), leaf(torch.ones(2, 1).npu())
    calls.npu_moe_token_unpermute(rows, torch.arange(2).int().npu(), probs).sum().backward()
    assert rows.grad.shape == (0, 16) and probs.grad.tolist() == [[0], [0]]


@pytest.mark.parametrize("name", [name for name in REFERENCES if "format_cast" not in name])
def test_a_second_derivative_is_refused(name):
    op, arguments = sample(name)
    y, source = floats(op(**moved(arguments, leaf)))[0], arguments[listed(name)[0]]
    (first,) = torch.autograd.grad(y, source, leaf(torch.ones_like(y)), create_graph=True)
    with pytest.raises(npu.UnsupportedError, match="no gradient"):
        first.sum().backward()


def test_a_tangent_is_refused_and_not_dropped():
    x, forward = torch.ones(2, 32, device="npu"), torch.autograd.forward_ad
    with forward.dual_level():
        calls.npu_swiglu(x)
        with pytest.raises(npu.UnsupportedError, match=r"npu_swiglu: .* forward-mode"):
            calls.npu_swiglu(forward.make_dual(x, x))


def test_geglu_alone_takes_a_cpu_tensor_and_warns(device):
    x = torch.randn(3, 32)
    device.sanitizer.mode = "raise"
    got = calls.npu_geglu(x)
    assert [finding.rule for finding in device.findings] == ["wrapper.host-operand"]
    torch.testing.assert_close(got, [each.cpu() for each in calls.npu_geglu(x.npu())])
    with pytest.raises(npu.LaunchError, match=r"memory\.other-device"):
        calls.npu_gelu(x)


def test_a_new_number_of_tokens_compiles_nothing(compilations):
    step(operands())
    with compilations() as seen:
        for tokens in (5, 7, 8):
            step(operands(tokens, tokens))
    assert not seen


@pytest.mark.parametrize(("call", "copies"), [("permute", 0.75), ("unpermute", 1.75)])
def test_a_backward_step_makes_few_copies_of_the_experts_rows(call, copies):
    x, ids = leaf(torch.ones(256, 256).npu()), torch.randint(16, (256, 8)).npu()
    y, index = calls.npu_moe_token_permute(x, ids)
    size = y.nbytes
    if call == "unpermute":
        y = calls.npu_moe_token_unpermute(x := leaf(y.detach()), index, ids / 16)
    grad = torch.ones_like(y)
    torch.autograd.grad(y, x, grad, retain_graph=True)[0].cpu()  # The first one imports modules.
    tracemalloc.start()  # It sees NumPy's arrays, and not PyTorch's.
    (got,) = torch.autograd.grad(y, x, grad)
    torch.npu.synchronize()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - got.nbytes < copies * size


def test_a_tensor_that_an_adapter_replaces_does_not_get_zeros():
    from sim_npu.torch_backend.calls.binding import bind

    class Squares(ops.Whole):
        inputs, outputs = {"x": ops.T("n", "float")}, {"y": ops.T("n")}
        torch = ops.TorchCall(
            "gradients::squares(Tensor x) -> Tensor",
            adapt=lambda _, a: {"x": a.x.flatten()},
            gradient=True,
        )

        def kernel(x):
            return x**2

    bind(Squares)
    x, squares = leaf(torch.ones(2).npu()), torch.ops.gradients.squares
    assert step([x], squares)[0].tolist() == [2, 2]
    with pytest.raises(npu.UnsupportedError, match="`adapt`, which replaces x"):
        step([x], lambda x: squares(x[None]))


def test_an_operator_of_ones_own_has_gradients_from_every_result():
    from sim_npu.torch_backend.calls.binding import bind

    class Powers(ops.Whole):
        inputs = {"x": ops.T("n", "float")}
        outputs = {"square": ops.T("n"), "sign": ops.T("n", "int32"), "cube": ops.T("n")}
        torch = ops.TorchCall(
            "gradients::powers(Tensor x) -> (Tensor, Tensor, Tensor)",
            returns=("cube", "sign", "square"),
            gradient=True,
        )

        def kernel(x):
            return x**2, x > 0, x**3

    bind(Powers)
    cube, _, square = torch.ops.gradients.powers(x := leaf(torch.tensor([2.0]).npu()))
    assert torch.autograd.grad(cube + 100 * square, x)[0].item() == 12 + 400
