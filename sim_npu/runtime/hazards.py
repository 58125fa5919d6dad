"""What can go wrong with any operator's launch, whatever the operator."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.gate.gate import table_mismatches
from sim_npu.gate.rules import INFERRED
from sim_npu.ops.define.protocol import Operator
from sim_npu.tensor import Buffer, Tensor, TensorDesc, VariantPack
from sim_npu.tensor.buffer import reinterpret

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
    INFERRED,
)
OUTPUT_SHAPE = Check(
    "tensor.output-shape",
    "warning",
    "An output is larger than the inferred one, so only its leading elements are written.",
    INFERRED,
)
OVERLAP = Check(
    "memory.overlap",
    "error",
    "An output shares memory with another operand, unless it lies exactly on one that it may.",
    "The kernel would overwrite what it has yet to read. Give the output a buffer of its own.",
)
FAILED_SETUP = Check(
    "launch.failed-setup",
    "error",
    "A setup that was refused is repeated. The device's setup cache then reports success.",
    "The repeat only hit the setup cache, and there is no plan to launch.",
)
CHANGED_ROUTE = Check(
    "launch.changed-route",
    "error",
    "An operation is set up for another implementation than that of its first setup.",
    "The device keeps the first. Create one operation for each.",
)
CHANGED_DESC = Check(
    "launch.changed-descriptor",
    "warning",
    "A descriptor differs at execute from setup's, which is the one that counts.",
    "Execute takes only addresses from its pack. Set up again.",
)
STALE_HOST = Check(
    "launch.stale-host-data",
    "warning",
    "Host data, such as lengths, changed after setup or a capture had copied it.",
    "The old values are used. Set up again or, after a capture, update the task.",
)
REBOUND = Check(
    "replay.other-buffer",
    "warning",
    "A replay uses another buffer than the one that the caller now has in that slot.",
    "Copy new data into the buffer that is replayed, or update the task or set up again.",
)


class Uses(NamedTuple):
    """How a launch uses its slots. Those that are empty, or never looked at, are left out."""

    on_device: list[str]
    reads: list[str]
    """The inputs among those, unless they are `mutated`."""
    writes: list[str]
    in_place: dict[str, str]
    """For an input, the output that is expected to lie on it."""
    miscast: list[str]
    """What is wrong with dtypes that the device does not check."""


def uses_of(operator: Operator, call: Call, details: Any) -> Uses:
    unread = operator.unread(call, details)
    if (key := (Uses, *unread)) in call.known:
        return call.known[key]
    signature = call.signature
    used = [name for name, desc in call.descs.items() if not desc.is_empty and name not in unread]
    on_device = [name for name in used if not signature.slots[name].host]
    written = [slot.name for slot in signature.outputs] + [*signature.mutated]
    present = [(signature.slots[name], call[name]) for name in used]
    miscast = [] if signature.checked else table_mismatches(signature, present, formats=False)
    reads = [name for name in on_device if name not in written]
    in_place = {slot.in_place: slot.name for slot in signature.outputs if slot.in_place}
    return call.known.setdefault(key, Uses(on_device, reads, written, in_place, miscast))


def memory_hazards(call: Call, uses: Uses, inferred: Sequence[TensorDesc]) -> Iterator[Hazard]:
    """Everything that must hold before an operator may look at its buffers."""
    for problem in uses.miscast:
        yield REINTERPRETED.found(call, problem)
    for finding in call.findings:
        yield Hazard(finding, None if finding.severity == "error" else ())
    buffers: dict[str, Buffer] = {}
    for name in uses.on_device:
        buffer, needed = call.tensors[name].buffer, call.descs[name].nbytes
        if buffer is None:
            yield HOST_ONLY.found(call, f"{call.label(name)}: has no device buffer")
            return
        if buffer.nbytes < needed:
            problem = f"describes {needed} bytes, but its buffer holds {buffer.nbytes}"
            yield OVERRUN.found(call, f"{call.label(name)}: {problem}")
        buffers[name] = buffer
    for slot, desc in zip(call.signature.outputs, inferred, strict=True):
        if slot.name not in buffers:
            continue
        given, buffer = call.descs[slot.name], buffers[slot.name]
        if given.nbytes != desc.nbytes:
            check = OVERRUN if given.nbytes < desc.nbytes else OUTPUT_SHAPE
            problem = f"the kernel writes {list(desc.shape)} into {list(given.shape)}"
            yield check.found(call, f"{call.label(slot.name)}: {problem}")
        root = buffer.parent or buffer
        for name in buffers:
            if name == slot.name:
                break
            if (other := buffers[name]) is not root and other.parent is not root:
                continue
            may_share = name in (slot.in_place, *slot.may_alias)
            ours, its = buffer.extent, other.extent
            if may_share and ours.offset == its.offset and ours.axes == its.axes:
                continue
            if buffer.overlaps(other) and not (may_share and call.signature.in_steps):
                problem = f"overlaps {call.label(name)}"
                problem += ", and does not lie exactly on it" * may_share
                yield OVERLAP.found(call, f"{call.label(slot.name)}: {problem}")


def _by_slot(call: Call, pack: VariantPack) -> dict[str, Tensor]:
    return dict(zip(call.signature.slots, pack.inputs + pack.outputs, strict=False))


def differing_descs(call: Call, pack: VariantPack) -> Iterator[str]:
    for (name, desc), tensor in zip(call.descs.items(), pack.inputs + pack.outputs, strict=False):
        if tensor.desc is not desc and tensor.desc != desc:
            yield f"{call.label(name)}: was set up as ({desc}) and is now ({tensor.desc})"


def stale_host_data(call: Call, pack: VariantPack) -> Iterator[Hazard]:
    """Compares the host values that `call` copied with those that `pack` has now."""
    tensors = _by_slot(call, pack)
    for name, old in call.host_data.items():
        host = tensors[name].host if name in tensors else None
        if host is None or host.tobytes() == old.tobytes():
            continue
        new = reinterpret(host, old.dtype, old.shape)
        if (changed := np.flatnonzero(new != old)).size:
            at = changed[0]
            problem = f"position {at} is now {new[at]}, but the launch has {old[at]}"
            yield STALE_HOST.found(call, f"{call.label(name)}: {problem}")


def other_buffers(call: Call, launched: VariantPack, meant: VariantPack) -> Iterator[Hazard]:
    if not launched.same_addresses(meant):
        ours = _by_slot(call, launched)
        for name, tensor in _by_slot(call, meant).items():
            if tensor.buffer is not ours[name].buffer:
                problem = "is replayed on its earlier buffer, not on the one now given"
                yield REBOUND.found(call, f"{call.label(name)}: {problem}")
