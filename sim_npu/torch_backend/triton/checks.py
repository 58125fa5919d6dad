"""What a Triton kernel can do wrong. `explain` reads this, so it needs neither Triton nor torch."""

from sim_npu.errors import Check

STRAY_STORE = Check(
    "triton.stray-store",
    "error",
    "A Triton kernel writes outside its tensor's storage.",
    "The device would overwrite other memory or fault. Mask the store, or enlarge the tensor.",
)
STRAY_LOAD = Check(
    "triton.stray-load",
    "warning",
    "A Triton kernel reads outside its tensor's storage, though it may discard what it reads.",
    "The device would read other memory or fault. Mask the load.",
)
STRAY_VALUE = Check(
    "triton.stray-value",
    "error",
    "A Triton kernel reads outside its tensor's storage, and what it reads reaches a result.",
    "That result is undefined. Mask the load, and give the masked lanes a value with `other`.",
)
PAGEABLE = Check(
    "triton.host-tensor",
    "error",
    "A Triton kernel uses a host tensor that is not pinned.",
    "The device cannot reach pageable memory. Move the tensor with .npu(), or pin it.",
)
TIGHT_BUFFER = Check(
    "triton.tight-buffer",
    "warning",
    "A Triton kernel's blocks fit in the unified buffer only if the compiler arranges them well.",
    'The device\'s compiler may fail with "ub overflow". Use smaller blocks, or multibuffer=False.',
)
