"""The vocabulary in which operators write their rules. Ranks and shapes go through chex."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import chex

from sim_npu.errors import AclStatus, Status
from sim_npu.gate.call import Call
from sim_npu.gate.signature import Problem, Rule, Stage

PARAM = Status.ERROR_INVALID_PARAM
DIM = Status.ERROR_INVALID_TENSOR_DIM
RANK = Status.ERROR_INVALID_TENSOR_DIM_NUM
SIZE = Status.ERROR_INVALID_TENSOR_SIZE
RT_FAIL = Status.ERROR_RT_FAIL


def passes(assertion: Callable[..., None], *args: Any) -> bool:
    """Runs a chex assertion.

    `chex.disable_asserts()` is a process-wide switch in the wrapper round each assertion. The
    device has no such switch, so the gate calls what is inside the wrapper.
    """
    try:
        inspect.unwrap(assertion)(*args)
    except AssertionError:
        return False
    return True


def require(
    name: str,
    text: str,
    got: Callable[[Call], Problem],
    fix: str,
    *,
    status: Status | AclStatus = PARAM,
    stage: Stage = Stage.DESCRIPTORS,
    slot: str | None = None,
) -> Rule:
    """A rule that expects `text`. `got` says what came instead, or is false if all is well."""

    def problem(call: Call) -> Problem:
        found = got(call)
        where = f" {call.label(slot)}" if found and slot else ""
        return found and f"{where}: expected {text}, got {found}"

    return Rule(name, status, f"{slot}: {text}" if slot else text, fix, problem, stage)


def parameter(name: str, text: str, holds: bool, got: str, fix: str) -> Rule:
    """A creation rule."""
    return require(name, text, lambda _: not holds and got, fix, stage=Stage.CREATE)


def ranks(
    name: str,
    fix: str,
    *,
    status: Status | AclStatus = RANK,
    stage: Stage = Stage.DESCRIPTORS,
    **slots: int | tuple[int, ...],
) -> Rule:
    """Each slot has its rank, or one of several: `ranks(..., query=3, mask=(2, 3))`."""
    allowed = {slot: (rank,) if isinstance(rank, int) else rank for slot, rank in slots.items()}
    spelled = {slot: " or ".join(map(str, options)) for slot, options in allowed.items()}

    def problem(call: Call) -> Problem:
        for slot, options in allowed.items():
            if not passes(chex.assert_rank, call[slot], set(options)):
                got = f"rank {call[slot].rank}: {list(call[slot].shape)}"
                return f" {call.label(slot)}: expected rank {spelled[slot]}, got {got}"
        return None

    text = ", ".join(f"{slot} has rank {rank}" for slot, rank in spelled.items())
    return Rule(name, status, text, fix, problem, stage)


def shapes(
    name: str,
    fix: str,
    *,
    status: Status | AclStatus = DIM,
    stage: Stage = Stage.DESCRIPTORS,
    **slots: str,
) -> Rule:
    """Each slot fits its pattern: `shapes(..., query="T H 512", table="B *")`.

    A number is that extent and `*` is any. A letter is bound where it first appears, in this rule
    or an earlier one, and must agree from there on. `a | b` allows either pattern.
    """
    patterns = {slot: [p.split() for p in text.split("|")] for slot, text in slots.items()}

    def problem(call: Call) -> Problem:
        for slot, options in patterns.items():
            if not any(_bind(call, slot, axes) for axes in options):
                wanted = " or ".join(_spell(axes, call.dims) for axes in options)
                return f" {call.label(slot)}: expected {wanted}, got {list(call[slot].shape)}"
        return None

    text = ", ".join(
        f"{slot} is {' or '.join(_spell(axes, chex.Dimensions()) for axes in options)}"
        for slot, options in patterns.items()
    )
    return Rule(name, status, text, fix, problem, stage)


def shaped(
    name: str,
    slot: str,
    text: str,
    expected: Callable[[Call], Sequence[int | None]],
    fix: str,
    *,
    status: Status | AclStatus = DIM,
    stage: Stage = Stage.DESCRIPTORS,
) -> Rule:
    """A slot has a shape that is computed from the others; `None` is any extent."""

    def problem(call: Call) -> Problem:
        sizes = list(expected(call))
        if passes(chex.assert_shape, call[slot], sizes):
            return None
        wanted = ", ".join("*" if size is None else str(size) for size in sizes)
        return f" {call.label(slot)}: expected {text}, [{wanted}], got {list(call[slot].shape)}"

    return Rule(name, status, f"{slot} has {text}", fix, problem, stage)


def host_data(name: str, slot: str) -> Rule:
    """The slot has a host buffer."""
    return require(
        name,
        "host data",
        lambda call: call.tensors[slot].host is None and "a tensor without a host buffer",
        "Pass host_tensor(values), or device.tensor(values, host=True).",
        stage=Stage.HOST,
        slot=slot,
    )


def _size(axis: str, dims: chex.Dimensions) -> int | None:
    if axis.isalpha():
        return getattr(dims, axis, None)
    return None if axis == "*" else int(axis)


def _bind(call: Call, slot: str, axes: list[str]) -> bool:
    desc = call[slot]
    if not passes(chex.assert_shape, desc, [_size(axis, call.dims) for axis in axes]):
        return False
    for axis, size in zip(axes, desc.shape, strict=True):
        if axis.isalpha():
            call.dims[axis] = (size,)
    return True


def _spell(axes: list[str], dims: chex.Dimensions) -> str:
    bound = {axis: _size(axis, dims) for axis in axes if axis.isalpha()}
    return f"[{', '.join(a if bound.get(a) is None else f'{a}={bound[a]}' for a in axes)}]"
