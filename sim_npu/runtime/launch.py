"""What runs when the stream reaches a launch: sanitize, compute, write."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sim_npu.device import Device
from sim_npu.gate import Call, Signature
from sim_npu.gate.gate import table_mismatches
from sim_npu.kernels import Bits
from sim_npu.ops.base import Check, Hazard, Operator, Rows, Taint, Write
from sim_npu.ops.poison import taint
from sim_npu.tensor import Buffer, TensorDesc
from sim_npu.tensor.shadow import Mark

HOST_ONLY = Check(
    "tensor.host-only",
    "error",
    "A tensor that the kernel reads or writes has only a host buffer.",
    "Put it on the device with device.tensor.",
)
REINTERPRETED = Check(
    "tensor.reinterpreted",
    "error",
    "A dtype is wrong in a mode that has no dtype table, so the kernel misreads its bytes.",
    "The device checks no dtype in this mode and reinterprets the bytes. Cast the tensor.",
)
OVERRUN = Check(
    "tensor.overrun",
    "error",
    "A buffer is smaller than its descriptor, or an output is smaller than what is written.",
    "Allocate it from the descriptor that infer_shape returns.",
)
OUTPUT_SHAPE = Check(
    "tensor.output-shape",
    "warning",
    "An output is larger than the inferred one, so only its leading elements are written.",
    "Allocate it from the descriptor that infer_shape returns.",
)
FAILED_SETUP = Check(
    "launch.failed-setup",
    "error",
    "A setup that was refused is repeated. The device's setup cache then reports success.",
    "The repeat only hit the setup cache, and there is no plan to launch.",
)
CHECKS = (FAILED_SETUP, HOST_ONLY, REINTERPRETED, OVERRUN, OUTPUT_SHAPE)


@dataclass(frozen=True)
class Launch:
    """An operator with its plan, bound to memory."""

    device: Device
    operator: Operator
    call: Call
    plan: Any
    inferred: tuple[TensorDesc, ...]

    def __call__(self) -> None:
        hazards = []
        for hazard in self._hazards():
            hazards.append(hazard)
            if hazard.spoils is None:
                break
        if hazards:
            self.device.sanitizer.report(hazard.finding for hazard in hazards)
            if hazards[-1].spoils is None:
                return self._poison_outputs()
        spoiled = {part for hazard in hazards for part in hazard.spoils or ()}
        with jax.default_device(self.device.jax_device):
            writes = self.operator.compute(self.call, self.plan, spoiled)
        slots = self.call.signature.slots
        taints = {name: taint(self.call, *slots[name].rows_from) for name in writes}
        for name, write in writes.items():
            _write(self.call.buffer(name), self.call[name].shape, write, taints[name])

    def _hazards(self) -> Iterator[Hazard]:
        call = self.call
        unread = self.operator.unread(call, self.plan)
        used = [name for name in call.tensors if name in call and name not in unread]
        for problem in _wrong_dtypes(call.signature, tuple((name, call[name]) for name in used)):
            yield REINTERPRETED.found(call, problem)
        for finding in call.findings:
            yield Hazard(finding, None if finding.severity == "error" else ())
        for name in used:
            if call.signature.slots[name].host:
                continue
            buffer, needed = call.tensors[name].buffer, call[name].nbytes
            if buffer is None:
                yield HOST_ONLY.found(call, f"{call.label(name)}: has no device buffer")
            elif buffer.nbytes < needed:
                problem = f"describes {needed} bytes, but its buffer holds {buffer.nbytes}"
                yield OVERRUN.found(call, f"{call.label(name)}: {problem}")
        for slot, inferred in zip(call.signature.outputs, self.inferred, strict=True):
            given = call[slot.name]
            if given.nbytes != inferred.nbytes:
                check = OVERRUN if given.nbytes < inferred.nbytes else OUTPUT_SHAPE
                problem = f"the kernel writes {list(inferred.shape)} into {list(given.shape)}"
                yield check.found(call, f"{call.label(slot.name)}: {problem}")
        yield from self.operator.sanitize(call, self.plan)

    def _poison_outputs(self) -> None:
        """In-place outputs are spared: which of their rows the device would ruin is unknown."""
        for slot in self.call.signature.outputs:
            buffer = self.call.tensors[slot.name].buffer
            if buffer is not None and not slot.in_place:
                buffer.poison()


@functools.lru_cache(maxsize=4096)
def _wrong_dtypes(signature: Signature, descs: tuple[tuple[str, TensorDesc], ...]) -> list[str]:
    if signature.checked:
        return []
    present = [(signature.slots[name], desc) for name, desc in descs]
    return [problem for _, problem in table_mismatches(signature, present, formats=False)]


def _write(buffer: Buffer, shape: tuple[int, ...], write: Write, poison: Taint | None) -> None:
    if isinstance(write, Rows):
        poison, marks = write.taint, np.asarray(write.cache_mark or Mark.WRITTEN, np.uint8)
        if poison is not None:
            marks = marks | poison.rows * np.uint8(Mark.POISON)
        pool = write.cache_mark is not None
        buffer.write_rows(write.at, write.data, marks, pool=pool, shape=shape)
    else:
        buffer.write(write)
        nbytes = (write.array if isinstance(write, Bits) else write).nbytes
        if poison is not None and nbytes % len(poison.rows) == 0:
            buffer.shadow.write(
                nbytes // len(poison.rows), np.flatnonzero(poison.rows), Mark.POISON
            )
    if poison is not None and poison.rows.any():
        buffer.shadow.origin = poison.origin
