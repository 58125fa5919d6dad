"""The programs of one launch run at the same time: they may race, lock, or wait in vain."""

import ctypes
import re

import pytest

from tests.helpers import found, line_of

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


def zeros(size=8):
    return torch.zeros(size, dtype=torch.int32, device="npu")


@triton.jit
def share(x, out, HOW: tl.constexpr):
    me = tl.program_id(0) + tl.program_id(1)
    if HOW == "different values":
        tl.store(x, me)
    elif HOW == "an earlier store":
        tl.store(x + me + 1, 7)
        tl.store(out + me, tl.load(x + me))
    elif HOW == "a later store":
        tl.store(x + me, tl.load(x + me + 1) + 1)
    elif HOW == "a sum without atomics":
        tl.store(x, tl.load(x) + 1)
    elif HOW == "zeroed by the first":
        tl.store(x, 5, mask=me == 0)
        tl.atomic_add(x, 1)
    elif HOW == "a load beside atomics":
        tl.atomic_add(x, 1)
        tl.store(out + me, tl.load(x))
    elif HOW == "beside a ticket":
        ticket = tl.atomic_add(out, 1)
        tl.store(out + 1 + ticket, me, mask=ticket < 2)
        tl.store(x, tl.load(x) + 1)
    elif HOW == "the last by masks":
        tl.store(x + 1 + me, 7)
        last, lanes = tl.atomic_add(x, 1) == 3, tl.arange(0, 4)
        tl.store(out + lanes, tl.load(x + 1 + lanes, mask=last), mask=last)
        tl.store(x, 0, mask=last)
    elif HOW == "the same value":
        tl.store(x, 7)
        tl.store(out + me, tl.load(x))
    elif HOW == "own elements":
        tl.store(x + me, tl.load(x + me) + 3)
        tl.store(out + me, tl.load(x + me) + tl.load(x + 7) + 4)
    elif HOW == "neighbouring bytes":
        tl.store(x.to(tl.pointer_type(tl.int8)) + me, me + 1)
        tl.store(out + me, 7)
    elif HOW == "atomics":
        tl.store(out + tl.atomic_add(x, 1), 7)
    elif HOW == "a lock":
        while tl.atomic_cas(x, 0, 1) == 1:
            pass
        tl.store(x + 1, tl.load(x + 1) + 1)
        tl.atomic_xchg(x, 0)
        tl.store(out + me, 7)
    elif HOW == "the last to finish":
        tl.store(x + 1 + me, 7)
        if tl.atomic_add(x, 1) == 3:
            tl.store(out + tl.arange(0, 4), tl.load(x + 1 + tl.arange(0, 4)))
    elif HOW == "a chain":
        while tl.load(x, volatile=True) < me:
            pass
        tl.store(out + me, tl.load(out + me - 1, mask=me > 0, other=7))
        tl.store(x, me + 1)


RACES = {
    "different values": r"stores x \(element 0 of 8\).*another program stores another value",
    "an earlier store": r"loads x \(element 1 of 8\).*another program stores",
    "a later store": r"stores x \(element 1 of 8\).*another program loads",
    "a sum without atomics": "loads x .*another program stores",
    "beside a ticket": "loads x .*another program stores",
    "zeroed by the first": "updates x .*another program stores",
    "a load beside atomics": "updates x .*another program loads",
}


@pytest.mark.parametrize("how", RACES)
def test_programs_race_where_their_order_would_change_the_result(how, device):
    share[(1,)](zeros(), zeros(), how)
    device.sanitizer.mode = "warn"
    share[(4,)](zeros(), zeros(), how)
    assert {each.rule for each in device.findings} == {"triton.race"}
    assert re.search(RACES[how], device.findings[0].message)


def test_a_race_names_its_line_and_program():
    place = line_of(share.fn, "tl.store(x, me)")
    with found("triton.race", match=rf"share stores .* at {place} in program \[0, 1, 0\]"):
        share[(1, 2)](zeros(), zeros(), "different values")


def test_a_store_into_poison_is_a_change_whatever_the_garbage_was():
    @triton.jit
    def hand_over(x, out, value):
        if tl.program_id(0) == 0:
            tl.store(x, value)
        else:
            tl.store(out, tl.load(x))

    x = torch.empty(1, dtype=torch.int32, device="npu")
    garbage = ctypes.c_int32.from_address(x.data_ptr()).value
    with found("triton.race"):
        hand_over[(2,)](x, zeros(), garbage)
    hand_over[(2,)](x, zeros(), garbage)


@pytest.mark.parametrize(
    "how",
    [
        *("the same value", "own elements", "neighbouring bytes", "atomics"),
        *("a lock", "the last to finish", "the last by masks", "a chain"),
    ],
)
def test_programs_may_share_memory_in_these_ways(how):
    share[(4,)](zeros(), out := zeros(4), how)
    assert out.tolist() == [7] * 4


@triton.jit
def wait(flag, out, HOW: tl.constexpr):
    if HOW == "barrier":
        tl.atomic_add(flag, 1)
        while tl.atomic_add(flag, 0) < tl.num_programs(0):
            pass
    elif tl.program_id(0) == 1:
        tl.store(flag, 1)
    elif HOW == "counting":
        spins = 0
        while tl.load(flag, volatile=True) == 0:
            spins += 1
        tl.store(out, spins)
    elif HOW == "round robin":
        at = 0
        while tl.atomic_add(flag + at, 0) == 0:
            at = (at + 1) % 7
    elif HOW == "no step":
        for each in range(0, 4, tl.load(flag)):
            tl.store(out, each)
    else:
        at = 0
        while at < 4:
            at += tl.load(flag)


@pytest.mark.parametrize("mode", ["raise", "off"])
@pytest.mark.parametrize("how", ["barrier", "counting", "round robin", "no step", "no progress"])
def test_a_loop_that_cannot_end_is_an_error_in_every_mode(how, mode, device):
    device.sanitizer.mode = mode
    with found("triton.hang", match=rf"wait has a loop at {__file__}:\d+ .* program \[0, 0, 0\]"):
        wait[(2,)](zeros(), zeros(), how)


def test_a_long_loop_that_gets_somewhere_ends():
    @triton.jit
    def count(x, rounds):
        while tl.load(x) < rounds:
            tl.store(x, tl.load(x) + 1)

    count[(1,)](x := zeros(1), rounds := 3 << 20)
    assert x.item() == rounds
