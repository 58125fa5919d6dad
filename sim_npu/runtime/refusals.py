"""What the launch path refuses, whatever the operator."""

from functools import partial

from sim_npu.errors import Refusal, Status

_execute = partial(Refusal, phase="execute")

LAUNCH_MODE = Refusal("context.launch-mode", 'launch_mode "kernel" or "graph"', "Pass one of them.")
TILING_BLOCKS = Refusal("context.tiling-blocks", "32 to 1024 tiling blocks", "Leave the default.")
NO_STREAMS = Refusal("context.streams", "at least one stream", "Pass a list of streams.")

STREAM_ID = Refusal(
    "launch.stream-id",
    "a stream id that the context has",
    "Give the context more streams.",
    Status.ERROR_OUT_OF_HOST_MEMORY,
    "setup",
)
FROZEN_DESCS = Refusal(
    "replay.descriptors",
    "the captured descriptors, in graph launch mode",
    "Pad to the captured shapes, or use one operation for each shape.",
    Status.ERROR_INVALID_TENSOR_DIM,
    "setup",
)

NO_SETUP = _execute("launch.setup-first", "a successful setup", "Call setup first.")
NULL_STREAM = _execute(
    "launch.stream", "a stream", "Set context.streams = [device.default_stream]."
)
OTHER_CONTEXT = _execute("launch.context", "the context given to setup", "Pass the same one.")
WORKSPACE = _execute("launch.workspace", "enough workspace", "Allocate what setup returned.")
OTHER_COUNT = _execute("launch.count", "as many tensors as at setup", "Set up again.")
DATA_SIZE = _execute(
    "launch.data-size",
    "tensors of the sizes given to setup",
    "Allocate the tensor, and set up again if its shape has changed.",
)
NO_ADDRESS = _execute(
    "launch.address", "a buffer in each tensor", "Allocate it with device.empty or device.tensor."
)
