"""vLLM-Ascend's LoRA calls, as its wrapper makes them."""

import pytest

from tests.helpers import found

torch = pytest.importorskip("torch")
ROWS, HIDDEN, RANK, SLICES = 6, 128, 16, (64, 32)


class Layer:
    """Adapters on a fused projection, which share one buffer for their narrow rows."""

    def __init__(self):
        torch.manual_seed(0)
        self.x, self.base = (torch.randn(ROWS, n).bfloat16().npu() for n in (HIDDEN, sum(SLICES)))
        self.a = [(torch.randn(2, 1, RANK, HIDDEN) / 8).bfloat16().npu() for _ in SLICES]
        self.b = [(torch.randn(2, 1, size, RANK) / 4).bfloat16().npu() for size in SLICES]

    def __call__(self, *choices):
        kind, y, offset = "sgmv" if len(choices) == 2 else "bgmv", self.base.clone(), 0
        low = torch.empty(len(SLICES), ROWS, RANK, device="npu")
        for at, size in enumerate(SLICES):
            getattr(torch.ops._C_ascend, f"{kind}_shrink")(self.x, self.a[at], *choices, low[at], 2)
            expand = getattr(torch.ops._C_ascend, f"{kind}_expand")
            assert expand(low[at], self.b[at], *choices, y, offset, size) is None
            offset += size
        return y

    def assert_adapted(self, y, indices):
        pairs = zip(self.b, self.a, strict=True)
        merged = torch.cat([b.cpu().double() @ a.cpu().double() for b, a in pairs], 2)[:, 0]
        change = torch.einsum("toi,ti->to", merged[indices], self.x.cpu().double())
        want = self.base.cpu() + 2 * change * (torch.tensor(indices) >= 0)[:, None]
        torch.testing.assert_close(y.cpu(), want.bfloat16())


def on_npu(*values):
    return torch.tensor(values, device="npu")


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_and_runs_choose_the_same_adapters(compiled):
    layer, indices = Layer(), [1, 1, -1, 0, 0, 0]
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    layer.assert_adapted(call(on_npu(*indices)), indices)
    layer.assert_adapted(call(on_npu(1, -1, 0), on_npu(2, 1, 3)), indices)


def test_a_replay_reads_new_runs_and_ignores_those_left_from_earlier_steps():
    layer, graph = Layer(), torch.npu.NPUGraph()
    indices, counts = on_npu(0, 1, 0), on_npu(2, 2, 2)
    with torch.npu.graph(graph):
        y = layer(indices, counts)
    indices[:2], counts[:2] = on_npu(-1, 1), on_npu(1, 5)
    graph.replay()
    layer.assert_adapted(y, [-1, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("choices", [[[0] * ROWS], [[0], [ROWS]]], ids=["bgmv", "sgmv"])
@pytest.mark.parametrize(("name", "call"), [("a", "shrink"), ("b", "expand")])
def test_a_strided_tensor_is_misread(choices, name, call):
    layer = Layer()
    weights = getattr(layer, name)
    weights[0] = weights[0].mT.contiguous().mT
    with found("wrapper.ignored-strides", match=f"{call} weight"):
        layer(*(on_npu(*each) for each in choices))


def test_the_expanding_calls_have_shape_functions_already():
    """The plug-in registers its own where there is none, and some releases' return a tensor."""
    known = torch._C._dispatch_get_registrations_for_dispatch_key("Meta")
    assert {"_C_ascend::bgmv_expand", "_C_ascend::sgmv_expand"} <= set(known)
