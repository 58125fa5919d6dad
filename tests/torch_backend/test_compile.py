"""Every call under `torch.compile` equals eager execution, writes included, at any batch size."""

import pytest

import sim_npu as npu
from tests.torch_backend.conversions import agree
from tests.torch_backend.samples import DECLARED, declared_call, irregular

torch = pytest.importorskip("torch")
leaves, tree_map_only = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map_only


def same_as_eager(call, *batches, backend="aot_eager"):
    torch.compiler.reset()
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for step, arguments in enumerate(batches):
        copies = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x).copy_(x), arguments)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = compiled(arguments), arguments
        for a, b in zip(leaves(got), leaves((call(copies), copies)), strict=True):
            if isinstance(a, torch.Tensor):
                torch.testing.assert_close(a.cpu(), b.cpu(), rtol=0, atol=0, equal_nan=True)


def batches(kind):
    """Sizes that no other axis has, since a compiler takes equal sizes for one."""
    size = next((n for n in ("rows", "tokens", "batch", "k") if n in getattr(kind, "sizes", {})), 0)
    return [{size: rows} for rows in (7, 11)] if size else [{}]


@pytest.mark.parametrize("name", DECLARED)
def test_a_declared_call_matches_its_reference_and_compiles(name):
    params, arrays, op, arguments = declared_call(name)
    results = [x for x in leaves(op(**arguments)) if x is not None]
    results += [arguments[a.name] for a in op._schema.arguments if a.is_write]
    if results and not any(slot.in_place for slot in params.signature().outputs):
        agree(params, arrays, *results[: len(params.signature().outputs)])
    samples = [declared_call(name, **sizes)[3] for sizes in batches(type(params))]
    same_as_eager(lambda given: op(**given), *samples)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_hand_written_calls_compile(backend, subtests):
    for name, (inputs, call) in irregular().items():
        with subtests.test(name):
            same_as_eager(call, inputs(7), inputs(11), backend=backend)


def test_inductor_is_refused_by_name():
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"Inductor is not modelled.*aot_eager"):
        torch.compile(lambda x: torch.ops.npu.npu_swiglu(x + 1))(torch.ones(2, 8).npu())


def test_a_gradient_is_right_or_refused():
    torch.manual_seed(0)
    x, gamma = torch.randn(5, 64, requires_grad=True), torch.rand(64, requires_grad=True)
    weights = torch.randn(5, 64)
    loss = (torch.ops.npu.npu_rms_norm(x.npu(), gamma.npu())[0].cpu() * weights).sum()
    plain = (torch.nn.functional.rms_norm(x, [64], gamma, 1e-6) * weights).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, gamma)) for each in (loss, plain)))
    scale = torch.ops.npu.npu_dynamic_quant(x.half().npu())[1]
    with pytest.raises(npu.UnsupportedError, match=r"npu_dynamic_quant.*no gradient"):
        scale.sum().backward()
