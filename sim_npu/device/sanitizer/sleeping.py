"""Uses of memory that sleeps, or that has been woken and has lost what it held."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sim_npu.device.tasks.ordering import Run
from sim_npu.device.tasks.task import FOLLOWED, INDEX, REACH, READ, WRITE, Operand
from sim_npu.errors import Check, Finding
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark

ASLEEP = Check(
    "memory.asleep",
    "error",
    "A tensor is used while its memory sleeps.",
    "Its address has no memory behind it. Wake it first.",
)
DISCARDED = Check(
    "memory.discarded",
    "error",
    "A launch computes with memory that was woken and has not been rewritten.",
    "Sleep discards what it does not back up. Reload the weights, or write the tensor, first.",
)
RELEASED_IN_USE = Check(
    "memory.released-in-use",
    "error",
    "Memory is put to sleep while work that uses it is queued, or has not been waited for.",
    "Synchronize the device first: unmapping waits for no stream.",
)
MAPPED_TWICE = Check(
    "memory.mapped-twice",
    "error",
    "Memory is woken that is not asleep.",
    "Map a segment once for each time that it was released.",
)


class Slept(str):
    """The `freed_at` of a tensor that sleeps. As text, it is what follows "allocated at"."""

    nbytes = 0
    name: Callable[[], str] = str
    """What the program calls the tensor, if anything. It can be slow."""

    def tensor(self) -> str:
        size = f" ({self.nbytes} bytes)" if self.nbytes else ""
        return f"{self.name() or 'a tensor'}{size}, allocated at {self}"


class Discarded(str):
    """The origin of the poison that waking leaves. It travels with copies of that poison."""

    def __init__(self, text: str) -> None:
        """Only the text reaches another rank."""
        self.slept = text if isinstance(text, Slept) else Slept(text)


class Dummy(str):
    """The origin of what attention has made of a woken block 0. It is wrong only if it is used."""


def _who(run: Run, operand: Operand, verb: str) -> str:
    return f"{run} {verb}{operand.label and f', as its {operand.label},'}"


def asleep(run: Run, operand: Operand, slept: Slept) -> Finding:
    verb = "is given" if operand.role == REACH else "writes" if operand.role & WRITE else "reads"
    return ASLEEP.finding(f"{_who(run, operand, verb)} {slept.tensor()}")


def discarded(operands: Sequence[Operand]) -> list[tuple[Operand, Slept]]:
    """The inputs that hold what waking left, unless they are only moved."""
    return [
        (each, origin.slept)
        for each in operands
        if isinstance(origin := each.root.shadow.origin, Discarded)
        and (each.role & (READ | INDEX) or each.role == FOLLOWED)
        and each.holds_poison()
    ]


def _finding(run: Run, operand: Operand, slept: Slept) -> Finding:
    return DISCARDED.finding(
        f"{_who(run, operand, 'uses')} what was left by the waking of {slept.tensor()}"
    )


def find_computed(run: Run, inputs: list[tuple[Operand, Slept]]) -> Iterator[Finding]:
    """Before the run, among those that are `discarded`."""
    return (_finding(run, x, slept) for x, slept in inputs if x.role != FOLLOWED)


def find_followed(
    run: Run, inputs: list[tuple[Operand, Slept]], operands: Sequence[Operand]
) -> Iterator[Finding]:
    """After an operator's run, for an input whose poison it follows, and may have left out.

    That is an error if it has reached a result, unless the input is a cache. There the operator's
    own checks tell padding from a fault, and what it passes on is ordinary poison.
    """
    for each, slept in (x for x in inputs if x[0].role == FOLLOWED):
        shadow, reached = each.root.shadow, False
        for result in operands:
            if result.role & WRITE and result.root is not each.root and result.holds_poison():
                if result.root.shadow.origin is shadow.origin:
                    result.root.shadow.origin, reached = str(slept), True
                reached = reached or _is_all_poison(result)  # It names only one of its origins.
        if reached and not (each.rows or shadow.may_hold & (Mark.ND | Mark.NZ)):
            yield _finding(run, each, slept)


def _is_all_poison(operand: Operand) -> bool:
    shadow, (unit, at) = operand.root.shadow, operand.footprint.units()
    if shadow.is_all(Mark.POISON):
        return True
    grain = math.gcd(unit, shadow.grain)
    grains = at[:, None] * (unit // grain) + np.arange(unit // grain)
    return bool(np.all(shadow.read(grain, grains.ravel()) & Mark.POISON))


def find_loaded(run: Run, operands: Sequence[Operand]) -> Iterator[Finding]:
    """For what a kernel turns out to have loaded.

    One that loads a partly written block of a larger tensor may only be moving it, and is a copy.
    """
    for each, slept in discarded(operands):
        if each.footprint.covers(Footprint.whole(each.root.extent)) or _is_all_poison(each):
            yield _finding(run, each, slept)
