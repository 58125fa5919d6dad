"""What ACL's entry points refuse before a launch reaches the gate."""

from functools import partial

from sim_npu.errors import AclStatus, Refusal

_invalid = partial(Refusal, status=AclStatus.ACL_ERROR_INVALID_PARAM)
_unsupported = partial(Refusal, status=AclStatus.ACL_ERROR_API_NOT_SUPPORT)
_inputs = partial(Refusal, status=AclStatus.ACL_ERROR_OP_INPUT_NOT_MATCH)
_outputs = partial(Refusal, status=AclStatus.ACL_ERROR_OP_OUTPUT_NOT_MATCH)
_RECOUNT = (
    "Check the attributes, and pass acl.TensorDesc() for an optional tensor that is left out."
)

NULL = _invalid("acl.null", "no null argument or entry", "Build the lists with acl.describe.")
BUFFER = _invalid("acl.buffer", "a usable buffer for each tensor", "Pass one for each descriptor.")
STREAM = _invalid("acl.stream", "a stream of this device", "Use device.stream().")
PATH = _invalid("acl.compile-path", "the path of an unregistered operator", "Use the system flag.")
FLAG = _unsupported("acl.compile-flag", "compile flag 0 (system) or 1 (unregistered)", "Omit it.")
HOST_TENSOR = _unsupported(
    "acl.host-tensor",
    "device tensors or constants, to compile ahead or create a handle",
    "Mark it constant, or use compile_and_execute.",
)
GROUP_ORDER = _invalid("acl.group-order", "a group's inputs side by side", "Reorder the inputs.")
GROUP = _inputs("acl.group", "the operator's own groups", "Correct the descriptors' group names.")
INPUT_COUNT = _inputs("acl.input-count", "the operator's or the handle's input count", _RECOUNT)
OUTPUT_COUNT = _outputs("acl.output-count", "the operator's or the handle's output count", _RECOUNT)
MISCOUNT = {"input": INPUT_COUNT, "output": OUTPUT_COUNT}
