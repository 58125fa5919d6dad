"""int4 weights through `torch_npu`, prepared as vLLM-Ascend prepares them."""

import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import refused
from tests.torch_backend.conversions import agree, unwritten, upload

torch = pytest.importorskip("torch")
calls = torch.ops.npu
W4A8 = ops.GroupedMatmulW4A8(group_list_type=1)
FUSED = ops.GroupedMatmulSwigluQuantV2(group_list_type=1)


def levels(*shape):
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(0)).int()


def in_bytes(values):
    """Two to an int8, with the even one low."""
    return (values[..., 1::2] << 4 | values[..., ::2] & 15).to(torch.int8)


def tagged(words):
    return calls.npu_format_cast(words.view(torch.int8), 29).view(torch.int32)


def grouped(x, weight, counts, **tables):
    lists = {n: each if isinstance(each, list) else [each] for n, each in tables.items()}
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1, "group_list": counts}
    weights = weight if isinstance(weight, list) else [weight]
    return calls.npu_grouped_matmul([x], weights, output_dtype=torch.bfloat16, **options, **lists)[
        0
    ]


def fused(*arguments, **options):
    return torch.ops._C_ascend.grouped_matmul_swiglu_quant_v2(*arguments, **options)


def w4a8(x, weight, scale, bias, rows, counts):
    return grouped(x, weight, counts, scale=scale, bias=bias, per_token_scale=rows)


def assert_product(arrays, y):
    """Rows that no expert has must be unwritten, and no others."""
    covered = arrays["groupList"].sum()
    assert unwritten(y).any(1).tolist() == [row >= covered for row in range(len(y))]
    want = testing.reference(W4A8, arrays)[0]
    testing.assert_close(y[:covered], want[:covered], tolerance=2**-7)


def test_every_way_to_pack_gives_the_same_words():
    values = levels(5, 48).npu()
    words = in_bytes(values).view(torch.int32)
    assert torch.equal(calls.npu_convert_weight_to_int4pack(values, 1), words)
    beyond = (values * 2 + 100 * (values == 7) - 100 * (values == -8)).float()
    for scale, divides in ((2.0, True), (0.5, False)):
        scales = torch.full((48,), scale).npu()
        packed = calls.npu_quantize(beyond, scales, None, torch.quint4x2, -1, divides)
        assert torch.equal(packed, words)


def test_packing_keeps_nz_and_is_done_on_the_host():
    pack, values = calls.npu_convert_weight_to_int4pack, levels(5, 48).npu()
    assert calls.get_npu_format(pack(values)) == 2
    assert calls.get_npu_format(pack(calls.npu_format_cast(values, 29))) == 29
    for wrong in (values[:0], values[:, :8], values[None], values.long()):
        with pytest.raises(npu.LaunchError, match="weight"):
            pack(wrong)
    with pytest.raises(npu.LaunchError, match="captur"), torch.npu.graph(torch.npu.NPUGraph()):
        pack(values)


@pytest.mark.parametrize("transposed", [False, True])
def test_half_precision_rows(transposed):
    torch.manual_seed(0)
    x, values = torch.randn(5, 64).bfloat16(), levels(3, 64, 48)
    scale, offset = (torch.rand(3, 2, 48) / 32).bfloat16(), levels(3, 2, 48).bfloat16()
    weight = (values + offset.repeat_interleave(32, 1).double()) * scale.repeat_interleave(32, 1)
    want = torch.einsum("mk,ekn->emn", x.double(), weight.bfloat16().double())
    stored = in_bytes(values.mT.contiguous() if transposed else values).view(torch.int32).npu()
    x, words, scale, offset = (
        x.npu(),
        stored.mT if transposed else stored,
        scale.npu(),
        offset.npu(),
    )

    def assert_close(got, want):
        torch.testing.assert_close(got.cpu().double(), want, rtol=2**-8, atol=1e-5)

    dense = calls.npu_weight_quant_batchmatmul
    assert_close(dense(x, words[1], scale[1], offset[1], antiquant_group_size=32), want[1])
    for form in (lambda each: each, list):
        tables = {"antiquant_scale": form(scale), "antiquant_offset": form(offset)}
        y = grouped(x, form(words), torch.tensor([2, 0, 3]).npu(), **tables)
        assert_close(y, want[[0, 0, 2, 2, 2], range(5)])


@pytest.mark.parametrize("form", [lambda each: each, list], ids=["stacked", "listed"])
def test_int8_rows_are_overwritten_unless_they_are_strided(form):
    arrays, t = upload(W4A8)
    x, weight, scale, bias, rows, counts = t.values()
    others = form(tagged(weight)), form(scale), form(bias), rows[:, None], counts
    strided = x.mT.contiguous().mT
    for each in (strided, strided, x):
        assert_product(arrays, w4a8(each, *others))
    assert unwritten(x).all() and unwritten(w4a8(x, *others)).all()


def test_a_compiler_keeps_the_overwriting_although_the_product_is_unused():
    def twice(spare, x, *others):
        w4a8(spare, *others)
        return w4a8(x, *others)

    arrays, t = upload(W4A8)
    torch.compiler.reset()
    compiled, spare = torch.compile(twice, backend="aot_eager", fullgraph=True), t["x"].clone()
    assert_product(arrays, compiled(spare, *t.values()))
    assert unwritten(spare).all()


def test_the_fused_product_takes_lists_and_leaves_x_alone():
    arrays, t = upload(FUSED)
    x, weight, scale, bias, rows, counts = t.values()
    clones = [each.clone().view(torch.int32) for each in tagged(weight).view(torch.int8)]
    for weights, scales, biases in ([tagged(weight)], [scale], [bias]), (clones, [*scale], [*bias]):
        results = fused(x, weights, scales, rows, counts, None, biases, group_list_type=1)
        agree(FUSED, arrays, *results)
    assert not unwritten(x).any()
    with refused("PARAM_INVALID", "setup", "grouped-matmul.lists", "2 scales"):
        fused(x, clones, [*scale[:2]], rows, counts, None, [*bias])
    with refused("PARAM_INVALID", "setup", "grouped-matmul.lists", "for every expert"):
        fused(x, clones, [*scale], rows, counts, None, [bias[0], bias[1], bias[2:]])


def test_a_replay_follows_new_rows_and_routing():
    arrays, t = upload(W4A8)
    x, *others = t.values()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = w4a8(x.clone(), *others)
    for counts in ([21, 0, 0], [3, 9, 2], [0, 0, 0]):
        arrays["x"], arrays["groupList"][:] = arrays["x"][::-1].copy(), counts
        for name in ("x", "groupList"):
            t[name].copy_(torch.from_numpy(arrays[name]))
        graph.replay()
        assert_product(arrays, y)


def test_a_device_may_have_no_rows():
    x, weight, scale, bias, rows, counts = upload(FUSED)[1].values()
    x, rows, counts = x[:0], rows[:0], 0 * counts
    y, steps = fused(x, [tagged(weight)], [scale], rows, counts, None, [bias])
    assert (y.shape, steps.shape) == ((0, 32), (0,))
    assert w4a8(x, weight, scale[:, None], bias, rows, counts).shape == (0, 64)


def test_a_bias_that_was_not_summed_is_refused():
    x, weight, scale, bias, *others = upload(W4A8)[1].values()
    with refused("PARAM_INVALID", "infer_shape", "grouped-matmul-w4a8.bias", r"got \[3, 64, 1\]"):
        w4a8(x, weight, scale, bias[..., None], *others)


def test_no_other_use_of_int4_is_blamed_on_the_caller(subtests):
    import torch_npu

    x, weight, scale, bias, rows, counts = upload(W4A8, runs=1)[1].values()
    words, nz, flat = x.view(torch.int32)[:, :8], tagged(weight), scale[:, 0]
    tables = {"scale": scale, "bias": bias, "per_token_scale": rows}
    product = {"pertoken_scale": rows, "output_dtype": torch.float16}
    for name, call in {
        "W4A4": lambda: grouped(words, weight, counts, scale=flat, per_token_scale=rows),
        "offset": lambda: grouped(x, weight, counts, offset=bias, **tables),
        "no bias": lambda: grouped(x, weight, counts, scale=scale, per_token_scale=rows),
        "transposed": lambda: grouped(x, weight.mT, counts, **tables),
        "dense W4A4": lambda: calls.npu_quant_matmul(words, weight[0].T, bias[0], **product),
        "dense W4A8": lambda: calls.npu_quant_matmul(x, weight[0], flat[0], **product),
        "rows": lambda: calls.npu_dynamic_quant(x.half(), dst_type=torch.quint4x2),
        "kronecker": lambda: torch_npu.npu_kronecker_quant(x, x, x),
        "version 1": lambda: calls.npu_grouped_matmul_swiglu_quant(x, weight, counts, flat, rows),
        "fused W4A4": lambda: fused(words, [nz], [flat], rows, counts),
        "fused W8A8": lambda: fused(x, [nz.view(torch.int8)], [bias], rows, counts),
        "fused ND": lambda: fused(x, [weight], [flat], rows, counts, None, [bias]),
        "fused bias": lambda: fused(x, [nz], [flat], rows, counts, None, [bias], bias),
    }.items():
        with subtests.test(name), pytest.raises(npu.UnsupportedError):
            call()
