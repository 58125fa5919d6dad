"""From a `torch_npu` call to a launch. Calls only translate: the operators hold rules and maths."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Slot
from sim_npu.ops import Operator
from sim_npu.runtime import Launcher
from sim_npu.runtime.arguments import in_slot_order
from sim_npu.tensor import DType, Format, Tensor, TensorDesc, VariantPack, host_tensor
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.refusals import HUGE_LENGTH
from sim_npu.torch_backend.tensors import memory

_DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32"}
_DTYPES |= {7: "float64", 11: "bool", 12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16"}
"""By the number that a `torch.dtype` becomes in an integer argument; 12 to 14 are quantised."""

_described = functools.lru_cache(4096)(TensorDesc)
_rehearsing = ContextVar("rehearsing", default=False)
_watchers: ContextVar[tuple[list[torch.Tensor], ...]] = ContextVar("watchers", default=())

rehearsing = _rehearsing.get
"""Whether a compiler is asking: tensors then have no data or tag, and sizes may be symbolic."""


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rehearsal() -> contextlib.AbstractContextManager[None]:
    """Within it, a launch only allocates its outputs. The gate waits for the real one."""
    return _setting(_rehearsing, True)


def watching(writes: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Within it, each launch adds its outputs to `writes`."""
    return _setting(_watchers, (*_watchers.get(), writes))


def note_written(*tensors: torch.Tensor) -> None:
    for writes in _watchers.get():
        writes += tensors


def unsupported(call: str, arguments: SimpleNamespace, **defaults: Any) -> None:
    """Raises if an argument that we do not model has anything but the value given here."""
    for name, default in defaults.items():
        value = getattr(arguments, name)
        if value is not None if default is None else value != default:
            raise UnsupportedError(f"{call}: the stand-in does not model {name}. Leave it out.")


def dtype_of(tensor: torch.Tensor) -> DType:
    return _known_dtype(tensor.dtype)


@functools.cache
def _known_dtype(dtype: torch.dtype) -> DType:
    try:
        return DType.of(str(dtype).removeprefix("torch."))
    except ValueError:
        return DType.UNDEFINED


def numbered_dtype(call: str, name: str, number: int) -> DType:
    if number not in _DTYPES:
        raise UnsupportedError(f"{call}: the stand-in does not model the {name} numbered {number}.")
    return DType.of(_DTYPES[number])


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def format_of(tensor: torch.Tensor) -> Format:
    has_tag = memory.on_npu(tensor) and not rehearsing()
    return memory.allocation(tensor).format if has_tag else Format.ND


def is_nz(tensor: torch.Tensor) -> bool:
    return format_of(tensor) is Format.FRACTAL_NZ


def tag(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    if not rehearsing():
        memory.allocation(tensor).format = format
    return tensor


def empty(desc: TensorDesc) -> torch.Tensor:
    return tag(torch.empty(desc.shape, dtype=torch_dtype(desc.dtype), device="npu"), desc.format)


def fresh_like(tensor: torch.Tensor) -> torch.Tensor:
    """Uninitialised, contiguous memory with the tensor's dtype, shape and format tag."""
    return tag(torch.empty(tensor.shape, dtype=tensor.dtype, device="npu"), format_of(tensor))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same format tag. A CPU tensor is left for the launch to refuse."""
    return fresh_like(tensor).copy_(tensor) if memory.on_npu(tensor) else tensor


def _lengths(name: str, slot: Slot, values: Sequence[int]) -> Tensor:
    if rehearsing():
        return Tensor(TensorDesc(DType.INT32, (len(values),)))
    if stray := [value for value in values if abs(value) > np.iinfo(np.int32).max]:
        argument = re.sub("([A-Z])", r"_\1", slot.name).lower()
        raise HUGE_LENGTH.error(f"{name} {argument}: expected int32 lengths, got {stray[0]}")
    return host_tensor([int(each) for each in values] or np.empty(0, np.int32))


def _tensor(name: str, slot: Slot, value: Any, aclnn: bool) -> Tensor:
    """`value` must be contiguous or spaced if it is on the device."""
    if value is None:
        return Tensor()
    if not isinstance(value, torch.Tensor):
        return _lengths(name, slot, value)
    format = Format.ND if aclnn else format_of(value)
    if rehearsing():
        return Tensor(TensorDesc(dtype_of(value), value.shape, format), data_size=0)
    desc = _described(dtype_of(value), value.shape, format)
    if memory.on_npu(value):
        whole = value.is_contiguous()
        return Tensor(desc, memory.buffer(value) if whole else memory.spaced_buffer(value))
    if not slot.host:
        raise memory.mixed_devices(name, f", {slot.name}")
    return Tensor(desc, host=value.detach().contiguous().reshape(-1).view(torch.uint8).numpy())


def _contiguous(value: Any) -> Any:
    if rehearsing() or not memory.on_npu(value) or value.is_contiguous():
        return value
    return tag(value.contiguous(), format_of(value))


def _prepare(
    params: Operator, inputs: Sequence[Any], aclnn: bool
) -> tuple[Launcher, dict[int, Any], list[Tensor]]:
    op = Launcher(params, backend.device())
    slots = op.signature.inputs
    caches = (x for slot, x in zip(slots, inputs, strict=False) if slot.name in params.spaced)
    spaced = {id(cache) for cache in caches if memory.is_spaced(cache)}
    dense = {id(value): value if id(value) in spaced else _contiguous(value) for value in inputs}
    tensors = [
        _tensor(params.name, slots[min(index, len(slots) - 1)], dense[id(value)], aclnn)
        for index, value in enumerate(inputs)
    ]
    return op, dense, in_slot_order(op.signature, tensors, {})


def _infer(op: Launcher, descs: Sequence[TensorDesc]) -> Sequence[TensorDesc]:
    if rehearsing():
        return op.operator.infer(Call(op.signature, op.device.chip, descs))
    return op.infer_shape(descs)


def _is_zero(size: Any) -> bool:
    """A compiler never makes 0 symbolic, and must not be asked about a size that is."""
    return isinstance(size, int) and size == 0


def _without_rows(op: Launcher, descs: Sequence[TensorDesc]) -> list[TensorDesc] | None:
    """The outputs, if the first input has no rows and so nothing is to be computed.

    The gate takes no empty tensor, so it is shown two and four rows, and the outputs' sizes are
    extended from those to none.
    """
    if not descs or not any(map(_is_zero, descs[0].shape)):
        return None
    two, four = (
        _infer(
            op, [replace(d, shape=tuple(n if _is_zero(s) else s for s in d.shape)) for d in descs]
        )
        for n in (2, 4)
    )
    outputs = [
        replace(few, shape=tuple(2 * m - n for m, n in zip(few.shape, more.shape, strict=True)))
        for few, more in zip(two, four, strict=True)
    ]
    pairs = zip(op.signature.outputs, outputs, strict=True)
    return outputs if all(slot.in_place or 0 in desc.shape for slot, desc in pairs) else None


def zeros(params: Operator, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Outputs of zeros, for a call that returns before it checks its inputs."""
    op, _, tensors = _prepare(params, inputs, aclnn=True)
    call = Call(op.signature, op.device.chip, [tensor.desc for tensor in tensors])
    try:
        descs = op.operator.infer(call)
    except NameError:  # An axis that these shapes do not give. The gate says which.
        return launch(params, inputs, aclnn=True)
    return [empty(desc).zero_() for desc in descs]


def check(params: Operator, inputs: Sequence[Any]) -> None:
    """Shows the descriptors of an aclnn call to the gate."""
    op, _, tensors = _prepare(params, inputs, aclnn=True)
    _infer(op, [tensor.desc for tensor in tensors])


def workspace_bytes(params: Operator, inputs: Sequence[Any]) -> int:
    op, _, tensors = _prepare(params, inputs, aclnn=False)
    if rehearsing():
        return torch.library.get_ctx().new_dynamic_size()
    outputs = op.infer_shape([tensor.desc for tensor in tensors])
    return op.plan(VariantPack(tensors, [Tensor(desc) for desc in outputs])).workspace_bytes


def launch(
    params: Operator,
    inputs: Sequence[Any],
    outputs: Sequence[torch.Tensor | None] | None = None,
    *,
    aclnn: bool = False,
) -> list[torch.Tensor]:
    """Launches on the current stream, on torch's own memory, and returns the outputs.

    inputs: in slot order. Each is a torch tensor, a list of integers (host data) or `None` (an
      empty tensor). Strided ones are copied in.
    outputs: in slot order. One that is `None`, or all if there is no list, is allocated
      uninitialised, or is its input if the slot is in place. Strided ones are copied back.
    aclnn: whether the operator takes everything as ND, whatever `npu_format_cast` has tagged it,
      and launches nothing for a batch of no rows.
    """
    op, dense, tensors = _prepare(params, inputs, aclnn)
    slots, sources = op.signature.outputs, dict(zip(op.signature.slots, inputs, strict=False))
    descs = [tensor.desc for tensor in tensors]
    idle = _without_rows(op, descs) if aclnn else None
    results: list[Any] = list(outputs or [None] * len(slots))
    if any(result is None for result in results):
        for index, (slot, desc) in enumerate(zip(slots, idle or _infer(op, descs), strict=False)):
            if results[index] is None:
                results[index] = sources[slot.in_place] if slot.in_place else empty(desc)
    note_written(*results)
    if idle or rehearsing():
        return results
    targets = [dense[id(each)] if id(each) in dense else _contiguous(each) for each in results]
    written = [_tensor(params.name, slots[-1], target, aclnn) for target in targets]
    op.launch(VariantPack(tensors, written))
    for result, target in zip(results, targets, strict=True):
        if target is not result:
            result.copy_(target)
    return results
