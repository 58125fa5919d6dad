"""What can be wrong with an operand by itself: where it lies, how long it lives, what it holds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sim_npu.device.refusals import MIXED_DEVICES
from sim_npu.device.sanitizer.sleeping import Slept, asleep
from sim_npu.device.tasks.ordering import Run
from sim_npu.device.tasks.task import INDEX, REACH, READ, READS, WRITE, Operand, Task
from sim_npu.errors import Check, Finding, LaunchError
from sim_npu.tensor.buffer import USE_AFTER_FREE

OTHER_DEVICE = Check(
    "memory.other-device",
    "error",
    "A tensor lies on another Device than the one that launches.",
    "A kernel reaches only its own device's memory. Copy it with device.tensor(tensor.numpy()).",
)
POISONED_INDEX = Check(
    "memory.poisoned-index",
    "error",
    "An index or a length that is in use was never written.",
    "Fill it before the launch; fresh memory is not zero on the device.",
)
DANGLING = Check(
    "memory.dangling",
    "error",
    "A weak reference or a replay uses memory that has gone back to the allocator.",
    "Keep the tensor itself for as long as it is used.",
)
DROPPED = Check(
    "replay.replaced-buffer",
    "error",
    "A replay reads a buffer that its owner has dropped, and that the device may have reused.",
    "A capture keeps addresses, not tensors. Keep the tensor and copy new data into it.",
)
OVERWRITTEN = Check(
    "memory.overwritten-by-graph",
    "error",
    "A tensor of a graph pool is used after other work has reused its memory, and what was there "
    "reaches the host or a result.",
    "Keep the tensor during the capture, replay graphs that share a pool in the order of their "
    "capture, or clone the result before the next replay.",
)


class Reuse(str):
    """The origin of the poison that stands for other work's data. It travels with that poison."""


def uninitialised(origin: str) -> str:
    return f"uninitialised memory, allocated at {origin}" if origin else "uninitialised memory"


def mixed_devices(who: str, own: object, other: object) -> LaunchError:
    return MIXED_DEVICES.error(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{own} and {other}, in {who}"
    )


def find_foreign(task: Task, memory: Any) -> Iterator[Finding]:
    """PyTorch refuses another device's tensor. ATB does not look, and then anything may happen.

    PyTorch's tensors go by their device's index, and so outlive an installed `Device`.
    """
    for each in task.operands:
        if (owner := each.root.owner) is None or owner is memory:
            continue
        if owner.index != memory.index:
            raise mixed_devices(task.name, f"npu:{memory.index}", f"npu:{owner.index}")
        if not each.root.lease:
            yield OTHER_DEVICE.finding(f"{task.title} {each.label}: lies on another device")


def find_stale(run: Run, operands: Iterable[Operand], *, replayed: bool) -> Iterator[Finding]:
    """Uses of memory that has been freed or taken back, or has been given out too soon."""
    for each in operands:
        if isinstance(freed := each.root.freed_at, Slept):
            yield asleep(run, each, freed)
        elif freed:
            who = f"{run.title} {each.label}: its" if each.label else f"{run} uses a tensor whose"
            yield USE_AFTER_FREE.finding(f"{who} buffer was freed at {freed}")
        if (lease := each.root.lease) is None:
            continue
        writes = each.role & WRITE
        verb = "writes" if writes else "reads"
        if lease.is_gone(run.submission):
            place = each.root.shadow.allocated_at
            tensor = (
                f"{each.label and f'its {each.label}, '}a tensor{place and ' allocated at '}{place}"
            )
            dropped = replayed and each.root.is_dropped()
            if lease.weakly_held or (dropped and writes):
                yield DANGLING.finding(f"{run} {verb} {tensor}, which has been dropped")
            elif dropped:
                yield DROPPED.finding(f"{run} reads {tensor}, which was replaced after the capture")
            continue
        if lease.heirs and each.role != REACH:
            yield from lease.use_late(run, verb)
        if writes:
            yield from lease.check_write(run, each.buffer)


def find_poisoned_indices(run: Run, operands: Iterable[Operand]) -> Iterator[Finding]:
    for each in operands:
        if each.role & INDEX and each.holds_poison():
            origin = each.root.shadow.origin
            check = OVERWRITTEN if isinstance(origin, Reuse) else POISONED_INDEX
            yield check.finding(f"{run} takes its {each.label} from {uninitialised(origin)}")


def _is_spoiled(operand: Operand) -> bool:
    return isinstance(operand.root.shadow.origin, Reuse) and operand.holds_poison()


def spoiled_input(operands: Iterable[Operand]) -> str:
    """The origin of another graph's data that the task computes with, if there is any."""
    return next((x.root.shadow.origin for x in operands if x.role & READ and _is_spoiled(x)), "")


def find_absorbed(run: Run, operands: Sequence[Operand], origin: str) -> Iterator[Finding]:
    """After the run. If no result holds the poison, the host could not be told.

    A result has one origin, so one that took another input's poison too is given this one.
    """
    met = {x.root.shadow.origin for x in operands if x.role & READS and x.holds_poison()}
    results = [each for each in operands if each.role & WRITE]
    for each in results:
        if each.root.shadow.origin in met and each.holds_poison():
            each.root.shadow.origin = origin
    if not any(map(_is_spoiled, results)):
        yield OVERWRITTEN.finding(f"{run} computes with values from a tensor allocated at {origin}")
