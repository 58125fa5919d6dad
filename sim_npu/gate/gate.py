"""The gate: the checks that every operation makes, in the real stack's order. It needs no data."""

import functools
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import chex
import numpy as np

from sim_npu._units import format_bytes
from sim_npu.device import Chip
from sim_npu.errors import LaunchError, Phase, Refusal, Status
from sim_npu.gate.call import Call
from sim_npu.gate.rules import passes
from sim_npu.gate.signature import Combination, Rule, Signature, Slot, Stage
from sim_npu.tensor import MAX_RANK, DType, TensorDesc

_refusal = functools.partial(Refusal, phase="infer_shape", also="setup")
COUNT = _refusal(
    "tensor.count",
    "as many inputs and outputs as the mode has slots",
    "Slots that the parameters do not call for are left out, and later ones move up.",
    Status.ERROR_INVALID_IN_TENSOR_NUM,
)
RANK = _refusal(
    "tensor.rank", f"rank 1 to {MAX_RANK}", "Reshape it.", Status.ERROR_INVALID_TENSOR_DIM
)
SIZE = _refusal(
    "tensor.size",
    "1 byte to 256 GiB",
    "Skip or split the launch.",
    Status.ERROR_INVALID_TENSOR_SIZE,
)
TABLE = _refusal(
    "tensor.dtype-format",
    "the mode's dtypes and formats, where the device checks them",
    "All tensors must fit one combination of dtypes and formats; `sim-npu explain` lists them.",
    Status.ERROR_INVALID_TENSOR_INI_MATCH,
)
BF16 = _refusal(
    "tensor.bf16", "a dtype that the chip has", "Use float16.", Status.ERROR_INVALID_TENSOR_DTYPE
)
_STAGES: dict[Phase, tuple[Stage, ...]] = {
    "infer_shape": (Stage.INFER, Stage.DESCRIPTORS),
    "setup": (Stage.DESCRIPTORS, Stage.SETUP),
}


def enforce(rules: Iterable[Rule], call: Call, phase: Phase, *stages: Stage) -> None:
    """Raises for the first broken rule among those of `stages`."""
    for rule in rules:
        if rule.stage in stages and (problem := rule.problem(call)):
            message = f"{call.signature.name}{problem}. {rule.fix}"
            raise LaunchError(message, rule.status, phase, rule.name)


def check_count(signature: Signature, side: str, count: int, phase: Phase) -> None:
    """`side` is `"inputs"` or `"outputs"`."""
    slots = getattr(signature, side)
    if count != len(slots):
        names = ", ".join(slot.name for slot in slots)
        problem = f"expected {len(slots)} {side} ({names}), got {count}"
        raise COUNT.error(f"{signature.name}: {problem}", phase=phase)


def check_descs(
    signature: Signature,
    chip: Chip,
    phase: Phase,
    descs: Sequence[TensorDesc],
    empty: Sequence[bool],
) -> None:
    """Everything that descriptors decide: inputs at infer-shape, inputs and outputs at setup.

    `empty` says which tensors count as empty, since at setup an address spoils that.
    """
    slots = list(signature.slots.values())[: len(descs)]
    present = [
        (slot, desc)
        for slot, desc, is_empty in zip(slots, descs, empty, strict=True)
        if not (is_empty and slot.optional)
    ]
    for slot, desc in present:
        _check_size(signature, slot, desc, phase)
    enforced = signature.checked and signature.dialect.has_table
    if enforced and (mismatches := table_mismatches(signature, present)):
        raise TABLE.error(f"{signature.name} {mismatches[0]}", phase=phase)
    for slot, desc in zip(slots, descs, strict=True):
        if desc.dtype is DType.BF16 and not chip.has_bf16:
            where = f"{signature.name} {signature.labels[slot.name]}"
            problem = f"{where}: expected a dtype that {chip.name} has, got bf16"
            raise BF16.error(problem, phase=phase)
    enforce(signature.rules, Call(signature, chip, descs), phase, *_STAGES[phase])


def _check_size(signature: Signature, slot: Slot, desc: TensorDesc, phase: Phase) -> None:
    status = desc.check()
    if not status:
        return
    if status is Status.ERROR_INVALID_TENSOR_DIM:
        rule, got = RANK, f"{list(desc.shape)}"
    else:
        rule, got = SIZE, f"{format_bytes(desc.nbytes)} ({desc})"
    fix = "To omit it, pass Tensor()." if slot.optional else f"It should be {slot.shape}."
    problem = f"{signature.name} {signature.labels[slot.name]}: expected {rule.text}, got {got}"
    raise rule.error(problem, fix, phase=phase)


def _same_dtype(got: DType, wanted: DType) -> bool:
    try:
        return passes(
            chex.assert_type, SimpleNamespace(dtype=got.numpy, shape=()), wanted.numpy.type
        )
    except ValueError:  # NumPy has no such type.
        return got == wanted


def table_mismatches(
    signature: Signature, present: Sequence[tuple[Slot, TensorDesc]], *, formats: bool = True
) -> list[str]:
    """What is wrong with each slot that misses the table's closest row; empty if one fits.

    The closest row is the one that agrees for longest, so the leading inputs choose it.
    """

    def misses(row: Combination) -> list[tuple[int, Slot, str]]:
        found = []
        for index, (slot, desc) in enumerate(present):
            dtype, format = slot.resolve(row)
            if dtype is not None and not _same_dtype(desc.dtype, dtype):
                found.append((index, slot, f"dtype {dtype}, got {desc.dtype}"))
            elif dtype is not None and formats and desc.format != format:
                found.append((index, slot, f"format {format}, got {desc.format}"))
        return found

    closest = max(map(misses, signature.table), key=lambda m: (m[0][0] if m else np.inf, -len(m)))
    return [f"{signature.labels[slot.name]}: expected {text}" for _, slot, text in closest]
