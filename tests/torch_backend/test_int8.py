"""The int8 calls: what their samples do not reach."""

import pytest

from sim_npu import ops
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, unwritten, upload

torch = pytest.importorskip("torch")
calls = torch.ops.npu


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((2, 1), (3,)), ((3,), ()), ((), (2,))])
def test_the_product_is_exact_and_broadcasts(left, right):
    x, weight, scale = int8(*left, 5, 3000), int8(*right, 16, 3000).mT, torch.ones(1).npu()
    y = calls.npu_quant_matmul(x.npu(), weight.npu(), scale, output_dtype=torch.int32)
    assert torch.equal(y.cpu().long(), x.long() @ weight.long())


def test_an_int32_bias_comes_before_the_scale_and_a_float_one_after():
    x, scale, bias = (
        torch.zeros(2, 2, 2, dtype=torch.int8).npu(),
        torch.tensor([4.0]).npu(),
        torch.tensor([[[1, 2]], [[3, 4]]]).npu(),
    )
    for given, factor in ((bias.int(), 4), (bias.float(), 1)):
        y = calls.npu_quant_matmul(x, x, scale, bias=given, output_dtype=torch.bfloat16)
        assert (y == factor * bias).all()


def test_packing():
    packed = calls.npu_trans_quant_param(
        torch.tensor([1 + 2**-11]).npu(), torch.tensor([-1.0, 3]).npu()
    )
    assert packed.tolist() == [2**46 + shift * 2**37 + 0x3F800000 for shift in (511, 3)]
    one = torch.ones(1, 1, dtype=torch.int8).npu()
    assert calls.npu_quant_matmul(one, one.expand(1, 2), packed).tolist() == [[0, 4]]
    with found("quant.unpacked-scale", "warning"):
        calls.npu_quant_matmul(one, one, torch.tensor([2.5]).long().npu())
    with refused("PARAM_INVALID", "infer_shape", "quant-matmul.scale-dtype"):
        calls.npu_quant_matmul(one, one, torch.ones(1).half().npu(), output_dtype=torch.float16)


def test_quantize_ignores_the_axis_when_it_multiplies():
    x, scales = torch.ones(2, 3, 3).npu(), torch.tensor([1.0, 2, 4]).npu()
    assert (calls.npu_quantize(x, scales, None, torch.qint8, 1, False) == scales).all()
    assert (calls.npu_quantize(4 * x, scales, None, torch.qint32, 1) == 4 / scales[:, None]).all()
    with found("input.zero-divisor", match="position 0"):
        calls.npu_quantize(x, scales - 1, None, torch.qint8)


def test_rows_beyond_the_groups_are_unwritten():
    arrays, t = upload(params := ops.DequantSwigluQuant(activate_left=True, quant_mode=1))
    arrays["groupIndex"][:] = [2, 0, 3]
    y, scale = torch.ops._C_ascend.npu_dequant_swiglu_quant(
        t["x"],
        weight_scale=t["weightScale"],
        activation_scale=t["activationScale"][:, None],
        quant_scale=t["quantScale"],
        group_index=torch.tensor([2, 0, 3]).npu(),
        quant_mode=1,
    )
    agree(params, arrays, y, scale)
    assert unwritten(scale).tolist() == [False] * 5 + [True] * 4


def test_smoothing_groups_must_cover_every_row():
    _, t = upload(ops.DynamicQuant(**ops.DynamicQuant.modes["grouped"]))
    short = torch.tensor([1, 2, 3], dtype=torch.int32).npu()
    with found("groups.uncovered-rows", "warning", match="3 of 5"):
        calls.npu_dynamic_quant(t["x"], smooth_scales=t["smoothScales"], group_index=short)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_forked_norm_rounds_where_the_device_does(dtype):
    torch.manual_seed(0)
    x1, x2, (gamma, beta) = *torch.randn(2, 8, 512).to(dtype), torch.randn(2, 512).to(dtype)
    x = (x1 + x2).float() if dtype == torch.float16 else x1.float() + x2.float()
    unit = (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(dtype)
    want = (
        unit * gamma + beta if dtype == torch.float16 else (unit.float() * gamma + beta).to(dtype)
    )
    got = torch.ops._C_ascend.npu_add_rms_norm_bias(*(t.npu() for t in (x1, x2, gamma, beta)))[0]
    assert (got.cpu() == want).float().mean() > 0.995


def preprocess(t, **options):
    tokens, heads = len(t["input"]), len(t["wuk"])
    q, q_rope, inner = (
        t["input"].new_empty(tokens, *n) for n in ((heads, 512), (heads, 64), (1536,))
    )
    modes = {"cache_mode": None, "quant_mode": "per_tensor_quant_asymm", "enable_inner_out": None}
    return torch.ops._C_ascend.mla_preprocess(
        *t.values(),
        None,
        None,
        *(modes | options).values(),
        q,
        t["kvCache"],
        q_rope,
        t["kvCacheRope"],
        inner,
    )


def test_the_forked_prologue():
    options = {
        "cache_mode": "nzcache",
        "quant_mode": "per_tensor_quant_asymm",
        "enable_inner_out": True,
    }
    arrays, t = upload(params := ops.MlaPreprocessFork(**options), dtype="bfloat16")
    agree(params, arrays, *preprocess(t, **options))
    del arrays["cos"], arrays["sin"]
    agree(params, arrays, *preprocess(t | {"cos": None, "sin": None}, **options))
    with found("preprocess-fork.no-kernel"):
        preprocess(t, quant_mode=None)
    for change, rule in [
        ({"bias0": None}, "preprocess-fork.misread"),
        ({"slotmapping": t["slotmapping"].long()}, "preprocess-fork.misread"),
        ({"wuq": t["wuq"][:, :8].contiguous()}, "preprocess.overread"),
        ({"wuk": t["wuk"].mT.contiguous().mT}, "wrapper.ignored-strides"),
    ]:
        with found(rule):
            preprocess(t | change)
