"""What the calls of `torch_npu` have in common: keywords, format tags, memory and autograd."""

import pytest

import sim_npu as npu
from tests.helpers import found, refused

torch = pytest.importorskip("torch")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def test_no_call_has_the_keyword_self(torch_npu):
    from sim_npu.torch_backend.calls.overloads import DEFINED

    for name in (name for namespace, name in DEFINED if namespace == "npu"):
        packet = getattr(torch.ops.npu, name)
        for overload in packet.overloads():
            assert "self" not in [x.name for x in getattr(packet, overload)._schema.arguments], name
    x = ones(4, 32)
    assert torch.equal(torch_npu.npu_swiglu(input=x), torch_npu.npu_swiglu(x))
    assert torch_npu.get_npu_format(input=torch_npu.npu_format_cast(input=x, acl_format=29)) == 29
    with pytest.raises(RuntimeError, match="input"):
        torch_npu.npu_swiglu(self=x)
    with pytest.raises(TypeError, match="self"):
        torch_npu.npu_format_cast(self=x, acl_format=29)


@pytest.mark.parametrize("name", ["npu_format_cast", "_npu_format_cast", "npu_format_cast_"])
def test_a_cast_stays_nd_without_the_opt_in(torch_npu, device, name):
    device.sanitizer.mode, cast = "raise", getattr(torch_npu, name)
    assert torch_npu.get_npu_format(cast(ones(32, 32), 29)) == 29 and not device.findings
    torch.npu.config.allow_internal_format = False
    assert torch_npu.get_npu_format(cast(ones(32, 32), 29)) == 2
    assert [finding.rule for finding in device.findings] == ["format.not-allowed"]


def test_a_host_tensor_has_no_format(torch_npu):
    with refused("INVALID_PARAM", "runtime", "format.host-tensor"):
        torch_npu.get_npu_format(torch.ones(2, 2))


def test_calls_that_take_only_base_formats(torch_npu):
    rows, tables = torch.zeros(1, 1, dtype=torch.int32).npu(), [ones(1, 1, 2, 64)] * 2
    lse = ones(2, dtype=torch.float32)
    for call in (
        torch_npu.npu_dynamic_quant,
        lambda x: torch_npu.npu_interleave_rope(x.view(1, 1, 2, 64), *tables),
        lambda x: torch_npu.npu_attention_update([lse], [x], 0),
        lambda x: torch_npu.npu_scatter_nd_update_(x, rows, 2 * ones(1, 64)),
    ):
        call(ones(2, 64))
        nz = torch_npu.npu_format_cast(ones(2, 64), 29)
        with refused("PARAM_INVALID", "setup", "wrapper.base-format"):
            call(nz)
        assert (nz.cpu() == 1).all()


def test_operands_that_must_agree(torch_npu):
    x = ones(1, 1, 2, 64)
    with refused("PARAM_INVALID", "infer_shape", "interleave-rope.tables"):
        torch_npu.npu_interleave_rope(x, x, x[:, :, :1])
    with refused("PARAM_INVALID", "infer_shape", "add-rms-norm.gamma-dtype"):
        torch_npu.npu_add_rms_norm(x, x, ones(64, dtype=torch.float32))


def test_routing_keeps_its_first_default_range_for_the_life_of_the_device(torch_npu):
    def counts(experts, call=torch_npu.npu_moe_init_routing_v2, **options):
        ids = torch.tensor([[0], [3]], dtype=torch.int32).npu()
        options |= {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1, "quant_mode": -1}
        return call(ones(2, 64), ids, expert_num=experts, **options)[2].tolist()

    assert counts(6, active_expert_range=[0, 6]) == [1, 0, 0, 1, 0, 0]
    assert counts(4) == counts(4) == [1, 0, 0, 1]
    assert len(counts(8, torch.ops._C_ascend.npu_moe_init_routing_custom)) == 8
    with found("wrapper.second-expert-range", match=r"expected 4, got 8.*\[0, 4\)"):
        counts(8)
    npu.torch_backend.install(npu.Device(sanitize="strict"))
    assert len(counts(8)) == 8


def test_a_tensor_outlives_the_installed_device(torch_npu):
    x = ones(2, 32)
    before = torch_npu.npu_swiglu(x).cpu()
    npu.torch_backend.install(npu.Device(sanitize="strict"))
    assert torch.equal(torch_npu.npu_swiglu(x).cpu(), before)


def targets():
    """Pairs of tensors to which PyTorch would itself refuse a write that needs a gradient."""
    weight = ones(4, 8, dtype=torch.float32).requires_grad_()
    with torch.no_grad():
        pool = ones(4, 8, dtype=torch.float32)
        unwatched = pool[:2], pool[2:]
    return {
        "leaves": [each.detach().clone().requires_grad_() for each in weight.split(2)],
        "views of a leaf": (weight[:2], weight[2:]),
        "split": ones(4, 8, dtype=torch.float32).split(2),
        "split with a history": (weight * 1).split(2),
        "made without grad": unwatched,
    }


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize(
    "kind", ["leaves", "views of a leaf", "split", "split with a history", "made without grad"]
)
def test_a_write_that_autograd_cannot_follow_fails_the_backward_pass(torch_npu, kind, used):
    pair, rows = targets()[kind], torch.zeros(1, 1, dtype=torch.int32).npu()
    source, gain = (torch.full((1, 8), 3.0, device="npu", requires_grad=True) for _ in range(2))
    for target in pair:
        torch_npu.npu_scatter_nd_update_(target, rows, source)
    (gain * 2).sum().backward()
    loss = (pair[used] * gain).sum()
    assert loss.item() == 8 * (9 + 3)
    with pytest.raises(npu.UnsupportedError, match=r"npu_scatter_nd_update_: .*no_grad"):
        loss.backward()


def test_a_write_under_no_grad_leaves_the_backward_pass_alone(torch_npu):
    weight, rows = targets()["leaves"][0], torch.zeros(1, 1, dtype=torch.int32).npu()
    with torch.no_grad():
        torch_npu.npu_scatter_nd_update_(weight, rows, 3 * weight[1:])
    weight.square().sum().backward()
    assert weight.grad[:, 0].tolist() == [6, 2]
