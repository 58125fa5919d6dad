"""A copy to, from or within a device's memory, as a task."""

from collections.abc import Callable, Sequence

from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import MOVE, OVERWRITE, Demand, Operand, Task
from sim_npu.tensor import Buffer
from sim_npu.verdict.callers import caller


class Copy(Task):
    """A side without a buffer is the host's. `function` brings the marks along with the bytes."""

    kind = "copy"

    def __init__(
        self,
        nbytes: int,
        source: Buffer | None,
        target: Buffer | None,
        function: Callable[[], object] | None = None,
    ) -> None:
        self.title = f"{'device' if source else 'host'} to {'device' if target else 'host'}"
        self.place, self._function, self._nbytes = caller(), function, nbytes
        self.operands = [Operand(source, MOVE)] if source else []
        self.operands += [Operand(target, OVERWRITE)] if target else []
        self.stands_alone = not (source and target)

    def run(self, clock: Clock) -> None:
        assert self._function, "A subclass that gives none has its own `run`."
        self._function()

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        pass

    def demand(self) -> Demand:
        return Demand(bytes=self._nbytes)
