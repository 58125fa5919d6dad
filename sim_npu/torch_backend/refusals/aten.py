"""What the device refuses of PyTorch's own operators, and what is reported of them."""

from sim_npu.errors import Check

UNLISTED_DTYPE = Check(
    "aten.dtype",
    "warning",
    "One of PyTorch's operators gets a dtype that the device does not list for it, and may refuse "
    "with 161002. Here it runs.",
    "Compute in float32, float16 or bfloat16, or on the CPU.",
)
NO_DOUBLE = Check(
    "aten.double",
    "warning",
    "A tensor on the device is cast to float64, for which the device gives float32.",
    "Move it to the CPU first.",
)
MANY_AXES = Check(
    "aten.axes",
    "warning",
    "A strided copy has more than 8 axes, which the device refuses.",
    "Merge axes, or drop those of size 1, before permuting.",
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
UNCAPTURABLE = Check(
    "capture.uncapturable",
    "warning",
    "A capture has one of PyTorch's operators that the device refuses there.",
    "Move it out of the capture, keep indices on the device, and use torch.where for masks.",
)
