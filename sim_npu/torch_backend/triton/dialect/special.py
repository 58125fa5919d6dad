"""Functions of libdevice that the C library lacks. They are written in Triton, for one lane."""

import triton.language as tl
from triton.language.extra import libdevice


def erfinv(x: tl.tensor) -> tl.tensor:
    """Winitzki's estimate, which is within 0.2%, and three steps of Newton's method."""
    size = tl.abs(x)
    log = libdevice.log1p(size) + libdevice.log1p(-size)
    middle = 4.3307 + log / 2
    y = tl.sqrt(tl.maximum(tl.sqrt(middle * middle - log / 0.147) - middle, 0.0))
    for _ in tl.static_range(3):
        excess = tl.where(size < 0.5, tl.erf(y) - size, (1 - size) - libdevice.erfc(y))
        y -= excess * 0.886226925 * tl.exp(y * y)
    beyond = tl.where(size == 1, float("inf"), float("nan"))
    return libdevice.copysign(tl.where(size < 1, y, beyond), x)


def bessel_i0(x: tl.tensor) -> tl.tensor:
    """Its power series, with enough terms for any result that float32 holds."""
    term = tl.full((), 1, x.dtype)
    total = term
    for k in range(1, 90):
        term *= x / (2 * k) * (x / (2 * k))
        total += term
    return total


def nextafter(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Floats of one sign are ordered as their bits are."""
    integer: tl.constexpr = tl.core.get_int_dtype(x.dtype.primitive_bitwidth, True)
    step = tl.where((x < y) == (x > 0), 1, -1).to(integer)
    moved = (x.to(integer, bitcast=True) + step).to(x.dtype, bitcast=True)
    least = libdevice.copysign(tl.full((), 1, integer).to(x.dtype, bitcast=True), y)
    return tl.where((x != x) | (y != y), x + y, tl.where(x == y, y, tl.where(x == 0, least, moved)))
