"""What HCCL refuses, and what it leaves unchecked. `explain` reads this, so it needs no torch."""

from sim_npu.errors import Check, Refusal

DEVICE = Refusal(
    "hccl.device",
    "tensors on the device",
    'Move them to the npu. For CPU tensors, make the group with "cpu:gloo,npu:hccl".',
)
STRIDED = Refusal(
    "hccl.contiguous", "contiguous tensors, or in a list dense ones", "Call contiguous() first."
)
SIZE = Refusal("hccl.size", "an output that fits the input", "Correct its dtype or size.")
DTYPE = Refusal("hccl.dtype", "a dtype that the collective takes", "Cast it, or view it as bytes.")
REDUCTION = Refusal("hccl.reduce-op", "a reduction that HCCL has", "Use SUM, MIN or MAX.")
SPLITS = Refusal("hccl.splits", "splits that add up to axis 0", "Give each rank its count of rows.")
SOURCE = Refusal("hccl.source", "another rank to talk to", "Name it with src= or dst=.")
ROOT = Refusal("hccl.root", "a root that the group has", "Name one of its ranks.")
NZ_OFFSET = Refusal("hccl.nz-offset", "an NZ tensor that starts its storage", "Clone it first.")
CONFIG = Refusal("hccl.config", "a str group_name and an int hccl_buffer_size", "Convert it.")
NO_GROUP = Refusal("hccl.group", "the name of a live group", "Ask get_hccl_comm_name for it.")
ARGUMENT = Refusal(
    "hccl.argument",
    "in a call of libhccl.so, a rank below the size, and a live communicator, stream and root info",
    "Pass what HcclGetRootInfo, HcclCommInitRootInfo and the stream's npu_stream gave.",
)

ADDRESS = Check(
    "hccl.address",
    "error",
    "A call of libhccl.so is given a range that is not in one live tensor of its device.",
    "Pass the data_ptr() and numel() of a contiguous tensor, with its own dtype.",
)
MISMATCH = Check(
    "hccl.mismatch",
    "error",
    "Ranks differ in call, count, dtype, reduce op, root, splits or format.",
    "Every rank must make the same call in the same order, or the device hangs or mixes up bytes.",
)
ABSENT = Check(
    "hccl.absent-rank",
    "error",
    "A rank has exited, or does not arrive within the time limit.",
    "See what that rank did instead. HCCL_EXEC_TIMEOUT sets the limit, in seconds.",
)
DEADLOCK = Check(
    "hccl.deadlock",
    "error",
    "Ranks wait for each other in different calls.",
    "Use the groups, and send and receive, in the same order on every rank.",
)
SWAPPED = Check(
    "hccl.swapped",
    "warning",
    "Ranks make two calls of the same kind, size and dtype in opposite orders.",
    "Make them in the same order on every rank. If the ranks take turns, call from one line.",
)
OTHER_CAPTURE = Check(
    "hccl.other-capture",
    "error",
    "Ranks replay graphs from different captures, which do not pair up on the device.",
    "Choose the same graph on every rank, by a size that they have agreed on.",
)
SHARED_GROUP = Check(
    "hccl.shared-group",
    "error",
    "A group serves both expert dispatch and other collectives, which HCCL's manual forbids.",
    "Make a group for dispatch and combine alone.",
)
OTHER_GROUP = Refusal(
    "hccl.group-size", "the group's own size and rank", "Take them from that group."
)
GLOBAL_BATCH = Refusal(
    "moe-distribute.global-batch",
    "a global_bs of 0, or of the largest batch times the group's size",
    "Pass that product on every rank.",
)
FUSED_OPERAND = Refusal(
    "hccl.fused-operand",
    "a left operand that is no transposed view, and no bias in a reduce-scatter",
    "Call contiguous() on it, or add the bias afterwards.",
)
ONLY_A3 = Refusal(
    "dispatch-ffn-combine.chip",
    "an Atlas A3, the only series that vLLM-Ascend builds the operator for",
    "Set enable_fused_mc2 to 0, or simulate an A3 with --chip=Ascend910_9391.",
)
FUSED_LISTS = Refusal(
    "dispatch-ffn-combine.lists",
    "weights, their scales if they are quantised, and their biases if they are int4",
    "Put one tensor for all experts in each list, or one for each expert.",
)
DROPPED_ROWS = Check(
    "dispatch-ffn-combine.dropped-rows",
    "warning",
    "A rank is sent more rows than max_output_size, and the rest add nothing to their tokens.",
    "Raise max_output_size to the choices of all ranks' tokens, or use smaller batches.",
)
MEGA_LIMITS = Refusal(
    "mega-moe.limits",
    "sizes that an Atlas A3 takes, and experts that divide evenly among the ranks",
    "Change that size, or set enable_fused_mc2 to 0 or 1.",
)
MEGA_BUFFER = Refusal(
    "mega-moe.buffer",
    "a buffer that has not been destroyed, and was made for the call's sizes",
    "Make the buffer for this layer and for the largest batch, with the same sizes on every rank.",
)
MEGA_WEIGHTS = Refusal(
    "mega-moe.weights",
    "a matrix for each expert, with a scale if it is quantised, and a bias if it is int4",
    "Give each list one tensor for each expert, and pack int4 two to an int8.",
)
MEGA_DROPPED_ROWS = Check(
    "mega-moe.dropped-rows",
    "warning",
    "A rank is sent more rows than max_recv_token_num, so some add nothing to their tokens. The "
    "device may drop other rows than those dropped here.",
    "Pass 0, which is room for every row. In vLLM-Ascend, leave mega_moe_max_tokens unset.",
)
