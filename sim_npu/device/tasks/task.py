"""The units of work that streams queue."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from sim_npu.device.tasks.activity import Kind
from sim_npu.device.tasks.ordering import Clock
from sim_npu.errors import Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.footprint import Footprint

Access = tuple[Buffer, bool, Footprint | None]
"""A buffer, whether it is written, and which of its bytes are used, unless all are."""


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


class Task:
    """Something that a stream does. It holds all it needs, so it can run late or many times."""

    kind: Kind = "launch"
    name = ""
    """What it is and, after " at ", where it was launched from, if that is known."""
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()
    updates: Sequence[Buffer] = ()
    """Those of `writes` that are read too, as a whole."""
    host_result: Callable[[], object] | None = None
    """For a copy to the host, a weak reference to the memory that it fills."""
    learns_uses = False
    """Whether `reads` and `writes` are known only once it has run, as a Triton kernel's are."""
    backends: Collection[str] = ()
    """The paged kernels that its last run used."""

    @property
    def title(self) -> str:
        """The name without where it was launched from."""
        return self.name.partition(" at ")[0]

    @property
    def place(self) -> str:
        return self.name.partition(" at ")[2]

    def only_moves(self, buffer: Buffer) -> bool:
        """Whether each element that it reads there is either left out or passed on as it is."""
        return self.kind == "copy"

    def ready(self) -> bool:
        """Whether the stream may go on to this task."""
        return True

    def prepare(self) -> None:
        """Comes before each `run`, and does as much of it as `accesses` needs."""

    def accesses(self) -> list[Access]:
        """What the run that has been prepared uses."""
        reads: list[Access] = [(buffer, False, None) for buffer in self.reads]
        return reads + [(buffer, True, None) for buffer in self.writes]

    def run(self, clock: Clock) -> None:
        """Does the work. `clock` is the stream's own, which events read and advance."""
        raise NotImplementedError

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
        name: str,
        function: Callable[[], object],
        *,
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
        kind: Kind = "launch",
        nbytes: int = 0,
        demand: Demand | None = None,
    ) -> None:
        self.name, self.reads, self.writes, self.kind = name, reads, writes, kind
        self._function, self._demand = function, demand or Demand(bytes=nbytes)

    def demand(self) -> Demand:
        return self._demand

    def run(self, clock: Clock) -> None:
        self._function()
