"""What the launch path refuses and reports for every operator.

An operator's own rules are data. These are raised from the code of the launch path, so they are
described here; a test fails if that code names one that `explain` does not know.
"""

from typing import NamedTuple

from sim_npu.errors import AclStatus, Status
from sim_npu.gate import Stage
from sim_npu.ops.define.protocol import Check
from sim_npu.runtime import hazards

__all__ = ["COMMON_CHECKS", "COMMON_RULES"]


class CommonRule(NamedTuple):
    name: str
    text: str
    fix: str
    phase: str
    status: Status | AclStatus = Status.ERROR_INVALID_PARAM


_GATE = Stage.DESCRIPTORS.value

_ACL_RULES = (
    CommonRule(
        "acl.null",
        "a name, a handle, descriptors and buffers that are not null",
        "Build the lists with acl.describe.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "acl.buffer",
        "one buffer for each descriptor, with an address if it has a length",
        "Allocate it.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "acl.host-tensor",
        "no host tensor but constants, to compile ahead or create a handle",
        "Mark it constant, or use compile_and_execute.",
        "runtime",
        AclStatus.ACL_ERROR_API_NOT_SUPPORT,
    ),
    CommonRule(
        "acl.compile-flag",
        "the system or the unregistered flag",
        "Omit it.",
        "runtime",
        AclStatus.ACL_ERROR_API_NOT_SUPPORT,
    ),
    CommonRule(
        "acl.compile-path",
        "a path for an unregistered operator",
        "Use the system flag.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "acl.group-order",
        "the inputs of a variadic group side by side",
        "Reorder the inputs.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "acl.group",
        "variadic groups where the operator has them",
        "Correct the group names.",
        "runtime",
        AclStatus.ACL_ERROR_OP_INPUT_NOT_MATCH,
    ),
    CommonRule(
        "acl.input-count",
        "the operator's or the handle's input count",
        "Check the attributes.",
        "runtime",
        AclStatus.ACL_ERROR_OP_INPUT_NOT_MATCH,
    ),
    CommonRule(
        "acl.output-count",
        "the operator's or the handle's output count",
        "Check the attributes.",
        "runtime",
        AclStatus.ACL_ERROR_OP_OUTPUT_NOT_MATCH,
    ),
    CommonRule(
        "acl.stream",
        "a stream of the device that launches",
        "Use device.stream().",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
)

COMMON_RULES = (
    CommonRule("param.operator", "a known operator", "`sim-npu explain` lists them.", "create"),
    CommonRule(
        "param.name",
        "known parameter names, except in ATB's JSON, where others are ignored",
        "Use the snake_case or camelCase name.",
        "create",
    ),
    CommonRule(
        "param.type", "values of the parameters' types", "See the parameter table.", "create"
    ),
    CommonRule(
        "tensor.count",
        "as many inputs and outputs as the mode has slots",
        "Leave out the slots that the mode lacks; later ones move up.",
        _GATE,
        Status.ERROR_INVALID_IN_TENSOR_NUM,
    ),
    CommonRule(
        "tensor.rank",
        "rank 1 to 8",
        "Reshape it. Omit an optional input with Tensor().",
        _GATE,
        Status.ERROR_INVALID_TENSOR_DIM,
    ),
    CommonRule(
        "tensor.size",
        "1 byte to 256 GiB in each tensor",
        "Skip an empty launch, and split a huge one.",
        _GATE,
        Status.ERROR_INVALID_TENSOR_SIZE,
    ),
    CommonRule(
        "tensor.dtype-format",
        "all tensors to fit one combination of dtypes and formats, where the mode is checked",
        "Cast or convert the tensor that the message names.",
        _GATE,
        Status.ERROR_INVALID_TENSOR_INI_MATCH,
    ),
    CommonRule(
        "tensor.bf16",
        "no bfloat16 on a chip that lacks it",
        "Use float16.",
        _GATE,
        Status.ERROR_INVALID_TENSOR_DTYPE,
    ),
    CommonRule(
        "tensor.host-data",
        "a host buffer in each tensor that setup reads",
        "Pass host_tensor(values).",
        "setup",
    ),
    CommonRule(
        "launch.stream-id",
        "a stream id that the context has",
        "Give the context more streams.",
        "setup",
        Status.ERROR_OUT_OF_HOST_MEMORY,
    ),
    CommonRule("launch.setup-first", "a successful setup", "Call setup first.", "execute"),
    CommonRule("launch.stream", "a stream that is not null", "Set context.streams.", "execute"),
    CommonRule("launch.context", "the context given to setup", "Pass the same one.", "execute"),
    CommonRule(
        "launch.workspace",
        "a device workspace of the size that setup returned",
        "Allocate it with device.empty, or leave it out.",
        "execute",
    ),
    CommonRule("launch.count", "as many tensors as at setup", "Set up again.", "execute"),
    CommonRule(
        "launch.data-size",
        "tensors of the sizes given to setup",
        "Set up again when a shape changes.",
        "execute",
    ),
    CommonRule(
        "launch.address",
        "a device or host buffer in each tensor",
        "Allocate it with device.empty or device.tensor.",
        "execute",
    ),
    CommonRule("context.streams", "at least one stream", "Pass a list of streams.", "runtime"),
    CommonRule(
        "memory.size",
        "an allocation of at least one byte",
        "Omit an optional input with Tensor().",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "memory.capacity",
        "allocations that fit the chip's memory",
        "Free tensors, or use a larger chip.",
        "runtime",
        AclStatus.ACL_ERROR_RT_MEMORY_ALLOCATION,
    ),
    CommonRule(
        "context.launch-mode", 'launch mode "kernel" or "graph"', "Pass one of them.", "runtime"
    ),
    CommonRule(
        "context.tiling-blocks", "32 to 1024 tiling blocks", "Leave the default.", "runtime"
    ),
    CommonRule(
        "memory.null",
        "a device buffer to free",
        "Free only device tensors.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "memory.foreign",
        "a buffer that this device allocated",
        "Free it on its own device.",
        "runtime",
        AclStatus.ACL_ERROR_RT_PARAM_INVALID,
    ),
    CommonRule(
        "copy.null",
        "memory on both sides of a copy",
        "Allocate it.",
        "runtime",
        AclStatus.ACL_ERROR_INVALID_PARAM,
    ),
    CommonRule(
        "copy.capacity",
        "a copy that fits its destination",
        "Allocate more room.",
        "runtime",
        AclStatus.ACL_ERROR_RT_PARAM_INVALID,
    ),
    CommonRule(
        "copy.kind",
        "a device on one side of a queued copy",
        "Leave stream= out.",
        "runtime",
        AclStatus.ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
    ),
    CommonRule(
        "capture.active",
        "no capture or synchronisation on a capturing stream",
        "End the capture first.",
        "runtime",
        AclStatus.ACL_ERROR_RT_STREAM_CAPTURED,
    ),
    CommonRule(
        "capture.inactive",
        "a capture, group or update to end",
        "Begin it first.",
        "runtime",
        AclStatus.ACL_ERROR_RT_STREAM_NOT_CAPTURED,
    ),
    CommonRule(
        "capture.event",
        "no host wait for a captured event",
        "Wait after the replay.",
        "runtime",
        AclStatus.ACL_ERROR_RT_EVENT_CAPTURED,
    ),
    CommonRule(
        "capture.blocking-copy",
        "no blocking copy during a capture",
        "Move it out, or capture with relaxed=True.",
        "runtime",
        AclStatus.ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
    ),
    CommonRule(
        "capture.update",
        "an update that repeats its group's launches",
        "Launch the same operators.",
        "runtime",
        AclStatus.ACL_ERROR_RT_PARAM_INVALID,
    ),
    CommonRule(
        "event.elapsed",
        "two completed events of one stream",
        "Record both on one stream.",
        "runtime",
        AclStatus.ACL_ERROR_RT_PARAM_INVALID,
    ),
    CommonRule(
        "replay.descriptors",
        "the captured descriptors, in graph launch mode",
        "Pad to the captured shapes.",
        "setup",
        Status.ERROR_INVALID_TENSOR_DIM,
    ),
    *_ACL_RULES,
)

COMMON_CHECKS = (
    *hazards.CHECKS,
    Check("memory.double-free", "error", "A buffer is freed twice.", "Free it once."),
    Check(
        "stream.race",
        "error",
        "A stream writes a buffer that another uses, in no set order. On a cache it is a warning.",
        "Record an event after the first and wait for it before the second.",
    ),
    Check(
        "stream.hang",
        "error",
        "The host waits for a stream that waits for an event that nobody records.",
        "Record the event first.",
    ),
    Check(
        "tensor.host-overread",
        "error",
        "A host buffer is shorter than what setup reads from it.",
        "Pass one int32 per sequence.",
    ),
    Check(
        "tensor.status-without-host",
        "warning",
        "maskUseStatus has no host data, so it counts as all ones.",
        "Pass host_tensor(values).",
    ),
    Check(
        "tensor.rank-overflow",
        "error",
        "A descriptor is converted to a form that holds fewer dimensions than it has.",
        "Keep to 8 dimensions.",
    ),
)
