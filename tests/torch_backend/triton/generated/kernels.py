"""Whole kernels: random ones from a seed, and one for each dtype that sweeps its edge values."""

import contextlib
import itertools
import random
from dataclasses import dataclass

import torch

from . import blocks, control, dtypes, elementwise, memory
from .builder import BUFFERS, INPUT, Builder
from .dtypes import ALL, BFLOAT16, FLOAT32, INT32, INT64
from .syntax import (
    Expression,
    Frame,
    Return,
    Statement,
    assignment,
    definition,
    listed,
    literal,
)

FAMILIES = [each.RECIPES for each in (elementwise, blocks, memory, control)]
RECIPES = [recipe for family in FAMILIES for recipe in family]
ROUND = 16
"""The recipes are dealt out to so many seeds in a row, so each round uses them all."""
_GRIDS = [(1,), (3,), (5,), (2, 2), (1, 3), (3, 2), (2, 1, 2), (1, 2, 3), (2, 2, 2)]
_SCALARS = {"count": (INT32, -37), "large": (INT64, 2**40 + 3), "factor": (FLOAT32, 0.3)}


@dataclass(frozen=True)
class Kernel:
    title: str
    source: str
    grid: tuple
    body: Statement
    memory: dict
    """What each dtype's buffers hold before the launch."""
    buffers: dict
    """Each pointer parameter's dtype, and its part of that dtype's memory."""
    scalars = {name: number for name, (_, number) in _SCALARS.items()}

    def model(self, observed=None):
        """The memory that the kernel should leave, and the features that it reaches."""
        memory = {dtype: each.clone() for dtype, each in self.memory.items()}
        reached = set()
        for place in itertools.product(*map(range, self.grid)):
            names = {name: literal(n, dtype)(None) for name, (dtype, n) in _SCALARS.items()}
            with contextlib.suppress(Return):
                self.body.run(Frame(memory, observed, reached, torch.tensor(place), names))
        return memory, reached


def generate(seed, portable=False):
    deck = random.Random(seed // ROUND).sample(RECIPES, len(RECIPES))
    b = _start(seed, random.Random(seed).choice(_GRIDS), portable)
    for name, (dtype, _) in _SCALARS.items():
        b.scalar(name, dtype)
    for recipe in deck[seed % ROUND :: ROUND]:
        b.play(recipe)
    if b.chance(0.25):
        control.leave(b)
    return _finish(b, f"generate({seed}, {portable=})")


def sweep(dtype, portable=False):
    b = _start(ALL.index(dtype), (1,), portable)
    shapes = (32, 1), (1, 32), (512,)
    elementwise.sweep(b, dtype, *(b.read(dtype, shape, literal(0), "wild") for shape in shapes))
    return _finish(b, f"sweep({dtype.name.upper()}, {portable=})")


def portable():
    """The kernels that upstream's interpreter is asked about."""
    yield from (sweep(dtype, portable=True) for dtype in ALL if dtype != BFLOAT16)
    yield from (generate(seed, portable=True) for seed in range(ROUND))


def _start(seed, grid, portable):
    """Begins with the program's number among all of the grid's."""
    b, number = Builder(seed, grid, FAMILIES, portable), literal(0)
    for axis, size in enumerate(grid):
        place = Expression(f"tl.program_id({axis})", INT32, (), lambda f, a=axis: f.place[a])
        count = Expression(f"tl.num_programs({axis})", INT32, (), literal(size))
        number = number * count + place if axis else place
    b.emit(assignment([b.program], [number]))
    return b


def _finish(b, title):
    b.flush()
    body, generator = b.scopes[0].body, torch.Generator().manual_seed(b.random.getrandbits(32))
    text = "\n".join([*b.functions, *body.lines])
    parts = slice(INPUT), slice(INPUT, 2 * INPUT), slice(2 * INPUT, None)
    buffers = {
        name: (dtype, part)
        for dtype in ALL
        for kind, part in zip(BUFFERS, parts, strict=True)
        if (name := f"{kind}_{dtype.name}") in text
    }
    memory = {dtype: _contents(dtype, b.room[dtype], generator) for dtype in ALL}
    combiners = [source for name, source in blocks.COMBINERS.items() if name in text]
    header = f"# {title}, on a grid of {b.grid}\nimport triton\nimport triton.language as tl\n"
    kernel = definition(f"kernel({listed([*buffers, *_SCALARS])})", body)
    source = "\n".join([header, *combiners, *b.functions, kernel])
    return Kernel(title, source, b.grid, body, memory, buffers)


def _contents(dtype, room, generator):
    """An output starts as small integers, so that a missing or a stray store shows."""
    inputs = [make(dtype, INPUT, generator) for make in (dtypes.plain, dtypes.wild)]
    return torch.cat([*inputs, dtype.fit(torch.randint(-30, 31, (room,), generator=generator))])
