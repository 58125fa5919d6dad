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
    "error",
    "A Triton kernel reads outside the block that the allocator gave its tensor.",
    "The device may fault, even if those lanes are discarded. Mask the load.",
)
STRAY_VALUE = Check(
    "triton.stray-value",
    "error",
    "A Triton kernel reads outside a tensor or a block, and stores or steers by what it has read.",
    "That result is undefined. Mask the load, and give the masked lanes a value with `other`.",
)
STRAY_SLICE = Check(
    "triton.stray-slice",
    "error",
    "A Triton kernel inserts a slice outside its block.",
    "The device would overwrite other blocks. Keep the offsets inside the block.",
)
RACE = Check(
    "triton.race",
    "error",
    "One program of a Triton kernel changes memory that another reads or writes.",
    "Programs run at the same time, in no set order. Give each its own elements, use atomic "
    "operations, or launch twice.",
)
STUCK = Check(
    "triton.hang",
    "error",
    "A loop in a Triton kernel never ends, or waits for a program that has not begun.",
    "Only some programs run at once, so the device may hang. Do the later work in a second launch.",
)
ASSERTION = Check(
    "triton.assertion",
    "error",
    "A `tl.device_assert` fails in a kernel that is compiled for debugging.",
    "Mend what the kernel is given, or the assertion.",
)
IGNORED_ASSERTION = Check(
    "triton.ignored-assertion",
    "warning",
    "A `tl.device_assert` fails in a kernel that is not compiled for debugging.",
    "The device goes on. TRITON_DEBUG=1 or debug=True makes this an error, there and here.",
)
TILED = Check(
    "triton.nz-tensor",
    "error",
    "A Triton kernel uses a tensor in the FRACTAL_NZ format.",
    "On the device it would meet tiles, not rows. Cast the tensor to ND with npu_format_cast.",
)
PAGEABLE = Check(
    "triton.host-tensor",
    "error",
    "A Triton kernel is given a host tensor that is not pinned.",
    "The device cannot reach pageable memory. Move the tensor with .npu(), or pin it.",
)
INTEGER_GATHER = Check(
    "triton.integer-gather",
    "error",
    "A Triton kernel gives integers to `tl.gather`, which Triton-Ascend's manual rules out.",
    "Gather x.to(tl.float32, bitcast=True), and cast it back. Some builds of Triton-Ascend accept "
    "integers; if yours does, allow this finding.",
)
LOST_CARRY = Check(
    "triton.lost-carry",
    "error",
    "A loop in a Triton kernel copies one variable to another that began as the same value.",
    "Triton's compiler sees no change, so on the device the copy would keep its first value. Give "
    "each variable a first value of its own: call tl.zeros for each, or write b = a + 0 for b = a.",
)
TIGHT_BUFFER = Check(
    "triton.tight-buffer",
    "warning",
    "A Triton kernel's blocks fit in a core's buffers only if the compiler arranges them well.",
    'The device\'s compiler may fail with an error such as "ub overflow". Use smaller blocks, or '
    "multibuffer=False.",
)
