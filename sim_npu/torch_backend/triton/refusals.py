"""What Triton-Ascend refuses. `explain` reads this, so it needs neither Triton nor torch."""

from sim_npu.errors import AclStatus, Refusal

UNIFIED_BUFFER = Refusal(
    "triton.unified-buffer",
    "a Triton kernel whose live blocks fit in the unified buffer",
    'The device\'s compiler fails with "ub overflow". Use smaller blocks, and loop over them.',
)
FLOAT64 = Refusal(
    "triton.float64",
    "a Triton kernel without float64 values",
    "The device has no float64. Use float32, and keep constants within its range.",
)
FLOAT8 = Refusal(
    "triton.float8",
    "a Triton kernel without float8 values",
    "This chip has no float8. Use a 16-bit float, or move the bytes as int8.",
)
BOOLEAN_CUMSUM = Refusal(
    "triton.boolean-cumsum",
    "a block of numbers in tl.cumsum",
    "The device cannot scan booleans. Cast them first, with .to(tl.int32).",
)
GRID = Refusal(
    "triton.grid",
    "a Triton grid of 1 to 65535 programs in all",
    "Launch fewer programs that each loop over the work, or set TRITON_ALL_BLOCKS_PARALLEL=1.",
    AclStatus.ACL_ERROR_RT_PARAM_INVALID,
)
