"""In narrow dtypes, PyTorch's operators are as accurate on `npu` as on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

HALVES = [torch.float16, torch.bfloat16]


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x[None], x[None].flip(1), x[None], is_causal=True)


LAYERS = {
    "group norm": (lambda: nn.GroupNorm(2, 8), 1000),
    "layer norm": (lambda: nn.LayerNorm(32), 1000),
    "plain layer norm": (lambda: nn.LayerNorm(32, elementwise_affine=False), 1000),
    "batch norm": (lambda: nn.BatchNorm1d(8), 100),
    "rms norm": (lambda: nn.RMSNorm(32, eps=1e-6), 1000),
    "silu": (nn.SiLU, 3),
    "mish": (nn.Mish, 3),
    "attention": (Attention, 2),
    "lstm": (lambda: nn.LSTM(32, 32), 1),
    "gru": (lambda: nn.GRU(32, 32), 1),
}


def step(layer, x, weights):
    y = torch.utils._pytree.tree_leaves(layer(x))[0]
    return y, *torch.autograd.grad(y, x, weights.view_as(y))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient(name, captured, dtype):
    torch.manual_seed(0)
    make, scale = LAYERS[name]
    layer, (x, weights) = make().to(dtype), (scale * torch.randn(2, 4, 8, 32)).to(dtype)

    def given(*to):
        return copy.deepcopy(layer).to(*to), x.to(*to).detach().requires_grad_(), weights.to(*to)

    ours = given("npu")
    if captured:
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            got = step(*ours)
        graph.replay()
    else:
        got = step(*ours)
    for mine, cpus, exact in zip(got, step(*given("cpu")), step(*given(torch.double)), strict=True):
        assert mine.dtype == dtype
        assert (mine.cpu() - exact).norm() <= (cpus - exact).norm()


def test_an_lstm_of_packed_sequences_rounds_only_its_results():
    torch.manual_seed(0)
    layer, rows = nn.LSTM(8, 8, 2).bfloat16(), [torch.randn(n, 8).bfloat16() for n in (5, 2)]
    packed = nn.utils.rnn.pack_sequence(rows)
    exact = copy.deepcopy(layer).double()(packed.double())[0].data
    got = layer.npu()(packed.to("npu"))[0].data.cpu()
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("dtype", [*HALVES, torch.uint8])
@pytest.mark.parametrize("number", [0.1, 1e-7, 1e6, 70001, -1])
def test_a_python_number_is_taken_as_on_the_cpu(number, dtype):
    x = torch.tensor([0.01, 3, 77]).to(dtype)
    for op in (torch.mul, torch.div, torch.rsub, torch.remainder, torch.fmod, torch.xlogy):
        got = op(x.npu(), number).cpu()
        torch.testing.assert_close(got, op(x, number), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close((x[1].npu() % number).cpu(), x[1] % number)
