"""Writes one kernel: keeps its variables in scope, and finds room in memory for its results."""

import contextlib
import itertools
import math
import random
from dataclasses import dataclass, field

import torch

from .dtypes import ALL, BFLOAT16, BOOL, INT8, INT32, INTEGERS
from .syntax import (
    Expression,
    Statement,
    apply,
    assignment,
    lanes,
    listed,
    literal,
    offset,
    sequence,
    variable,
)

INPUT = 2048
"""The elements of each input."""
BUFFERS = ("plain", "wild", "out")
"""Each dtype has two inputs and an output, which lie in this order in the model's memory."""


class Unfit(Exception):
    """A recipe cannot be used here. It says so before it has written anything."""


@dataclass
class Scope:
    statements: list = field(default_factory=list)
    values: list = field(default_factory=list)

    @property
    def body(self):
        return sequence(self.statements)


class Builder:
    """A `portable` kernel keeps to what upstream's interpreter runs, and runs correctly."""

    def __init__(self, seed, grid, recipes=(), portable=False):
        self.random, self.grid = random.Random(seed), grid
        self.recipes, self.portable = recipes, portable
        self.scopes, self.functions, self.unused = [Scope()], [], set()
        self.looping = False
        self.room = dict.fromkeys(ALL, 1)
        self.program = variable("program", INT32)
        self._numbers = itertools.count()
        small, large = ([1, 2, 4, 4], [8, 16]) if portable else ([1, 2, 3, 4, 5], [7, 8, 11, 16])
        self.sizes = [*self.random.sample(small, 2), self.pick(large)]
        self.random.shuffle(self.sizes)
        self.long = self.pick([32, 64] if portable else [33, 48, 160, 100, 128])

    # Choices

    def pick(self, options):
        return self.random.choice(list(options))

    def chance(self, probability):
        return self.random.random() < probability

    def require(self, condition):
        if not condition:
            raise Unfit

    def dtype(self, among=ALL):
        """The interpreter holds bfloat16 as integers, and computes with those."""
        among = [each for each in among if not (self.portable and each == BFLOAT16)]
        self.require(among)
        return self.pick(among)

    def shape(self, rank=None):
        """Shapes come from a few sizes, so that one result often suits the next operation."""
        rank = self.pick([0, 1, 1, 2, 2, 2, 3, 3]) if rank is None else rank
        return (self.long,) if rank == 1 and self.chance(0.6) else tuple(self.sizes[3 - rank :])

    # Statements and variables

    def name(self, prefix="v"):
        return f"{prefix}{next(self._numbers)}"

    def emit(self, statement):
        self.scopes[-1].statements.append(statement)

    def note(self, *features):
        """A feature counts as reached only if the model runs this part of the kernel."""
        self.emit(Statement([], lambda frame: frame.reached.update(features)))

    def bind(self, value):
        """A variable that is kept from other recipes."""
        target = variable(self.name(), value.dtype, value.shape)
        self.emit(assignment([target], [value]))
        return target

    def share(self, *values):
        self.scopes[-1].values += values
        self.unused |= {each.code for each in values}

    def let(self, value):
        """A variable that later recipes may use."""
        self.share(target := self.bind(value))
        return target

    def unpack(self, template, types, function, *operands, shape):
        """Variables for the several results of one operation."""
        targets = [variable(self.name(), dtype, tuple(shape)) for dtype in types]

        def run(frame):
            results = function(*(each(frame) for each in operands))
            for target, result in zip(targets, results, strict=True):
                frame.names[target.code] = target.dtype.fit(result)

        self.emit(Statement([f"{listed(targets)} = {template.format(*operands)}"], run))
        self.share(*targets)

    def play(self, recipe):
        with contextlib.suppress(Unfit):
            recipe(self)
            self.note(recipe)

    def improvise(self, count):
        for _ in range(count):
            self.play(self.pick(self.pick(self.recipes)))

    @contextlib.contextmanager
    def scope(self, looping=None):
        before, self.looping = self.looping, self.looping if looping is None else looping
        self.scopes.append(scope := Scope())
        yield scope
        self.flush()
        self.scopes.pop()
        self.looping = before

    def flush(self):
        """Stores what nothing has used, and some of the rest. Others live only in the kernel."""
        values = self.scopes[-1].values
        for value in values:
            if value.code in self.unused or self.chance(0.3):
                self.keep(value)
        values.clear()

    # Operands

    def value(self, dtype, shape):
        """A variable of this type: an earlier result, perhaps cast, or else a new load."""
        alike = [each for scope in self.scopes for each in scope.values if each.shape == shape]
        same = [each for each in alike if each.dtype == dtype]
        if same and self.chance(0.75):
            return self._use(self.pick(same[-3:]))
        castable = [x for x in alike if x.dtype != dtype and self.can_cast(x.dtype, dtype)]
        if castable and self.chance(0.4):
            return self.let(self._use(self.pick(castable[-4:])).to(dtype))
        return self.fresh(dtype, shape)

    def _use(self, value):
        self.unused.discard(value.code)
        return value

    def can_cast(self, source, target):
        """The interpreter leaves a float that no integer can hold to the host's processor."""
        return not (self.portable and source.floating and target in INTEGERS)

    def operand(self, dtype, shape):
        """A variable that broadcasts to this shape."""
        if shape and self.chance(0.3):
            self.note("broadcast operand")
            thinner = tuple(self.pick([1, size]) for size in shape)
            shape = self.pick([(), shape[1:], thinner, thinner])
        return self.value(dtype, shape)

    def fresh(self, dtype, shape, kind=None):
        start = self.program * self.pick([1, 3, 16]) + self.random.randrange(INPUT // 2)
        self.scopes[-1].values.append(value := self.read(dtype, shape, start, kind))
        return value

    def read(self, dtype, shape, start, kind=None):
        loaded = self.load(offset(self.buffer(dtype, kind), self.layout(shape, start)))
        return self.bind(loaded.to(BOOL) if dtype == BOOL else loaded)

    def scalar(self, name, dtype):
        """A counter or an argument, which for the interpreter is a Python number."""
        value = variable(name, dtype)
        if self.portable:
            value = apply(f"tl.full((), {{}}, {dtype})", dtype, torch.clone, value)
        self.scopes[-1].values.append(value := self.bind(value))
        return value

    def below(self, limit, shape=()):
        """An int32 that is less than a power of two, and is known only when the kernel runs."""
        return (self.value if self.chance(0.4) else self.fresh)(INT32, shape) & (limit - 1)

    # Memory

    def buffer(self, dtype, kind=None):
        """By default, either of the inputs."""
        kind = kind or self.pick(["plain", "wild"])
        start = torch.tensor(BUFFERS.index(kind) * INPUT)
        return Expression(f"{kind}_{dtype.name}", dtype, (), lambda _: start)

    def layout(self, shape, start, strides=None):
        """Offsets, which by default are those of a contiguous block."""
        for axis in range(len(shape)):
            stride = strides[axis] if strides else math.prod(shape[axis + 1 :])
            start += lanes(shape, axis) if stride == 1 else lanes(shape, axis) * stride
        return start

    def reserve(self, dtype, size, shared=False):
        """A pointer to unused elements of the output. Unless `shared`, each program has its own."""
        first = self.room[dtype]
        self.room[dtype] += size * (1 if shared else math.prod(self.grid)) + 1
        start = literal(first) if shared else self.program * size + first
        return offset(self.buffer(dtype, "out"), start)

    def slot(self, dtype, shape):
        start = self.reserve(dtype, math.prod(shape))
        return offset(start, self.layout(shape, literal(0))) if shape else start

    def load(self, pointer, mask=None, other=None):
        def meaning(frame):
            at, live = pointer(frame), active(mask, pointer, frame)
            loaded = frame.memory[pointer.dtype][at.where(live, 0)]
            return loaded.where(live, other(frame) if other else 0)

        code = f"tl.load({pointer}{_keywords(mask=mask, other=other)})"
        if pointer.dtype != BOOL:
            return Expression(code, pointer.dtype, pointer.shape, meaning)
        return Expression(code + f".to({INT8})" * self.portable, INT8, pointer.shape, meaning)

    def store(self, pointer, value, mask=None):
        def run(frame):
            at, live = pointer(frame), active(mask, pointer, frame)
            frame.memory[pointer.dtype][at[live]] = value(frame).expand(at.shape)[live]

        self.emit(Statement([f"tl.store({pointer}, {value}{_keywords(mask=mask)})"], run))

    def keep(self, value):
        self.store(self.slot(value.dtype, value.shape), self._use(value))

    def estimate(self, template, dtype, function, *operands, shape=None):
        """An inexact operation. `function` gives the true result and a bound on its error.

        The kernel stores its result at once. Where that is a rounding of a number within the bound,
        the model adopts it, so that whatever is computed from it can still be compared exactly.
        """
        assert not self.looping, "A later trip would overwrite the result."
        typed = apply(template, dtype, function, *operands, shape=shape)
        slot = self.slot(dtype, typed.shape)

        def meaning(frame):
            true, error = function(*(each(frame) for each in operands))
            if not frame.observed:
                return dtype.fit(true)
            got = frame.observed[dtype][slot(frame)]
            allowed = (dtype.fit(true - error) <= got) & (got <= dtype.fit(true + error))
            return got.where(allowed | error.isinf(), dtype.fit(true))

        result = self.let(Expression(typed.code, dtype, typed.shape, meaning))
        self.store(slot, self._use(result))


def active(mask, pointer, frame):
    return (mask(frame).bool() if mask else torch.tensor(True)).expand(pointer.shape)


def _keywords(**values):
    return "".join(f", {name}={value}" for name, value in values.items() if value)


@dataclass(frozen=True)
class Recipe:
    """One way to add a few lines to a kernel."""

    function: object
    variant: tuple

    def __call__(self, builder):
        self.function(builder, *self.variant)

    def __repr__(self):
        return f"{self.function.__name__}({listed(self.variant)})"


def variants(function, *choices):
    """A recipe for each combination of the choices."""
    return [Recipe(function, each) for each in itertools.product(*choices)]
