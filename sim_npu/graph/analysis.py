"""What can be said of a graph from its declared inputs: its RawTensors, listing and memory plan."""

import math
from collections.abc import Iterator

from sim_npu.device import Device
from sim_npu.graph.execution import Instance, last_written
from sim_npu.graph.nodes import Reshape, View
from sim_npu.graph.planner import MemoryPlan, raw_tensor
from sim_npu.graph.raw_tensor import RawTensor
from sim_npu.ops import Operator
from sim_npu.runtime import Launcher
from sim_npu.tensor import TensorDesc


def _instance(graph: Operator, device: Device | None) -> Instance:
    if not isinstance(instance := Launcher(graph, device or Device()).operator, Instance):
        raise TypeError(f"Expected a graph, got {graph.name}. Use GraphBuilder.build.")
    return instance


def plan_memory(
    graph: Operator, *, algorithm: str = "first-fit", device: Device | None = None, **sizes: int
) -> MemoryPlan:
    """The workspace that ATB would need, given a size for each dynamic axis. Nothing is allocated.

    The default `algorithm` is ATB's: the first free block that is large enough, taken whole.
    """
    instance = _instance(graph, device)
    return instance.memory_plan(instance.resolve(instance.graph.input_descs(**sizes)), algorithm)


def raw_tensors(graph: Operator, device: Device | None = None) -> dict[str, RawTensor]:
    """Every tensor by name, numbered as ATB does: inputs, outputs, then internal ones.

    A dim that follows a dynamic axis is -1. Such dims are found by inferring shapes at two sizes.
    """
    return _raw_tensors(_instance(graph, device))


def _raw_tensors(instance: Instance) -> dict[str, RawTensor]:
    own = instance.graph
    unit = math.lcm(16, *(view.count or 1 for node in own.nodes for view in node.inputs if view))

    def descs_at(size: int) -> dict[str, TensorDesc]:
        inputs = own.input_descs(**dict.fromkeys(own.dynamic_axes, size))
        written = last_written(instance.resolve(inputs))
        return written | dict(zip(own.input_names, inputs, strict=True))

    small, large, tensors = descs_at(unit), descs_at(2 * unit), {}
    for id, name in enumerate((*own.input_names, *own.outputs, *own.internals)):
        desc = small[name]
        shape = [a if a == b else -1 for a, b in zip(desc.shape, large[name].shape, strict=True)]
        tensors[name] = raw_tensor(TensorDesc(desc.dtype, shape, desc.format), name, id)
    for each in own.inputs:
        tensors[each.name].symbolic_shape = each.shape
    return tensors


def listing(graph: Operator, device: Device | None = None) -> str:
    """The graph in SSA form, followed by those that it nests."""
    return "\n".join(_lines(_instance(graph, device)))


def _lines(instance: Instance) -> Iterator[str]:
    graph, tensors, nested = instance.graph, _raw_tensors(instance), instance.nested

    def use(view: View | None) -> str:
        if view is None:
            return "none"
        text = tensors[view.tensor].ssa_string(show_type=False)
        if view.reshape is not None:
            text += f" as {view.reshape if isinstance(view.reshape, Reshape) else '[computed]'}"
        return text + (f" part {view.index} of {view.count}" if view.count != 1 else "")

    yield f"graph {graph.name} {{"
    for name in graph.input_names:
        yield f"  {tensors[name]} = input"
    for node in graph.nodes:
        results = ", ".join(str(tensors[name]) for name in node.outputs)
        call = f"{node.operator.name}({', '.join(map(use, node.inputs))})"
        comment = f"  // {node.name}" if node.name else ""
        settings = "" if node.operator in nested else _settings(node.operator)
        yield f"  {results} = {call}{settings}{comment}"
    yield f"  return {', '.join(use(View(name)) for name in graph.outputs)}"
    yield "}"
    for inner in nested.values():
        yield from _lines(inner)


def _settings(operator: Operator) -> str:
    """The parameters that differ from the defaults."""
    values, defaults = operator.to_json(), type(operator)().to_json()
    changed = [f"{key}={value}" for key, value in values.items() if value != defaults.get(key)]
    return f" {{{', '.join(changed)}}}" if changed else ""
