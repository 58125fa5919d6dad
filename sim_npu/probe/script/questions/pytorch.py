"""Questions on PyTorch's own operators, and on training."""

from __future__ import annotations

import importlib
from typing import Any

from sim_npu.probe.script.asking import control, full, ones, question, tensor, torch, zeros


@question("aten.double")
def cast_to_double() -> Any:
    """A cast to float64 gives float32."""
    return str(zeros(4).double().dtype)


@question("aten.dtype")
def double_arithmetic() -> Any:
    """Arithmetic in float64 is not in the device's tables, so it is not modelled."""
    x = full([2], 1 + 2**-40, "float64")
    return ((x * x).cumsum(0).cpu() - torch.tensor([1, 2])).tolist()


@question("aten.dtype")
def integer_product() -> Any:
    """A product of int32 matrices is not in the device's tables, so it is not modelled."""
    x = ones(4, 4, dtype="int32")
    return (x @ x).cpu()[0, 0].item()


@question("aten.dtype")
def int8_gather() -> Any:
    """`index_select` takes int8."""
    return tensor([3, 5], "int8").index_select(0, tensor([1], "int64")).tolist()


@question("torch.md: `mm` takes float32 rows with a half-precision matrix")
def mixed_product() -> Any:
    """`mm` of float32 rows and a half-precision matrix gives float32, as SGLang counts on."""
    y = torch.mm(ones(2, 16, dtype="float32"), ones(16, 16))
    return {"dtype": str(y.dtype), "value": y.cpu()[0, 0].item()}


@question("differences.md: PyTorch's operators round as their CPU kernels do")
def overflow() -> Any:
    """float16 overflows to infinity, and does not saturate."""
    return (tensor([60000.0]) * 2).item()


@question("differences.md: PyTorch's operators round as their CPU kernels do")
def narrowing_cast() -> Any:
    """A cast from float16 to int8 wraps, and does not clamp."""
    return tensor([300.0, -300.0]).to(torch.int8).tolist()


@question("differences.md: PyTorch's operators round as their CPU kernels do")
def float32_product() -> Any:
    """A float32 product keeps all its digits."""
    return (full((64, 16), 1 + 2**-15, "float32") @ torch.eye(16).npu()).cpu()[0, 0].item()


@question("differences.md: Convolutions keep all of float32's digits")
def float32_convolution() -> Any:
    """A float32 convolution keeps all its digits here. The device is thought to round to HF32."""
    x, weight = full((1, 16, 8, 8), 1 + 2**-15, "float32"), torch.eye(16).view(16, 16, 1, 1).npu()
    return torch.conv2d(x, weight).cpu()[0, 0, 0, 0].item()


@question("aten.memory-format")
def channels_last() -> Any:
    """A tensor cannot be made channels-last."""
    return list(ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).stride())


@question("aten.axes")
def nine_axes() -> Any:
    """A strided copy of more than 8 axes is refused."""

    def reversed_axes(count: int) -> Any:
        x = ones(2**count).view([2] * count).permute(*reversed(range(count)))
        return x.contiguous().view(-1).cpu().sum().item()

    with control():
        reversed_axes(8)
    return reversed_axes(9)


@question("torch.md: PyTorch's own operators work on `npu` tensors", risky=True)
def stray_index() -> Any:
    """An index out of range is an error, at the call or at the next wait."""
    with control():
        ones(4, 8)[tensor([3], "int64")]
    return ones(4, 8)[tensor([9], "int64")].cpu()[0, 0].item()


@question("training.md: With `dynamic=False` the scale is fixed and no step is skipped")
def fixed_loss_scale() -> Any:
    """`GradScaler(dynamic=False)` keeps its scale and skips no step, even after an overflow."""
    weight = ones(1, dtype="float32").requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1.0)
    scaler = torch.npu.amp.GradScaler(init_scale=1024.0, dynamic=False)
    scaler.scale((weight * 1e38).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    return {"scale": scaler.get_scale(), "skipped": weight.item() == 1}


@question("training.md: Autocast keeps no cache of cast weights")
def autocast_cache() -> Any:
    """A weight that changes inside an `autocast` block is cast again. The old copy gives 16."""
    x, weight = ones(1, 16, dtype="float32"), ones(16, 16, dtype="float32").requires_grad_()
    with torch.npu.amp.autocast():
        torch.mm(x, weight)
        weight.data.mul_(2)
        return torch.mm(x, weight).cpu()[0, 0].item()


@question("optim.set-to-none")
def set_to_none() -> Any:
    """A fused optimizer refuses `zero_grad(set_to_none=True)`, which accelerate passes."""
    weight = ones(4, dtype="float32").requires_grad_()
    with control():
        optimizer = importlib.import_module("torch_npu.optim").NpuFusedSGD([weight], lr=1.0)
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.zero_grad(set_to_none=True)
    return weight.grad is None
