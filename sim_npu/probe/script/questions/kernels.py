"""Questions on Triton."""

from __future__ import annotations

import importlib
from typing import Any

from sim_npu.probe.script.asking import NAN, NotAsked, control, question, tensor, zeros

tl: Any = None
"""`triton.language`, which older releases look for only among a kernel's globals."""


def jit(kernel: Any) -> Any:
    global tl
    try:
        tl = importlib.import_module("triton.language")
    except ImportError:
        raise NotAsked("it needs Triton") from None
    return importlib.import_module("triton").jit(kernel)


def increment(x, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    lanes, mine = tl.arange(0, BLOCK), tl.program_id(0) == 0
    tl.store(x + lanes, tl.load(x + lanes, mask=mine) + 1, mask=mine)


def incremented(*, programs: int = 1, block: int = 8) -> Any:
    x = zeros(block, dtype="float32")
    jit(increment)[(programs,)](x, BLOCK=block)
    return x.cpu()[-1].item()


def check_triton() -> None:
    jit(increment)
    with control():
        incremented()


def applied(kernel: Any, values: list[Any], dtype: str) -> list[Any]:
    """The eight values, after a kernel has changed them in place."""
    check_triton()
    x = tensor(values, dtype)
    jit(kernel)[(1,)](x)
    return x.tolist()


@question("triton.md: `max` and `min` take `propagate_nan`")
def triton_maximum() -> Any:
    """NaN loses in `tl.max`."""

    def kernel(x):  # type: ignore[no-untyped-def]
        tl.store(x, tl.max(tl.load(x + tl.arange(0, 8)), 0))

    return applied(kernel, [2, 300, NAN, 0, 0, 0, 0, 0], "float32")[0]


@question("triton.md: a float that is cast to an integer saturates at 32 bits or more")
def triton_narrowing() -> Any:
    """A cast from float32 to int8 wraps."""

    def kernel(x):  # type: ignore[no-untyped-def]
        at = x + tl.arange(0, 8)
        tl.store(at, tl.load(at).to(tl.int8).to(tl.float32))

    return applied(kernel, [300, -300] * 4, "float32")[:2]


@question("triton.md: It flips every bit of an integer")
def triton_not() -> Any:
    """`not` flips every bit of an integer."""

    def kernel(x):  # type: ignore[no-untyped-def]
        at = x + tl.arange(0, 8)
        tl.store(at, not tl.load(at))

    return applied(kernel, [2, 0] * 4, "int32")[:2]


@question("triton.md: What differs from upstream Triton")
def triton_remainder() -> Any:
    """`%` of int64 is exact, though Triton-Ascend's manual limits it to 2**24."""

    def kernel(x):  # type: ignore[no-untyped-def]
        at = x + tl.arange(0, 8)
        tl.store(at, tl.load(at) % 1000)

    return applied(kernel, [2**40 + 1] * 8, "int64")[0]


@question("triton.integer-gather", harmless=[7, 6, 5, 4, 3, 2, 1, 0], refusable=True)
def triton_gather() -> Any:
    """`tl.gather` of integers does not work."""

    def kernel(x):  # type: ignore[no-untyped-def]
        lanes = tl.arange(0, 8)
        tl.store(x + lanes, tl.gather(tl.load(x + lanes), 7 - lanes, 0))

    check_triton()
    if not hasattr(tl, "gather"):
        raise NotAsked("this Triton has no gather")
    return applied(kernel, list(range(8)), "int32")


@question("triton.tight-buffer")
def triton_fitting_block() -> Any:
    """A block of 64 KiB fits in the unified buffer, even twice."""
    check_triton()
    return incremented(block=64 * 256)


@question("triton.unified-buffer")
def triton_oversized_block() -> Any:
    """A block of 256 KiB does not fit in the unified buffer."""
    check_triton()
    return incremented(block=256 * 256)


@question("triton.grid", risky=True)
def triton_empty_grid() -> Any:
    """A grid with no program is refused."""
    check_triton()
    return incremented(programs=0)


@question("triton.grid", risky=True)
def triton_large_grid() -> Any:
    """A grid of 65535 programs launches, and one of 65536 is refused."""
    check_triton()
    with control():
        incremented(programs=65535)
    return incremented(programs=65536)
