"""A launch inside `torch.compile` joins the graph, and is checked like any other."""

import logging

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def gated(x, gate, bias, out, width, stride, BLOCK: tl.constexpr):
    """Divides each row by its root mean square, and gates it."""
    lanes = tl.arange(0, BLOCK)
    places, live = tl.program_id(0) * stride + lanes, lanes < width
    row = tl.load(x + places, mask=live, other=0)
    row *= tl.rsqrt(tl.sum(row * row) / width) * tl.sigmoid(tl.load(gate + places, mask=live))
    if bias is not None:
        row += tl.load(bias + lanes, mask=live)
    tl.store(out + places, row, mask=live)


def launched(kernel, x, gate, **keywords):
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.shape[0], 1),)
    kernel[grid](x, gate, None, out, x.shape[1], x.stride(0), **keywords)
    return out


def plain(x, gate):
    return launched(gated, x, gate, BLOCK=12, multibuffer=False, num_warps=4)


class Norm(torch.autograd.Function):
    """The way in which vLLM-Ascend calls its gated norm."""

    @staticmethod
    def forward(context, x, gate):
        context.save_for_backward(x, gate)
        rows = x.reshape(-1, x.shape[-1])
        return launched(gated, rows, gate, BLOCK=triton.next_power_of_2(10)).reshape(x.shape)


TUNED = triton.autotune([triton.Config({"BLOCK": n}) for n in (65_536, 12)], key=[])(gated)
GUESSED = triton.heuristics({"BLOCK": lambda arguments: 12})(gated)

STACKED = triton.heuristics({"BLOCK": lambda arguments: 12 if arguments["bias"] is None else 1})(
    triton.heuristics({"stride": lambda arguments: arguments["width"]})(
        triton.jit(gated.fn, do_not_specialize=["width", "stride"])
    )
)


def stacked(x, gate):
    """Two heuristics over a kernel whose sizes are not specialised, as in that gated norm."""
    STACKED[(x.shape[0],)](x, gate, None, out := torch.empty_like(x), 10)
    return out


@torch.library.triton_op("sim_npu_tests::gated", mutates_args=())
def operator(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return launched(torch.library.wrap_triton(gated), x, gate, BLOCK=12)


WAYS = {
    "plain": plain,
    "function": lambda x, gate: Norm.apply(x, gate),
    "autotuned": lambda x, gate: launched(TUNED, x, gate),
    "heuristics": lambda x, gate: launched(GUESSED, x, gate),
    "stacked": stacked,
    "operator": operator,
}


@pytest.fixture(autouse=True)
def quiet(recwarn):
    """PyTorch logs a warning if it cannot tell what a kernel writes."""
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = records.append
    torch.compiler.reset()
    loggers = [logging.getLogger(name) for name in ("torch", "torch._dynamo")]
    for logger in loggers:
        logger.addHandler(handler)
    yield
    for logger in loggers:
        logger.removeHandler(handler)
    assert [each.getMessage() for each in records] == []
    assert [each.message for each in recwarn if each.category is UserWarning] == []


def inputs(rows):
    x, gate = torch.randn(2, rows, 10, generator=torch.Generator().manual_seed(rows))
    return x.npu(), gate.npu()


def expected(x, gate):
    return torch.nn.functional.rms_norm(x.cpu(), [10], eps=0) * gate.cpu().sigmoid()


def compiled(function, backend, **options):
    if backend == "npugraph_ex":
        import npugraph_ex

        backend = npugraph_ex.get_npu_backend(compiler_config=npugraph_ex.CompilerConfig())
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["npugraph_ex", "aot_eager"])
def test_a_launch_is_traced_once_for_every_batch_size(way, backend):
    model = compiled(lambda x, gate: WAYS[way](x * 2, gate) + 1, backend, dynamic=True)
    for stance, rows in (("default", 3), ("fail_on_recompile", 7)):
        with torch.compiler.set_stance(stance):
            got = model(*inputs(rows))
        torch.testing.assert_close(got.cpu(), expected(*inputs(rows)) + 1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_write_to_an_input_is_seen(backend):
    def model(x, gate):
        before = x + 0
        gated[(2,)](x, gate, None, x, 10, 10, 12)
        return before, x + 0

    x, gate = inputs(2)
    before, after = compiled(model, backend)(x, gate)
    assert torch.equal(before, inputs(2)[0])
    for got in (after, x):
        torch.testing.assert_close(got.cpu(), expected(*inputs(2)))


def test_a_compiled_launch_is_captured_and_replayed_under_autocast():
    model, graph, (x, gate) = compiled(plain, "aot_eager"), torch.npu.NPUGraph(), inputs(2)
    with torch.autocast("npu"):
        model(x, gate)
        with torch.npu.graph(graph):
            out = model(x, gate)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(out.cpu(), expected(x, gate))


def test_a_traced_launch_is_checked():
    model = compiled(lambda x: gated[(3,)](x, x, None, x, 10, 1000, 12), "eager")
    with pytest.raises(npu.SanitizerError, match="gated"):
        model(inputs(2)[0])


def test_a_launch_that_cannot_be_traced_runs_between_graphs():
    x, gate = inputs(2)
    warmed = gated.warmup(x, gate, None, x, 10, 10, 12, grid=(2,))

    def model(x, gate):
        first, second = launched(gated, x, gate, BLOCK=12, num_ctas=1), torch.empty_like(x)
        warmed[(2, 1, 1)](x, gate, None, second, 10, 10, 12)
        return first + second

    got = compiled(model, "eager", fullgraph=False)(x, gate)
    torch.testing.assert_close(got.cpu(), 2 * expected(x, gate))
