"""Graphs of operators, which launch through `Operation` as one operator does."""

from sim_npu.graph.analysis import listing, plan_memory, raw_tensors
from sim_npu.graph.builder import GraphBuilder
from sim_npu.graph.graph import Graph, GraphOperator
from sim_npu.graph.planner import MemoryPlan, Placement
from sim_npu.graph.raw_tensor import RawTensor, RawType

__all__ = [
    "Graph",
    "GraphBuilder",
    "GraphOperator",
    "MemoryPlan",
    "Placement",
    "RawTensor",
    "RawType",
    "listing",
    "plan_memory",
    "raw_tensors",
]
