"""`torch.npu.amp`. The device is strict, so a warning about float64 fails these too."""

import importlib
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def make_optimizer(kind, weights, **options):
    if kind == "npu":
        return importlib.import_module("torch_npu.optim").NpuFusedAdamW(weights, **options)
    return torch.optim.AdamW(weights, **options, **{kind: True} if kind else {})


def take_step(scaler, optimizer, weight, gradient, clip=False):
    optimizer.zero_grad()
    scaler.scale((weight * gradient.to(weight.device)).sum()).backward()
    if clip:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("kind", ["npu", "fused", "foreach"])
def test_overflows_are_skipped_and_the_scale_follows_them_through_a_checkpoint(kind, clip):
    random = np.random.default_rng(0)
    weight, plain = (torch.ones(5, device=each, requires_grad=True) for each in ("npu", "cpu"))
    optimizer = make_optimizer(kind, [weight], lr=0.1, eps=0.5)  # With this, the scale matters.
    reference = make_optimizer(None, [plain], lr=0.1, eps=0.5)
    scaler, scale, good = torch.npu.amp.GradScaler(64.0, 4.0, 0.125, 2), 64, 0
    for step, fault in enumerate([np.inf, 0, 0, 0, np.nan, -np.inf, 0, 0, 0]):
        gradient = torch.tensor(random.normal(size=5), dtype=torch.float32)
        gradient[step % 5] += fault
        take_step(scaler, optimizer, weight, gradient, clip)
        if fault:
            scale, good = scale / 8, 0
        else:
            take_step(torch.amp.GradScaler(enabled=False), reference, plain, gradient, clip)
            scale, good = (scale * 4, 0) if good else (scale, 1)
        assert scaler.get_scale() == scale
        torch.testing.assert_close(weight.cpu(), plain)
        state, scaler = scaler.state_dict(), torch.npu.amp.GradScaler()
        scaler.load_state_dict(state)


def test_a_gradient_that_float16_cannot_hold_is_an_overflow():
    weight = torch.ones(4, device="npu", requires_grad=True)
    optimizer, scaler, seen = torch.optim.SGD([weight], lr=0.25), torch.npu.amp.GradScaler(), []
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight.half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight[0].item(), scaler.get_scale()))
    assert seen == [(1, 2**15), (0.75, 2**15)]


@pytest.mark.parametrize("fused", [False, True])
def test_a_fixed_scale_neither_grows_nor_backs_off_and_skips_nothing(fused):
    weight = torch.ones(2, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=fused)
    scaler = torch.npu.amp.GradScaler(128, growth_interval=1, dynamic=False)
    assert scaler.scale(torch.ones((), device="npu")).item() == 128
    for gradient in ([1.0, 2.0], [1.0, torch.inf]):
        take_step(scaler, optimizer, weight, torch.tensor(gradient))
        assert scaler.get_scale() == 128
        scaler = pickle.loads(pickle.dumps(scaler))
    assert weight.tolist() == [0.5, -torch.inf]
    scaler.scale(weight)
    scaler.update(32.0)
    assert scaler.get_scale() == 32


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_disabled_scaler_only_steps(dynamic):
    weight = torch.ones(1, device="npu", requires_grad=True)
    scaler = torch.npu.amp.GradScaler(dynamic=dynamic, enabled=False)
    take_step(scaler, torch.optim.SGD([weight], lr=0.25), weight, torch.ones(1))
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (0.75, 1, {})


def test_autocast_takes_the_devices_arguments_and_is_a_class():
    amp, x = torch.npu.amp, torch.ones(2, 2, device="npu")
    with amp.autocast():
        assert (x @ x).dtype == torch.float16
        with amp.autocast(False):
            assert (x @ x).dtype == torch.float32
    with amp.autocast(True, torch.bfloat16, False):
        assert (x @ x).dtype == torch.bfloat16 and not torch.is_autocast_cache_enabled()
    assert amp.autocast()(torch.mm)(x, x).dtype == torch.float16
    assert issubclass(amp.autocast, torch.autocast) and not torch.is_autocast_enabled("npu")
    with pytest.raises(TypeError, match=r"autocast\(dtype=torch.bfloat16\)"):
        amp.autocast(torch.bfloat16)


@pytest.mark.parametrize("whole", [True, False])
def test_autocast_is_compiled_with_or_without_a_graph_break(whole):
    def square(x):
        with torch.npu.amp.autocast(dtype=torch.bfloat16):
            if not whole:
                torch._dynamo.graph_break()
            low = x @ x
        return low, x @ x

    results = torch.compile(square, backend="aot_eager", fullgraph=whole)(torch.ones(2, 2).npu())
    assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize(("cast", "inside"), [(None, torch.float16), (torch.float32,) * 2])
def test_a_custom_function_has_the_same_autocast_in_both_passes(cast, inside):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.npu.amp.custom_fwd(cast_inputs=cast)
        def forward(ctx, x):
            seen.append((x.float() @ x.float()).dtype)
            return x @ x

        @staticmethod
        @torch.npu.amp.custom_bwd
        def backward(ctx, grad):
            seen.append((grad.float() @ grad.float()).dtype)
            return grad

    with torch.npu.amp.autocast():
        result = Square.apply(torch.ones(2, 2, device="npu").half().requires_grad_())
    result.sum().backward()
    assert seen == [inside, inside] and result.dtype == inside


@pytest.mark.parametrize("package", ["torch", "torch_npu"])
def test_the_modules_are_the_same_by_either_name(package):
    homes = {"grad_scaler": "GradScaler", "autocast_mode": "autocast"}
    for module, name in (homes | {"common": "amp_definitely_not_available"}).items():
        imported = importlib.import_module(f"{package}.npu.amp.{module}")
        assert getattr(imported, name) is getattr(torch.npu.amp, name)
    assert not torch.npu.amp.amp_definitely_not_available()
