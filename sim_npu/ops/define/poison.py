"""Following uninitialised memory. It flows through copies and row-wise operators, and is an error
only where it decides what is read: in an index, a length or an attended key."""

from collections.abc import Iterator, Sequence

import numpy as np

from sim_npu.device.sanitizer.operands import POISONED_INDEX as POISONED_INDEX
from sim_npu.device.sanitizer.operands import uninitialised as uninitialised
from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define.protocol import Rows, Taint, Writes
from sim_npu.tensor.shadow import Mark

POISONED_KEY = Check(
    "memory.poisoned-key",
    "error",
    "A key or value that is attended was never written, or was computed from such memory.",
    "Write every token that the lengths count before attending to it.",
)


def more(count: int, noun: str = "sequence") -> str:
    """The tail of a message that names only the first of `count` offenders."""
    return f" (and {count - 1} more {noun}{'s' if count > 2 else ''})" if count > 1 else ""


def taint(call: Call, *slots: str, rows: int | None = None) -> Taint | None:
    """Which rows hold poison in any of `slots`, each cut into `rows` (by default, its dim 0)."""
    found = None
    for slot in slots:
        buffer = call.tensors[slot].buffer if slot in call else None
        if buffer is None or not buffer.shadow.may_hold & Mark.POISON:
            continue
        count = rows or call.dim(slots[0], 0)
        if call[slot].nbytes % count or buffer.nbytes < call[slot].nbytes:
            continue
        call.followed.add(slot)
        marks = buffer.shadow.read(call[slot].nbytes // count, np.arange(count))
        if (poisoned := (marks & Mark.POISON) != 0).any():
            origin = buffer.shadow.origin
            found = Taint(poisoned, origin) if found is None else found.join(poisoned)
    return found


def joined(*taints: Taint | None) -> Taint | None:
    """The rows that hold poison in any of these."""
    found = [each for each in taints if each and each.rows.any()]
    return found[0].join(np.any([each.rows for each in found], axis=0)) if found else None


def passed_on(call: Call, inputs: Sequence[str], writes: Writes) -> dict[str, list[Taint]]:
    """Each output's poison, beyond what its write states. Ask before anything is written.

    It follows `rows_from` row by row. Of an input that the operator has not followed at all, it
    goes row by row too if both start with the same axis, and otherwise into the whole output.
    """
    slots = call.signature.slots
    found = {name: [taint(call, *slots[name].rows_from)] for name in writes}
    # What a partial write leaves of its input keeps its marks, and is no source of the rest.
    kept = [
        slot.in_place
        for slot in call.signature.outputs
        if isinstance(writes.get(slot.name), Rows | None)
    ]
    first = call.signature.inputs[0].name
    lead = taint(call, first) if first in call.followed else None
    for source in [name for name in inputs if name not in call.followed and name not in kept]:
        if (own := taint(call, source)) is None:
            continue
        if lead and len(lead.rows) == len(own.rows) > 1 and not (own.rows & ~lead.rows).any():
            continue  # These rows are padding in the first input too, and go where those do.
        axis, whole = slots[source].first_axis, Taint(np.ones(1, bool), own.origin)
        for name in writes:
            alike = axis and (axis, len(own.rows)) == (slots[name].first_axis, call.dim(name, 0))
            found[name].append(own if alike else whole)
    return {name: [*filter(None, each)] for name, each in found.items()}


def check_indices(call: Call, slot: str, used: np.ndarray | None = None) -> Iterator[Hazard]:
    """Finds poison among the elements of `slot` that are `used`; by default, all of them.

    With `used` of shape `[sequences, entries]`, only the sequences at fault are spoiled.
    """
    found = taint(call, slot, rows=call[slot].numel)
    if found is None:
        return
    wrong = found.rows if used is None else found.rows.reshape(used.shape) & used
    if wrong.any():
        *sequence, position = np.argwhere(wrong)[0]
        where = f"sequence {sequence[0]}, " if sequence else ""
        problem = f"{call.label(slot)}: {where}position {position} is {uninitialised(found.origin)}"
        spoils = np.flatnonzero(wrong.any(axis=1)) if sequence else None
        yield POISONED_INDEX.found(call, problem, spoils)


def check_dense_keys(
    call: Call, slots: tuple[str, ...], rows: int, starts: np.ndarray, stops: np.ndarray
) -> Iterator[Hazard]:
    """Finds sequences that attend a poisoned row between `starts` and `stops`, out of `rows`."""
    for slot in slots:
        if (found := taint(call, slot, rows=rows)) is None:
            continue
        before = np.concatenate([[0], np.cumsum(found.rows)])
        wrong = np.flatnonzero(before[stops.clip(0, rows)] > before[starts.clip(0, rows)])
        if wrong.size:
            b = wrong[0]
            problem = (
                f"{call.label(slot)}: sequence {b}, position {found.rows[starts[b] :].argmax()} is "
                f"{uninitialised(found.origin)}{more(wrong.size)}"
            )
            yield POISONED_KEY.found(call, problem, wrong)
            return
