"""A backward pass knows its device and its stream, and its hooks may raise."""

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def three(device):
    npu.torch_backend.install(devices=3)
    yield
    npu.torch_backend.install(devices=1)


@pytest.fixture(params=[True, False], ids=["threads", "one thread"])
def threads(request):
    with torch.autograd.set_multithreading_enabled(request.param):
        yield


def here():
    index = torch.npu.current_device()
    assert torch.ones(1, device="npu").device.index == torch.ones(1).to("npu").device.index == index
    return index, torch.npu.current_stream()


def leaf(index):
    x = torch.ones(2, device=f"npu:{index}", requires_grad=True)
    torch.npu.synchronize(index)
    return x


class Calls(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        ctx.function()
        return grad, None


def at_the_end(function):
    torch.autograd.Variable._execution_engine.queue_callback(function)


def hooked(kind, x, function):
    """`2 * x`, whose backward pass calls the function."""

    def hook(*_):
        function()

    module = torch.nn.Identity()
    if kind == "module":
        module.register_full_backward_hook(hook)
    elif kind == "before module":
        module.register_full_backward_pre_hook(hook)
    y = Calls.apply(x + x, hook) if kind == "function" else module(x + x)
    register = {
        "tensor": y.register_hook,
        "leaf": x.register_hook,
        "node": y.grad_fn.register_hook,
        "before node": y.grad_fn.register_prehook,
        "accumulated": x.register_post_accumulate_grad_hook,
        "callback": lambda hook: y.register_hook(lambda _: at_the_end(hook)),
    }
    if kind in register:
        register[kind](hook)
    return y


KINDS = ["tensor", "leaf", "node", "before node", "module", "before module", "function"]
KINDS += ["accumulated", "callback"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_a_hook_knows_its_device_and_stream(threads, kind, on_a_side_stream):
    x, seen, default = leaf(1), [], torch.npu.default_stream(1)
    stream = torch.npu.Stream(1) if on_a_side_stream else default
    with stream:
        y = hooked(kind, x, lambda: seen.append(here()))
    default.wait_stream(stream)
    y.sum().backward()
    assert seen == [(1, default if kind == "callback" else stream)]
    assert x.grad.tolist() == [2, 2] and here() == (0, torch.npu.default_stream(0))


def test_a_callback_runs_on_the_callers_stream_after_all_steps(threads):
    x, seen, forward, caller = leaf(1), [], torch.npu.Stream(1), torch.npu.Stream(1)
    with forward:
        loss = hooked("callback", x, lambda: seen.append((here(), x.grad.tolist()))).sum()
    with caller:
        loss.backward()
    assert seen == [((1, caller), [2, 2])]


def test_two_devices_in_one_graph(threads):
    x, seen, first, second = leaf(1), [], torch.npu.Stream(1), torch.npu.Stream(2)
    with first, second:
        y = hooked("function", x, lambda: seen.append(here())).to("npu:2")
        loss = hooked("tensor", y, lambda: seen.append(here())).sum()
    loss.backward()
    assert seen == [(2, second), (1, first)] and x.grad.tolist() == [4, 4]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(threads, reentrant):
    x, seen, outer, inner = leaf(2), [], torch.npu.Stream(2), torch.npu.Stream(2)

    def block(x):
        seen.append(here())
        inner.wait_stream(outer)
        with inner:
            y = Calls.apply(x, lambda: seen.append(here()))
        outer.wait_stream(inner)
        return Calls.apply(y, lambda: seen.append(here())).square()

    for step in (1, 2):
        with outer:
            loss = checkpoint(block, x, use_reentrant=reentrant).sum()
        loss.backward()
        assert seen == step * [(2, outer), (2, outer), (2, outer), (2, inner)]
        assert x.grad.tolist() == [2 * step] * 2
        torch.npu.synchronize(2)


def test_a_backward_pass_inside_a_hook(threads):
    x, other, seen, first, second = leaf(1), leaf(2), [], torch.npu.Stream(1), torch.npu.Stream(2)
    with second:
        earlier = hooked("tensor", other, lambda: seen.append(here())).sum()

    @torch.enable_grad()
    def nested():
        earlier.backward()
        hooked("callback", leaf(1), lambda: seen.append(here())).sum().backward()
        seen.append(here())

    with first:
        loss = hooked("tensor", x, nested).sum()
    loss.backward()
    assert seen == [(2, second), (1, first), (1, first)] and x.grad.tolist() == [2, 2]


def test_passes_nested_too_deeply_for_one_thread():
    seen, side = [], torch.npu.Stream(1)

    @torch.enable_grad()
    def deeper():
        seen.append(here())
        if len(seen) < 65:
            Calls.apply(leaf(1), deeper).sum().backward()

    with side:
        deeper()
    assert seen == 65 * [(1, side)]


def test_a_second_derivative(threads):
    x, seen, side = leaf(1), [], torch.npu.Stream(1)
    with side:
        loss = (x**3).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    slope.register_hook(lambda _: seen.append(here()))
    slope.sum().backward()
    assert seen == [(1, side)] and x.grad.tolist() == [6, 6]


def test_what_a_hook_chooses_lasts_for_its_step(threads):
    x, seen, side, default = leaf(1), [], torch.npu.Stream(1), torch.npu.default_stream(1)

    def choose():
        with default:
            seen.append(here())
        seen.append(here())
        torch.npu.set_stream(other)
        seen.append(here())

    other = torch.npu.Stream(1)
    with side:
        y = hooked("tensor", x, lambda: seen.append(here()))
        loss = hooked("node", y * 1, lambda: None).sum()
        loss.grad_fn.register_hook(lambda *_: choose())
    loss.backward()
    assert seen == [(1, default), (1, side), (1, other), (1, side)]
    assert torch.npu.current_stream(1) == default


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [0, 1])
def test_an_exception_in_a_hook_is_raised(threads, kind, index):
    def fail():
        raise KeyError("from the hook")

    with torch.npu.Stream(index):
        loss = hooked(kind, leaf(index), fail).sum()
    with pytest.raises(KeyError, match="from the hook"):
        loss.backward()
    hooked(kind, x := leaf(index), here).sum().backward()
    assert x.grad.tolist() == [2, 2] and here() == (0, torch.npu.default_stream(0))


def test_a_race_in_a_hook_is_raised():
    x, side = leaf(1), torch.npu.Stream(1)

    def unordered(grad):
        doubled = grad * 2
        with side:
            return doubled + 1

    (y := x + x).register_hook(unordered)
    with pytest.raises(npu.SanitizerError, match=r"stream.race"):
        y.sum().backward()


def test_the_trial_of_the_guard():
    from sim_npu.torch_backend.internals import guard

    assert guard.works()
