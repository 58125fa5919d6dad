"""What the device refuses: allocations, copies, captures and events."""

from functools import partial

from sim_npu.errors import AclStatus, Refusal

_invalid = partial(Refusal, status=AclStatus.ACL_ERROR_INVALID_PARAM)
_rt_invalid = partial(Refusal, status=AclStatus.ACL_ERROR_RT_PARAM_INVALID)

EMPTY = _invalid("memory.size", "at least one byte", "Use Tensor() for an absent tensor.")
FREE_NULL = _invalid("memory.null", "a device buffer to free", "Free only device tensors.")
FREE_FOREIGN = _rt_invalid(
    "memory.foreign", "a buffer of this device", "Free it on its own device."
)
CAPACITY = Refusal(
    "memory.capacity",
    "allocations that fit the chip's memory",
    "Drop tensors that are no longer needed, or choose a larger chip.",
    AclStatus.ACL_ERROR_RT_MEMORY_ALLOCATION,
)
MIXED_DEVICES = _rt_invalid(
    "memory.other-device",
    "a launch's PyTorch tensors on one device",
    "Move them there with .to() or .npu().",
)
UNKNOWN_SEGMENT = _rt_invalid(
    "memory.unknown-segment",
    "the handle of a segment of a pool",
    "Pass the four integers that the allocator's callback was given.",
)

COPY_NULL = _invalid("copy.null", "memory on both sides of a copy", "Allocate it.")
COPY_ROOM = _rt_invalid("copy.capacity", "a copy that fits its destination", "Allocate more room.")
COPY_KIND = Refusal(
    "copy.kind",
    "a device on one side of a queued copy",
    "Leave stream= out.",
    AclStatus.ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
)

CAPTURING = Refusal(
    "capture.active",
    "no capture or synchronisation on a capturing stream",
    "End the capture first.",
    AclStatus.ACL_ERROR_RT_STREAM_CAPTURED,
)
NOT_CAPTURING = Refusal(
    "capture.inactive",
    "a capture, group or update to end",
    "Begin it first.",
    AclStatus.ACL_ERROR_RT_STREAM_NOT_CAPTURED,
)
CAPTURED_EVENT = Refusal(
    "capture.event",
    "no host wait for a captured event",
    "Wait after the replay.",
    AclStatus.ACL_ERROR_RT_EVENT_CAPTURED,
)
BLOCKING_COPY = Refusal(
    "capture.blocking-copy",
    "no blocking copy during a capture",
    "Move it out of the capture, or copy from pinned memory with non_blocking=True.",
    AclStatus.ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
)
UNJOINED = Refusal(
    "capture.unjoined-stream",
    "a wait for every stream that has joined a capture, and for every captured collective",
    "Before the capture ends, call wait_stream(side) on its stream, or wait() on the handle.",
    AclStatus.ACL_ERROR_RT_STREAM_UNJOINED,
)
TOO_MANY = Refusal(
    "capture.too-many-graphs",
    "no more live graphs than the device has streams",
    "Capture fewer sizes or larger pieces, or delete graphs that are no longer replayed.",
    AclStatus.ACL_ERROR_RT_NO_STREAM_RESOURCE,
)
UPDATE = _rt_invalid("capture.update", "the task group's launches", "Launch the same operators.")
ELAPSED = _rt_invalid("event.elapsed", "two completed events", "Record both on one stream.")
