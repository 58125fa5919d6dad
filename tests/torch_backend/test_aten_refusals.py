"""What the device makes of PyTorch's own operators, where that is not what the CPU does."""

import pytest
import torch
import torch.nn.functional as F

import sim_npu as npu
from tests.helpers import found

FLOAT8 = torch.float8_e4m3fn
LAST = {"memory_format": torch.channels_last}


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype).npu()


def refusal(call, *args):
    with pytest.raises(npu.LaunchError, match=r"test_aten_refusals\.py") as caught:
        call(*args)
    return caught.value


@pytest.mark.parametrize("cast", [torch.Tensor.double, lambda x: x.to(torch.float64)])
def test_a_cast_to_double_gives_float32(device, cast):
    x = torch.tensor([2**24 + 1]).npu()
    with found("aten.double", "warning", match="test_aten_refusals.py"):
        cast(x)
    device.sanitizer.mode = "raise"
    assert (cast(x).dtype, cast(x).item()) == (torch.float32, 2**24)
    leaf = ones(2).requires_grad_()
    (cast(leaf) * 3).sum().backward()
    assert leaf.grad.tolist() == [3, 3]


@pytest.mark.parametrize("threads", [True, False])
def test_autograd_gives_a_float64_leaf_its_own_dtype(threads):
    leaf = ones(dtype=torch.float64).requires_grad_()
    with torch.autograd.set_multithreading_enabled(threads):
        (leaf * ones(3)).sum().backward()
    assert (leaf.grad.dtype, leaf.grad.item()) == (torch.float64, 3)


def test_a_copy_that_names_a_device_gives_double():
    x = torch.tensor([2**24 + 1]).npu()
    wide = torch.empty(1, dtype=torch.float64, device="npu")
    for got in (x.to("npu", torch.float64), x.to("cpu", torch.float64), wide.copy_(x)):
        assert (got.dtype, got.item()) == (torch.float64, 2**24 + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, FLOAT8])
def test_any_tensor_can_be_printed(dtype):
    x = torch.tensor([1.5, 2.0]).to(dtype)
    assert str(x.npu()).replace(", device='npu:0'", "").split() == str(x).split()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64, torch.int32])
def test_any_tensor_can_be_compared(dtype):
    x, zeros = ones(2, dtype=dtype), torch.zeros(2, dtype=dtype, device="npu")
    torch.testing.assert_close(x, x.clone())
    torch.testing.assert_close(x, ones(2), check_dtype=False)
    with pytest.raises(AssertionError, match="Greatest absolute difference: 1"):
        torch.testing.assert_close(x, zeros)


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float64, lambda x: x.repeat_interleave(2, 1)),
        (torch.float64, lambda x: x.repeat_interleave(torch.tensor([1, 2]).npu(), 1)),
        (torch.float32, lambda x: x.to(FLOAT8)),
        (FLOAT8, torch.Tensor.float),
        (FLOAT8, torch.clone),
        (FLOAT8, lambda x: torch.cat([x, x])),
        (FLOAT8, lambda x: x.new_zeros(2**26)),
    ],
)
def test_a_dtype_without_a_kernel_is_refused_in_any_mode(device, dtype, call):
    device.sanitizer.mode = "off"
    error = refusal(call, ones(2, 2, dtype=dtype))
    assert (error.rule, error.status) == ("aten.dtype", 161002 if dtype.itemsize == 8 else 561103)


def test_float8_can_be_held_and_moved_as_bytes():
    x = ones(2, dtype=FLOAT8)
    assert x.view(torch.uint8).clone().view(FLOAT8).cpu().float().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float64, lambda x: x * x),
        (torch.complex64, lambda x: x + x),
        (torch.int32, lambda x: x @ x),
        (torch.bool, torch.sort),
    ],
)
def test_an_unlisted_dtype_is_unknown(dtype, call):
    x = ones(2, 2, dtype=dtype)
    with pytest.raises(npu.UnsupportedError, match=f"not listed for {dtype}"):
        call(x)
    torch.testing.assert_close(call(ones(2, 2)), call(torch.ones(2, 2)), check_device=False)


def test_an_embedding_may_be_int8():
    table = torch.tensor([[1, -2], [3, -4]], dtype=torch.int8).npu()
    assert torch.embedding(table, torch.tensor([1, 0]).npu()).tolist() == [[3, -4], [1, -2]]


def test_a_float64_scalar_takes_the_dtype_of_its_peer():
    assert (ones(2) * ones(dtype=torch.float64)).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_repeat_is_not_held_to_the_axes_of_a_copy_in_its_recipe(dtype):
    x = torch.arange(18).view(2, 3, 1, 3, 1).to(dtype)
    assert torch.equal(x.npu().repeat(1, 1, 2, 1, 2).cpu(), x.repeat(1, 1, 2, 1, 2))


def test_a_strided_copy_has_at_most_eight_axes():
    x = torch.arange(16.0).view([2] * 4 + [1] * 5)
    error = refusal(x.npu().transpose(0, 2).contiguous)
    assert (error.rule, error.status) == ("aten.axes", 161002)
    assert torch.equal(x.npu().clone().cpu(), x)
    assert torch.equal(
        x.npu()[..., 0].transpose(0, 2).contiguous().cpu(), x[..., 0].transpose(0, 2)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.empty(x.shape, device="npu", **LAST),
        lambda x: torch.zeros_like(x, **LAST),
        lambda x: x.to(**LAST),
        lambda x: x.cpu().to("npu", **LAST),
        lambda x: x.contiguous(**LAST),
        lambda x: x[None].contiguous(memory_format=torch.channels_last_3d),
        lambda x: torch.nn.Conv2d(3, 3, 2).npu().to(**LAST),
    ],
)
def test_channels_last_is_refused(call):
    assert refusal(call, ones(2, 3, 4, 5)).rule == "aten.memory-format"


@pytest.mark.parametrize(
    "call",
    [
        torch.Tensor.half,
        torch.clone,
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.group_norm(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.instance_norm(x),
        lambda x: F.rms_norm(x, x.shape[-1:]),
        lambda x: F.conv2d(x, x.new_ones(2, 4, 2, 2)),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_unpool2d(*F.max_pool2d(x[..., :4], 2, return_indices=True), 2).flatten(),
    ],
)
@pytest.mark.parametrize("width", [5, 4])
def test_a_permuted_image_is_no_request_for_channels_last(call, width):
    image, results = torch.randn(2, 4, 5, 4), []
    for leaf in (image.npu().requires_grad_(), image.requires_grad_()):
        y = call(leaf.permute(0, 3, 1, 2)[..., :width])
        results.append([y, *torch.autograd.grad(y.sin().sum(), leaf)])
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.parametrize(
    ("status", "call"),
    [
        (107030, lambda x: x[torch.tensor([0])]),
        (107027, lambda x: x.index_put_([x > 0], x)),
        (107027, lambda x: torch.hypot(x, x)),
        (200001, lambda x: x.bernoulli()),
    ],
)
def test_what_a_capture_cannot_hold_is_refused(device, status, call):
    x, device.sanitizer.mode = ones(2), "off"
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x[x > 0] = 0
        error = refusal(call, x)
    assert (error.rule, error.status) == ("capture.uncapturable", status)
    graph.replay()
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda device, g: torch.randn(2, device=device, generator=g),
        lambda device, g: torch.randperm(2, device=device, generator=g),
        lambda device, g: torch.ones(2, device=device).multinomial(1, generator=g),
        lambda device, g: torch.poisson(torch.ones(2, device=device), g),
    ],
)
def test_a_generator_serves_only_its_own_kind_of_device(device, call):
    device.sanitizer.mode = "raise"
    assert refusal(call, "npu", torch.Generator()).rule == "aten.generator"
    with pytest.raises(RuntimeError, match=r"Expected a 'cpu' .* but found 'npu"):
        call("cpu", torch.Generator("npu"))
    for kind in ("cpu", "npu"):
        assert call(kind, torch.Generator(kind)).device.type == kind
