"""The memory of the fullest device, and how many sequences it has room for."""

from typing import NamedTuple

from sim_npu._config import hccl_buffer_bytes
from sim_npu.runtime.context import DEFAULT_POOL_BYTES
from sim_npu.serving.sizing.caches import cache_bytes
from sim_npu.serving.sizing.deployment import Deployment
from sim_npu.serving.sizing.weights import weight_bytes

UTILIZATION = 0.92
"""vLLM's default `gpu_memory_utilization`."""


class Memory(NamedTuple):
    """In bytes, but for `sequences`."""

    budget: int
    """vLLM's share of what the device offers."""
    weights: int
    workspace: int
    buffers: int
    sequence: int
    """The cache of one."""

    @property
    def room(self) -> int:
        """For the cache."""
        return max(self.budget - self.weights - self.workspace - self.buffers, 0)

    @property
    def sequences(self) -> int:
        return self.room // self.sequence


def fullest(d: Deployment, offered: int) -> Memory:
    """Of the stage that has room for the fewest sequences."""
    has_experts = any(layer.experts for layer in d.model.layers)
    experts = d.stage_devices if has_experts and d.expert_parallel else 1
    groups = sum(size > 1 for size in (d.tensor, d.data, d.pipeline, experts))
    buffers, workspace = 2 * groups * hccl_buffer_bytes(), DEFAULT_POOL_BYTES
    budget = int(offered * d.utilization)
    stages = (
        Memory(budget, weight_bytes(d, stage), workspace, buffers, cache_bytes(d, stage))
        for stage in d.stages
    )
    return min(stages, key=lambda each: (each.sequences, -each.weights))
