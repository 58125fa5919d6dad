"""What a rank tells the others before a collective, and whether they all mean the same."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sim_npu.errors import Finding
from sim_npu.torch_backend.distributed.checks import MISMATCH, OTHER_CAPTURE, SWAPPED

_REMEMBERED = 256
"""Calls that two ranks made from different lines."""


class Intent(NamedTuple):
    call: str
    place: str
    terms: Mapping[str, Any]
    """What must be equal on every rank."""
    sends: Mapping[str, int]
    """How many elements go to each rank, by its number in the group, as JSON has it."""
    receives: Mapping[str, int]
    capture: int | None = None
    """How many of the group's collectives were captured before this one, if it was."""
    poison: str | None = None
    """The packed origin of the poison in its inputs, if there is any."""

    def __str__(self) -> str:
        terms = dict(self.terms)
        if "count" not in terms:
            counts = {"sends": self.sends, "receives": self.receives}
            terms |= {name: list(each.values()) for name, each in counts.items() if each}
        return f"{self.call}({', '.join(f'{k}={v}' for k, v in terms.items())}) at {self.place}"


def _difference(intents: Mapping[int, Intent]) -> str | None:
    first, *others = intents.values()
    if {each.call for each in intents.values()} not in ({first.call}, {"send", "recv"}):
        return "call"
    for name, value in first.terms.items():
        if any(each.terms.get(name) != value for each in others):
            return name
    for a, sender in intents.items():
        for b, receiver in intents.items():
            sent, expected = sender.sends.get(f"{b}", 0), receiver.receives.get(f"{a}", 0)
            if sent != expected:
                return (
                    f"counts: the group's rank {a} sends {sent} and its rank {b} expects {expected}"
                )
    return None


class Agreement:
    """One rank's view of a group, whose `ranks` are those in the world."""

    def __init__(self, group: str, ranks: list[int], rank: int) -> None:
        self._group, self._ranks, self._rank = group, ranks, rank
        self._apart: dict[int, collections.deque[tuple[Intent, Intent]]]
        self._apart = collections.defaultdict(lambda: collections.deque(maxlen=_REMEMBERED))

    def compare(self, intents: Mapping[int, Intent]) -> Iterator[Finding]:
        """`intents` go by rank in the group."""
        intents = dict(sorted(intents.items()))
        replayed = {each.capture for each in intents.values()} - {None}
        if (difference := _difference(intents)) or len(replayed) > 1:
            calls = "".join(f"\n  rank {self._ranks[r]}: {each}" for r, each in intents.items())
            check, what = (MISMATCH, difference) if difference else (OTHER_CAPTURE, "capture")
            problem = f"The ranks of {self._group} differ in {what}. {check.fix}{calls}\n"
            yield Finding(check.name, check.severity, problem)
        elif (mine := intents[self._rank]).call not in ("send", "recv", "barrier"):
            crossed = [peer for peer, theirs in intents.items() if self._cross(peer, mine, theirs)]
            for peer in crossed[:1]:
                yield SWAPPED.finding(
                    f"On {self._group}, rank {self._ranks[self._rank]} calls {mine} after the like "
                    f"call at {intents[peer].place}, and rank {self._ranks[peer]} calls the two "
                    "the other way round, so each is paired with the other's tensors"
                )

    def _cross(self, peer: int, mine: Intent, theirs: Intent) -> bool:
        """Whether these two ranks have made this call before, each from the other's line."""
        if mine.place == theirs.place:
            return False
        mine, theirs = (each._replace(capture=None, poison=None) for each in (mine, theirs))
        mirrored = mine._replace(place=theirs.place), theirs._replace(place=mine.place)
        if crossed := mirrored in self._apart[peer]:
            self._apart[peer].remove(mirrored)
        else:
            self._apart[peer].append((mine, theirs))
        return crossed
