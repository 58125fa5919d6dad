"""Uses of memory that sleeps, or that has been woken and has lost what it held."""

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


class Slept(str):
    """The `freed_at` of a tensor that sleeps. As text, it is what follows "allocated at"."""

    nbytes: int
    name: Callable[[], str]
    """What the program calls the tensor, if anything. It can be slow."""

    def tensor(self) -> str:
        return f"{self.name() or 'a tensor'} ({self.nbytes} bytes), allocated at {self}"


class Discarded(str):
    """The origin of the poison that waking leaves. It travels with copies of that poison."""

    slept: Slept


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

    That is an error if it has reached a result. But what it reads by rows is a cache, in which its
    own checks tell padding from a fault. What it passes on of that is ordinary poison.
    """
    for each, slept in inputs:
        results = [x for x in operands if x.role & WRITE and x.root is not each.root]
        if each.role != FOLLOWED or not any(x.holds_poison() for x in results):
            continue
        for result in results:
            if isinstance(result.root.shadow.origin, Discarded):
                result.root.shadow.origin = str(slept)
        if not each.rows:
            yield _finding(run, each, slept)


def find_loaded(run: Run, operands: Sequence[Operand]) -> Iterator[Finding]:
    """For what a kernel turns out to have loaded.

    One that loads a partly written block of a larger tensor may only be moving it, and is a copy.
    """
    for each, slept in discarded(operands):
        marks = each.root.shadow.read(*each.footprint.units())
        if np.all(marks & Mark.POISON) or each.footprint.covers(Footprint.whole(each.root.extent)):
            yield _finding(run, each, slept)
