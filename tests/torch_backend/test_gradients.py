"""The backward passes of `torch_npu`'s calls: their numbers, and their conduct as tasks."""

import inspect

import pytest

torch = pytest.importorskip("torch")

from tests.torch_backend.every_call import sample  # noqa: E402
from tests.torch_backend.gradient_references import REFERENCES  # noqa: E402
from tests.torch_backend.gradient_table import floats, listed, table  # noqa: E402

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
