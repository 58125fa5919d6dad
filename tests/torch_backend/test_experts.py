"""A mixture of experts through `torch_npu`, as vLLM-Ascend builds it, and its mistakes."""

from functools import partial

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, unwritten, upload

torch = pytest.importorskip("torch")
calls, extension = torch.ops.npu, torch.ops._C_ascend
EXPERTS, CHOICES, WIDTH = 8, 2, 64


def grouped(x, weight, groups, **options):
    weights = weight if isinstance(weight, list) else [weight]
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1} | options
    return calls.npu_grouped_matmul([x], weights, group_list=groups, **options)[0]


def layer(seed, tokens):
    torch.manual_seed(seed)
    shapes = (tokens, WIDTH), (EXPERTS, WIDTH, 2 * WIDTH), (EXPERTS, WIDTH, WIDTH)
    x, up, down = (
        torch.randn(shape).mul(1 if len(shape) == 2 else 1 / 8).half() for shape in shapes
    )
    return x, up, down, *torch.rand(tokens, EXPERTS).half().topk(CHOICES)


def routed(x, up, down, weights, ids, own=(0, EXPERTS), mask=True):
    x, up, down, weights, ids = (each.npu() for each in (x, up, down, weights, ids.int()))
    rows, index, counts, _ = calls.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=EXPERTS,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=own,
    )
    up, down = up[slice(*own)], down[slice(*own)]
    rows = grouped(calls.npu_swiglu(grouped(rows, up, counts)), down, counts)
    weights = weights * (index.view(ids.shape) >= 0) if mask else weights
    return calls.npu_moe_token_unpermute(rows, index.abs(), weights).cpu()


def plain(x, up, down, weights, ids, own=(0, EXPERTS)):
    gate, value = torch.einsum("td,tkdn->tkn", x.double(), up.double()[ids]).chunk(2, -1)
    rows = torch.einsum("tkn,tknd->tkd", gate * gate.sigmoid() * value, down.double()[ids])
    return (rows * (weights * (ids >= own[0]) * (ids < own[1]))[..., None]).sum(1)


@pytest.mark.parametrize("own", [(0, 8), (4, 8), (2, 3)])
@pytest.mark.parametrize("tokens", [0, 1, 5, 700])
def test_a_layer_on_all_or_some_experts(tokens, own):
    given = layer(tokens, tokens)
    torch.testing.assert_close(routed(*given, own).double(), plain(*given, own), atol=8e-3, rtol=0)


def test_new_routing_compiles_nothing(compilations):
    routed(*layer(0, 40))
    with compilations() as seen:
        for seed in range(1, 6):
            *rest, ids = layer(seed, 40)
            routed(*rest, ids % seed)
    assert not seen


def test_forgetting_to_mask_dropped_choices_is_reported():
    *rest, ids = layer(0, 4)
    with found("moe.unwritten-row", "warning", match="token 0"):
        routed(*rest, ids * 0 + torch.tensor([0, 1]), own=(4, 8), mask=False)


def test_an_unknown_expert_is_reported():
    *rest, ids = layer(0, 4)
    with found("moe.unknown-expert", "warning", match="expert 8 of 8"):
        routed(*rest, ids * 0 + 8)


@pytest.mark.parametrize(
    ("values", "kind", "match"),
    [
        ([2, 4, 6], 1, "covers 12 rows of 6; it would be valid as running totals"),
        ([3, 1, 2], 0, "count of -2; it would be valid as counts"),
        ([1, -1, 2], 1, "count of -1"),
        ([2**62, 2**62, 2**62], 1, "covers"),
    ],
)
def test_a_bad_group_list_is_reported(values, kind, match):
    x, weight = torch.ones(6, 16).npu(), torch.ones(3, 16, 16).npu()
    with found("groups.invalid-list", match=match):
        grouped(x, weight, torch.tensor(values).npu(), group_list_type=kind)


def test_spare_rows_are_unwritten():
    y = grouped(torch.ones(6, 16).npu(), torch.ones(3, 16, 16).npu(), torch.tensor([1, 0, 3]).npu())
    assert unwritten(y).all(1).tolist() == [False] * 4 + [True] * 2 and (y[:4] == 16).all()


def test_every_form_of_list_gives_the_same_product():
    arrays, t = upload(params := ops.GroupedMatmul(group_list_type=1))
    x, weight, bias, counts = t.values()
    for weights, biases in [
        (weight, [bias]),
        (weight.mT.contiguous().mT, [bias]),
        (calls.npu_format_cast(weight, 29), [bias]),
        (list(weight), list(bias)),
    ]:
        agree(params, arrays, grouped(x, weights, counts, bias=biases))
    parts = list(x.split(counts.tolist())), list(weight)
    agree(
        params,
        arrays,
        *calls.npu_grouped_matmul(*parts, bias=list(bias), split_item=3, group_type=0),
    )
    apart = calls.npu_grouped_matmul(
        [p[None] for p in parts[0]], parts[1], bias=list(bias), group_type=-1
    )
    agree(params, arrays, torch.cat(apart, 1)[0])
    with refused("PARAM_INVALID", "setup", match="Requires manual passing group_type"):
        calls.npu_grouped_matmul([x], [weight], group_list=counts)
    with refused("PARAM_INVALID", "setup", "grouped-matmul.lists"):
        grouped(x, weight, None)
    with refused("PARAM_INVALID", "infer_shape", "grouped-matmul.bias-dtype"):
        grouped(x, weight, counts, bias=[bias.float()])
    with pytest.raises(npu.UnsupportedError, match="act_type"):
        grouped(x, weight, counts, act_type=1)


@pytest.mark.parametrize("shape", [(32, 16), (1, 32, 16)])
def test_a_single_weight_serves_every_group(shape):
    seeded = torch.Generator().manual_seed(0)
    x, weight = torch.randn(6, 32, generator=seeded), torch.randn(shape, generator=seeded)
    got = grouped(x.npu(), weight.npu(), torch.tensor([1, 3, 2]).npu())
    torch.testing.assert_close(got.cpu(), (x.double() @ weight.view(32, 16).double()).float())


def split_k(x, weight, groups, **options):
    return grouped(x, weight, groups, **{"split_item": 3, "group_type": 2} | options)


@pytest.mark.parametrize("counts", [[0, 40, 0, 1, 17], [0, 0, 3, 0, 0], [0] * 5, [300]], ids=str)
def test_a_product_that_is_split_along_its_summed_axis(counts):
    """The rows beyond the total were never written, and so must not be read."""
    torch.manual_seed(0)
    x, dy = torch.randn(sum(counts), 24).bfloat16(), torch.randn(sum(counts), 8).bfloat16()
    pairs = zip(x.double().split(counts), dy.double().split(counts), strict=True)
    want, counts = torch.stack([a.T @ b for a, b in pairs]), torch.tensor(counts).npu()
    x, dy = x.npu(), dy.npu()
    spare = [torch.cat([each, each.new_empty(2, each.shape[1])]) for each in (x, dy)]
    for got in (
        split_k(x.T, dy, counts),
        split_k(x.T.contiguous(), dy.T.contiguous().T, counts.cumsum(0), group_list_type=0),
        split_k(spare[0].T, spare[1], counts, split_item=2),
    ):
        assert got.dtype == x.dtype and not unwritten(got).any()
        torch.testing.assert_close(got.cpu().double(), want, rtol=2**-8, atol=1e-5)


def test_mistakes_in_a_product_that_is_split_along_its_summed_axis():
    x, dy, counts = torch.ones(6, 16).npu(), torch.ones(6, 8).npu(), torch.tensor([2, 4]).npu()
    partly = torch.cat([dy[:5], dy.new_empty(1, 8)])
    assert unwritten(split_k(x.T, partly, counts)).all((1, 2)).tolist() == [False, True]
    for untransposed in (x, x[:0], x[0]):
        with pytest.raises(npu.LaunchError):
            split_k(untransposed, dy, counts)
    with refused("PARAM_INVALID", "setup", "grouped-matmul.lists"):
        split_k(x.T, dy, None)
    with found("groups.invalid-list", match="valid as running totals"):
        split_k(x.T, dy, counts.cumsum(0))
    for options in ({"bias": [dy[:2]]}, {"split_item": 0}, {"output_dtype": torch.half}):
        with pytest.raises(npu.UnsupportedError, match="group_type 2"):
            split_k(x.T, dy, counts, **options)


class Stacked(torch.autograd.Function):
    """`npu_grouped_matmul` has no backward pass, so a trainer writes one with two more calls."""

    @staticmethod
    def forward(ctx, rows, weights, counts):
        ctx.save_for_backward(rows, weights, counts)
        return grouped(rows, weights, counts)

    @staticmethod
    def backward(ctx, grad):
        rows, weights, counts = ctx.saved_tensors
        return grouped(grad, weights.mT, counts), split_k(rows.T, grad, counts), None


class Apart(Stacked):
    """Each expert has tensors of its own, and some have no rows."""

    @staticmethod
    def forward(ctx, rows, weights, counts):
        ctx.save_for_backward(rows, weights, counts)
        parts = rows.split(counts.tolist())
        return torch.cat(calls.npu_grouped_matmul(parts, list(weights), group_type=-1))


def fused_block(product, x, router, up, down):
    weights, ids, _ = calls.npu_moe_gating_top_k(x @ router, CHOICES, renorm=1)
    counts = torch.histc(ids.long(), EXPERTS, 0, EXPERTS)
    rows, index = calls.npu_moe_token_permute(x, ids)
    rows = calls.npu_swiglu(product.apply(rows, up.mT, counts))
    return calls.npu_moe_token_unpermute(product.apply(rows, down.mT, counts), index, weights)


def plain_block(x, router, up, down):
    logits, ids = (x @ router).topk(CHOICES)
    return plain(x, up.mT, down.mT, logits.softmax(1), ids)


def trained(block, start, move):
    """The losses of some steps of gradient descent, and how far the tensors have moved."""
    x, target, *weights = (move(each.clone()) for each in start)
    tensors, losses = [each.requires_grad_() for each in (x, *weights)], []
    optimizer = torch.optim.SGD(tensors, lr=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := (block(*tensors) - target).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    pairs = zip(tensors, [start[0], *start[2:]], strict=True)
    return losses, [now.detach().cpu().double() - then for now, then in pairs]


@pytest.mark.parametrize("product", [Stacked, Apart])
def test_a_block_trains_as_it_does_in_float64(product):
    """Three tokens leave some experts without rows at every step."""
    torch.manual_seed(0)
    shapes = (WIDTH, EXPERTS), (EXPERTS, 2 * WIDTH, WIDTH), (EXPERTS, WIDTH, WIDTH)
    start = [*torch.randn(2, 3, WIDTH), *(torch.randn(shape) / 8 for shape in shapes)]
    losses, moves = trained(partial(fused_block, product), start, torch.Tensor.npu)
    expected = trained(plain_block, start, torch.Tensor.double)
    torch.testing.assert_close((losses, moves), expected, rtol=1e-4, atol=2e-6)
    assert (np.diff(losses) < 0).all()


def test_every_experts_weight_in_place_of_the_chosen_ones_is_refused():
    x, *_, weights, ids = layer(0, 6)
    rows, index = calls.npu_moe_token_permute(tokens := x.npu().requires_grad_(), ids.int().npu())
    with pytest.raises(npu.LaunchError, match=r"sortedIndices.*weights of the chosen experts"):
        calls.npu_moe_token_unpermute(
            rows, index, x.new_zeros(6, EXPERTS).scatter(1, ids, weights).npu()
        )
    calls.npu_moe_token_unpermute(rows, index, weights.npu()).sum().backward()
    torch.testing.assert_close(tokens.grad.cpu(), weights.sum(1, keepdim=True).expand_as(x))


@pytest.mark.parametrize("transposed", [False, True])
def test_int8_weights_beside_half_precision_rows(transposed):
    params = ops.GroupedMatmul(transpose_weight=transposed)
    npu.testing.check_operator(params, weights="int8", k=300, n=1000)


def test_the_fused_product_takes_nz_in_every_form():
    arrays, t = upload(params := ops.GroupedMatmulSwigluQuant())
    x, weight, scale, x_scale, totals = t.values()
    tagged = calls.npu_format_cast(weight, 29)
    tiles = weight.view(3, 4, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    for each in (tagged, tiles):
        agree(
            params,
            arrays,
            *calls.npu_grouped_matmul_swiglu_quant(x, each, totals, scale, x_scale)[:2],
        )
    listed = extension.grouped_matmul_swiglu_quant_weight_nz_tensor_list
    agree(params, arrays, *listed(x, [w.clone() for w in tagged], list(scale), x_scale, totals)[:2])
    with refused("PARAM_INVALID", "setup", "grouped-matmul-swiglu-quant.nz-weight"):
        extension.grouped_matmul_swiglu_quant_weight_nz(x, weight, scale, x_scale, totals)


def test_gating_breaks_ties_downwards_and_survives_nan():
    x = torch.tensor([[0.0] * 8, [torch.nan] * 8]).npu()
    options = {"k_group": 2, "group_count": 4, "group_select_mode": 1}
    ids = calls.npu_moe_gating_top_k(x, 3, **options)[1]
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2]]
    with refused("PARAM_INVALID", "create", "moe-gating.renorm"):
        calls.npu_moe_gating_top_k(x, 3, renorm=2)


def test_a_negative_index_counts_only_with_a_weight():
    rows, index = torch.ones(2, 8).npu(), torch.tensor([-1, 0], dtype=torch.int32).npu()
    out = calls.npu_moe_token_unpermute(rows, index, torch.tensor([[0, 2.0]]).npu(), False, [1, 8])
    np.testing.assert_array_equal(out.cpu(), np.full((1, 8), 2))
    with found("input.out-of-range"):
        calls.npu_moe_token_unpermute(rows, index, torch.ones(1, 2).npu())


def test_a_token_of_garbage_is_routed_and_combined_without_a_finding():
    x = torch.empty(3, 16, dtype=torch.float16, device="npu")
    x[:2] = 1
    weights, ids, _ = calls.npu_moe_gating_top_k_softmax(x @ x.new_ones(16, 8), None, 2)
    rows, order = calls.npu_moe_token_permute(x, ids)
    out = calls.npu_moe_token_unpermute(rows, order, weights)
    assert out[:2].eq(0.25).all() and out[2].cpu().isnan().all()
