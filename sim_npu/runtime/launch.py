"""What runs when the stream reaches a launch: sanitize, compute, write."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sim_npu.device.sanitizer.operands import DROPPED
from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import FOLLOWED, OVERWRITE, READ, WRITE, Demand, Operand, Task
from sim_npu.errors import Finding, Hazard
from sim_npu.kernels import Bits
from sim_npu.kernels.attention import backends
from sim_npu.kernels.core.platforms import default_device
from sim_npu.ops.define.poison import passed_on
from sim_npu.ops.define.protocol import Rows, Taint, Write, Writes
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

    `given` is the caller's own pack, if it keeps one, which a replay compares with. `changes` are
    the hazards of the execute that made this launch. The outputs in `blank` are new, and each run
    poisons what it does not fill of them.
    """

    _undefined = False
    """Whether the last run computed nothing, in which case there may be no plan to cost."""
    _clean = False
    """Whether the last run had no finding."""

    def __init__(
        self,
        plan: Plan,
        *,
        given: VariantPack | None = None,
        changes: Sequence[Hazard] = (),
        blank: Collection[str] = (),
    ) -> None:
        call = plan.call
        self.plan, self.device, self.operator, self.call = plan, plan.device, plan.operator, call
        self.title, self.place = plan.operator.name, caller()
        self._changes, self._blank = changes, blank
        self._given = given and weakref.ref(given)
        self._handles = [*map(weakref.ref, given.inputs if given else ())]
        self._uses = uses = hazards.uses_of(plan.operator, call, plan.details)
        tensors, labels = call.tensors, call.signature.labels
        writes = {
            x: Operand(x, OVERWRITE if name in blank else WRITE, None, labels[name])
            for name in uses.writes
            if (x := tensors[name].buffer)
        }
        reads: list[Operand] = []
        for name in uses.reads:
            if buffer := tensors[name].buffer:
                output = tensors[uses.in_place[name]].buffer if name in uses.in_place else None
                if output and output.root is buffer.root and output.extent == buffer.extent:
                    buffer = output
                if buffer in writes:
                    writes[buffer].role |= READ
                else:
                    reads += [Operand(buffer, READ, None, labels[name])]
        self.operands = self._whole = [*reads, *writes.values()]
        self._results: Mapping[str, Write] = {}

    @functools.cached_property
    def _is_native(self) -> bool:
        """The scheduler itself knows when PyTorch's tensors are dropped."""
        return not all(each.root.lease for each in self._whole)

    @property
    def reads(self) -> list[Buffer]:
        return [each.buffer for each in self._whole if each.role == READ]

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
        call = self.call
        self._results, self.operands, call.rows_read = {}, self._whole, []
        # Between replays, sizes and addresses stay as they are.
        sound, self._clean, self._undefined = self._clean, False, True
        call.may_hold_poison, call.followed, call.dummy = False, set(), ""
        for each in self._whole:
            if each.root.freed_at:  # The scheduler has reported it.
                return
            if each.role & READ and each.root.shadow.may_hold & Mark.POISON:
                call.may_hold_poison = True
        found = diagnose(self.plan, self._changes, uses=self._uses, sound=sound)
        if call.rows_read:
            self._narrow([(READ, *each) for each in call.rows_read])
            call.rows_read = []
        self._clean = not (found or self.call.findings)
        self._undefined = bool(found) and found[-1].spoils is None
        if self._undefined:
            return
        spoiled = {part for hazard in found for part in hazard.spoils or ()} if found else set()
        compute = functools.partial(self.operator.compute, call, self.plan.details, spoiled)
        with backends.using(self.device.backend) as self.backends:
            self._results = _on(self.device.jax_device, compute)
        written = []
        for source in self._uses.in_place:
            name = self._uses.in_place[source]
            if isinstance(write := self._results.get(name), Rows):
                written += [(WRITE, buffer := call.buffer(name), _footprint(buffer, write))]
        if written:
            self._narrow(written)
        if call.may_hold_poison:  # What the operator follows is passed on, or is padding.
            followed = [call.tensors[name].buffer for name in call.followed if name in call]
            self.operands = [
                Operand(x.buffer, FOLLOWED, x.rows, x.label)
                if x.role == READ and x.buffer in followed
                else x
                for x in self.operands
            ]

    def _narrow(self, rows: list[tuple[int, Buffer, Footprint]]) -> None:
        whole = [(role, buffer.parent or buffer, buffer.extent) for role, buffer, _ in rows]
        others = [
            x
            for x in self.operands
            if (x.role & WRITE or READ, x.root, x.buffer.extent) not in whole
        ]
        self.operands = others + [Operand(buffer, role, some) for role, buffer, some in rows]

    def pass_poison(self, operands: object) -> None:
        """`run` has, since it must read the inputs' marks before it writes in place."""

    def run(self, clock: Clock) -> None:
        if self._undefined:
            return self._poison_outputs()
        call, writes, self._results = self.call, self._results, {}
        taints = passed_on(call, self._uses.reads, writes) if call.may_hold_poison else {}
        for name in self._blank:
            write = writes[name] if name in writes else None  # noqa: SIM401
            filled = type(write) is np.ndarray and write.nbytes >= call.descs[name].nbytes
            if not filled:
                self._poison(name)
        for name in writes:
            buffer: Any = call.tensors[name].buffer
            if type(write := writes[name]) is Rows:
                write = _with_dummies(write, call.dummy) if call.dummy else write
                _write_rows(buffer, call.descs[name].shape, write, taints[name] if taints else ())
            else:
                buffer.write(write)
                if taints:
                    _mark(buffer, write, taints[name])
                if call.dummy:
                    values = call.array(name)
                    rows = (values != values).any(axis=-1).ravel()
                    _mark(buffer, write, [Taint(rows, call.dummy)] if rows.any() else ())

    def stale(self) -> Iterable[Finding]:
        if not (self._given or self.call.host_data or self._is_native):
            return ()
        call, given = self.call, self._given and self._given()
        found = list(hazards.stale_host_data(call, given or self.plan.pack))
        replaced = list(hazards.other_buffers(call, self.plan.pack, given)) if given else []
        for slot, handle in itertools.zip_longest(call.signature.inputs, self._handles):
            buffer, tensor = call.tensors[slot.name].buffer, handle() if handle else None
            held = tensor is not None and tensor.buffer is buffer
            native = buffer and not buffer.root.lease
            if buffer and native and not held and buffer.root.is_dropped() and buffer in self.reads:
                problem = f"{call.label(slot.name)}: its tensor was replaced after the capture"
                found.append(DROPPED.found(call, problem))
                replaced = []
        return [hazard.finding for hazard in found + replaced]

    def _poison_outputs(self) -> None:
        """In-place outputs are spared: which of their rows the device would ruin is unknown."""
        for slot in self.call.signature.outputs:
            if not slot.in_place:
                self._poison(slot.name)

    def _poison(self, name: str) -> None:
        if buffer := self.call.tensors[name].buffer:
            buffer.poison()
            if name in self._blank:
                buffer.shadow.origin = buffer.shadow.allocated_at = self.place


@functools.cache
def _is_first(jax_device: Any) -> bool:
    return bool(jax_device == jax.local_devices()[0])


def _on(jax_device: Any, compute: Callable[[], Writes]) -> Writes:
    if default_device() is None and _is_first(jax_device):  # JAX would choose it anyway.
        return compute()
    with jax.default_device(jax_device):
        return compute()


def _footprint(buffer: Buffer, write: Rows) -> Footprint:
    return buffer.footprint(write.data.nbytes // (len(write.at) or 1), write.at.copy())


def _with_dummies(write: Rows, origin: str) -> Rows:
    rows = np.asarray((write.data != write.data).any(axis=tuple(range(1, write.data.ndim))))
    if not rows.any():
        return write
    return write._replace(taint=Taint(rows | write.taint.rows if write.taint else rows, origin))


def _write_rows(
    buffer: Buffer, shape: tuple[int, ...], write: Rows, taints: Sequence[Taint]
) -> None:
    marks: Any = np.uint8(write.cache_mark or Mark.WRITTEN)
    pool = write.cache_mark is not None
    for each in (write.taint, *[_among(write, shape, each) for each in taints]):
        if each and each.rows.any():
            marks, buffer.shadow.origin = marks | each.rows * np.uint8(Mark.POISON), each.origin
    buffer.write_rows(write.at, write.data, marks, pool=pool, shape=shape)
    for watcher in cache_watchers if pool else ():
        watcher(buffer, shape, write)


def _mark(buffer: Buffer, write: Any, taints: Sequence[Taint]) -> None:
    """Each of `taints` cuts what was written into rows of its own."""
    nbytes = (write.array if isinstance(write, Bits) else write).nbytes
    for each in taints:
        rows = np.ones(1, bool) if nbytes % len(each.rows) else each.rows
        buffer.shadow.write(nbytes // len(rows), np.flatnonzero(rows), Mark.POISON)
        buffer.shadow.origin = each.origin


def _among(write: Rows, shape: tuple[int, ...], poison: Taint) -> Taint:
    """Which rows of a partial write meet the output's poisoned rows."""
    width = math.prod(write.data.shape[1:])
    row, spare = divmod(math.prod(shape), len(poison.rows))
    if spare or write.cache_mark is not None:
        return Taint(np.full(len(write.at), poison.rows.any()), poison.origin)
    before, starts = np.concatenate([[0], poison.rows.cumsum()]), write.at.astype(np.int64) * width
    stops = before.take(-(-(starts + width) // row), mode="clip")
    return Taint(stops > before.take(starts // row, mode="clip"), poison.origin)
