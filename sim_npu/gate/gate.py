"""The gate: the checks that every operation makes, in the real stack's order. It needs no data."""

import functools
from collections.abc import Iterable, Sequence

import chex
import numpy as np

from sim_npu._units import format_bytes
from sim_npu.device import Chip
from sim_npu.errors import LaunchError, Phase, Status
from sim_npu.gate.call import Call
from sim_npu.gate.rules import passes
from sim_npu.gate.signature import Combination, Rule, Signature, Slot, Stage
from sim_npu.tensor import MAX_RANK, DType, TensorDesc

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
        raise LaunchError(
            f"{signature.name}: expected {len(slots)} {side} "
            f"({', '.join(slot.name for slot in slots)}), got {count}. "
            "Slots that the parameters do not call for are left out, and later ones move up.",
            Status.ERROR_INVALID_IN_TENSOR_NUM,
            phase,
            "tensor.count",
        )


@functools.lru_cache(maxsize=4096)
def check_descs(
    signature: Signature,
    chip: Chip,
    phase: Phase,
    descs: tuple[TensorDesc, ...],
    empty: tuple[bool, ...],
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
    if signature.checked and (mismatches := table_mismatches(signature, present)):
        raise LaunchError(
            f"{signature.name} {mismatches[0][1]}. All tensors must fit one combination of dtypes "
            "and formats; `sim-npu explain` lists them.",
            Status.ERROR_INVALID_TENSOR_INI_MATCH,
            phase,
            "tensor.dtype-format",
        )
    for slot, desc in zip(slots, descs, strict=True):
        if desc.dtype is DType.BF16 and not chip.has_bf16:
            raise LaunchError(
                f"{signature.name} {signature.label(slot.name)}: expected a dtype that "
                f"{chip.name} has, got bf16. Use float16.",
                Status.ERROR_INVALID_TENSOR_DTYPE,
                phase,
                "tensor.bf16",
            )
    enforce(signature.rules, Call(signature, chip, descs), phase, *_STAGES[phase])


def _check_size(signature: Signature, slot: Slot, desc: TensorDesc, phase: Phase) -> None:
    status = desc.check()
    if not status:
        return
    if status is Status.ERROR_INVALID_TENSOR_DIM:
        rule, problem = "tensor.rank", f"rank 1 to {MAX_RANK}, got {list(desc.shape)}"
    else:
        size = format_bytes(desc.nbytes)
        rule, problem = "tensor.size", f"1 byte to 256 GiB, got {size} ({desc})"
    fix = "To omit it, pass Tensor()." if slot.optional else f"It should be {slot.shape}."
    message = f"{signature.name} {signature.label(slot.name)}: expected {problem}. {fix}"
    raise LaunchError(message, status, phase, rule)


class _Typed:
    """A dtype as chex wants to see one."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.shape = dtype.numpy, ()


def _same_dtype(got: DType, wanted: DType) -> bool:
    try:
        return passes(chex.assert_type, _Typed(got), wanted.numpy.type)
    except ValueError:  # NumPy has no such type.
        return got == wanted


def table_mismatches(
    signature: Signature, present: Sequence[tuple[Slot, TensorDesc]], *, formats: bool = True
) -> list[tuple[Slot, str]]:
    """The slots that miss the table's closest row, each with a description; empty if one fits.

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
    return [(slot, f"{signature.label(slot.name)}: expected {text}") for _, slot, text in closest]
