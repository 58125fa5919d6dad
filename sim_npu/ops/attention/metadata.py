"""The opaque result of a `_metadata` call, and whether it still fits the call that is given it.

On the device it splits the work among cores, and the main call trusts it. Here it records what it
was made from. The record is in the words themselves, because engines copy those into buffers that
last, and it is compared whenever the main call runs, replays included.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define import T
from sim_npu.ops.define.poison import POISONED_INDEX, taint, uninitialised

WORDS = 1024
METADATA = T(f"{WORDS}", "int32", fix="Pass all that the `_metadata` call gave.")

UNFILLED = Check(
    "metadata.unfilled",
    "error",
    "The metadata was never filled, was copied only in part, or is that of another operator.",
    "Fill it with the result of this operator's own `_metadata` call.",
)
STALE = Check(
    "metadata.stale",
    "error",
    "The metadata was made for other lengths or arguments, so rows or keys may be skipped.",
    "Make it again whenever they change. Before a replay, copy it into the captured buffer.",
)
UNBALANCED = Check(
    "metadata.unbalanced",
    "warning",
    "The metadata was made for other values of what only weighs each core's share of the work.",
    "The result is right, but may come slowly. Give both calls the same values.",
)

_Value = int | str | np.ndarray | None
Fields = Mapping[str, _Value]
"""What a record is made from, by the names that messages use. Arrays hold lengths."""

_ENTRY = np.dtype([("digest", "V8"), ("text", "S120")])
"""A value of any size: enough to compare it, and enough to show how it starts."""
_SHOWN = 8
_SIGN = b"made by "


@dataclass(frozen=True)
class Record:
    """One kind of metadata. Its maker returns `words(fields)`, and its user yields from `check`.

    Both pass the fields, 30 at most, in the same order. The user may leave out the last ones.
    """

    maker: str
    """The name of the call that makes it."""
    weights: tuple[str, ...] = ()
    """The fields that only weigh the work. A change in any other leaves the result undefined."""

    @property
    def checks(self) -> tuple[Check, ...]:
        return (POISONED_INDEX, UNFILLED, STALE, *[UNBALANCED] * bool(self.weights))

    def words(self, fields: Fields) -> np.ndarray:
        entries = np.zeros(WORDS * 4 // _ENTRY.itemsize, _ENTRY)
        entries[: 1 + len(fields)] = [*map(_entry, (_SIGN.decode() + self.maker, *fields.values()))]
        entries[-1] = _seal(entries)
        return entries.view(np.int32)

    def check(
        self, call: Call, slot: str, fields: Fields, implied: Fields | None = None
    ) -> Iterator[Hazard]:
        """Compares the record in `slot` with the fields as they are now.

        `implied` has the lengths that either call may leave out, because they fill their axis.
        """
        label, words, due = call.label(slot), call.array(slot), self.words(fields)
        expected = f"{label}: expected the result of {self.maker}, but it"
        if poison := taint(call, slot, rows=1):
            yield POISONED_INDEX.found(call, f"{expected} is {uninitialised(poison.origin)}")
            return
        if words.tobytes() == due.tobytes():
            return
        entries = words.ravel().view(_ENTRY)
        (mark, *made), (own, *now) = entries, due.view(_ENTRY)
        if mark != own:
            got = f"was {_text(mark)}" if mark["text"].startswith(_SIGN) else "was never filled"
            yield UNFILLED.found(call, f"{expected} {got}")
            return
        if entries[-1] != _seal(entries):
            yield UNFILLED.found(call, f"{expected} holds only a part of one")
            return
        changed = [
            (name, old, new)
            for name, old, new in zip(fields, made, now, strict=False)
            if old != new and not _is_spelled_out(old, new, (implied or {}).get(name))
        ]
        for name, old, new in sorted(changed, key=lambda each: each[0] in self.weights)[:1]:
            now_has = "differs further on" if old["text"] == new["text"] else f"is {_text(new)}"
            problem = f"{label}: was made for {name} = {_text(old)}, but this call's {now_has}"
            yield (UNBALANCED if name in self.weights else STALE).found(call, problem)


def _entry(value: _Value) -> tuple[bytes, bytes]:
    if isinstance(value, np.ndarray):
        whole, shown = value.astype(np.int64).tobytes(), value.ravel()[:_SHOWN].tolist()
        text = f"{shown}" if value.size <= _SHOWN else f"{shown} and {value.size - _SHOWN} more"
    else:
        text = f"{value}"
        whole = text.encode()
    return hashlib.blake2b(whole, digest_size=8).digest(), text.encode()


def _seal(entries: np.ndarray) -> np.void:
    """The last entry, which is a digest of the others. A copy that stops short breaks it."""
    digest = hashlib.shake_128(entries[:-1].tobytes()).digest(_ENTRY.itemsize)
    return np.frombuffer(digest, _ENTRY)[0]


def _is_spelled_out(old: np.void, new: np.void, implied: _Value) -> bool:
    """Whether one call gave what the other only implied."""
    return {old.item(), new.item()} == {_entry(None), _entry(implied)}


def _text(entry: np.void) -> str:
    return entry["text"].decode(errors="replace")
