"""The device's dtypes, modelled in float64 and int64, and the numbers that try them hardest."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    precision: int = 0
    """A float's significant bits."""
    signed: bool = True

    def __str__(self):
        return f"tl.{self.name}"

    @property
    def floating(self):
        return self.precision > 0

    @property
    def stored(self):
        return torch.bool if self.bits == 1 else getattr(torch, self.name)

    @property
    def wide(self):
        return torch.float64 if self.floating else torch.int64

    def fit(self, x, whole=torch.round):
        """Wraps integers. Rounds floats to nearest even, or as `whole` rounds to an integer."""
        x = x.to(self.wide)
        if not self.floating:
            half = self.signed << (self.bits - 1)
            return x if self.bits == 64 else ((x + half) & (2**self.bits - 1)) - half
        info = torch.finfo(self.stored)
        exponent = torch.frexp(x.abs().clamp(info.tiny, info.max)).exponent
        step = 2.0 ** (exponent - self.precision).double()
        x = whole(x / step) * step
        return torch.where(x.abs() > info.max, x * math.inf, x)


BOOL, UINT8 = DType("int1", 1, signed=False), DType("uint8", 8, signed=False)
INT8, INT16, INT32, INT64 = SIGNED = tuple(DType(f"int{n}", n) for n in (8, 16, 32, 64))
FLOAT16, BFLOAT16 = DType("float16", 16, 11), DType("bfloat16", 16, 8)
FLOAT32 = DType("float32", 32, 24)
INTEGERS, FLOATS = (UINT8, *SIGNED), (FLOAT16, BFLOAT16, FLOAT32)
NUMBERS, BITS = (*INTEGERS, *FLOATS), (BOOL, *INTEGERS)
ALL = (BOOL, *NUMBERS)

ROUNDOFF = 2.0**-24
"""The relative error of one operation in float32."""
SUBNORMAL = 2.0**-149
"""The least float32, which bounds the error of an operation that underflows."""


def convert(x, source, target):
    """A float reaches an integer through a saturated int32 or int64, and NaN gives 0."""
    if target == BOOL:
        return x != 0
    if target.floating:
        return target.fit(x if source.floating else x.float())
    if source.floating:
        limit = 2 ** (max(target.bits, 32) - 1)
        inside = torch.where(x.abs() < float(limit), x, 0).long()
        x = inside.masked_fill(x >= float(limit), limit - 1).masked_fill(-x >= float(limit), -limit)
    return target.fit(x)


def edges(dtype):
    """Numbers whose pairs overflow, underflow, cancel and tie."""
    if not dtype.floating:
        top = 2 ** (dtype.bits - 1) - 1
        root = 2 ** (dtype.bits // 2)
        return [0, 1, -1, 2, -2, 3, 7, -7, top, top - 1, -top, -top - 1, root, root - 1, -root]
    info = torch.finfo(dtype.stored)
    least = info.tiny * info.eps
    small = [least, -3 * least, info.tiny - least, info.tiny]
    ties = [1 + info.eps, info.eps / 2, -info.eps / 4, 1.5, 0.5, -2.5, 3.0]
    return [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, info.max, -info.max, *small, *ties]


def cast_edges(dtype):
    """Numbers at and beside the ties and the limits of the other dtypes."""
    ties = [2**each.precision + odd for each in FLOATS for odd in (1, 3)]
    whole = [*ties, 65519, 65520, *(2**n + by for n in (7, 8, 15, 31, 62) for by in (-1, 0, 1))]
    if dtype.floating:
        whole += [0.99, 127.5, 255.75, 2.0**63, 2.0**128 - 2**119]
        whole += [2.0**-25, 3 * 2.0**-25, 2.0**-134]
        whole += [tie * (1 + by * 2 * ROUNDOFF) for tie in ties for by in (-1, 1)]
    return [*whole, *(-each for each in whole)]


def plain(dtype, size, generator):
    """Finite numbers of modest size."""
    if dtype.floating:
        return dtype.fit(3 * torch.randn(size, generator=generator, dtype=torch.float64))
    return dtype.fit(torch.randint(-20, 21, (size,), generator=generator))


def wild(dtype, size, generator):
    """The edges, 16 numbers of any bits, the casts' edges, and then a mixture of all three."""
    noise = torch.randint(256, (8 * size,), generator=generator, dtype=torch.uint8)
    noise = dtype.fit(noise.view(torch.uint8 if dtype == BOOL else dtype.stored)[:size])
    own, casts = (dtype.fit(torch.tensor(f(dtype), dtype=dtype.wide)) for f in (edges, cast_edges))
    head = torch.cat([own, noise[:16], casts])
    pool = torch.cat([own.repeat(8), casts, noise[:128], plain(dtype, 128, generator)])
    picks = torch.randint(len(pool), (size - len(head),), generator=generator)
    return torch.cat([head, pool[picks]])
