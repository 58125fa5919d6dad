"""Paged MLA over many devices, split by heads, by batch and by context."""

from sim_npu.parallel.hosts import PeerError, join, leave, within
from sim_npu.parallel.mesh import make_mesh, simulate_devices
from sim_npu.parallel.program import ShardedLaunch
from sim_npu.parallel.shards import Shard, split

__all__ = [
    "PeerError",
    "Shard",
    "ShardedLaunch",
    "join",
    "leave",
    "make_mesh",
    "simulate_devices",
    "split",
    "within",
]
