"""From a name, attributes and ACL's lists to the one launch path, and from its statuses back."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sim_npu import tensor as atb
from sim_npu.acl.arguments import DataBuffer, Placement, TensorDesc
from sim_npu.acl.lists import INVALID, all_descs_empty, variadic_groups
from sim_npu.acl.refusals import GROUP, MISCOUNT, STREAM
from sim_npu.device import Device, Stream
from sim_npu.errors import AclStatus, LaunchError, Status
from sim_npu.gate import Signature
from sim_npu.gate.aclnn import members
from sim_npu.gate.signature import fold
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.runtime import Launcher
from sim_npu.tensor import Tensor, VariantPack

Attributes = Mapping[str, Any] | None

_FROM_ATB = {
    Status.ERROR_INVALID_TENSOR_DTYPE: AclStatus.ACL_ERROR_UNSUPPORTED_DATA_TYPE,
    Status.ERROR_INVALID_TENSOR_INI_MATCH: AclStatus.ACL_ERROR_UNSUPPORTED_DATA_TYPE,
    Status.ERROR_INVALID_TENSOR_FORMAT: AclStatus.ACL_ERROR_FORMAT_NOT_MATCH,
}


@contextlib.contextmanager
def _acl_statuses() -> Iterator[None]:
    """Gives ATB's refusals an ACL status. Their message, phase and rule stay."""
    try:
        yield
    except LaunchError as error:
        if isinstance(error.status, AclStatus):
            raise
        status = _FROM_ATB.get(error.status, INVALID)
        if error.rule == "param.operator":
            status = AclStatus.ACL_ERROR_OP_NOT_FOUND
        raise LaunchError(error.message, status, error.phase, error.rule) from error


@dataclass(frozen=True)
class Compiled:
    """An operator with its attributes and descriptors, which have passed its rules."""

    device: Device
    params: Operator
    inputs: tuple[TensorDesc, ...]
    outputs: tuple[TensorDesc, ...]

    @classmethod
    def build(
        cls,
        device: Device,
        name: str,
        inputs: Sequence[TensorDesc],
        outputs: Sequence[TensorDesc],
        attrs: Attributes,
    ) -> "Compiled":
        """Shapes are not judged yet if an input is dynamic, or if there is nothing to write."""
        groups = {
            inputs[first].group: range(first, last + 1)
            for first, last in zip(*variadic_groups(inputs), strict=True)
        }
        with _acl_statuses():
            params = _parameters(name, attrs or {}, groups)
            op = Launcher(params, device)
            _check_counts(op.signature, inputs, outputs)
            _check_groups(op, groups)
            compiled = cls(device, params, tuple(inputs), tuple(outputs))
            if not (all_descs_empty(outputs) or any(desc.is_dynamic for desc in inputs)):
                compiled._slot_descs(op)
        return compiled

    def _slot_descs(self, op: Launcher) -> tuple[atb.TensorDesc, ...]:
        """One checked descriptor for each slot. Dynamic output dims become the inferred ones."""
        descs = [desc.to_atb() for desc in self.inputs[: len(op.signature.inputs)]]
        for given, inferred in zip(self.outputs, op.infer_shape(descs), strict=False):
            desc = given.to_atb()
            if given.is_dynamic and desc.rank == inferred.rank:
                dims = zip(desc.shape, inferred.shape, strict=True)
                desc = atb.TensorDesc(desc.dtype, [b if a < 0 else a for a, b in dims], desc.format)
            descs.append(desc)
        op.check(_pack(op, list(map(Tensor, descs))))
        return tuple(descs)

    def launch(
        self, inputs: Sequence[DataBuffer], outputs: Sequence[DataBuffer], stream: Stream | None
    ) -> None:
        with _acl_statuses(), stream or contextlib.nullcontext():
            if stream is not None and stream is not self.device.current_stream:
                problem = "expected a stream of this device, got another's"
                raise STREAM.error(f"{self.params.name}: {problem}")
            op = Launcher(self.params, self.device)
            slots = op.signature.inputs
            buffers = [*inputs[: len(slots)], *outputs]
            tensors = list(map(_tensor, self._slot_descs(op), buffers))
            for index, (slot, desc) in enumerate(zip(slots, self.inputs, strict=False)):
                if desc.placement is not Placement.DEVICE and not slot.host:
                    tensors[index] = self._uploaded(tensors[index])
            op.launch(_pack(op, tensors))

    def _uploaded(self, tensor: Tensor) -> Tensor:
        """A device copy of an input that is placed on the host, but read by the kernel."""
        if tensor.buffer is not None or tensor.host is None:
            return tensor
        copy = self.device.tensor(tensor.host)
        assert copy.buffer is not None
        copy.buffer.holder = None  # The launch owns it, so a replay must not think it dropped.
        return Tensor(tensor.desc, copy.buffer, tensor.host, tensor.data_size)


def _pack(op: Launcher, tensors: list[Tensor]) -> VariantPack:
    count = len(op.signature.inputs)
    return VariantPack(tensors[:count], tensors[count:])


def _tensor(desc: atb.TensorDesc, data: DataBuffer) -> Tensor:
    """A buffer may be longer than its descriptor needs, and that of an empty one is ignored."""
    if desc.is_empty:
        return Tensor(desc)
    return Tensor(desc, data.memory.buffer, data.memory.host, min(data.length, desc.nbytes))


def _parameters(name: str, attrs: Mapping[str, Any], groups: Mapping[str, range]) -> Operator:
    """An attribute that counts a variadic group may be left to the group's length."""
    variadic = registry.find(name).variadic
    counts = {variadic[group]: len(run) for group, run in groups.items() if group in variadic}
    given = set(map(fold, attrs))
    implied = {key: count for key, count in counts.items() if fold(key) not in given}
    return registry.from_options(name, {**implied, **attrs})


def _check_counts(
    signature: Signature, inputs: Sequence[TensorDesc], outputs: Sequence[TensorDesc]
) -> None:
    """ACL's lists keep a place for what a mode lacks, so empty descriptors may trail."""
    sides = ("input", signature.inputs, inputs), ("output", signature.outputs, outputs)
    for side, slots, descs in sides:
        if len(descs) < len(slots) or not all(d.to_atb().is_empty for d in descs[len(slots) :]):
            raise MISCOUNT[side].error(
                f"{signature.name}: expected {len(slots)} {side}s "
                f"({', '.join(slot.name for slot in slots)}), got {len(descs)}"
            )


def _check_groups(op: Launcher, groups: Mapping[str, range]) -> None:
    params, names = op.operator, [slot.name for slot in op.signature.inputs]
    for group, run in groups.items():
        if group not in params.variadic:
            problem = f"has no variadic input {group!r}; it has {list(params.variadic) or 'none'}"
        else:
            slots = members(group, getattr(params, params.variadic[group]))
            if names[run.start : run.stop] == slots:
                continue
            wanted = f"{names.index(slots[0])} to {names.index(slots[-1])}"
            problem = f"expected group {group!r} at inputs {wanted}, got {run[0]} to {run[-1]}"
        raise GROUP.error(f"{params.name} {problem}")
