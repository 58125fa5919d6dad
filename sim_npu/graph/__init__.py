"""Graphs of operators, which launch through `Operation` as one operator does."""

from sim_npu.graph.analysis import plan_memory, raw_tensors
from sim_npu.graph.builder import GraphBuilder
from sim_npu.graph.graph import Graph
from sim_npu.graph.planner import MemoryPlan, Placement
from sim_npu.graph.raw_tensor import RawType

__all__ = [
    "Graph",
    "GraphBuilder",
    "MemoryPlan",
    "Placement",
    "RawType",
    "plan_memory",
    "raw_tensors",
]
