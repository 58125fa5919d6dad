"""Printing, assertions, interrupts, and what the lowering lacks."""

import ctypes
import signal
import threading
import time

import pytest

import sim_npu as npu
from tests.helpers import found, line_of

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


def test_each_program_prints_each_lane(capsys):
    @triton.jit
    def show(x):
        lanes = tl.arange(0, 2)
        tl.device_print("begun")
        tl.device_print("both", tl.load(x + lanes)[None, :], (lanes - 1).to(tl.uint8))
        tl.device_print("bits", -tl.program_id(0), hex=True)

    show[(2,)](torch.tensor([1.5, -2], dtype=torch.bfloat16).npu())
    assert capsys.readouterr().out.splitlines()[6:] == [
        "pid (1, 0, 0) begun",
        "pid (1, 0, 0) idx (0, 0) both: (operand 0) 1.500000",
        "pid (1, 0, 0) idx (0, 1) both: (operand 0) -2.000000",
        "pid (1, 0, 0) idx (0) both: (operand 1) 255",
        "pid (1, 0, 0) idx (1) both: (operand 1) 0",
        "pid (1, 0, 0) idx () bits: 0xffffffff",
    ]


@triton.jit
def guarded(x):
    values = tl.load(x + tl.program_id(0) * 2 + tl.arange(0, 2))
    tl.device_assert(values < 3, 'a "große" value')


@pytest.mark.parametrize(
    ("debug", "rule", "severity"),
    [(True, "triton.assertion", "error"), (False, "triton.ignored-assertion", "warning")],
)
def test_an_assertion_fails_the_launch_where_the_device_would_compile_it(debug, rule, severity):
    x, place = torch.arange(4).npu(), line_of(guarded.fn, "device_assert")
    guarded[(1,)](x, debug=debug)
    with found(rule, severity, match=rf'{place}, in program \[1, 0, 0\]: a "große" value'):
        guarded[(2,)](x, debug=debug)


def test_what_the_lowering_lacks_is_refused_with_its_line():
    @triton.jit
    def assembly(x):
        value = tl.load(x)
        tl.store(x, tl.inline_asm_elementwise("nop", "=r,r", [value], tl.float32, True, 1))

    with pytest.raises(npu.UnsupportedError, match=line_of(assembly.fn, "inline_asm")):
        assembly[(1,)](torch.ones(1).npu())


def test_an_endless_kernel_lets_threads_run_and_can_be_interrupted(request):
    @triton.jit
    def spin(x, rounds):
        for each in range(rounds):
            tl.store(x, each)

    spin[(1,)](x := torch.zeros(1, dtype=torch.int64).npu(), 2)
    stored = ctypes.c_int64.from_address(x.data_ptr())

    def interrupt():
        while stored.value <= 1:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        spin[(1,)](x, 1 << 62)
    spin[(1,)](x, 8)
    assert x.item() == 7
