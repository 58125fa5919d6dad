"""What the operators that take lists share. They are ACL's, so they refuse with its statuses."""

from collections.abc import Callable, Collection, Sequence

from sim_npu.errors import AclStatus
from sim_npu.gate import Call, Rule, Stage, require
from sim_npu.gate.signature import Problem
from sim_npu.tensor import DType, Format, TensorDesc

INVALID = AclStatus.ACLNN_ERR_PARAM_INVALID
TILING = AclStatus.ACLNN_ERR_INNER_TILING_ERROR
MAX_SAMPLE_VALUES = 1 << 28

_ROW_MAJOR = (Format.ND, Format.NC, Format.NCL, Format.NCHW, Format.NHWC, Format.NCDHW)


def members(group: str, count: int) -> list[str]:
    """The slots of a variadic group: `x0`, `x1`, ..."""
    return [f"{group}{index}" for index in range(count)]


def attribute(name: str, text: str, holds: bool, got: int, fix: str) -> Rule:
    """A creation rule."""
    return require(
        name, text, lambda _: not holds and f"{got}", fix, status=INVALID, stage=Stage.CREATE
    )


def each(
    name: str,
    slots: Sequence[str],
    text: str,
    got: Callable[[Call, TensorDesc], Problem],
    fix: str,
    *,
    status: AclStatus = INVALID,
    stage: Stage = Stage.DESCRIPTORS,
) -> Rule:
    """Like `require`, for each of `slots` that has elements."""

    def problem(call: Call) -> Problem:
        for slot in slots:
            if slot in call and (found := got(call, call[slot])):
                return f" {call.label(slot)}: expected {text}, got {found}"
        return None

    return Rule(name, status, text, fix, problem, stage)


def first(call: Call, slots: Sequence[str]) -> TensorDesc:
    """The first of `slots` that has elements, which the others must agree with."""
    return next((call[slot] for slot in slots if slot in call), call[slots[0]])


def one_dtype(name: str, slots: Sequence[str], text: str, dtypes: Collection[DType]) -> Rule:
    def got(call: Call, desc: TensorDesc) -> Problem:
        if desc.dtype not in dtypes:
            return f"{desc.dtype}"
        leader = first(call, slots).dtype
        return desc.dtype != leader and f"{desc.dtype} after {leader}"

    return each(name, slots, text, got, "Cast it.")


def row_major(name: str, slots: Sequence[str]) -> Rule:
    return each(
        name,
        slots,
        "a row-major format such as nd",
        lambda _, desc: desc.format not in _ROW_MAJOR and f"{desc.format}",
        "Convert it to nd.",
    )


def as_inferred(name: str, infer: Callable[[Call], Sequence[TensorDesc]]) -> Rule:
    """The outputs have the dtypes and shapes that the inputs call for."""

    def problem(call: Call) -> Problem:
        for slot, wanted in zip(call.signature.outputs, infer(call), strict=True):
            got = call[slot.name]
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                return f" {call.label(slot.name)}: expected ({wanted}), got ({got})"
        return None

    fix = "Allocate it from the descriptor that infer_shape returns."
    return Rule(name, INVALID, "outputs of the inferred dtype and shape", fix, problem, Stage.SETUP)
