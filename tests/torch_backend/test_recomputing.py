"""Activations that `torch.utils.checkpoint` computes again are those of the forward pass."""

import pytest

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402


def layer(x, weight):
    hidden = torch.dropout(x @ weight, 0.5, True)[None]
    return torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.3)


def gradient_and_next_draw(run, mixed):
    torch.manual_seed(0)
    x, weight = torch.randn(6, 8).npu(), (torch.randn(8, 8) / 4).npu().requires_grad_()
    with torch.npu.amp.autocast(mixed):
        loss = run(run(x, weight), weight).square().sum()
    loss.backward()
    return weight.grad.tolist(), torch.rand(2, device="npu").tolist()


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_draws_the_same_numbers_again(reentrant, mixed):
    def recomputed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=reentrant)

    assert gradient_and_next_draw(recomputed, mixed) == gradient_and_next_draw(layer, mixed)
