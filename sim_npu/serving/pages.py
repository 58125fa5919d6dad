"""Which pages of a cache pool each sequence holds."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from sim_npu.serving import stale

_MAX_SLOTS = 2**31  # Slots are int32.


class OutOfPagesError(RuntimeError):
    """The pool cannot hold the tokens asked for. The allocator is as it was before the call."""


@dataclass
class _Sequence:
    pages: list[int] = field(default_factory=list)
    length: int = 0


class PageAllocator:
    """Hands out the pages of one pool, and yields the operators' block tables and slots.

    One allocator serves every layer's caches, and the rows that it takes back become poison in
    each of them. A sequence is named by any hashable value. Only full pages are ever shared, so no
    write needs a copy first. A call that raises changes nothing.
    """

    def __init__(self, pages: int, page_size: int = 128) -> None:
        self.page_size = _count("page_size", page_size, 1, _MAX_SLOTS)
        self.pages = _count("pages", pages, 1, _MAX_SLOTS // self.page_size)
        self._sequences: dict[Hashable, _Sequence] = {}
        self._holders: Counter[int] = Counter()
        self._returned: list[int] = []

    def __contains__(self, sequence: Hashable) -> bool:
        return sequence in self._sequences

    def __repr__(self) -> str:
        return f"<PageAllocator: {self.free_pages} of {self.pages} pages of {self.page_size} free>"

    @property
    def free_pages(self) -> int:
        return self.pages - len(self._holders)

    def pages_for(self, tokens: int) -> int:
        """How many pages a sequence of this length holds."""
        return -(-tokens // self.page_size)

    def allocate(self, sequence: Hashable, tokens: int = 0) -> np.ndarray:
        """Starts a sequence. Returns its first tokens' slots, int32 `[tokens]`."""
        self._require_new(sequence)
        held = _Sequence()
        slots = self._grow(sequence, held, tokens)
        self._sequences[sequence] = held
        return slots

    def append(self, sequence: Hashable, tokens: int = 1) -> np.ndarray:
        """Lengthens a sequence. Returns the new tokens' slots, int32 `[tokens]`."""
        return self._grow(sequence, self._find(sequence), tokens)

    def fork(self, parent: Hashable, child: Hashable, tokens: int | None = None) -> int:
        """Starts `child` on the full pages among `parent`'s first `tokens` (by default, all).

        Returns how many tokens are shared. The rest of the prefix, less than a page, is for the
        caller to append and compute again.
        """
        held = self._find(parent)
        self._require_new(child)
        tokens = held.length if tokens is None else _count("tokens", tokens, 0, held.length)
        shared = held.pages[: tokens // self.page_size]
        self._holders.update(shared)
        self._sequences[child] = _Sequence(shared, len(shared) * self.page_size)
        return len(shared) * self.page_size

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keeps the first `length` tokens, as when draft tokens are rejected."""
        held = self._find(sequence)
        length = _count("length", length, 0, held.length)
        kept = self.pages_for(length)
        if length % self.page_size and self._holders[held.pages[kept - 1]] > 1:
            raise ValueError(
                f"Cannot cut sequence {sequence!r} to {length} tokens: its next token would "
                f"overwrite page {held.pages[kept - 1]}, which another sequence shares. "
                f"Cut it to {length - length % self.page_size}."
            )
        cut = self._slots(held, length)
        shared = [page for page in held.pages[kept:] if self._holders[page] > 1]
        stale.taken_back(self, cut[~np.isin(cut // self.page_size, shared)])
        for page in reversed(held.pages[kept:]):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._returned.append(page)
        held.pages, held.length = held.pages[:kept], length

    def free(self, sequence: Hashable) -> None:
        """Ends a sequence. Its pages return to the pool unless another sequence shares them."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def length(self, sequence: Hashable) -> int:
        return self._find(sequence).length

    def lengths(self, sequences: Iterable[Hashable]) -> np.ndarray:
        """The operators' contextLens, int32 `[B]`."""
        return np.array([self.length(sequence) for sequence in sequences], np.int32)

    def slots(self, sequence: Hashable) -> np.ndarray:
        """Where each of a sequence's tokens lies, int32 `[length]`."""
        return self._slots(self._find(sequence), 0)

    def block_tables(self, sequences: Iterable[Hashable], width: int | None = None) -> np.ndarray:
        """Int32 `[B, width]`, padded with 0. By default it is as narrow as it can be."""
        rows = [self._find(sequence).pages for sequence in sequences]
        needed = max([1, *map(len, rows)])
        width = needed if width is None else _count("width", width, needed, _MAX_SLOTS)
        table = np.zeros((len(rows), width), np.int32)
        for row, pages in zip(table, rows, strict=True):
            row[: len(pages)] = pages
        return table

    def _grow(self, sequence: Hashable, held: _Sequence, tokens: int) -> np.ndarray:
        start, end = held.length, held.length + _count("tokens", tokens, 0, _MAX_SLOTS)
        needed = self.pages_for(end) - len(held.pages)
        if needed > self.free_pages:
            raise OutOfPagesError(
                f"Sequence {sequence!r} needs {needed} more page(s) to reach {end} tokens, but "
                f"{self.free_pages} of {self.pages} are free. Free a sequence or use a larger pool."
            )
        for _ in range(needed):
            # With none returned, the pages in use are exactly those below their count.
            page = self._returned.pop() if self._returned else len(self._holders)
            self._holders[page] = 1
            held.pages.append(page)
        held.length = end
        stale.handing_out(self, self._holders)
        return self._slots(held, start)

    def _slots(self, held: _Sequence, start: int) -> np.ndarray:
        first = start // self.page_size
        index, row = np.divmod(np.arange(start, held.length), self.page_size)
        pages = np.array(held.pages[first:], np.int64)
        return (pages[index - first] * self.page_size + row).astype(np.int32)

    def _find(self, sequence: Hashable) -> _Sequence:
        if sequence not in self:
            raise KeyError(f"There is no sequence {sequence!r}. Allocate or fork it first.")
        return self._sequences[sequence]

    def _require_new(self, sequence: Hashable) -> None:
        if sequence in self:
            raise ValueError(f"Sequence {sequence!r} exists. Append to it, or free it first.")


def _count(name: str, value: int, least: int, most: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"Expected {name} to be a whole number, got {value!r}.") from None
    if not least <= value <= most:
        raise ValueError(f"Expected {name} from {least} to {most}, got {value}.")
    return value
