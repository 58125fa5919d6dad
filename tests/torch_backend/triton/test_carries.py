"""Loops that copy one variable to another that began as the same value."""

import re

import pytest

import sim_npu as npu
from tests.helpers import line_of

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def delay(x, out, n):
    a = tl.zeros([1], tl.float32)
    b = a
    for t in range(n):
        tl.store(out + t + tl.arange(0, 1), a)
        a = b
        b = tl.load(x + t + tl.arange(0, 1))


@triton.jit
def chain(x, out, n):
    t, a = 0, 0.0
    b, c = a, a
    while t < n:
        tl.store(out + t, a)
        a, b, c = b, c, tl.load(x + t)
        t += 1


@triton.jit
def after_the_loop(x, out, n):
    a, b = x, x
    for _ in range(n):
        a = b
        b += 1
    tl.store(out, tl.load(a))


@triton.jit
def in_a_branch(x, out, n):
    a = 0
    b = a
    for t in range(n):
        if t == 3:
            a = b
        b += 2
    if a == 6:
        tl.store(out, 1.0)


@triton.jit
def nested(x, out, n):
    a = 0.0
    b = a
    for start in range(0, n, 2):
        for t in range(start, start + 2):
            tl.store(out + t, a)
            a, b = b, tl.load(x + t)


@triton.jit
def from_an_inner_loop(x, out, n):
    zero = 0.0
    a = zero
    for _ in range(n):
        b = zero
        for t in range(n):
            a, b = b, tl.load(x + t)
    tl.store(out, a)


@triton.jit
def in_a_tuple(x, out, n):
    b = 0.0
    a = (b, b)
    for t in range(n):
        tl.store(out + t, a[0] + a[1])
        a, b = (a[1], b), tl.load(x + t)


@triton.jit
def block_pointer(x, out, n):
    a = tl.make_block_ptr(x, [n], [1], [0], [1], [0])
    b = a
    for t in range(n):
        tl.store(out + t + tl.arange(0, 1), tl.load(a))
        a, b = b, tl.advance(b, [1])


@triton.jit
def in_a_call(x, out, n):
    for _ in range(n):
        delay(x, out, n)


@triton.jit
def own_values(x, out, n):
    a = 0.0
    b = a + 0
    for t in range(n):
        tl.store(out + t, a)
        a, b = b, tl.load(x + t)


@triton.jit
def reset(x, out, n):
    zero = 0.0
    a, b = zero, zero
    for t in range(n):
        tl.store(out + t, a + b)
        a, b = zero, tl.load(x + t)


@triton.jit
def assigned_first(x, out, n):
    a = 0.0
    b = a
    for t in range(n):
        a, b = b, tl.load(x + t)
        tl.store(out + t, a)


@triton.jit
def one_round(x, out, n):
    a = 7.0
    b = a
    for t in range(1):
        a, b = b, tl.load(x + t)
    tl.store(out, a + b)


def run(kernel):
    out = torch.zeros(6, device="npu")
    kernel[(1,)](torch.arange(1.0, 7, device="npu"), out, 6)
    return out.tolist()


@pytest.mark.parametrize(
    ("kernel", "lost", "wanted"),
    [
        (delay, "a", [0, 0, 1, 2, 3, 4]),
        (chain, "ab", [0, 0, 0, 1, 2, 3]),
        (after_the_loop, "a", [6, 0, 0, 0, 0, 0]),
        (in_a_branch, "a", [1, 0, 0, 0, 0, 0]),
        (nested, "a", [0, 0, 1, 2, 3, 4]),
        (from_an_inner_loop, "a", [5, 0, 0, 0, 0, 0]),
        (in_a_tuple, "a", [0, 0, 1, 3, 5, 7]),
        (block_pointer, "a", [1, 1, 2, 3, 4, 5]),
        (in_a_call, "a", [0, 0, 1, 2, 3, 4]),
        (own_values, "", [0, 0, 1, 2, 3, 4]),
        (reset, "", [0, 1, 2, 3, 4, 5]),
        (assigned_first, "", [0, 1, 2, 3, 4, 5]),
        (one_round, "", [8, 0, 0, 0, 0, 0]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_copy_is_made_and_is_reported_where_it_matters(device, kernel, lost, wanted):
    device.sanitizer.mode = "warn"
    assert run(kernel) == wanted
    named = {
        (each.rule, *re.findall(r"assigns to `(\w+)`", each.message))
        for each in device.sanitizer.findings
    }
    assert named == {("triton.lost-carry", name) for name in lost}


def test_the_error_gives_the_loops_line_and_the_fix(device):
    device.sanitizer.mode = "raise"
    with pytest.raises(npu.SanitizerError, match="a first value of its own") as error:
        run(delay)
    place = line_of(delay.fn, "for t in")
    assert f"delay loses what the loop at {place} assigns to `a`" in str(error.value)
