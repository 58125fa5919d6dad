"""Recipes for loops, branches and calls, whose bodies are made of other recipes."""

import contextlib
import re

import torch

from .blocks import TRANSPOSABLE, permuted
from .builder import variants
from .dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, NUMBERS
from .syntax import (
    Return,
    Statement,
    apply,
    assignment,
    definition,
    indented,
    listed,
    literal,
    offset,
    variable,
)

_MOST_TRIPS = 4
_RANGES = ("constant", "counted", "stepped", "falling", "empty", "wide", "while")


def _fill(b):
    """The deeper a body is, the fewer other recipes it gets."""
    b.improvise(b.pick([3, 4]) - len(b.scopes))


def _bounds(b, kind):
    if kind == "constant":
        return literal(1), literal(b.pick([4, 5])), literal(2)
    if kind == "counted":
        return (b.below(4) + b.pick([0, 1]),)
    if kind == "falling":
        return b.below(8), literal(-1), literal(b.pick([-2, -3]))
    start = b.bind(b.below(8) - 4)
    if kind == "empty":
        return start, start - b.below(2)
    if kind == "wide":
        start = b.bind(start.to(INT64) + 2**32)
        return start, start + 3
    return start, start + 7, b.below(2) + 2


@contextlib.contextmanager
def _loop(b, kind):
    """What is written inside this context becomes the body of a loop of up to `_MOST_TRIPS`."""
    nested = b.looping
    if kind == "while":
        left = b.bind(b.below(8))
        with b.scope(looping=True) as scope:
            b.scopes[-1].values.append(left)
            yield
            b.emit(assignment([left], [left - (b.below(2) + 2)]))
        header = f"while {left} > 0:"

        def trips(frame):
            while left(frame) > 0:
                yield
    else:
        bounds, counter = _bounds(b, kind), b.name("i")
        with b.scope(looping=True) as scope:
            b.scalar(counter, INT64 if kind == "wide" else INT32)
            yield
        header = f"for {counter} in range({listed(bounds)}):"

        def trips(frame):
            for number in range(*(int(each(frame)) for each in bounds)):
                frame.names[counter] = torch.tensor(number)
                yield

    body = scope.body

    def run(frame):
        count = 0
        for _ in trips(frame):
            body.run(frame)
            count += 1
        assert count <= _MOST_TRIPS
        times = "never" if count == 0 else "once" if count == 1 else "again"
        frame.reached.add(f"{'nested ' * nested}{header.split()[0]} runs {times}")

    b.emit(Statement([header, *indented(body)], run))


def _carries(b, count, dtype, shape):
    """Variables to change. What they start from must outlive the changes, so it is stored later."""
    starts = [b.value(dtype, shape), *(b.fresh(dtype, shape) for _ in range(count - 1))]
    b.share(b.bind(starts[0]))
    return [b.bind(each) for each in starts]


def _changed(b, x):
    other = b.operand(x.dtype, x.shape)
    return x < other if x.dtype == BOOL else b.pick([x + other, x * 3 - other])


def accumulate(b, kind):
    (total,) = _carries(b, 1, b.dtype(), b.shape())
    with _loop(b, kind):
        b.share(b.bind(total))
        _fill(b)
        b.emit(assignment([total], [_changed(b, total)]))
    b.share(total)


def exchange(b, how, kind):
    """Each carried block takes another's old value."""
    carries = _carries(b, 3 if how == "rotated" else 2, b.dtype(), b.shape(b.pick([1, 2, 3])))
    with _loop(b, kind):
        values = [*carries[1:], carries[0]]
        if how == "lagging":
            values[0] = _changed(b, carries[0])
        elif how == "rotated":
            values[1] = _changed(b, values[1])
        b.emit(assignment(carries, values))
    b.share(*carries)


def turn(b):
    """A carried block's new lanes come from other lanes of its old value."""
    (square,) = _carries(b, 1, b.dtype(TRANSPOSABLE), (max(b.sizes),) * 2)
    with _loop(b, b.pick(["stepped", "while"])):
        b.emit(assignment([square], [_changed(b, permuted(square, (1, 0)))]))
    b.share(square)


def walk(b, kind, rank):
    """Carried pointers advance, and two of them exchange their tensors."""
    dtype, shape = b.dtype(NUMBERS), b.shape(rank)
    index = b.layout(shape, b.program + 500)
    first, second = (b.bind(offset(b.buffer(dtype, each), index)) for each in ("plain", "wild"))
    size = torch.Size(shape).numel()
    target = b.bind(offset(b.reserve(dtype, _MOST_TRIPS * size), b.layout(shape, literal(0))))
    with _loop(b, kind):
        b.store(target, b.let(b.load(first)))
        moved = second, offset(first, b.below(64) - 32), offset(target, literal(size))
        b.emit(assignment([first, second, target], moved))
    b.let(b.load(first))


def tiled_product(b):
    """The factors are small integers, so every order of summing gives the same."""
    dtype, (rows, inner, columns) = b.dtype(FLOATS), b.sizes
    shape = rows, columns
    total = b.bind(b.below(8, shape).to(FLOAT32))
    with _loop(b, "stepped"):
        x, y = (b.below(8, each).to(dtype) for each in ((rows, inner), (inner, columns)))
        product = apply("tl.dot({1}, {2}, {0})", FLOAT32, torch.addmm, total, x, y, shape=shape)
        b.emit(assignment([total], [product]))
    b.share(total)


def nest(b, outer, inner):
    first, second = carries = _carries(b, 2, b.dtype(NUMBERS), b.shape())
    with _loop(b, outer):
        with _loop(b, inner):
            b.emit(assignment([first], [_changed(b, first)]))
        b.emit(assignment(carries, [second, first]))
    b.share(*carries)


def _condition(b):
    """Programs tend to disagree about it."""
    return b.pick([b.program, b.program + b.below(2)]) & 1 if b.chance(0.6) else b.value(BOOL, ())


def _if(b, condition, taken, otherwise=None):
    def run(frame):
        holds = bool(condition(frame))
        frame.reached.add(f"if is {holds}")
        if body := taken if holds else otherwise:
            body.run(frame)

    rest = ["else:", *indented(otherwise)] if otherwise else []
    b.emit(Statement([f"if {condition}:", *indented(taken), *rest], run))


def branch(b, form):
    condition, carries = _condition(b), _carries(b, 2, b.dtype(), b.shape())
    with b.scope() as taken:
        _fill(b)
        b.emit(assignment(carries, [carries[1], _changed(b, carries[0])]))
    with b.scope() as otherwise:
        if form == "else":
            _fill(b)
            b.emit(assignment(carries[:1], [_changed(b, carries[1])]))
    _if(b, condition, taken.body, otherwise.body if form == "else" else None)
    b.share(*carries)


def _return(b, values, feature):
    def run(frame):
        frame.reached.add(feature)
        raise Return(*(each(frame) for each in values))

    b.flush()
    b.emit(Statement([f"return {listed(values)}".strip()], run))


def call(b, exits, where):
    """A function of its own, which takes the caller's variables under the same names."""
    types = [(b.dtype(), b.shape()) for _ in range(b.pick([1, 2]))]
    with _loop(b, "stepped") if where == "in a loop" else contextlib.nullcontext():
        name = b.name("helper")
        with b.scope(looping=b.looping) as scope:
            for _ in range(exits):
                condition = _condition(b)
                with b.scope() as early:
                    _return(b, [_changed(b, b.value(*each)) for each in types], "early return")
                _if(b, condition, early.body)
            _fill(b)
            _return(b, [b.value(*each) for each in types], "last return")
        body, targets = scope.body, [variable(b.name(), *each) for each in types]
        signature = f"{name}({listed(_free_names(body, name))})"
        b.functions.append(definition(signature, body))

        def run(frame):
            try:
                body.run(frame)
            except Return as result:
                frame.names.update(zip((each.code for each in targets), result.args, strict=True))

        b.emit(Statement([f"{listed(targets)} = {signature}"], run))
        b.share(*targets)


def _free_names(body, function):
    """Variables are numbered as they are made, so those below the function's are the caller's."""
    first = int(function.removeprefix("helper"))
    found = re.findall(r"\b(program|(?:plain|wild|out)_[a-z]+\d+|v(\d+))\b", "\n".join(body.lines))
    return sorted({name for name, number in found if not number or int(number) < first})


def leave(b):
    """The last program returns from the kernel before the others."""
    with b.scope() as scope:
        _return(b, [], "return from the kernel")
    _if(b, b.program >= max(torch.Size(b.grid).numel() - 1, 1), scope.body)


RECIPES = [
    *variants(accumulate, _RANGES),
    *variants(exchange, ["swapped", "rotated", "lagging"], ["counted", "while"]),
    *variants(turn),
    *variants(walk, ["falling", "while"], [0, 2]),
    *variants(tiled_product),
    *variants(nest, ["stepped", "while"], ["counted", "while"]),
    *variants(branch, ["alone", "else"]),
    *variants(call, [0, 1, 2], ["once"]),
    *variants(call, [1], ["in a loop"]),
]
