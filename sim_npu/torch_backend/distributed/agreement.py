"""What a rank tells the others before a collective, and whether they all mean the same."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sim_npu.errors import Finding
from sim_npu.torch_backend.distributed.checks import MISMATCH, OTHER_CAPTURE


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


def compare(group: str, ranks: list[int], intents: Mapping[int, Intent]) -> Iterator[Finding]:
    """`intents` go by rank in the group, and `ranks` gives those in the world."""
    intents = dict(sorted(intents.items()))
    replayed = {each.capture for each in intents.values()} - {None}
    if (difference := _difference(intents)) or len(replayed) > 1:
        calls = "".join(f"\n  rank {ranks[rank]}: {each}" for rank, each in intents.items())
        check, what = (MISMATCH, difference) if difference else (OTHER_CAPTURE, "capture")
        problem = f"The ranks of {group} differ in {what}. {check.fix}{calls}\n"
        yield Finding(check.name, check.severity, problem)
