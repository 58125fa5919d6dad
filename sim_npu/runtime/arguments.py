"""Checks on what a caller hands to an operation: Python types, slots by name, and memory."""

from collections.abc import Sequence
from typing import Any

from sim_npu.errors import LaunchError
from sim_npu.gate import Signature
from sim_npu.gate.gate import COUNT
from sim_npu.runtime.refusals import DATA_SIZE, NO_ADDRESS, OTHER_COUNT, WORKSPACE
from sim_npu.tensor import Tensor, VariantPack

WRAP_ARRAYS = "Wrap arrays with device.tensor, or with host_tensor for lengths."


def check_workspace(signature: Signature, workspace: Tensor | None, needed: int) -> None:
    if workspace is None:
        return
    expect(signature, Tensor, [workspace], "Allocate the workspace with device.empty.")
    if workspace.data_size < needed:
        problem = f"expected a workspace of {needed} bytes, got {workspace.data_size}"
        raise WORKSPACE.error(f"{signature.name}: {problem}")
    if needed and workspace.buffer is None:
        problem = f"{signature.name}: the workspace has no device buffer"
        raise WORKSPACE.error(problem, "Allocate it with device.empty.")


def check_memory(signature: Signature, setup: VariantPack, pack: VariantPack) -> None:
    for side in ("inputs", "outputs"):
        slots, before, now = getattr(signature, side), getattr(setup, side), getattr(pack, side)
        if len(now) != len(before):
            problem = f"expected {len(before)} {side} as at setup, got {len(now)}"
            raise OTHER_COUNT.error(f"{signature.name}: {problem}")
        for slot, planned, tensor in zip(slots, before, now, strict=True):
            if tensor.data_size != planned.desc.nbytes:
                raise DATA_SIZE.error(
                    f"{signature.name} {signature.labels[slot.name]}: expected "
                    f"{planned.desc.nbytes} bytes, as set up ({planned.desc}), "
                    f"got {tensor.data_size}"
                )
            if not tensor.has_data and not (slot.optional and tensor.is_empty):
                problem = "has neither a device nor a host buffer"
                raise NO_ADDRESS.error(f"{signature.name} {signature.labels[slot.name]}: {problem}")


def in_slot_order(
    signature: Signature, inputs: Sequence[Tensor], named: dict[str, Tensor]
) -> list[Tensor]:
    slots = signature.inputs
    if len(inputs) == len(slots) and not named:
        return list(inputs)
    given = {slot.name: tensor for slot, tensor in zip(slots, inputs, strict=False)}
    for spelling, tensor in named.items():
        name = signature.input_name(spelling)
        if name is None or name in given:
            problem = f"got {name} twice" if name else f"has no input {spelling!r} in this mode"
            raise _miscount(signature, problem)
        given[name] = tensor
    missing = [slot.name for slot in slots if slot.name not in given and not slot.optional]
    if missing:
        raise _miscount(signature, f"expected {len(slots)} inputs, but lacks {', '.join(missing)}")
    absent = Tensor()
    return [given.get(slot.name, absent) for slot in slots] + list(inputs[len(slots) :])


def _miscount(signature: Signature, problem: str) -> LaunchError:
    names = ", ".join(slot.name for slot in signature.inputs)
    return COUNT.error(f"{signature.name} {problem}", f"Its inputs are {names}.")


def tensors_of(signature: Signature, pack: VariantPack) -> list[Tensor]:
    expect(signature, VariantPack, [pack], "Build one with VariantPack(inputs, outputs).")
    tensors = pack.inputs + pack.outputs
    expect(signature, Tensor, tensors, WRAP_ARRAYS)
    return tensors


def expect(signature: Signature, kind: type, values: Sequence[Any], fix: str) -> None:
    if {*map(type, values)} == {kind}:
        return
    for index, value in enumerate(values):
        if not isinstance(value, kind):
            got = f"{type(value).__name__} at position {index}"
            raise TypeError(f"{signature.name}: expected a {kind.__name__}, got {got}. {fix}")
