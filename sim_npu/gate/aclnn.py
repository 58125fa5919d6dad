"""What the operators that take lists share. They are ACL's, so they refuse with its statuses."""

from collections.abc import Callable, Sequence

from sim_npu.errors import AclStatus
from sim_npu.gate import Call, Rule, Stage
from sim_npu.gate.rules import INFERRED
from sim_npu.gate.signature import Problem
from sim_npu.tensor import Format, TensorDesc

INVALID = AclStatus.ACLNN_ERR_PARAM_INVALID
TILING = AclStatus.ACLNN_ERR_INNER_TILING_ERROR

_ROW_MAJOR = (Format.ND, Format.NC, Format.NCL, Format.NCHW, Format.NHWC, Format.NCDHW)


def members(group: str, count: int) -> list[str]:
    """The slots of a variadic group: `x0`, `x1`, ..."""
    return [f"{group}{index}" for index in range(count)]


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

    return Rule(
        name, INVALID, "outputs of the inferred dtype and shape", INFERRED, problem, Stage.SETUP
    )
