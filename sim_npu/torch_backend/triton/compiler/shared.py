"""What the compiled code and Python both know: the layout of their state, and their messages."""

import ctypes
import enum
from typing import Any, NamedTuple

from sim_npu.torch_backend.triton.compiler.ir import Type

TAG = 48
"""The bits of a pointer above this one number the region that it was computed from.

So each lane keeps its origin through any arithmetic. A pointer made from an integer has none.
"""
ADDRESS = (1 << TAG) - 1
DEAD = -(1 << 63) + 1
"""Stands for the pointer of a lane that is masked."""

STRAY, UNBOUNDED, SITES = 128, 64, 64
"""A lane's taint is a byte: 0 if it is clean, and otherwise where its undefined value came from.

Below `STRAY` it is the number of a region that holds poison. From there on it has the number of a
site that read outside a tensor or a block, modulo `SITES`. The flag `UNBOUNDED` stays until the
value is brought into a valid range: it may then be the address of a load, but is still undefined.
"""


def stray_taint(site: Any) -> Any:
    """Of what a site has read. Its number is an integer, or a term if only the run can tell."""
    return site % SITES | STRAY | UNBOUNDED


PAGE = 1024
"""Bytes. The ledger keeps a byte of flags for each byte of every page that a launch touches."""
BUCKETS = 1 << 18
READ, WRITTEN, UPDATED = 1, 2, 4
"""Flags for what the running program has done. An update is atomic."""
EARLIER = 3
"""Shifted by this much, the same three say what the programs before it did."""
CHANGED, POISON = 64, 128
"""Whether some store has left the byte different, as any does to poison; and whether it is that."""
SLACK = 128
"""Bytes after the end of any working memory, which a vector may read and ignore."""


def _words(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class State(ctypes.Structure):
    _fields_ = (
        *_words("host stop"),  # The Python function that hears of events, and whether to give up.
        *_words("x y z serial"),  # The running program, and how many have begun.
        *_words("ordered"),  # Whether that program has waited for those before it.
        *_words("tainted"),  # Whether any lane has been. Until then every taint is left at 0.
        *_words("moved rounds poll_at"),  # Bytes, rounds of loops, and when to give Python a turn.
        *_words("regions region_count found"),  # `found` was the last to be reached by address.
        *_words("buckets pages page_count page_room"),  # The ledger, which is a hash table.
        *_words("reported"),  # A byte for each site and event.
    )


class Entry(ctypes.Structure):
    """A region of memory. Entry 0 is empty, so that whatever points there strays."""

    _fields_ = (
        *_words("start stop limit"),  # The allocator's padding ends at `limit`.
        *_words("span marks rows grain detail"),  # Its `Shadow.tables`, if it may hold poison.
        *_words("uses taint"),  # Set by the run: the flags of all its bytes, and a taint stored.
    )


class Page(ctypes.Structure):
    """What comes before a page's flags. Page 0 is a spare, so that 0 can end a chain."""

    _fields_ = tuple(_words("region number next serial"))


PAGE_ROOM = ctypes.sizeof(Page) + PAGE


class Event(enum.IntEnum):
    """What the code tells Python, with a site and two numbers."""

    POLL = enum.auto()
    """Lets signal handlers and other threads run."""
    GROW = enum.auto()
    """The ledger is full."""
    FIND = enum.auto()
    """Which region has this address?"""
    PRINT = enum.auto()
    """The address of the lanes."""
    # Each of the rest is told once for a site.
    OUTSIDE = enum.auto()
    """The first pointer that strays, and how many do."""
    PADDING = enum.auto()
    """The same, for a load that stays inside the allocator's block."""
    OUTSIDE_BLOCK = enum.auto()
    """An index into a block is out of its range."""
    TAINTED_ADDRESS = enum.auto()
    """The taint."""
    TAINTED_CHOICE = enum.auto()
    """The taint of a branch's condition, a loop's bound, or the mask of a store."""
    STRAY_STORED = enum.auto()
    """The taint."""
    RACE = enum.auto()
    """The pointer, and what earlier programs did there."""
    STUCK = enum.auto()
    ASSERTION = enum.auto()


class Site(NamedTuple):
    """An operation that may cause an event."""

    verb: str
    place: str
    type: Type
    """Of the lanes that it moves or prints."""
    text: str = ""
    style: str = ""
    """How integers are printed: `hex`, `signed` or `unsigned`."""
