"""A repeated call looks up what shapes settle, and is never taken for one that differs."""

import dataclasses
import gc
import weakref

import pytest

import sim_npu as npu
from sim_npu import ops
from sim_npu.runtime import memo
from tests.helpers import found

torch = pytest.importorskip("torch")


def half(*shape):
    return torch.randn(shape).half().npu()


def declare(factor, log):
    class Remembered(ops.Rowwise):
        shift: float = ops.param(0.0, ops.Float(), "Added.")

        inputs, outputs = {"x": ops.T("rows width")}, {"y": ops.T("rows width")}
        rows, limits = "rows", ("remembered.width",)
        rules = [ops.Require("width", "width <= 8", "Split it.")]
        torch = ops.TorchCall(
            "tests::remembered(Tensor x, float offset=0.5) -> Tensor",
            adapt=lambda call, a: {"shift": a.offset, "offset": None},
        )

        def kernel(x, shift):
            return factor * x + shift

        def plan(self, call):
            log.append(call["x"].shape)
            return super().plan(call)

    ops.register(Remembered)
    return torch.ops.tests.remembered


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(ops.define.registry, "_OPERATORS", dict(ops.define.registry._OPERATORS))
    yield
    ops.define.registry.LIFTABLE.discard("remembered.width")


def test_each_shape_is_planned_once_and_a_reloaded_operator_anew():
    call, x = declare(2, log := []), half(3, 4)
    for rows in (3, 2, 3, 2):
        assert torch.equal(call(x[:rows], 1.0).cpu(), (2 * x[:rows].float() + 1).half().cpu())
    assert log == [(3, 4), (2, 4)]
    assert torch.equal(declare(4, log)(x, 0.0).cpu(), 4 * x.cpu())


def test_zeros_of_either_sign_and_strides_are_told_apart():
    call, x = declare(1, []), half(4, 4)
    zeros = torch.full((1, 4), -0.0).half().npu()
    for offset in (0.0, -0.0, 0.0):
        assert call(zeros, offset).cpu().signbit().all() == (str(offset) == "-0.0")
    for view in (x, x.T, x):
        assert torch.equal(call(view, 0.0).cpu(), view.cpu())


def test_what_one_device_takes_another_still_refuses():
    call = declare(1, [])
    npu.torch_backend.install(npu.Device(relax=["remembered.width"]))
    assert call(half(2, 16)).shape == (2, 16)
    call(half(2, 8).bfloat16())
    npu.torch_backend.install(npu.Device())
    with pytest.raises(npu.LaunchError, match="width <= 8"):
        call(half(2, 16))
    npu.torch_backend.install(npu.Device(dataclasses.replace(npu.Device().chip, name="Ascend310P")))
    with pytest.raises(npu.LaunchError, match="bf16"):
        call(half(2, 8).bfloat16())


def test_a_format_tag_and_a_host_tensor_are_noticed_after_a_good_call():
    x, cache = half(1, 2, 64), half(2, 16, 2, 64)
    slots = torch.zeros(1, dtype=torch.int32).npu()
    torch.ops.atb._npu_reshape_and_cache_siso(x, cache, slots)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ops.atb._npu_reshape_and_cache_siso(x, cache, slots.cpu())
    with pytest.raises(npu.LaunchError, match="format"):
        torch.ops.atb._npu_reshape_and_cache_siso(
            x, torch.ops.npu.npu_format_cast(cache, 29), slots
        )


def test_memory_is_checked_at_every_call():
    a, b, c = half(16, 2, 64), half(2, 64, 64), half(16, 2, 64)
    torch.ops._C_ascend.batch_matmul_transpose(a, b, c)
    with found("memory.overlap"):
        torch.ops._C_ascend.batch_matmul_transpose(a, b, a)


def test_what_a_launch_leaves_of_a_new_result_is_uninitialised():
    x, groups = half(4, 16), torch.tensor([1, 3]).npu()
    options = {"group_list": groups, "split_item": 2, "group_type": 0}
    for _ in range(2):
        (y,) = torch.ops.npu.npu_grouped_matmul([x], [half(2, 16, 16)], **options)
        assert y.cpu().isnan().all(1).tolist() == [False, False, False, True]
        *_, unwritten = torch.ops.npu.npu_moe_gating_top_k(x, 2)
        assert unwritten.cpu().isnan().all()


def test_the_memo_is_bounded_and_keeps_no_tensor_or_device(monkeypatch):
    monkeypatch.setattr(memo, "_entries", type(memo._entries)())
    monkeypatch.setattr(memo, "MOST_ENTRIES", 20)
    device = npu.torch_backend.install(npu.Device())
    for rows in range(1, 12):
        y = torch.ops.npu.npu_swiglu(x := half(rows, 32))
    assert len(memo._entries) == 20
    alive = [weakref.ref(each) for each in (x, y, device, *device.memory.buffers())]
    del x, y, device
    npu.torch_backend.install(npu.Device())
    gc.collect()
    gc.collect()  # The first only drops the device's default context.
    assert not any(each() is not None for each in alive)


def test_an_unknown_kind_of_work_is_refused_where_it_is_declared():
    assert ops.Work(kind="matmul").kind == "matmul"
    with pytest.raises(ValueError, match="Use one of: matmul"):
        ops.Work(kind="matmull")
