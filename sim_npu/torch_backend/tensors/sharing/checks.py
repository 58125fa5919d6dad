"""What can go wrong with shared memory. `explain` reads this, so it needs no torch."""

from sim_npu.errors import Check, Refusal

HANDLE = Refusal(
    "ipc.handle",
    "the arguments that reduce_tensor gave, with a layout that fits their storage",
    "Pass them on as they are, and change only the device's index, which is at position 6.",
)
DANGLING = Check(
    "ipc.dangling",
    "error",
    "Another process's memory is used after that process has exited, has put it to sleep, or has "
    "dropped the tensor and a receiver of each of its handles has too.",
    "Keep the sending process and its tensor alive until every receiver has finished, and send a "
    "new handle after waking.",
)
RACE = Check(
    "ipc.race",
    "error",
    "A process writes shared memory that another uses, and the first has not waited for its work.",
    "Synchronize the stream before telling the other process to go on.",
)
