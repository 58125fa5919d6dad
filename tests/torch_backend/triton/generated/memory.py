"""Recipes for loads, stores and atomic operations."""

import math

import torch

from .builder import INPUT, active, variants
from .dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    UINT8,
)
from .syntax import Expression, Statement, apply, lanes, literal, offset, where, without_nan

_ATOMICS = {
    "add": (torch.add, (UINT8, INT8, INT16, INT32, *FLOATS)),
    "max": (torch.maximum, (INT8, INT16, INT32, *FLOATS)),
    "min": (torch.minimum, (INT8, INT16, INT32, *FLOATS)),
    "and": (torch.bitwise_and, INTEGERS),
    "or": (torch.bitwise_or, INTEGERS),
    "xor": (torch.bitwise_xor, INTEGERS),
    "xchg": (lambda _, new: new, (*INTEGERS, FLOAT16, FLOAT32)),
}
"""Each operation, and the dtypes that the device has it for."""


def _shape(b):
    return b.shape(b.pick([1, 2, 3]))


def _mask(b, shape, kind):
    if kind == "tail":
        axis = b.random.randrange(len(shape))
        return lanes(shape, axis) < b.below(4) + (shape[axis] - 3)
    # The interpreter spreads a scalar comparison over a block in the dtype that was compared.
    whole = kind == "scalar" and not b.portable
    return b.value(BOOL, () if whole else shape) if kind else None


def _offsets(b, shape, pattern):
    """Offsets into an input, of which several may be the same."""
    start = b.program + b.random.randrange(500)
    if pattern == "gathered":
        return b.below(128, shape).to(b.pick(INTEGERS))
    if pattern == "rows gathered":
        return b.below(16, (*shape[:-1], 1)) * 100 + lanes(shape, len(shape) - 1)
    if pattern == "reversed":
        return b.layout(shape, start + 500, [-math.prod(shape[n + 1 :]) for n in range(len(shape))])
    if pattern == "strided":
        return b.layout(shape, start, [b.pick([0, 1, 2, 3, 7]) for _ in shape])
    return b.layout(shape, start).to(b.pick([INT32, INT64]))


def _distinct(b, dtype, shape, pattern):
    """Pointers to different elements of the program's own."""
    size = math.prod(shape)
    if pattern == "strided":
        order = b.random.sample(range(len(shape)), len(shape))
        inner = [order[: order.index(axis)] for axis in range(len(shape))]
        strides = [2 * math.prod(shape[axis] for axis in axes) for axes in inner]
        return offset(b.reserve(dtype, 2 * size), b.layout(shape, literal(0), strides))
    index = b.layout(shape, literal(0))
    if pattern == "reversed":
        index = index * -1 + (size - 1)
    if pattern == "scattered":
        step = b.pick(n for n in range(5, 50) if math.gcd(n, size) == 1)
        index = apply(f"({{}} % {size})", INT32, lambda v: v % size, index * step + b.below(64))
    return offset(b.reserve(dtype, size), index)


def load(b, pattern):
    dtype, shape = b.dtype(), _shape(b)
    mask = _mask(b, shape, b.pick([None, None, "tail", "scattered"]))
    b.let(b.load(offset(b.buffer(dtype), _offsets(b, shape, pattern)), mask))


def masked_load(b, kind, filling):
    dtype, shape = b.dtype(NUMBERS), _shape(b)
    other = b.operand(dtype, shape) if filling == "block" else filling and literal(7, dtype)
    pointer = offset(b.buffer(dtype), _offsets(b, shape, b.pick(["contiguous", "strided"])))
    b.let(b.load(pointer, _mask(b, shape, kind), other))


def overhanging_load(b, end):
    """The masked lanes point outside the input."""
    dtype, shape = b.dtype(), _shape(b)
    index = b.bind(b.layout(shape, b.program + (end - math.prod(shape) // 2 - 1)))
    b.let(b.load(offset(b.buffer(dtype), index), index < end if end else index >= 0))


def scalar_access(b):
    dtype = b.dtype(NUMBERS)
    x = b.let(b.load(offset(b.buffer(dtype), b.below(512)), b.value(BOOL, ()), literal(5, dtype)))
    b.store(b.slot(dtype, ()), x, b.value(BOOL, ()))


def chosen_pointer(b):
    """Neighbouring lanes point into different tensors."""
    dtype, shape = b.dtype(NUMBERS), _shape(b)
    index = b.bind(_offsets(b, shape, "contiguous"))
    first, second = (offset(b.buffer(dtype, kind), index) for kind in ("plain", "wild"))
    choice = b.value(BOOL, shape)

    def meaning(frame):
        return torch.where(choice(frame).bool(), first(frame), second(frame))

    b.let(b.load(Expression(f"tl.where({choice}, {first}, {second})", dtype, shape, meaning)))


def store(b, pattern, kind):
    dtype, shape = b.dtype(), _shape(b)
    b.store(_distinct(b, dtype, shape, pattern), b.operand(dtype, shape), _mask(b, shape, kind))


def overwrite(b):
    """A load gives what memory held at the time, whatever is stored before its result is used."""
    dtype, shape = b.dtype(NUMBERS), _shape(b)
    size, index = math.prod(shape), b.layout(shape, literal(0))
    start = b.bind(b.reserve(dtype, size + 1))
    b.store(offset(start, index), b.value(dtype, shape))
    for moved in (index + 1, index * -1 + size):
        b.emit(Statement(["tl.debug_barrier()"], lambda _: None))
        b.store(offset(start, moved), b.let(b.load(offset(start, index))))


def _atomic_dtype(b, name, among):
    b.require(name in ("add", "max", "min") or not b.looping)
    upstream = (INT32, INT64, FLOAT32) if name in ("add", "max", "min") else (INT32, INT64)
    return b.dtype(each for each in among if not b.portable or each in upstream)


def _atomic(name, pointer, value, mask):
    """The lanes take turns, and each gives what it found."""
    function, dtype = _ATOMICS[name][0], pointer.dtype

    def meaning(frame):
        memory, at = frame.memory[dtype], pointer(frame)
        found, live = memory[at].clone(), active(mask, pointer, frame)
        for address, new in zip(at[live], value(frame).expand(at.shape)[live], strict=True):
            memory[address] = dtype.fit(function(memory[address], new))
        return found

    code = f"tl.atomic_{name}({pointer}, {value}{f', mask={mask}' if mask else ''})"
    return Expression(code, dtype, pointer.shape, meaning)


def _ordered(x):
    """Without NaN and -0.0, whose places in the order are unspecified."""
    return without_nan(x) + 0.0 if x.dtype.floating else x


def private_atomic(b, name):
    """Each lane has an address of its own, so what it finds there is known."""
    dtype, shape = _atomic_dtype(b, name, _ATOMICS[name][1]), b.shape()
    pointer = b.bind(_distinct(b, dtype, shape, "strided") if shape else b.slot(dtype, ()))
    for mask in (None, b.value(BOOL, shape)):
        value = b.value(dtype, shape)
        value = _ordered(value) if name in ("max", "min") else value
        found = b.bind(_atomic(name, pointer, value, mask))
        b.let(where(mask, found, value) if mask else found)


def shared_atomic(b, name, kinds):
    """Lanes and programs share addresses, in an order that cannot change the outcome."""
    floating = kinds == "floats"
    b.require(not (floating and name == "add" and b.looping))
    dtype = _atomic_dtype(b, name, [x for x in _ATOMICS[name][1] if x.floating == floating])
    if floating and name == "add":
        # Every partial sum is an integer below 256, which even bfloat16 holds.
        shape = (8,)
        value = (b.below(4, shape) - 1).to(dtype)
    else:
        shape = (b.pick([4, 8, 16]),)
        value = _ordered(b.value(dtype, shape))
    pointer = offset(b.reserve(dtype, 8, shared=True), b.below(8, shape))
    call = _atomic(name, pointer, value, _mask(b, shape, b.pick([None, "scattered"])))
    b.emit(Statement([call.code], call))


def compare_and_swap(b, rank):
    dtype = _atomic_dtype(b, "cas", [INT16, INT32, INT64, FLOAT16, FLOAT32])
    shape = b.shape(rank)
    pointer = b.bind(b.slot(dtype, shape))
    held = b.bind(b.load(pointer))
    expected, value = where(b.value(BOOL, shape), held, held + 1), b.value(dtype, shape)

    def meaning(frame):
        memory, at = frame.memory[dtype], pointer(frame)
        found = memory[at].clone()
        memory[at] = value(frame).where(found == expected(frame), found)
        return found

    b.let(Expression(f"tl.atomic_cas({pointer}, {expected}, {value})", dtype, shape, meaning))


RECIPES = [
    *variants(load, ["contiguous", "strided", "reversed", "gathered", "rows gathered"]),
    *variants(masked_load, ["tail", "scattered", "scalar"], [None, "number", "block"]),
    *variants(overhanging_load, [0, INPUT]),
    *variants(scalar_access),
    *variants(chosen_pointer),
    *variants(store, ["strided", "reversed", "scattered"], [None, "scattered"]),
    *variants(store, ["contiguous"], ["tail", "scalar"]),
    *variants(overwrite),
    *variants(private_atomic, _ATOMICS),
    *variants(shared_atomic, ["add", "max", "min"], ["integers", "floats"]),
    *variants(shared_atomic, ["and", "or", "xor"], ["integers"]),
    *variants(compare_and_swap, [0, 2]),
]
