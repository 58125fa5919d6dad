"""The backward passes of the indexer and of sparse attention, beyond their numbers."""

import pytest

import sim_npu as npu
from tests.torch_backend.conversions import unwritten

torch = pytest.importorskip("torch")

from tests.torch_backend.samples import declared_call  # noqa: E402


def differentiable(name, mode):
    *_, op, arguments = declared_call(name, mode)
    for each in arguments.values():
        if torch.is_tensor(each) and each.is_floating_point():
            each.requires_grad_()
    return op, arguments


@pytest.mark.parametrize(
    ("call", "result", "options"),
    [("npu_sparse_flash_attention", 0, {}), ("npu_lightning_indexer", 1, {"return_value": True})],
)
def test_a_paged_cache_has_no_gradient(call, result, options):
    op, arguments = differentiable(f"npu::{call}", "paged")
    y = op(**arguments | options)[result]
    with pytest.raises(npu.UnsupportedError, match="no gradient is modelled for a paged cache"):
        y.sum().backward()


def test_the_key_gets_the_values_share_unless_another_tensor_equals_it():
    op, arguments = differentiable("npu::npu_sparse_flash_attention", "statistics")
    key, value = arguments["key"], arguments["value"]

    def gradients(given):
        return torch.autograd.grad(op(**arguments | {"value": given})[0].sum(), (key, given))

    (whole, _), apart = gradients(key), gradients(value)
    assert all(each.any() for each in apart)
    torch.testing.assert_close(sum(apart), whole, atol=0.02, rtol=2e-3)
    whole = whole.cpu()
    npu.torch_backend.install(npu.Device())
    op, arguments = differentiable("npu::npu_sparse_flash_attention", "statistics")
    key = arguments["key"]
    of_key, of_other = gradients(arguments["value"] + 1)
    torch.testing.assert_close(of_key.cpu(), whole)
    assert not of_other.any()


def test_keys_that_nothing_selects_may_be_uninitialised_in_a_backward_pass():
    op, arguments = differentiable("npu::npu_sparse_flash_attention", "statistics")
    want = torch.autograd.grad(op(**arguments)[0].sum(), arguments["key"])[0]
    for name in ("key", "value", "key_rope"):
        padded = torch.empty_like(whole := arguments[name].detach())
        padded[0], padded[1, :40] = whole[0], whole[1, :40]
        arguments[name] = padded.requires_grad_()
    got = torch.autograd.grad(op(**arguments)[0].sum(), arguments["key"])[0]
    assert torch.equal(got, want) and not unwritten(got).any()
