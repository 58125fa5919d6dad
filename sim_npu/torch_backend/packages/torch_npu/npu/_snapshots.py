"""The segments of the caching allocator, and the blocks in each.

Sizes and their order are the allocator's. A live block has its tensor's address, but tensors do not
lie side by side on the host, so a segment and a free block have none.
"""

import collections
from collections.abc import Iterator
from typing import Any

from sim_npu.device.memory.accounts import Memory
from sim_npu.device.memory.allocator import Arena, Segment, segment_size
from sim_npu.device.memory.segments import Mapped
from sim_npu.torch_backend import backend
from torch_npu.npu._figures import Figures
from torch_npu.npu.pools import described

_NAME = "memory_snapshot"


def _segment(index: int, segment: Segment, arena: Arena, live: list[Any]) -> Figures:
    blocks: dict[int, dict[str, Any]] = {
        start: {"size": stop - start, "requested_size": 0, "state": "inactive"}
        for start, stop in segment.stops.items()
    }
    used = segment.size - sum(each["size"] for each in blocks.values())
    for buffer in live:
        _, start, stop = buffer.lease.block
        blocks[start] = {"size": stop - start, "requested_size": buffer.nbytes}
        blocks[start] |= {"state": "active_allocated", "address": buffer.memory.ctypes.data}
    entries = {
        "device": index,
        "stream": arena.stream.id,
        "segment_type": "small" if segment.size == segment_size(1) else "large",
        "total_size": segment.size,
        **dict.fromkeys(("allocated_size", "active_size"), used),
        "requested_size": sum(each.nbytes for each in live),
        "blocks": [Figures(_NAME, blocks[start]) for start in sorted(blocks)],
    }
    return Figures(_NAME, entries)


def _segments(memory: Memory) -> Iterator[dict[str, Any]]:
    buffers, arenas = memory.layout()
    live = collections.defaultdict(list)
    for each in buffers:
        if not isinstance(segment := each.lease.block[0], Mapped):
            arenas[segment] = each.lease.arena
            live[segment].append(each)
    for segment in sorted(arenas, key=lambda each: each.serial):
        yield _segment(memory.index, segment, arenas[segment], live[segment])
    yield from map(described, memory.user_pools.segments.copy().values())


def memory_snapshot() -> list[dict[str, Any]]:
    """Of all devices."""
    return [x for _, each in sorted(backend.active.devices.items()) for x in _segments(each.memory)]
