"""The one contract for work on a device, however it was launched.

A task says what it uses and how. The scheduler, and nothing else, then takes four steps:

1. It refuses operands on another device, and work that a capture forbids.
2. It checks lifetimes, races and poisoned indices.
3. It runs the work.
4. It has the poison passed on.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from sim_npu.device.tasks.activity import Kind
from sim_npu.device.tasks.ordering import Clock, Strand
from sim_npu.errors import Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark
from sim_npu.verdict.callers import caller

READ, WRITE = 1, 2
"""Roles are bits, so `READ | WRITE` is an update."""
INDEX = 4
"""It is read, and its values steer addresses."""
MOVE = 8
"""It is read, but each element is either left out or passed on as it is."""
FOLLOWED = MOVE | 64
"""An operator computes with it, but follows its poison and leaves padding out."""
REACH = 16
"""Any of it may be read or written, and `run` will say which."""
OVERWRITE = WRITE | 32
"""Every element of it is written, and none is read."""
READS = READ | INDEX | MOVE


class Operand:
    """`rows` are the bytes that are used, unless all are. `label` names it in messages."""

    __slots__ = ("buffer", "label", "role", "root", "rows")

    def __init__(
        self, buffer: Buffer, role: int, rows: Footprint | None = None, label: str = ""
    ) -> None:
        self.buffer, self.role, self.rows, self.label = buffer, role, rows, label
        self.root = buffer.parent or buffer

    @property
    def footprint(self) -> Footprint:
        return self.rows or Footprint.whole(self.buffer.extent)

    def holds_poison(self) -> bool:
        shadow = self.root.shadow
        if not shadow.may_hold & Mark.POISON:
            return False
        return bool((shadow.read(*self.footprint.units()) & Mark.POISON).any())

    def mark(self, mark: int) -> None:
        if self.rows or self.buffer.extent.axes:
            self.root.shadow.write(*self.footprint.units(), mark)
        else:
            self.buffer.shadow.fill(mark)


class Demand(NamedTuple):
    """The arithmetic and the memory traffic that a task cannot avoid."""

    flops: int = 0
    bytes: int = 0
    int8: bool = False
    kind: str = ""
    """As the timing model knows it, such as `"matmul"`."""
    parts: int = 0
    """What costs time of its own: attention's sequences, a collective's ranks, and the depth of
    a matrix product, or in int8 its rows."""
    other_dtype: str = ""
    """Its dtype, if that has no curves of its own and borrows those of int8 or of 16-bit floats."""


class Task:
    """Something that a stream does. It holds all it needs, so it can run late or many times."""

    kind: Kind = "launch"
    title = ""
    place = ""
    """The file and line that launched it, if that is known."""
    operands: Sequence[Operand] = ()
    host_result: Callable[[], object] | None = None
    """For a copy to the host, a weak reference to the memory that it fills."""
    backends: Collection[str] = ()
    """The paged kernels that its last run used."""
    moment = 0
    """When it was captured or held back, if it was."""
    stands_alone = False
    """Whether it concerns the host or another stream, and so can be no part of a `Stretch`."""

    @property
    def name(self) -> str:
        return f"{self.title} at {self.place}" if self.place else self.title

    def refuse_capture(self) -> None:
        """Raises if the device could not capture it."""

    def held_back(self, queue: Strand) -> None:
        """Called on a copy that has been queued and must wait, while the host goes on."""

    def ready(self) -> bool:
        """Whether the stream may go on to this task."""
        return True

    def prepare(self) -> None:
        """Comes before each `run`. It changes no memory, and may narrow `operands` to rows."""

    def run(self, clock: Clock) -> Sequence[Operand] | None:
        """Does the work, and returns the operands that only this could tell, such as results.

        `clock` is the stream's own, which events read and advance.
        """
        raise NotImplementedError

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        """Marks what the run has written. It is called only if some operand may have marks."""
        source = next((x for x in operands if x.role & READS and x.holds_poison()), None)
        for each in operands:
            if each.role & WRITE:
                each.mark(Mark.POISON if source else Mark.WRITTEN)
                each.root.shadow.origin = (source or each).root.shadow.origin

    def demand(self) -> Demand:
        """What the run that has just ended asked of the chip. Only traces ask."""
        return Demand()

    def stale(self) -> Iterable[Finding]:
        """Before a replay: what the caller has changed since the capture, to no effect."""
        return ()


class Work(Task):
    """A task that calls a function."""

    def __init__(
        self,
        title: str,
        function: Callable[[], object],
        *,
        reads: Iterable[Buffer] = (),
        writes: Iterable[Buffer] = (),
        kind: Kind = "launch",
        demand: Demand | None = None,
    ) -> None:
        self.title, self.place, self.kind = title, caller(), kind
        self.operands = [Operand(x, READ) for x in reads] + [Operand(x, WRITE) for x in writes]
        self._function, self._demand = function, demand

    def demand(self) -> Demand:
        return self._demand or Demand(bytes=sum(each.buffer.nbytes for each in self.operands))

    def run(self, clock: Clock) -> None:
        self._function()
