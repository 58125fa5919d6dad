"""From a `torch_npu` call to a launch. Calls only translate: the operators hold rules and maths."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Slot
from sim_npu.ops import Operator
from sim_npu.runtime import Launcher
from sim_npu.runtime.arguments import in_slot_order
from sim_npu.tensor import DType, Format, Tensor, TensorDesc, VariantPack, host_tensor
from sim_npu.torch_backend import graphs, memory, state
from sim_npu.torch_backend.fallback import mixed_devices

Implementation = Callable[[SimpleNamespace], Any]

LIBRARIES = {name: torch.library.Library(name, "FRAGMENT") for name in ("atb", "npu")}
DEFINED: dict[str, set[str]] = {name: set() for name in LIBRARIES}


def define(
    namespace: str, *schemas: str, updatable: bool = False
) -> Callable[[Implementation], Implementation]:
    """Implements one or more overloads in `torch.ops.<namespace>`, by their real schemas.

    The function gets one namespace of all arguments by name, with defaults filled in and `given`
    naming those that the caller set. An argument that only another of these overloads has is
    `None`. `updatable` marks the calls that `NPUGraph.update` reaches; see `graphs.dispatch`.
    """

    def decorate(function: Implementation) -> Implementation:
        parsed = [torch._C.parse_schema(schema) for schema in schemas]
        blank = {argument.name: None for schema in parsed for argument in schema.arguments}
        for text, schema in zip(schemas, parsed, strict=True):
            LIBRARIES[namespace].define(text)
            name = text.partition("(")[0]  # With its overload, which `define` leaves off.
            kernel = _kernel(function, schema, blank, updatable)
            LIBRARIES[namespace].impl(name, kernel, "CompositeExplicitAutograd")
            DEFINED[namespace].add(schema.name)
        return function

    return decorate


def _kernel(function: Implementation, schema: Any, blank: dict[str, None], updatable: bool) -> Any:
    names = [argument.name for argument in schema.arguments]
    defaults = blank | {argument.name: argument.default_value for argument in schema.arguments}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        arguments = SimpleNamespace(**defaults | given, given=frozenset(given))
        return graphs.dispatch(function, arguments) if updatable else function(arguments)

    return kernel


def unsupported(call: str, arguments: SimpleNamespace, **defaults: Any) -> None:
    """Raises if an argument that we do not model has anything but the value given here."""
    for name, default in defaults.items():
        value = getattr(arguments, name)
        if value is not None if default is None else value != default:
            raise UnsupportedError(f"{call}: the stand-in does not model {name}. Leave it out.")


def dtype_of(tensor: torch.Tensor) -> DType:
    try:
        return DType.of(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        return DType.UNDEFINED


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def format_of(tensor: torch.Tensor) -> Format:
    return memory.allocation(tensor).format if memory.on_npu(tensor) else Format.ND


def _tensor(name: str, slot: Slot, value: Any, tagged: bool) -> Tensor:
    """`value` must be contiguous if it is on the device."""
    if value is None or isinstance(value, Tensor):
        return value or Tensor()
    if not isinstance(value, torch.Tensor):
        return host_tensor([int(each) for each in value] or np.empty(0, np.int32))
    desc = TensorDesc(dtype_of(value), value.shape, format_of(value) if tagged else Format.ND)
    if memory.on_npu(value):
        return Tensor(desc, memory.buffer(value))
    if not slot.host:
        raise mixed_devices(name, f", {slot.name}")
    return Tensor(desc, host=value.detach().contiguous().reshape(-1).view(torch.uint8).numpy())


def _contiguous(value: Any) -> Any:
    if not memory.on_npu(value) or value.is_contiguous():
        return value
    dense = value.contiguous()
    memory.allocation(dense).format = format_of(value)
    return dense


def _prepare(
    params: Operator, inputs: Sequence[Any], tagged: bool
) -> tuple[Launcher, dict[int, Any], list[Tensor]]:
    op = Launcher(params, state.device())
    slots = op.signature.inputs
    dense = {id(value): _contiguous(value) for value in inputs}
    tensors = [
        _tensor(params.name, slots[min(index, len(slots) - 1)], dense[id(value)], tagged)
        for index, value in enumerate(inputs)
    ]
    return op, dense, in_slot_order(op.signature, tensors, {})


def infer(params: Operator, inputs: Sequence[Any], *, tagged: bool = True) -> list[torch.Tensor]:
    """Uninitialised outputs for these inputs."""
    op, _, tensors = _prepare(params, inputs, tagged)
    return [_empty(desc) for desc in op.infer_shape([tensor.desc for tensor in tensors])]


def _empty(desc: TensorDesc) -> torch.Tensor:
    tensor = torch.empty(desc.shape, dtype=torch_dtype(desc.dtype), device="npu")
    memory.allocation(tensor).format = desc.format
    return tensor


def workspace_bytes(params: Operator, inputs: Sequence[Any], *, tagged: bool = True) -> int:
    op, _, tensors = _prepare(params, inputs, tagged)
    outputs = op.infer_shape([tensor.desc for tensor in tensors])
    return op.plan(VariantPack(tensors, [Tensor(desc) for desc in outputs])).workspace_bytes


def launch(
    params: Operator,
    inputs: Sequence[Any],
    outputs: Sequence[torch.Tensor | None] | None = None,
    *,
    tagged: bool = True,
) -> list[torch.Tensor]:
    """Launches on the current stream, on torch's own memory, and returns the outputs.

    inputs: in slot order. Each is a torch tensor, a list of integers (host data), `None` (an empty
      tensor) or one of our own tensors. Strided ones are copied in.
    outputs: in slot order. One that is `None`, or all if there is no list, is allocated
      uninitialised, or is its input if the slot is in place. Strided ones are copied back.
    tagged: whether the operator sees the NZ tags of `npu_format_cast`, or takes everything as ND.
    """
    op, dense, tensors = _prepare(params, inputs, tagged)
    slots, sources = op.signature.outputs, dict(zip(op.signature.slots, inputs, strict=False))
    results: list[Any] = list(outputs or [None] * len(slots))
    if any(result is None for result in results):
        descs = op.infer_shape([tensor.desc for tensor in tensors])
        for index, (slot, desc) in enumerate(zip(slots, descs, strict=False)):
            if results[index] is None:
                results[index] = sources[slot.in_place] if slot.in_place else _empty(desc)
    targets = [dense[id(each)] if id(each) in dense else _contiguous(each) for each in results]
    written = [_tensor(params.name, slots[-1], target, tagged) for target in targets]
    op.launch(VariantPack(tensors, written))
    for result, target in zip(results, targets, strict=True):
        if target is not result:
            result.copy_(target)
    return results
