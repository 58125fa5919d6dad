"""From a `torch_npu` call to a launch. Calls only translate: the operators hold rules and maths."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Slot
from sim_npu.ops import Declared, Operator
from sim_npu.runtime import Launcher
from sim_npu.runtime.arguments import in_slot_order
from sim_npu.tensor import DType, Format, Tensor, TensorDesc, VariantPack
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.modes import mode, note_written
from sim_npu.torch_backend.calls.refusals import HUGE_LENGTH
from sim_npu.torch_backend.tensors import memory

MOST_INT32 = 2**31 - 1
_ABSENT = Tensor()
_BUFFER = operator.attrgetter("buffer")
_O = TypeVar("_O", bound=Operator)


def unsupported(call: str, arguments: SimpleNamespace, **defaults: Any) -> None:
    """Raises if an argument that we do not model has anything but the value given here."""
    for name, default in defaults.items():
        value = getattr(arguments, name)
        if value is not None if default is None else value != default:
            raise UnsupportedError(f"{call}: the stand-in does not model {name}. Leave it out.")


def made(kind: type[_O], /, **options: Any) -> _O:
    """`kind(**options)`, built once. The options' text tells 1 from True and 0.0 from -0.0."""
    return mode().remembered((kind, repr(options)), functools.partial(kind, **options))


def dtype_of(tensor: torch.Tensor) -> DType:
    try:
        return DType.of(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        return DType.UNDEFINED


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def format_of(tensor: Any) -> Format:
    return mode().format_of(tensor)


def is_nz(tensor: Any, *, assumed: bool = False) -> bool:
    """A compiler sees no tag, and so is told what is `assumed`."""
    nz = Format.FRACTAL_NZ
    return mode().format_of(tensor, nz if assumed else Format.ND) is nz


def tag(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    if mode().has_data:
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


def _on_host(call: str, slot: Slot, values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return values.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    if values and max(max(values), -min(values)) > MOST_INT32:
        argument = re.sub("([A-Z])", r"_\1", slot.name).lower()
        got = next(value for value in values if abs(value) > MOST_INT32)
        raise HUGE_LENGTH.error(f"{call} {argument}: expected int32 lengths, got {got}")
    return np.fromiter(values, np.int32, len(values))


class _Form:
    """What the layouts of a launch's operands settle, so that the next like it need not ask.

    Positions count the inputs, with absent ones at the end filled in, and then the outputs.
    """

    def __init__(self, op: Launcher, inputs: Sequence[Any], aclnn: bool) -> None:
        self._aclnn, self._name, self._spaced = aclnn, op.operator.name, op.operator.spaced
        self._any_strides = op.operator.strided
        self.strided: list[int] = []
        """The operands that are copied in and, if they are outputs, back."""
        self.fresh: list[tuple[int, TensorDesc]] = []
        self.blank: list[str] = []
        """The outputs that are allocated, and the names of their slots."""
        self.in_place: list[tuple[int, int]] = []
        """The outputs that the caller has left out, each with the input that it overwrites."""
        self.idle = False
        self.outline: Call | None = None
        """Set once the gate has passed the whole launch."""
        self._operands: list[tuple[Slot, TensorDesc, Callable[[Any], Any] | None]] = []
        slots = op.signature.inputs
        in_slot_order(op.signature, [Tensor()] * len(inputs), {})
        self.count, self.absent = max(len(slots), len(inputs)), [None] * (len(slots) - len(inputs))
        self.unset = [None] * len(op.signature.outputs)
        for at, value in enumerate([*inputs, *self.absent]):
            self._add(slots[min(at, len(slots) - 1)], value)
        self.descs = [desc for _, desc, _ in self._operands]
        """Those of the inputs."""

    def _add(self, slot: Slot, value: Any) -> None:
        reach: Callable[[Any], Any] | None = None
        if not isinstance(value, torch.Tensor):
            desc = TensorDesc() if value is None else TensorDesc(DType.INT32, (len(value),))
        else:
            format = Format.ND if self._aclnn else format_of(value)
            desc = TensorDesc(dtype_of(value), value.shape, format)
            reach = self._reach(slot, value) if mode().has_data else None
        self._operands.append((slot, desc, reach))

    def _reach(self, slot: Slot, tensor: torch.Tensor) -> Callable[[Any], Any] | None:
        """What gives the buffer of a tensor that is laid out like this one."""
        if not memory.on_npu(tensor):
            if not slot.host:
                raise memory.mixed_devices(self._name, f", {slot.name}")
            return None
        if (slot.in_place or slot.name) in self._spaced and memory.is_spaced(tensor):
            return memory.spaced_buffer
        if not tensor.is_contiguous():
            if (slot.in_place or slot.name) in self._any_strides and tensor.stride(-1) == 1:
                return memory.strided_buffer
            self.strided.append(len(self._operands))
        return memory.buffer

    @classmethod
    def of(
        cls, op: Launcher, inputs: Sequence[Any], outputs: Sequence[Any], aclnn: bool
    ) -> "_Form":
        form, slots = cls(op, inputs, aclnn), op.signature.outputs
        idle = _without_rows(op, form.descs) if aclnn else None
        form.idle, outputs = bool(idle), outputs or form.unset
        lacking = any(output is None for output in outputs)
        inferred = idle or (mode().infer(op, form.descs) if lacking else ())
        for index, output in enumerate(outputs):
            slot, at = slots[min(index, len(slots) - 1)], len(form._operands)
            if output is not None:
                form._add(slot, output)
            elif slot.in_place:
                source = list(op.signature.slots).index(slot.in_place)
                form.in_place.append((at, source))
                form._add(slot, inputs[source])
            else:
                desc = inferred[index]
                form.fresh.append((at, desc))
                form.blank.append(slot.name)
                desc = replace(desc, format=Format.ND) if aclnn else desc
                form._operands.append((slot, desc, _BUFFER))
        return form

    def tensors(self, values: list[Any]) -> list[Tensor]:
        """Among `values`, strided tensors are replaced by copies and fresh ones by allocations."""
        copies: dict[int, torch.Tensor] = {}
        for at in self.strided:
            if id(value := values[at]) not in copies:
                copies[id(value)] = tag(value.contiguous(), format_of(value))
            values[at] = copies[id(value)]
        for at, _ in self.fresh:
            values[at] = memory.allocation(values[at])
        tensors = []
        for (slot, desc, reach), x in zip(self._operands, values, strict=True):
            if x is None:
                tensors += [_ABSENT]
            elif reach:
                tensors += [Tensor(desc, reach(x))]
            else:
                tensors += [Tensor(desc, None, _on_host(self._name, slot, x))]
        return tensors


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
        mode().infer(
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


def zeros(params: Declared, inputs: Sequence[Any], *_: Any, aclnn: bool) -> list[torch.Tensor]:
    """`launch`, but a first input without rows skips the gate and gives outputs of zeros."""
    if 0 in inputs[0].shape:
        op = Launcher(params, backend.device())
        call = Call(op.signature, op.device.chip, _Form(op, inputs, aclnn).descs)
        if params.binds_outputs(call):  # Otherwise the gate says which axis is missing.
            return [empty(desc).zero_() for desc in params.infer(call)]
    return launch(params, inputs, aclnn=aclnn)


def check(params: Operator, inputs: Sequence[Any]) -> None:
    """Shows the descriptors of an aclnn call to the gate."""
    op = Launcher(params, backend.device())
    mode().infer(op, _Form(op, inputs, aclnn=True).descs)


def workspace_bytes(params: Operator, inputs: Sequence[Any]) -> int:
    op = Launcher(params, backend.device())
    form = _Form(op, inputs, aclnn=False)

    def planned() -> int:
        tensors, outputs = form.tensors([*inputs, *form.absent]), op.infer_shape(form.descs)
        return op.plan(VariantPack(tensors, [Tensor(desc) for desc in outputs])).workspace_bytes

    return mode().size(planned)


def launch(
    params: Operator,
    inputs: Sequence[Any],
    outputs: Sequence[torch.Tensor | None] = (),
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
    now, op = mode(), Launcher(params, backend.device())
    layouts = [
        (x.dtype, x.shape, x.stride(), x.device, aclnn or now.format_of(x))
        if x is not None and isinstance(x, torch.Tensor)
        else x
        if x is None
        else len(x)
        for x in (*inputs, *outputs)
    ]
    key = op.signature, aclnn, len(outputs), *layouts
    form = now.remembered(key, _Form.of, op, inputs, outputs, aclnn)
    values: list[Any] = [*inputs, *form.absent, *(outputs or form.unset)]
    runs = now.has_data and not form.idle
    on = op.device, op.device.current_stream
    for at, desc in form.fresh:
        if runs and desc.format is Format.ND:  # The launch poisons what it does not fill.
            values[at] = memory.empty(desc.shape, torch_dtype(desc.dtype), poison=False, on=on)
        else:
            values[at] = empty(desc)
    for at, source in form.in_place:
        values[at] = values[source]
    results = values[form.count :]
    note_written(*results)
    if runs:
        tensors = form.tensors(values)
        pack = VariantPack(tensors[: form.count], tensors[form.count :])
        if form.outline is None:
            op.check(pack)
            form.outline = op.outline(pack)
        op.submit(op.plan(pack, form.outline), blank=form.blank)
        for at in form.strided:
            if at >= form.count:
                results[at - form.count].copy_(values[at])
    return results
