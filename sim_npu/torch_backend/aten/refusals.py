"""What the device refuses of PyTorch's own operators, and what is reported of them."""

from dataclasses import replace

from sim_npu.errors import AclStatus, Check, Refusal

NO_KERNEL = Refusal(
    "aten.dtype",
    "a dtype that one of PyTorch's operators has a kernel for",
    "Compute in float32, float16 or bfloat16, or on the CPU.",
    AclStatus.ACLNN_ERR_PARAM_INVALID,
)
NO_FLOAT8 = Refusal(
    "aten.dtype",
    "no float8 in one of PyTorch's operators, or in a copy within the device",
    "These chips can only hold float8. Convert it on the CPU, or move it as view(torch.uint8).",
    AclStatus.ACLNN_ERR_INNER_NULLPTR,
)
MANY_AXES = Refusal(
    "aten.axes",
    "at most 8 axes in a strided copy",
    "Merge axes, or drop those of size 1, before permuting.",
    AclStatus.ACLNN_ERR_PARAM_INVALID,
)
CHANNELS_LAST = Refusal(
    "aten.memory-format",
    "the contiguous or the preserved memory format",
    "The device has no channels-last layout, so leave memory_format out.",
    AclStatus.ACL_ERROR_API_NOT_SUPPORT,
)
UNSAFE_AUTOCAST = Refusal(
    "aten.autocast",
    "no binary_cross_entropy under autocast",
    "Give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, with no sigmoid.",
    AclStatus.ACL_ERROR_API_NOT_SUPPORT,
)
CAPTURED_WAIT = Refusal(
    "capture.uncapturable",
    "no operator of PyTorch's in a capture that waits for the stream",
    "Move it out of the capture, use torch.where for masks, and give output_size.",
    AclStatus.ACL_ERROR_RT_STREAM_CAPTURED,
)
CAPTURED_COPY = replace(
    CAPTURED_WAIT,
    text="no operator of PyTorch's in a capture that copies to or from the host",
    fix="Move it out of the capture, and keep indices on the device.",
    status=AclStatus.ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
)
CAPTURED_ROUTE = replace(
    CAPTURED_WAIT,
    text="no bernoulli or randperm in a capture, and NZ operands only for matrix products",
    fix="Move it out of the capture. Draw with torch.rand, and cast NZ operands to ND beforehand.",
    status=AclStatus.ACL_ERROR_API_NOT_SUPPORT,
)
NO_DOUBLE = Check(
    "aten.double",
    "warning",
    "A tensor on the device is cast to float64, which gives float32, there and here.",
    "Move it to the CPU first.",
)
HOST_ROUTE = Check(
    "aten.host-fallback",
    "warning",
    "One of PyTorch's operators has no kernel, so it will fall back to run on the CPU.",
    "That waits for the stream and cannot be captured. Use other operators where it matters.",
)
SLOW_ROUTE = Check(
    "aten.ai-cpu",
    "warning",
    "One of PyTorch's operators runs on the chip's AI CPU, which is many times slower.",
    "Cast the keys to float32 if they are below 2**24.",
)
