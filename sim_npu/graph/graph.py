"""Graphs: nodes in execution order, which together are one operator."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import Check, Status
from sim_npu.gate import Call, Rule, Signature, Slot, Stage, require
from sim_npu.gate.signature import Problem
from sim_npu.graph import analysis, execution
from sim_npu.graph.nodes import Structure
from sim_npu.ops import Operator
from sim_npu.ops.define.protocol import Arrays, Tolerance
from sim_npu.ops.define.samples import normal
from sim_npu.tensor import DType, TensorDesc

MAX_TENSORS, MAX_NODES, MAX_DEPTH = 256, 1024, 16
_NAME = re.compile(r"[A-Za-z0-9_]{0,128}")


@dataclass(frozen=True, kw_only=True)
class GraphOperator(Operator):
    """An operator whose parameters describe a graph. Subclasses build it in `graph`."""

    checks: ClassVar[tuple[Check, ...]] = execution.CHECKS
    reuses_plan: ClassVar[bool] = False  # A node's plan may depend on host data.

    def graph(self) -> "Graph":
        raise NotImplementedError

    @cached_property
    def _graph(self) -> "Graph":
        return self.graph()

    def creation_rules(self) -> Iterator[Rule]:
        yield from _structure_rules(self._graph)

    def signature(self) -> Signature:
        return replace(_signature(self._graph), name=self.name)

    def instantiate(self, device: Device) -> Operator:
        return execution.Instance(self._graph, device, self)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return self.instantiate(Device(call.chip)).infer(call)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return execution.Instance(self._graph, Device(), self).reference(inputs)

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        """By RMS, since one node's rounding may fall the other way and the next amplify it."""
        bf16 = any(desc.dtype is DType.BF16 for desc in descs.values())
        return Tolerance(2**-6 if bf16 else 2**-8, "rms")


@dataclass(frozen=True, kw_only=True)
class Graph(Structure, GraphOperator):
    """Made by `GraphBuilder` or `load_graph`, and launched through `Operation` as any operator.

    Tensors go by name; those that are neither inputs nor outputs are internal. `infer_function`
    replaces the nodes at infer-shape. The value `"chunks"` asks the nodes and, unlike the device's
    default, takes chunks into account.
    """

    def __post_init__(self) -> None:
        """Its fields are not ATB parameters; the creation rules judge them."""

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return analysis.listing(self)

    def graph(self) -> "Graph":
        return self

    def to_json(self) -> dict[str, Any]:
        """The sizes alone, as ATB dumps a graph's parameters. `save_graph` has the rest."""
        sizes = {"inTensorNum": self.inputs, "outTensorNum": self.outputs, "nodes": self.nodes}
        return {"name": self.name} | {key: len(items) for key, items in sizes.items()}

    @cached_property
    def depth(self) -> int:
        inner = (node.operator for node in self.nodes)
        return 1 + max((g._graph.depth for g in inner if isinstance(g, GraphOperator)), default=0)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: one for each dynamic axis. Floats are normal and integers zero, as declared."""
        descs = self.input_descs(**dict.fromkeys(self.dynamic_axes, 4) | sizes)
        return {
            name: normal(rng, desc.shape, desc.dtype.numpy, desc.dtype.numpy.kind not in "iub")
            for name, desc in zip(self.input_names, descs, strict=True)
            if not desc.is_empty
        }


def _structure_rules(graph: Graph) -> Iterator[Rule]:
    def rule(name: str, text: str, got: Problem, fix: str) -> Rule:
        status = Status.ERROR_INVALID_GRAPH
        return require(name, text, lambda _: got, fix, status=status, stage=Stage.CREATE)

    text = "a name of at most 128 letters, digits and underscores"
    yield rule(
        "graph.name", text, not _NAME.fullmatch(graph.title) and repr(graph.title), "Rename it."
    )
    counts = [len(each) for each in (graph.inputs, graph.outputs, graph.internals, graph.nodes)]
    yield rule(
        "graph.size",
        f"at most {MAX_TENSORS} inputs, outputs and internal tensors each, and {MAX_NODES} nodes",
        (max(counts[:3]) > MAX_TENSORS or counts[3] > MAX_NODES) and ", ".join(map(str, counts)),
        "Nest a part of it as a graph of its own.",
    )
    deep = graph.depth > MAX_DEPTH and f"{graph.depth}"
    yield rule("graph.depth", f"at most {MAX_DEPTH} levels of nesting", deep, "Flatten it.")
    outer = [*graph.input_names, *graph.outputs]
    twice = next((f"{name!r} twice" for name in outer if outer.count(name) > 1), None)
    yield rule("graph.names", "a name of its own for each input and output", twice, "Rename one.")
    known = set(graph.input_names)
    for index, node in enumerate(graph.nodes):
        where = node.label(index)
        yield from (_in_node(where, each) for each in node.operator.creation_rules())
        signature = node.operator.signature()
        wanted, given = (f"{len(x.inputs)} and {len(x.outputs)}" for x in (signature, node))
        yield rule(
            "graph.node-slots",
            "as many inputs and outputs in each node as its operator has",
            wanted != given and f"{given} in {where}, which has {wanted}",
            "Give None for an absent optional input.",
        )
        early = next((name for name in node.reads if name not in known), None)
        yield rule(
            "graph.order",
            "each node to read only graph inputs and what earlier nodes wrote",
            early is not None and f"{early!r} in {where}",
            "List nodes in execution order; a graph has no cycles.",
        )
        known.update(node.outputs)
    unwritten = next((repr(name) for name in graph.outputs if name not in known), None)
    text = "a node that writes each output"
    yield rule("graph.unwritten", text, unwritten and f"none for {unwritten}", "Add one.")


def _in_node(where: str, rule: Rule) -> Rule:
    return replace(rule, problem=lambda call: (found := rule.problem(call)) and f" {where}{found}")


def _signature(graph: Graph) -> Signature:
    """A graph has no table of its own; its slots take their traits from the nodes that use them."""
    uses: dict[str, list[Slot]] = {name: [] for name in (*graph.input_names, *graph.outputs)}
    in_place: dict[str, str] = {}
    for node in graph.nodes:
        signature = node.operator.signature()
        views = dict(zip(signature.slots, node.inputs, strict=False))
        for name, view in views.items():
            if view is not None and view.tensor in uses:
                uses[view.tensor].append(signature.slots[name])
        for slot, name in zip(signature.outputs, node.outputs, strict=True):
            source = views[slot.in_place] if slot.in_place else None
            if source is not None and source.tensor in graph.input_names:
                in_place[name] = source.tensor
    inputs = tuple(
        Slot(
            each.name,
            f"[{', '.join(map(str, each.shape))}], {each.dtype}",
            None,
            each.format,
            host=bool(uses[each.name]) and all(slot.host for slot in uses[each.name]),
            optional=any(slot.optional for slot in uses[each.name]),
        )
        for each in graph.inputs
    )
    names = graph.input_names
    outputs = tuple(
        Slot(name, "as inferred", None, in_place=in_place.get(name), may_alias=names)
        for name in graph.outputs
    )
    mutated = tuple({name: 0 for node in graph.nodes for name in node.outputs if name in names})
    return Signature(graph.name, inputs, outputs, table=({},), mutated=mutated, in_steps=True)
