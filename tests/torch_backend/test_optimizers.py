"""The fused optimizers and PyTorch's own, against their published updates in float64."""

import copy
import importlib
from collections import defaultdict

import numpy as np
import pytest

import sim_npu as npu
from tests.helpers import refused

torch = pytest.importorskip("torch")


@pytest.fixture
def optim(device):
    return importlib.import_module("torch_npu.optim")


def sgd(w, g, s, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    s["b"] = momentum * s["b"] + (1 - dampening) * g if t > 1 and momentum else g
    return w - lr * (g + momentum * s["b"] if nesterov else s["b"])


def moments(g, s, betas):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g * g
    return s["m"], s["v"]


def adam(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    m, v = moments(g + weight_decay * w, s, betas)
    if amsgrad:
        v = s["top"] = np.maximum(s["top"], v)
    return w - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def adamw(w, g, s, t, lr=1e-3, weight_decay=1e-2, **options):
    return adam(w, g, s, t, lr, **options) - lr * weight_decay * w


def adadelta(w, g, s, t, lr=1, rho=0.9, eps=1e-6, weight_decay=0):
    g = g + weight_decay * w
    s["v"] = rho * s["v"] + (1 - rho) * g * g
    delta = g * np.sqrt((s["u"] + eps) / (s["v"] + eps))
    s["u"] = rho * s["u"] + (1 - rho) * delta * delta
    return w - lr * delta


def rmsprop(w, g, s, t, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    m, v = moments(g := g + weight_decay * w, s, (alpha, alpha))
    s["b"] = momentum * s["b"] + g / (np.sqrt(v - centered * m * m) + eps)
    return w - lr * s["b"]


def lamb(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0, adam=False):
    m, v = moments(g, s, betas)
    update = m / (np.sqrt(v) + eps) + weight_decay * w
    trust = min(np.linalg.norm(w), 10) / np.linalg.norm(update) if w.any() and not adam else 1
    return w - lr * trust * update


ADAM = {"lr": 0.1, "betas": (0.7, 0.5), "eps": 0.1, "weight_decay": 0.2}
CASES = [
    ("SGD", sgd, {"lr": 0.1}),
    ("SGD", sgd, {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2}),
    ("SGD", sgd, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", adam, {}),
    ("Adam", adam, ADAM | {"amsgrad": True}),
    ("AdamW", adamw, {}),
    ("AdamW", adamw, ADAM | {"amsgrad": True}),
    ("Adadelta", adadelta, {}),
    ("Adadelta", adadelta, {"lr": 0.5, "rho": 0.6, "eps": 0.01, "weight_decay": 0.2}),
    ("RMSprop", rmsprop, {}),
    ("RMSprop", rmsprop, {"alpha": 0.6, "weight_decay": 0.2, "momentum": 0.8, "centered": True}),
    ("Lamb", lamb, {}),
    ("Lamb", lamb, ADAM),
    ("Lamb", lamb, ADAM | {"adam": True}),
]


def check(make, update, options, dtype=torch.float32, tolerance=2e-6):
    """With two groups, gradients that come and go, and a new optimizer from a state dict."""
    random = np.random.default_rng(0)
    expected = [6 * random.normal(size=(3, 4)), random.normal(size=5), np.zeros(2)]
    weights = [torch.tensor(x, dtype=dtype, device="npu", requires_grad=True) for x in expected]
    states, steps = [defaultdict(float) for _ in weights], [0] * len(weights)
    each_own = [{}, {"lr": 0.05}, {"lr": 0.05}]

    def made():
        return make([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.05}], **options)

    optimizer = made()
    for step in range(5):
        for at, weight in enumerate(weights):
            gradient, weight.grad = random.normal(size=weight.shape), None
            if (step, at) not in ((0, 1), (2, 0)):
                weight.grad, steps[at] = torch.tensor(gradient, dtype=dtype).npu(), steps[at] + 1
                given = expected[at], gradient, states[at], steps[at]
                expected[at] = update(*given, **options | each_own[at])
        optimizer.step()
        if step == 2:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), made()
            optimizer.load_state_dict(saved)
    for weight, want in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach().cpu(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("name", "update", "options"), CASES)
def test_a_fused_optimizer_makes_the_published_update(optim, name, update, options):
    check(getattr(optim, f"NpuFused{name}"), update, options)


@pytest.mark.parametrize(("name", "update"), [("AdamW", adamw), ("Lamb", lamb)])
def test_float16_parameters_are_updated_too(optim, name, update):
    check(getattr(optim, f"NpuFused{name}"), update, ADAM, torch.float16, 3e-3)


@pytest.mark.parametrize("route", ["foreach", "fused"])
@pytest.mark.parametrize(("name", "update", "options"), [CASES[0], CASES[4], CASES[6]])
def test_pytorchs_own_do_on_each_route(route, name, update, options):
    def make(groups, **options):
        return getattr(torch.optim, name)(groups, **options, **{route: True})

    check(make, update, options)


def with_gradient(*values, dtype=torch.float32, device="npu"):
    weight = torch.ones(len(values), dtype=dtype, device=device, requires_grad=True)
    weight.grad = torch.tensor(values, dtype=dtype, device=device)
    return weight


def test_gradients_are_cleared_and_never_dropped(optim):
    weight = with_gradient(3.0)
    optimizer, gradient = optim.NpuFusedAdamW([weight]), weight.grad
    with refused("INVALID_PARAM", "runtime", "optim.set-to-none", "set_to_none=False") as caught:
        optimizer.zero_grad(set_to_none=True)
    assert isinstance(caught.value, ValueError) and gradient.item() == 3
    optimizer.zero_grad()
    assert weight.grad is gradient and gradient.item() == 0


@pytest.mark.parametrize(("order", "norm"), [(2, 75_000), (1, 105_000), (torch.inf, 60_000)])
def test_clipping_takes_the_norm_of_every_group_and_dtype(optim, order, norm):
    weights = [with_gradient(0.0), with_gradient(45e3, -60e3, dtype=torch.float16)]
    weights[0].grad += 1
    optimizer = optim.NpuFusedSGD([{"params": [each]} for each in weights], lr=1)
    assert optimizer.clip_grad_norm_fused_(1e6, order).item() == pytest.approx(norm, 1e-3)
    assert weights[0].grad.item() == 1
    optimizer.clip_grad_norm_fused_(norm / 4, order)
    clipped = [x for each in weights for x in each.grad.tolist()]
    assert clipped == pytest.approx([0.25, 11_250, -15_000], 1e-3)


def test_a_closure_a_hook_and_a_schedule_work(optim):
    weight, calls = with_gradient(0.0), []
    optimizer = optim.NpuFusedSGD([weight], lr=0.25)
    optimizer.register_step_post_hook(lambda *_: calls.append(weight.item()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        (loss := weight.sum()).backward()
        return loss.item()

    for loss in (1, 0.75):
        assert optimizer.step(closure) == loss
        schedule.step()
    assert calls == [0.75, 0.625]


@pytest.mark.parametrize("odd", [{"dtype": torch.bfloat16}, {"device": "cpu"}])
def test_other_parameters_are_not_modelled_and_none_is_updated(optim, odd):
    weights = [with_gradient(1.0), with_gradient(1.0, **odd)]
    with pytest.raises(npu.UnsupportedError, match=r"NpuFusedSGD at .*float32 and float16"):
        optim.NpuFusedSGD(weights, lr=1).step()
    assert [each.item() for each in weights] == [1, 1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {}, "lr"),
        ("SGD", {"lr": 1, "nesterov": True}, "momentum"),
        ("Adam", {"lr": -1}, "lr"),
        ("AdamW", {"betas": (0.9, 1)}, "betas"),
        ("Adadelta", {"rho": 2}, "rho"),
        ("RMSprop", {"eps": float("nan")}, "eps"),
    ],
)
def test_bad_options_are_named(optim, name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, f"NpuFused{name}")([with_gradient(1.0)], **options)


def test_what_is_not_modelled_says_so(optim):
    weights = [with_gradient(1.0)]
    for name in ("NpuFusedAdamP", "NpuFusedBertAdam", "NpuFusedRMSpropTF"):
        with pytest.raises(npu.UnsupportedError, match=name):
            getattr(optim, name)(weights)
    with pytest.raises(npu.UnsupportedError, match="use_global_grad_norm"):
        optim.NpuFusedLamb(weights, use_global_grad_norm=True)
    with pytest.raises(npu.UnsupportedError, match="get_combined_grads"):
        optim.NpuFusedAdam(weights).get_combined_grads()
