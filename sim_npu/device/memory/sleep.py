"""Unmapping a segment of a program's pool, and mapping new memory at its address."""

from sim_npu.device.memory.accounts import Memory
from sim_npu.device.memory.segments import Handle, Mapped
from sim_npu.device.refusals import UNKNOWN_SEGMENT
from sim_npu.device.sanitizer.races import pending
from sim_npu.device.sanitizer.sleeping import MAPPED_TWICE, RELEASED_IN_USE, Discarded, Slept
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.errors import Finding
from sim_npu.tensor.shadow import Mark
from sim_npu.verdict.callers import caller


def _segment(memory: Memory, handle: Handle, call: str) -> Mapped:
    segment = memory.user_pools.segments.get(handle.address)
    if segment is None or not segment.pool.plugged:
        problem = f"no allocator's segment starts at {handle.address:#x} on npu:{memory.index}"
    elif segment.handle != handle:
        problem = f"expected the handle {tuple(segment.handle)}, got {tuple(handle)}"
    else:
        return segment
    raise UNKNOWN_SEGMENT.error(f"{call} at {caller()}: {problem}")


def _in_use(segment: Mapped, scheduler: Scheduler, slept: Slept, afar: str) -> list[Finding]:
    """`afar` is another process's use of it, if there is one."""
    tenant, timeline = segment.tenant(), scheduler.timeline
    queued = (queue.user(tenant) for queue in scheduler.busy) if tenant else ()
    if afar:
        user = f"{afar}, and has not waited for that"
    elif task := next(filter(None, queued), None):
        user = f"{task.name} uses it, and is still queued"
    elif use := next(pending(segment.uses, timeline, timeline.host), None):
        user = f"{use} it, and the host has not waited for that"
    else:
        return []
    return [RELEASED_IN_USE.finding(f"The memory of {slept.tensor()} is released, but {user}")]


def unmap(memory: Memory, scheduler: Scheduler, handle: Handle, call: str) -> None:
    """Gives the memory back, to the device and to the host. A second call does nothing."""
    with scheduler.lock:
        if (segment := _segment(memory, handle, call)).slept:
            return
        tenant = segment.tenant() if segment.is_live else None
        slept = Slept(f"{segment.allocated_at} and put to sleep at {caller()}")
        slept.nbytes, slept.name = handle.nbytes, segment.name if tenant else str
        afar = tenant.shared.release(tenant) if tenant and tenant.shared else ""
        found = _in_use(segment, scheduler, slept, afar) if scheduler.sanitizer.checks else []
        try:
            if tenant:
                for hook in list(memory.on_release):
                    hook(tenant)
        finally:  # The device would release it, whatever is wrong.
            memory.put_to_sleep(segment, slept)
            segment.drop_pages()
            if tenant:
                tenant.freed_at, tenant.lease.suspect = slept, True
                tenant.shadow.fill(Mark.POISON)
                tenant.shadow.origin = str(slept)
            scheduler.sanitizer.report(found)


def map_again(memory: Memory, scheduler: Scheduler, handle: Handle, call: str) -> None:
    """Its contents are undefined. If the device is full, it sleeps on."""
    with scheduler.lock:
        if (slept := (segment := _segment(memory, handle, call)).slept) is None:
            history = segment.history or f"{segment.allocated_at} and never put to sleep"
            problem = f"{call} at {caller()} maps a tensor that is awake, allocated at {history}"
            return scheduler.sanitizer.report([MAPPED_TWICE.finding(problem)])
        memory.wake(segment)
        segment.history = f"{slept}, and woken at {caller()}"
        if tenant := segment.tenant():
            tenant.freed_at, tenant.lease.suspect = None, not segment.is_live
            tenant.poison()
            tenant.shadow.origin = Discarded(slept)
