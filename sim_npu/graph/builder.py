"""Building a graph by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from sim_npu.device import Device
from sim_npu.errors import LaunchError, Refusal, Status
from sim_npu.graph.graph import MAX_TENSORS, Graph
from sim_npu.graph.nodes import InferFunction, Input, Node, Reshape, Shape, View
from sim_npu.ops import Operator
from sim_npu.runtime import Launcher
from sim_npu.tensor import DType, Format

NOT_AN_OPERATOR = Refusal(
    "graph.operator", "an operator or a graph for a node", "Pass one.", phase="create"
)
TOO_MANY_NAMES = Refusal(
    "graph.size",
    "few enough names of each kind in a builder",
    "Nest a part of it.",
    Status.ERROR_INVALID_IN_TENSOR_NUM,
    "create",
)


class GraphBuilder:
    """Collects inputs and nodes. A tensor is its name, and a view of one is a `View`.

    `device` is only asked whether it would create the nodes; by default it is the default chip.
    """

    def __init__(self, name: str = "", device: Device | None = None) -> None:
        self._graph, self._device = Graph(title=name), device or Device()

    def input(self, name: str, dtype: Any, shape: Sequence[int | str], format: Any = "nd") -> str:
        """Declares the next input. A dim that is a name, such as `"T"`, is bound at setup."""
        dims = tuple(dim if isinstance(dim, str) else int(dim) for dim in shape)
        dims = tuple("T" if dim == -1 else dim for dim in dims)
        declared = Input(name, DType.of(dtype), dims, Format.of(format))
        self._graph = replace(self._graph, inputs=(*self._graph.inputs, declared))
        return name

    def add(
        self,
        operator: Operator,
        *inputs: str | View | None,
        outputs: Sequence[str] | None = None,
        name: str = "",
    ) -> tuple[str, ...]:
        """Appends a node, and returns the names of its outputs.

        Unless `outputs` names them, an in-place output is its input, and the others are new.
        """
        if not isinstance(operator, Operator):
            got = type(operator).__name__
            raise NOT_AN_OPERATOR.error(f"Expected {NOT_AN_OPERATOR.text}, got {got}")
        views = tuple(each if each is None else _view(each) for each in inputs)
        node, nodes = Node(operator, views, (), name), self._graph.nodes
        try:
            signature = Launcher(operator, self._device).signature
        except LaunchError as error:
            problem = f"{self._graph.name} {node.label(len(nodes))}: {error.message}"
            raise LaunchError(problem, error.status, "create", error.rule) from None
        if outputs is None:
            given = dict(zip(signature.slots, views, strict=False))
            sources = [given.get(slot.in_place or "") for slot in signature.outputs]
            stem = name or f"{operator.name}{len(nodes)}"
            outputs = [
                source.tensor if source else f"{stem}.{slot.name}" if len(sources) > 1 else stem
                for slot, source in zip(signature.outputs, sources, strict=True)
            ]
        written = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        self._graph = replace(self._graph, nodes=(*nodes, replace(node, outputs=written)))
        return written

    @staticmethod
    def reshape(
        tensor: str | View, dims: Sequence[int | str] | Callable[[Shape], Sequence[int]]
    ) -> View:
        """A view with other dims: numbers, one -1, and products of old dims such as `"d0*d1"`.

        A function from old dims to new ones works too, but such a graph cannot be saved.
        """
        view = _view(tensor)
        if view != View(view.tensor):
            raise ValueError("Reshape a tensor once, and before taking a chunk of it.")
        return replace(view, reshape=dims if callable(dims) else Reshape(tuple(dims)))

    @staticmethod
    def chunk(tensor: str | View, count: int, index: int) -> View:
        """A view of part `index` of `count` equal parts along axis 0."""
        if _view(tensor).count != 1:
            raise ValueError("Take one chunk of a tensor, not a chunk of a chunk.")
        return replace(_view(tensor), count=count, index=index)

    def build(self, *outputs: str, infer: InferFunction | Literal["chunks"] | None = None) -> Graph:
        """The graph that returns `outputs`; see `Graph` for `infer`. An invalid one is refused."""
        if not all(isinstance(name, str) for name in outputs):
            raise ValueError("A graph's outputs are the names of tensors, not views of them.")
        graph = replace(self._graph, outputs=outputs, infer_function=infer)
        if max(map(len, (graph.inputs, graph.outputs, graph.internals))) > MAX_TENSORS:
            raise TOO_MANY_NAMES.error(f"{graph.name} has over {MAX_TENSORS} names of one kind")
        Launcher(graph, self._device)
        return graph


def _view(tensor: str | View) -> View:
    if not isinstance(tensor, str | View):
        raise TypeError(f"Expected a tensor's name or a view, got {tensor!r}. add() gives a tuple.")
    return View(tensor) if isinstance(tensor, str) else tensor
