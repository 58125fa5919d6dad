"""Graphs to and from plain data. It holds no code, and operators are found by name alone."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from sim_npu import ops
from sim_npu.device import Device
from sim_npu.errors import LaunchError
from sim_npu.graph.analysis import raw_tensors
from sim_npu.graph.graph import MAX_DEPTH, MAX_NODES, MAX_TENSORS, Graph, GraphOperator
from sim_npu.graph.nodes import Input, Node, Reshape, View
from sim_npu.graph.raw_tensor import RawTensor
from sim_npu.ops.define import registry
from sim_npu.tensor import DType, Format

FORMAT, VERSION = "sim-npu-graph", 1
MAX_TOTAL_NODES = 4096
"""Over all levels, with a nested graph counted at each use, since nesting multiplies."""

_MAX_RANK, _MAX_NAME = 8, 256
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_T = TypeVar("_T")


def to_dict(graph: GraphOperator, device: Device | None = None) -> dict[str, Any]:
    """What `from_dict` reads. An operator that builds a graph is stored as that graph."""
    if not isinstance(graph, GraphOperator):
        raise TypeError(f"Expected a graph, got {type(graph).__name__}. Use GraphBuilder.build.")
    _require_data(graph.graph(), _Budget(), 1)
    return {"format": FORMAT, "version": VERSION, "graph": _graph_dict(graph.graph(), device)}


def from_dict(document: Any, device: Device | None = None) -> Graph:
    """A graph that `device` would create. Anything else is a `ValueError` that names the place."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'Expected a saved graph: an object whose "format" is "{FORMAT}".')
    top = _Value(document, "")
    if (version := top["version"].of(int)) != VERSION:
        fix = "Upgrade sim-npu to read it." if version > VERSION else "Save the graph again."
        raise top["version"].error(f"expected format version {VERSION}, got {version}. {fix}")
    top.only("format", "version", "graph")
    reader = _Reader()
    graph = reader.graph(top["graph"], 1)
    for value, each in reader.graphs:  # Only now, so that the limits are checked before any work.
        _verify(value, each, device)
    return graph


class _Budget:
    """Stops a walk over nested graphs before its cost can grow exponentially."""

    def __init__(self) -> None:
        self._nodes = 0

    def spend(self, nodes: int, depth: int) -> None:
        self._nodes += nodes
        if depth > MAX_DEPTH:
            raise ValueError(f"Graphs are nested over {MAX_DEPTH} levels deep. Flatten them.")
        if self._nodes > MAX_TOTAL_NODES:
            raise ValueError(
                f"A saved graph holds at most {MAX_TOTAL_NODES} nodes, counting a nested graph at "
                "each use. Save its parts separately."
            )


def _require_data(graph: Graph, budget: _Budget, depth: int) -> None:
    budget.spend(len(graph.nodes), depth)
    if callable(graph.infer_function):
        raise ValueError(
            f"{graph.name} cannot be saved: its infer function is Python code. "
            'Build it with infer="chunks" or with none.'
        )
    for index, node in enumerate(graph.nodes):
        for view in filter(None, node.inputs):
            if not isinstance(view.reshape, Reshape | None):
                raise ValueError(
                    f"{graph.name} cannot be saved: {node.label(index)} reshapes {view.tensor!r} "
                    'with Python code. Give dims such as ("d0*d1", -1) instead.'
                )
        if isinstance(node.operator, GraphOperator):
            _require_data(node.operator.graph(), budget, depth + 1)


def _graph_dict(graph: Graph, device: Device | None) -> dict[str, Any]:
    inputs = [
        {"name": i.name, "dtype": str(i.dtype), "shape": list(i.shape), "format": str(i.format)}
        for i in graph.inputs
    ]
    return {
        "name": graph.title,
        "inputs": inputs,
        "outputs": list(graph.outputs),
        **({"infer": graph.infer_function} if graph.infer_function else {}),
        "nodes": [_node_dict(node, device) for node in graph.nodes],
        "tensors": [tensor.to_json() for tensor in raw_tensors(graph, device).values()],
    }


def _node_dict(node: Node, device: Device | None) -> dict[str, Any]:
    record: dict[str, Any] = {"name": node.name} if node.name else {}
    if isinstance(node.operator, GraphOperator):
        record["graph"] = _graph_dict(node.operator.graph(), device)
    else:
        record |= {"operator": node.operator.name, "params": node.operator.to_json()}
    inputs = [view and _view_dict(view) for view in node.inputs]
    return record | {"inputs": inputs, "outputs": list(node.outputs)}


def _view_dict(view: View) -> str | dict[str, Any]:
    record: dict[str, Any] = {}
    if isinstance(view.reshape, Reshape):
        record["reshape"] = list(view.reshape.dims)
    if (view.count, view.index) != (1, 0):
        record["chunk"] = {"count": int(view.count), "index": int(view.index)}
    return {"tensor": view.tensor, **record} if record else view.tensor


@dataclass(frozen=True)
class _Value:
    """A JSON value that knows its place, such as `graph.nodes[2].inputs`."""

    data: Any
    place: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place or 'top level'}: {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            raise self.error(f"{error.message} [{error.rule}]") from error
        except (ValueError, OverflowError) as error:
            raise self.error(str(error)) from error

    def of(self, kind: type[_T]) -> _T:
        got = self.data
        if type(got) is not kind:
            raise self.error(f"expected {_KINDS[kind]}, got {reprlib.repr(got)}.")
        if isinstance(got, int) and got.bit_length() > 63:
            raise self.error("expected an integer that fits int64.")
        if isinstance(got, str) and len(got) > _MAX_NAME:
            raise self.error(f"expected at most {_MAX_NAME} characters, got {len(got)}.")
        return got

    def only(self, *keys: str) -> None:
        for key in self.of(dict):
            if key not in keys:
                raise self.error(f"unknown key {reprlib.repr(key)}. Use: {', '.join(keys)}.")

    def __contains__(self, key: str) -> bool:
        return key in self.of(dict)

    def __getitem__(self, key: str) -> "_Value":
        if key not in self:
            raise self.error(f"the key {key!r} is missing.")
        return self.get(key, None)

    def get(self, key: str, default: Any) -> "_Value":
        return _Value(self.of(dict).get(key, default), f"{self.place}.{key}".lstrip("."))

    def items(self, limit: int) -> list["_Value"]:
        if len(self.of(list)) > limit:
            raise self.error(f"expected at most {limit} items, got {len(self.data)}.")
        return [_Value(item, f"{self.place}[{index}]") for index, item in enumerate(self.data)]

    def names(self) -> tuple[str, ...]:
        return tuple(item.of(str) for item in self.items(MAX_TENSORS))

    def dims(self) -> tuple[int | str, ...]:
        items = self.items(_MAX_RANK)
        return tuple(dim.of(str) if isinstance(dim.data, str) else dim.of(int) for dim in items)

    def parsed(self, parse: Callable[[str], _T]) -> _T:
        text = self.of(str)
        with self.blamed():
            return parse(text)


class _Reader:
    def __init__(self) -> None:
        self._budget = _Budget()
        self.graphs: list[tuple[_Value, Graph]] = []
        """Innermost first, so that an error is blamed on the graph that has it."""

    def graph(self, value: _Value, depth: int) -> Graph:
        value.only("name", "inputs", "outputs", "infer", "nodes", "tensors")
        nodes, infer = value["nodes"].items(MAX_NODES), value.get("infer", None)
        self._budget.spend(len(nodes), depth)
        if infer.data not in (None, "chunks"):
            raise infer.error(f'expected "chunks" or null, got {reprlib.repr(infer.data)}.')
        graph = Graph(
            title=value.get("name", "").of(str),
            inputs=tuple(map(_input, value["inputs"].items(MAX_TENSORS))),
            outputs=value["outputs"].names(),
            nodes=tuple(self._node(node, depth) for node in nodes),
            infer_function=infer.data,
        )
        self.graphs.append((value, graph))
        return graph

    def _node(self, value: _Value, depth: int) -> Node:
        nested = "graph" in value
        value.only("name", *(["graph"] if nested else ["operator", "params"]), "inputs", "outputs")
        return Node(
            self.graph(value["graph"], depth + 1) if nested else _operator(value),
            tuple(map(_view, value["inputs"].items(MAX_TENSORS))),
            value["outputs"].names(),
            value.get("name", "").of(str),
        )


def _input(value: _Value) -> Input:
    value.only("name", "dtype", "shape", "format")
    shape = value["shape"].dims()
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise value["shape"].error(f'expected sizes, or names such as "T", got {list(shape)}.')
    dtype, format = value["dtype"].parsed(DType.of), value.get("format", "nd").parsed(Format.of)
    return Input(value["name"].of(str), dtype, shape, format)


def _operator(node: _Value) -> ops.Operator:
    """Stricter than ATB's reader, which would drop a misspelt key and wrap an integer."""
    kind, params = node["operator"].parsed(registry.find), node.get("params", {})
    if issubclass(kind, GraphOperator):
        raise node.error(f'{kind.__name__} builds a graph. Give that under the key "graph".')
    given = params.of(dict)
    with params.blamed():
        operator = kind.from_json(given)
    _require_kept(params, operator.to_json())
    return operator


def _require_kept(given: _Value, read: Any) -> None:
    if isinstance(read, dict):  # Some operators group their parameters.
        given.only(*read)
        for key in given.data:
            _require_kept(given[key], read[key])
    elif given.data != read:
        raise given.error(f"{reprlib.repr(given.data)} would be read as {read}.")


def _view(value: _Value) -> View | None:
    if value.data is None:
        return None
    if isinstance(value.data, str):
        return View(value.of(str))
    value.only("tensor", "reshape", "chunk")
    reshape = None
    if "reshape" in value:
        dims = value["reshape"].dims()
        with value["reshape"].blamed():
            reshape = Reshape(dims)
    chunk = value.get("chunk", {"count": 1, "index": 0})
    chunk.only("count", "index")
    return View(value["tensor"].of(str), reshape, chunk["count"].of(int), chunk["index"].of(int))


def _verify(value: _Value, graph: Graph, device: Device | None) -> None:
    """Creates the graph and infers its tensors, which the records, if given, must agree with."""
    with value.blamed():
        inferred = list(raw_tensors(graph, device).values())
    if "tensors" not in value:
        return
    fix = 'If the graph was edited on purpose, remove "tensors".'
    records = value["tensors"].items(3 * MAX_TENSORS)
    if len(records) != len(inferred):
        raise value["tensors"].error(f"expected {len(inferred)} records, got {len(records)}. {fix}")
    for record, tensor in zip(records, inferred, strict=True):
        with record.blamed():
            saved = RawTensor.from_json(record.data).to_json()
        for key, wanted in ({"actual_rawmagic": None} | tensor.to_json()).items():
            if saved.get(key) != wanted:
                got = f"{key} is {reprlib.repr(saved.get(key))}"
                raise record.error(f"{got}, but the graph gives {tensor}. {fix}")
