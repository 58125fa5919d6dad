"""A graph on a device: its nodes go through the one launch path."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import Check, Hazard, LaunchError, Phase, Refusal, Status
from sim_npu.gate import Call
from sim_npu.graph.nodes import Node, Structure, View
from sim_npu.graph.planner import MemoryPlan, Step, allocate
from sim_npu.ops import Operator
from sim_npu.ops.define.protocol import Arrays, Cost, Write
from sim_npu.runtime import Launch, Launcher, Plan, hazards
from sim_npu.runtime.plan import FirstRoute
from sim_npu.tensor import Buffer, DType, Format, Tensor, TensorDesc, VariantPack
from sim_npu.tensor.buffer import detached
from sim_npu.tensor.card import new_buffer

INFER_FUNCTION = Refusal(
    "graph.infer-function",
    "an infer function that describes every output",
    "It must give each output a shape, a dtype and a format.",
    Status.ERROR_GRAPH_INFERSHAPE_FUNC_FAIL,
    "infer_shape",
)
CHUNK_COUNT = Refusal(
    "graph.chunk-count",
    "a chunk count that divides axis 0",
    "It is the axis before any reshape that must divide.",
    phase="infer_shape",
    also="setup",
)
RESIZED = Check(
    "graph.reshape-size",
    "warning",
    "A reshape changes the number of elements.",
    "The device does not check this. Correct the new dims.",
)
CHUNK_INDEX = Check(
    "graph.chunk-index", "error", "A chunk's index is not below its count.", "Count from 0."
)
INPUT_CHUNK = Check(
    "graph.input-chunk",
    "warning",
    "A chunk of a graph's input or output, where the device reads part 0 whatever the index.",
    "The offset survives only on internal tensors. Use Split, or pass the parts separately.",
)
SECOND_EXECUTE = Check(
    "graph.second-execute",
    "error",
    "A graph with internal tensors is executed twice on one setup.",
    "The device uses wrong addresses then. Set up before every execute.",
)
CHECKS = (RESIZED, CHUNK_INDEX, INPUT_CHUNK, SECOND_EXECUTE)


class Resolved(NamedTuple):
    """A node with its descriptors."""

    node: Node
    launcher: Launcher
    inputs: list[TensorDesc]
    outputs: list[TensorDesc]
    sources: list[TensorDesc]
    """The tensors behind `inputs`, before reshapes and chunks."""


class _Plan(NamedTuple):
    steps: list[tuple[Resolved, Plan]]
    hazards: list[Hazard]


class Instance(Operator):
    """The graph of one `Operation`. What `plan` worked out stays here until the next."""

    def __init__(self, graph: Structure, device: Device, params: Operator) -> None:
        self.graph, self._device, self._params = graph, device, params
        self._launchers = [
            Launcher(node.operator, device, f"{graph.name} {node.label(index)}")
            for index, node in enumerate(graph.nodes)
        ]
        self._routes = [FirstRoute() for _ in graph.nodes]
        self._last_use = {
            name: index
            for index, node in enumerate(graph.nodes)
            for name in (*node.reads, *node.outputs)
        }
        self._resolved: tuple[list[TensorDesc], list[Resolved], int] | None = None
        self._refused: tuple[list[TensorDesc], str] | None = None
        self._written: list[TensorDesc] = []
        self._workspace, self._executed = 0, False

    __setattr__, __eq__, __hash__ = object.__setattr__, object.__eq__, object.__hash__

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def nested(self) -> dict[Structure, "Instance"]:
        """The graphs that are its nodes, each once."""
        inner = (launcher.operator for launcher in self._launchers)
        return {each.graph: each for each in inner if isinstance(each, Instance)}

    def to_json(self) -> dict[str, Any]:
        return self._params.to_json()

    def resolve(
        self, descs: Sequence[TensorDesc], *, chunks: bool = True, phase: Phase = "infer_shape"
    ) -> list[Resolved]:
        """Runs each node's infer-shape in turn."""
        known = dict(zip(self.graph.input_names, descs, strict=False))
        resolved = []
        for node, launcher in zip(self.graph.nodes, self._launchers, strict=True):
            sources = [known[view.tensor] if view else TensorDesc() for view in node.inputs]
            inputs = [
                _viewed(launcher.signature.name, view, source, chunks, phase) if view else source
                for view, source in zip(node.inputs, sources, strict=True)
            ]
            try:
                outputs = launcher.infer_shape(inputs)
            except LaunchError as error:
                raise LaunchError(error.message, error.status, phase, error.rule) from None
            known.update(zip(node.outputs, outputs, strict=True))
            resolved.append(Resolved(node, launcher, inputs, outputs, sources))
        return resolved

    def _outputs(self, resolved: list[Resolved]) -> list[TensorDesc]:
        last = last_written(resolved)
        return [last[name] for name in self.graph.outputs]

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        descs, function = [call[name] for name in self.graph.input_names], self.graph.infer_function
        if not callable(function):
            return self._outputs(self.resolve(descs, chunks=function == "chunks"))
        try:
            outputs = list(function(descs))
            if len(outputs) == len(self.graph.outputs) and all(map(_is_defined, outputs)):
                return outputs
            problem = f"gave {[str(desc) for desc in outputs]}"
        except LaunchError:
            raise
        except Exception as error:
            problem = f"raised {error!r}"
        raise INFER_FUNCTION.error(
            f"{call.signature.name}: its infer function {problem}",
            f"It must give each of the {len(self.graph.outputs)} outputs a shape, a dtype and a "
            "format.",
        )

    def memory_plan(self, resolved: list[Resolved], algorithm: str = "first-fit") -> MemoryPlan:
        return allocate(list(self._steps(resolved, "")), algorithm)

    def _steps(
        self, resolved: list[Resolved], prefix: str, outer: Mapping[str, str | None] | None = None
    ) -> Iterator[Step]:
        """Nested graphs are flattened, since their tensors share the one region.

        `outer` gives the enclosing graphs' names for this one's inputs and outputs, if internal.
        """
        names = {name: prefix + name for name in self.graph.internals} | dict(outer or {})
        for index, (node, launcher, inputs, outputs, _) in enumerate(resolved):
            reads = [names.get(view.tensor) if view else None for view in node.inputs]
            writes = [names.get(name) for name in node.outputs]
            inner = launcher.operator
            if isinstance(inner, Instance):
                slots = dict(zip(launcher.signature.slots, reads + writes, strict=True))
                inside = f"{prefix}{node.name or index}/"
                yield from inner._steps(inner.resolve(inputs), inside, slots)
                continue
            yield Step(
                prefix + (node.name or node.operator.name),
                [name for name in reads if name],
                {name: desc for name, desc in zip(writes, outputs, strict=True) if name},
                inner.scratch_bytes(Call(launcher.signature, self._device.chip, inputs + outputs)),
            )

    def plan(self, call: Call) -> _Plan:
        descs = [call[name] for name in self.graph.input_names]
        self._written, self._executed = [call[name] for name in self.graph.outputs], False
        if self._resolved is None or self._resolved[0] != descs:
            if self._refused and self._refused[0] == descs:
                problem = f"was refused, then set up again: {self._refused[1].rstrip('.')}"
                return _Plan([], [hazards.FAILED_SETUP.found(call, problem)])
            try:
                resolved, self._refused = self.resolve(descs, phase="setup"), None
            except LaunchError as error:  # The real stack remembers a node's inputs all the same.
                self._refused = None if error.rule == CHUNK_COUNT.name else (descs, error.message)
                raise
            self._resolved = descs, resolved, self.memory_plan(resolved).workspace_bytes
        _, resolved, self._workspace = self._resolved
        self._written = self._outputs(resolved)
        steps = [(each, self._prepare(call, each)) for each in resolved]
        for (_, setup), route in zip(steps, self._routes, strict=True):
            route.check(setup.operator, setup.call)
            setup.require()
        return _Plan(steps, [hazard for r, setup in steps for hazard in self._views(r, setup.call)])

    def _prepare(self, call: Call, each: Resolved) -> Plan:
        """A node's setup skips the checks on descriptors."""
        names = [view.tensor if view else "" for view in each.node.inputs]
        hosts = [call.tensors[name].host if name in call.tensors else None for name in names]
        inputs = [Tensor(desc, host=host) for desc, host in zip(each.inputs, hosts, strict=True)]
        pack = VariantPack(inputs, list(map(Tensor, each.outputs)))
        setup = each.launcher.plan(pack, each.launcher.outline(pack))
        for name, slot in zip(names, each.launcher.signature.slots, strict=False):
            if slot in setup.call.host_data:  # So that later edits are noticed.
                call.host_data[name] = setup.call.host_data[slot]
        return setup

    def _views(self, each: Resolved, call: Call) -> Iterator[Hazard]:
        for slot, view, desc, source in zip(
            call.signature.slots, each.node.inputs, each.inputs, each.sources, strict=False
        ):
            if view is None:
                continue
            where = f"{call.label(slot)}: {view.tensor!r}"
            if desc.numel * view.count != source.numel:
                sizes = f"{source.numel} elements to {desc.numel * view.count}"
                yield RESIZED.found(call, f"{where} is reshaped from {sizes}")
            if view.index and view.tensor not in self.graph.internals:
                yield INPUT_CHUNK.found(call, f"{where} is read from part 0, not {view.index}")
            elif not 0 <= view.index < view.count:
                yield CHUNK_INDEX.found(call, f"{where} has no part {view.index} of {view.count}")

    def written(self, call: Call) -> Sequence[TensorDesc]:
        return self._written

    def scratch_bytes(self, call: Call) -> int:
        return self._workspace

    def executing(self, call: Call, plan: Any) -> list[Hazard]:
        again, self._executed = self._executed, True
        if again and self.graph.internals:
            return [SECOND_EXECUTE.found(call, "is executed again without a new setup")]
        return []

    def unread(self, call: Call, plan: _Plan) -> Collection[str]:
        return [name for name in self.graph.input_names if name not in self._last_use]

    def sanitize(self, call: Call, plan: _Plan) -> list[Hazard]:
        return plan.hazards

    def compute(self, call: Call, plan: _Plan, spoiled: Collection[int]) -> Mapping[str, Write]:
        """The nodes write the outputs themselves. Internal tensors stand for the workspace."""
        buffers = {name: tensor.buffer for name, tensor in call.tensors.items()}
        for index, (each, setup) in enumerate(plan.steps):
            node = each.node
            inputs = [
                Tensor(tensor.desc, self._chunk(view, buffers[view.tensor]), tensor.host)
                if view
                else tensor
                for view, tensor in zip(node.inputs, setup.pack.inputs, strict=True)
            ]
            outputs = []
            for name, desc in zip(node.outputs, each.outputs, strict=True):
                held = buffers.get(name)
                if name not in call.tensors and (held is None or held.nbytes < desc.nbytes):
                    origin = f"{self.name}'s internal tensor {name!r}"
                    buffers[name] = new_buffer(desc.nbytes, self._device.jax_device, origin=origin)
                outputs.append(Tensor(desc, buffers[name]))
            launch = Launch(setup.on(VariantPack(inputs, outputs)))
            self._device.default_stream.scheduler.run_inside(launch)
            for name in {*node.reads, *node.outputs}:
                if self._last_use[name] == index:
                    del buffers[name]
        return {}

    def _chunk(self, view: View, whole: Buffer | None) -> Buffer | None:
        if whole is None or not view.index or view.tensor not in self.graph.internals:
            return whole
        part = new_buffer(whole.nbytes // view.count, whole.jax_device)
        data = whole.nearest(np.dtype(np.uint8), (view.count, part.nbytes))
        part.write(detached(data[view.index]))
        return part

    def cost(self, call: Call, plan: _Plan) -> Cost:
        costs = [setup.cost() for _, setup in plan.steps]
        return Cost(sum(cost.flops for cost in costs), sum(cost.bytes for cost in costs))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """The nodes' references in turn, each result rounded to the dtype that it is stored in."""
        declared = {each.name: each.format for each in self.graph.inputs}
        descs = [
            TensorDesc(inputs[name].dtype, inputs[name].shape, format)
            if name in inputs
            else TensorDesc()
            for name, format in declared.items()
        ]
        values = dict(inputs)
        for node, launcher, viewed, outputs, _ in self.resolve(descs):
            given = {}
            for slot, view, desc in zip(
                launcher.signature.slots, node.inputs, viewed, strict=False
            ):
                if view is not None and view.tensor in values:
                    start = view.index * desc.numel * (view.tensor in self.graph.internals)
                    flat = values[view.tensor].reshape(-1)
                    given[slot] = flat[start : start + desc.numel].reshape(desc.shape)
            results = node.operator.reference(given)
            for name, result, desc in zip(node.outputs, results, outputs, strict=True):
                values[name] = np.asarray(result).astype(desc.dtype.numpy)
        return [values[name] for name in self.graph.outputs]


def last_written(resolved: list[Resolved]) -> dict[str, TensorDesc]:
    return {n: d for r in resolved for n, d in zip(r.node.outputs, r.outputs, strict=True)}


def _is_defined(desc: Any) -> bool:
    has_shape = isinstance(desc, TensorDesc) and desc.rank > 0
    return has_shape and desc.dtype != DType.UNDEFINED and desc.format != Format.UNDEFINED


def _viewed(label: str, view: View, desc: TensorDesc, chunks: bool, phase: Phase) -> TensorDesc:
    shape = desc.shape if view.reshape is None else tuple(view.reshape(desc.shape))
    if chunks and view.count != 1:
        if view.count <= 0 or not (desc.shape and shape) or desc.shape[0] % view.count:
            raise CHUNK_COUNT.error(
                f"{label}: expected axis 0 of {view.tensor!r} to divide into {view.count} chunks, "
                f"got {list(desc.shape)}",
                phase=phase,
            )
        shape = (shape[0] // view.count, *shape[1:])
    return desc if shape == desc.shape else TensorDesc(desc.dtype, shape, desc.format)
