"""What runs when the stream reaches a launch: sanitize, compute, write."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import Access, Demand, Task
from sim_npu.errors import Finding, Hazard
from sim_npu.kernels import Bits
from sim_npu.kernels.attention import backends
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Cost, Rows, Taint, Write
from sim_npu.runtime import hazards, programs
from sim_npu.runtime.plan import Plan, diagnose
from sim_npu.tensor import Buffer, DType, VariantPack
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark
from sim_npu.verdict.callers import caller

cache_watchers: set[Callable[[Buffer, tuple[int, ...], Rows], None]] = set()
"""Each is told of every write to a paged cache, with the cache's shape."""


class Launch(Task):
    """A plan, as a task for a stream.

    `given` is the caller's own pack, which a replay compares with. `changes` are the hazards of
    the execute that made this launch.
    """

    _undefined = False
    """Whether the last run computed nothing, in which case there may be no plan to cost."""
    _clean = False
    """Whether the last run had no finding."""

    def __init__(
        self, plan: Plan, *, given: VariantPack | None = None, changes: Iterable[Hazard] = ()
    ) -> None:
        call, pack = plan.call, plan.pack
        self.plan, self.device, self.operator, self.call = plan, plan.device, plan.operator, call
        self.name = f"{plan.operator.name} at {caller()}"
        self._changes = list(changes)
        self._given = weakref.ref(given or pack)
        self._handles = [weakref.ref(tensor) for tensor in (given or pack).inputs]
        unread = plan.operator.unread(call, plan.details)
        inputs, outputs = (
            [(slot, tensor.buffer) for slot, tensor in zip(*side, strict=True) if tensor.buffer]
            for side in (
                (call.signature.inputs, pack.inputs),
                (call.signature.outputs, pack.outputs),
            )
        )
        mutated = [buffer for slot, buffer in inputs if slot.name in call.signature.mutated]
        self.writes = [buffer for _, buffer in outputs] + mutated
        self._in_place = {slot.name for slot, _ in outputs if slot.in_place}
        kept = {slot.in_place: (x.root, x.extent) for slot, x in outputs if slot.in_place}
        self.reads = [
            buffer
            for slot, buffer in inputs
            if not (slot.host or slot.name in unread or buffer in self.writes)
            and not (slot.name in kept and kept[slot.name] == (buffer.root, buffer.extent))
        ]
        self._results: Mapping[str, Write] = {}
        self._rows: dict[Buffer, Footprint] = {}
        self._rows_read: list[tuple[Buffer, Footprint]] = []

    def cost(self) -> Cost:
        return self.plan.cost()

    def demand(self) -> Demand:
        """With any int8 operand all of it counts as int8, so the roofline stays a lower bound."""
        if self._undefined:
            return Demand()
        tensors = self.call.tensors
        operands = (name for name in tensors if tensors[name].buffer in self.reads)
        int8 = any(self.call[name].dtype is DType.of("int8") for name in operands)
        return self.operator.demand(self.call, self.plan.details, int8)

    def prepare(self) -> None:
        programs.trim()
        self._results, self._rows, self.call.rows_read = {}, {}, []
        # Between replays, sizes and addresses stay as they are unless a buffer is freed.
        sound = self._clean and not any(each.root.freed_at for each in (*self.reads, *self.writes))
        self._clean = False
        found = diagnose(self.plan, self._changes, sound=sound)
        self._rows_read, self.call.rows_read = self.call.rows_read, []
        self._clean = not (found or self.call.findings)
        self._undefined = bool(found) and found[-1].spoils is None
        if self._undefined:
            return
        spoiled = {part for hazard in found for part in hazard.spoils or ()}
        with (
            jax.default_device(self.device.jax_device),
            backends.using(self.device.backend) as self.backends,
        ):
            self._results = self.operator.compute(self.call, self.plan.details, spoiled)
        for name in self._in_place:
            if isinstance(write := self._results.get(name), Rows):
                buffer = self.call.buffer(name)
                self._rows[buffer] = _footprint(buffer, write)

    def accesses(self) -> list[Access]:
        reads: list[Access] = [(buffer, False, rows) for buffer, rows in self._rows_read]
        paged = [(buffer.root, buffer.extent) for buffer, _, _ in reads]
        reads += [(x, False, None) for x in self.reads if (x.root, x.extent) not in paged]
        return reads + [(buffer, True, self._rows.get(buffer)) for buffer in self.writes]

    def run(self, clock: Clock) -> None:
        if self._undefined:
            return self._poison_outputs()
        slots, writes, self._results = self.call.signature.slots, self._results, {}
        taints = {name: taint(self.call, *slots[name].rows_from) for name in writes}
        for name, write in writes.items():
            _write(self.call.buffer(name), self.call[name].shape, write, taints[name])

    def stale(self) -> Iterator[Finding]:
        call, given = self.call, self._given()
        found = list(hazards.stale_host_data(call, given or self.plan.pack))
        replaced = list(hazards.other_buffers(call, self.plan.pack, given)) if given else []
        for slot, handle in zip(call.signature.inputs, self._handles, strict=False):
            buffer, tensor = call.tensors[slot.name].buffer, handle()
            held = tensor is not None and tensor.buffer is buffer
            if buffer in self.reads and not held and buffer and buffer.root.is_dropped():
                problem = f"{call.label(slot.name)}: its tensor was replaced after the capture"
                found.append(hazards.DROPPED.found(call, problem))
                replaced = []
        return (hazard.finding for hazard in found + replaced)

    def _poison_outputs(self) -> None:
        """In-place outputs are spared: which of their rows the device would ruin is unknown."""
        for slot in self.call.signature.outputs:
            buffer = self.call.tensors[slot.name].buffer
            if buffer is not None and not slot.in_place:
                buffer.poison()


def _footprint(buffer: Buffer, write: Rows) -> Footprint:
    at = write.at.copy()
    return Footprint.rows(buffer.extent, write.data.nbytes // (len(at) or 1), lambda: at, len(at))


def _among(write: Rows, shape: tuple[int, ...], poison: Taint) -> Taint | None:
    """The poison of the rows that a partial write changes, if they are the inputs' rows."""
    row = math.prod(write.data.shape[1:])
    if write.cache_mark is None and row * len(poison.rows) == math.prod(shape):
        return Taint(poison.rows[write.at], poison.origin)
    return None


def _write(buffer: Buffer, shape: tuple[int, ...], write: Write, poison: Taint | None) -> None:
    if isinstance(write, Rows):
        poison = write.taint or (poison and _among(write, shape, poison))
        marks = np.asarray(write.cache_mark or Mark.WRITTEN, np.uint8)
        if poison is not None:
            marks = marks | poison.rows * np.uint8(Mark.POISON)
        pool = write.cache_mark is not None
        buffer.write_rows(write.at, write.data, marks, pool=pool, shape=shape)
        for watcher in cache_watchers if pool else ():
            watcher(buffer, shape, write)
    else:
        buffer.write(write)
        if poison is not None:
            nbytes = (write.array if isinstance(write, Bits) else write).nbytes
            row, spare = divmod(nbytes, len(poison.rows))
            if not spare:
                buffer.shadow.write(row, np.flatnonzero(poison.rows), Mark.POISON)
    if poison is not None and poison.rows.any():
        buffer.shadow.origin = poison.origin
