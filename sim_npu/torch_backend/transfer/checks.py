"""What Mooncake lets pass over TCP, and its Ascend transport does not."""

from sim_npu.errors import Check

ALIGNMENT, MOST_REGIONS = 2 << 20, 256
STALL_SECONDS = 60

OPEN_NETWORK = Check(
    "transfer.open-network",
    "error",
    "Mooncake is started where other machines can reach it. It listens on every interface, and "
    "lets anybody read and write registered memory.",
    "Run the program with sim-npu exec --loopback.",
)
NO_DEVICE_SET = Check(
    "transfer.no-device",
    "error",
    "Mooncake's Ascend transport is started in a thread that has not set a device.",
    "Call torch.npu.set_device in that thread first.",
)
MISALIGNED = Check(
    "transfer.alignment",
    "error",
    "Registered device memory does not start on a 2 MiB boundary, as the link inside a server "
    "needs unless HCCL_INTRA_ROCE_ENABLE is 1.",
    "Allocate 2 MiB more, and register from the first multiple of 2 MiB after data_ptr().",
)
TOO_MANY = Check(
    "transfer.regions",
    "error",
    f"A process registers more than {MOST_REGIONS} regions.",
    "Put the tensors in fewer allocations, and register each allocation once.",
)
OUTRUN = Check(
    "transfer.outruns-allocation",
    "error",
    "A region or a transfer goes past the end of the allocation in which it starts.",
    "Give its size in bytes, counted from its own address.",
)
RELEASED = Check(
    "transfer.released",
    "error",
    "Memory is freed or asleep while it is registered with Mooncake.",
    "Unregister it before it is freed or sleeps, and register it again only after it has woken.",
)
UNREGISTERED = Check(
    "transfer.unregistered",
    "error",
    "A transfer uses local memory that does not lie within one registered region.",
    "Check the address, and register its memory with that engine first.",
)
DEAD_PEER = Check(
    "transfer.dead-peer",
    "error",
    f"One of a run's Mooncake peers is killed, and the others launch nothing for {STALL_SECONDS} "
    "seconds. The run is then stopped.",
    "Find out what killed it. Allow this rule if the others are meant to idle meanwhile.",
)
FAILED = Check(
    "transfer.failed",
    "warning",
    "A transfer fails, so that its destination holds anything.",
    "The program must not use the destination until it has written it again.",
)
