"""Recipes that move lanes or combine them: changes of shape, reductions, scans and products."""

import functools
import itertools
import math

import torch

from .builder import variants
from .dtypes import (
    ALL,
    BITS,
    BOOL,
    FLOAT32,
    FLOATS,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    ROUNDOFF,
    SUBNORMAL,
)
from .syntax import apply, without_nan

COMBINERS = {
    "least_and_parity": """
@triton.jit
def least_and_parity(least, parity, x, y):
    return tl.minimum(least, x), parity ^ y
""",
    "branching_max": """
@triton.jit
def branching_max(x, y):
    if x > y:
        larger = x
    else:
        larger = y
    return larger
""",
    "compose": """
@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift
""",
}
TRANSPOSABLE = tuple(each for each in ALL if each != INT64)


def _block(b, among=ALL, ranks=(1, 2, 3)):
    return b.value(b.dtype(among), b.shape(b.pick(ranks)))


def permuted(x, order):
    shape = [x.shape[axis] for axis in order]
    template = "tl.trans({})" if order == (1, 0) else f"tl.permute({{}}, {order})"
    return apply(template, x.dtype, lambda v: v.permute(order), x, shape=shape)


def reshaped(x, shape):
    return apply(f"tl.reshape({{}}, {shape})", x.dtype, lambda v: v.reshape(shape), x, shape=shape)


def transpose(b, order):
    """The device cannot reverse three axes."""
    b.let(permuted(_block(b, TRANSPOSABLE, [len(order)]), order))


def reshape(b, rank):
    x = _block(b, ranks=[3])
    first, second, third = b.random.sample(x.shape, 3)
    shapes = (first * second * third,), (first, second * third), (first, second, third)
    y = reshaped(x, shapes[rank - 1])
    b.let(y * b.operand(y.dtype, y.shape) if y.dtype != BOOL else y)


def broadcast(b):
    shape = b.shape(b.pick([2, 3]))
    axis = b.random.randrange(len(shape))
    x = b.value(b.dtype(), shape[:axis] + shape[axis + 1 :])
    template = f"tl.broadcast_to(tl.expand_dims({{}}, {axis}), {shape})"
    b.let(apply(template, x.dtype, lambda v: v.unsqueeze(axis).expand(shape), x, shape=shape))


def join(b, name):
    x = _block(b, ranks=[1, 2])
    shape = (*x.shape, 2) if name == "join" else (*x.shape[:-1], 2 * x.shape[-1])

    def function(*pair):
        return torch.stack(pair, -1).reshape(shape)

    y = b.fresh(x.dtype, x.shape)
    b.let(apply(f"tl.{name}({{}}, {{}})", x.dtype, function, x, y, shape=shape))


def split(b):
    shape = b.shape(b.pick([1, 2]))
    x = b.value(b.dtype(), (*shape, 2))
    b.unpack("tl.split({})", [x.dtype] * 2, lambda v: v.unbind(-1), x, shape=shape)


def gather(b):
    """The device gathers floats, along the last axis."""
    x = _block(b, FLOATS)
    shape = (*x.shape[:-1], b.pick(b.sizes))
    index = apply(f"({{}} % {x.shape[-1]})", INT32, lambda v: v % x.shape[-1], b.below(256, shape))
    template = f"tl.gather({{}}, {{}}, {len(shape) - 1})"
    b.let(apply(template, x.dtype, lambda v, i: v.gather(-1, i), x, index, shape=shape))


def histogram(b):
    x = b.below(8, b.shape(1))
    b.let(apply("tl.histogram({}, 8)", INT32, lambda v: v.bincount(minlength=8), x, shape=[8]))


class _Reduction:
    """A block and an axis to reduce it along, or None for all of them."""

    def __init__(self, b, among, axis="any", whole=True):
        if axis == "long":
            shape, axis = (b.pick([1, 4]), 128 if b.portable else b.pick([128, 160])), 1
        else:
            shape = b.shape(b.random.randint(1 if axis in ("any", None) else axis + 1, 3))
        dtype, rank = b.dtype(among), len(shape)
        self.axis = b.pick([*range(rank), *[None] * whole]) if axis == "any" else axis
        self.x = b.fresh(dtype, shape, "plain") if b.chance(0.4) else b.value(dtype, shape)
        self.keep = b.chance(0.3)
        self.axes = tuple(range(rank)) if self.axis is None else (self.axis,)
        self.shape = tuple(torch.empty(shape).sum(self.axes, self.keep).shape)
        self.count = math.prod(shape[axis] for axis in self.axes)
        self.arguments = f"axis={self.axis}" + ", keep_dims=True" * self.keep

    def rows(self, v):
        """The lanes of each result, along a last axis."""
        last = tuple(range(-len(self.axes), 0))
        return v.movedim(self.axes, last).reshape(*self.shape, self.count)

    def apply(self, template, dtype, function, x=None):
        code = template.format("{}", self.arguments)
        return apply(code, dtype, lambda v: function(self.rows(v)), x or self.x, shape=self.shape)


def _summing_error(magnitude, count):
    """Bounds `count` roundings to float32 in any order, unless a part may overflow."""
    error = count * ROUNDOFF / (1 - count * ROUNDOFF) * magnitude + count * SUBNORMAL
    return error.where(magnitude + error < torch.finfo(torch.float32).max, math.inf)


def _finite(x):
    return x.nan_to_num(0, 0, 0).abs()


def _fold(function, rows):
    return functools.reduce(function, rows.unbind(-1))


def float_sum(b, axis):
    b.require(not b.looping)
    r = _Reduction(b, [FLOAT32] if b.portable else FLOATS, axis)

    def function(v):
        return r.rows(v).sum(-1), _summing_error(_finite(r.rows(v)).sum(-1), r.count)

    template = f"tl.sum({{}}, {r.arguments}).to({r.x.dtype})"
    b.estimate(template, r.x.dtype, function, r.x, shape=r.shape)
    b.note(f"sum of {r.x.dtype.name}")


def integer_sum(b, axis):
    r = _Reduction(b, BITS, axis)
    dtype = INT64 if r.x.dtype == INT64 else INT32
    b.let(r.apply(f"tl.sum({{}}, {{}}).to({dtype})", dtype, lambda rows: rows.sum(-1)))


def extreme(b, name, axis):
    """A NaN counts only if there is nothing else."""
    r = _Reduction(b, ALL, axis)
    dtype, function = r.x.dtype, getattr(torch, f"f{name}")
    result = r.apply(f"tl.{name}({{}}, {{}}).to({dtype})", dtype, lambda v: _fold(function, v))
    b.let(result + 0.0 if dtype.floating else result)


def position(b, name, axis):
    """Of equal lanes, the first wins."""
    r = _Reduction(b, NUMBERS, axis)
    function = getattr(torch, name)
    b.let(r.apply(f"tl.{name}({{}}, {{}})", INT32, lambda v: function(v, -1), without_nan(r.x)))


def paired_reduction(b):
    r = _Reduction(b, INTEGERS, whole=False)
    y = b.value(b.dtype(INTEGERS), r.x.shape)

    def function(x, y):
        return r.rows(x).amin(-1), _fold(torch.bitwise_xor, r.rows(y))

    template = f"tl.reduce(({{}}, {{}}), combine_fn=least_and_parity, {r.arguments})"
    b.unpack(template, [r.x.dtype, y.dtype], function, r.x, y, shape=r.shape)


def branching_reduction(b):
    r = _Reduction(b, NUMBERS, whole=False)
    template = "tl.reduce({}, combine_fn=branching_max, {})"
    b.let(r.apply(template, r.x.dtype, lambda v: v.amax(-1), without_nan(r.x) + 0))


class _Scan:
    def __init__(self, b, among, reverse):
        dtype, shape = b.dtype(among), b.shape(b.pick([1, 2, 3]))
        self.x = b.fresh(dtype, shape, "plain") if b.chance(0.4) else b.value(dtype, shape)
        self.axis, self.reverse = b.random.randrange(len(shape)), reverse
        self.count = shape[self.axis]
        self.arguments = f"axis={self.axis}, reverse={reverse}"
        b.note(f"scan along axis {self.axis}")

    def rows(self, v):
        """Puts the lanes in the scan's order, along a last axis."""
        return (v.flip(self.axis) if self.reverse else v).movedim(self.axis, -1)

    def back(self, rows):
        v = rows.movedim(-1, self.axis)
        return v.flip(self.axis) if self.reverse else v

    def of(self, name, v):
        return self.back(getattr(torch, name)(self.rows(v), -1))


def integer_scan(b, name, reverse):
    s = _Scan(b, INTEGERS, reverse)
    template = f"tl.{name}({{}}, {s.arguments}).to({s.x.dtype})"
    b.let(apply(template, s.x.dtype, lambda v: s.of(name, v), s.x))


def float_scan(b, dtype, reverse):
    b.require(not b.looping and (dtype == FLOAT32 or not b.portable))
    s = _Scan(b, [dtype], reverse)

    def function(v):
        return s.of("cumsum", v), _summing_error(s.of("cumsum", _finite(v)), s.count)

    b.estimate(f"tl.cumsum({{}}, {s.arguments}).to({dtype})", dtype, function, s.x)


def recurrence(b, reverse):
    """Composes linear maps, which is associative but not commutative."""
    s = _Scan(b, INTEGERS, reverse)
    shifts = b.value(s.x.dtype, s.x.shape)

    def function(scales, shifts):
        steps = zip(s.rows(scales).unbind(-1), s.rows(shifts).unbind(-1), strict=True)
        states = itertools.accumulate(steps, lambda y, step: y * step[0] + step[1], initial=0)
        return s.of("cumprod", scales), s.back(torch.stack(list(states)[1:], -1))

    template = f"tl.associative_scan(({{}}, {{}}), combine_fn=compose, {s.arguments})"
    b.unpack(template, [s.x.dtype] * 2, function, s.x, shifts, shape=s.x.shape)


def dot(b, dtype, form):
    b.require(dtype == INT8 or not b.looping)
    b.dtype([dtype])
    sizes = [4, 8, 16] if b.portable else [1, 3, 5, 8, 16, 17]
    rows, inner, columns = (b.pick(sizes) for _ in range(3))
    batch = (b.pick([2, 4] if b.portable else [2, 3]),) if form == "batched" else ()
    kind = "wild" if dtype == INT8 or b.chance(0.2) else "plain"
    x = b.fresh(dtype, (*batch, rows, inner), kind)
    if form == "transposed":
        y = permuted(b.fresh(dtype, (columns, inner), kind), (1, 0))
    else:
        y = b.fresh(dtype, (*batch, inner, columns), kind)
    gives, shape = INT32 if dtype == INT8 else FLOAT32, (*batch, rows, columns)
    starts = [b.fresh(gives, shape, kind)] if form == "accumulated" else []
    template = f"tl.dot({{}}, {{}}{', {}' * len(starts)}, out_dtype={gives})"

    def product(x, y, start=0):
        return (x[..., None] * y[..., None, :, :]).sum(-2) + start

    def bounded(*operands):
        return product(*operands), _summing_error(product(*map(_finite, operands)), inner + 1)

    if dtype == INT8:
        b.let(apply(template, gives, product, x, y, *starts, shape=shape))
    else:
        b.estimate(template, gives, bounded, x, y, *starts, shape=shape)
    b.share(*starts)  # The product must leave its accumulator as it was.


_AXES, _WAYS = (0, 1, 2, "long", None), (False, True)
RECIPES = [
    *variants(transpose, [(1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)]),
    *variants(reshape, [1, 2, 3]),
    *variants(broadcast),
    *variants(join, ["join", "interleave"]),
    *variants(split),
    *variants(gather),
    *variants(histogram),
    *variants(float_sum, _AXES),
    *variants(integer_sum, _AXES),
    *variants(extreme, ["max", "min"], _AXES),
    *variants(position, ["argmax", "argmin"], [0, 1, 2, "long"]),
    *variants(paired_reduction),
    *variants(branching_reduction),
    *variants(integer_scan, ["cumsum", "cumprod"], _WAYS),
    *variants(float_scan, FLOATS, _WAYS),
    *variants(recurrence, _WAYS),
    *variants(dot, [INT8, *FLOATS], ["transposed", "batched", "accumulated"]),
]
