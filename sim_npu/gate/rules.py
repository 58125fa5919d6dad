"""The vocabulary in which operators write their rules. Ranks and shapes go through chex."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import chex

from sim_npu.errors import AclStatus, Status
from sim_npu.gate.axes import pattern
from sim_npu.gate.call import Call
from sim_npu.gate.signature import Problem, Rule, Stage

PARAM = Status.ERROR_INVALID_PARAM
DIM = Status.ERROR_INVALID_TENSOR_DIM
RANK = Status.ERROR_INVALID_TENSOR_DIM_NUM
SIZE = Status.ERROR_INVALID_TENSOR_SIZE
RT_FAIL = Status.ERROR_RT_FAIL
INFERRED = "Allocate it from the descriptor that infer_shape returns."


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

    A number is that extent and `*` is any. A name is bound where it first appears, in this rule
    or an earlier one, and must agree from there on. `sim_npu.gate.axes` has the whole notation.
    """

    def problem(call: Call) -> Problem:
        return next(filter(None, (misfit(call, *each) for each in slots.items())), None)

    text = ", ".join(f"{slot} is {pattern(axes).spell({})}" for slot, axes in slots.items())
    return Rule(name, status, text, fix, problem, stage)


def misfit(call: Call, slot: str, axes: str) -> Problem:
    """Binds the slot's axes in `call.dims`, or says how its shape differs."""
    desc, sizes = call[slot], vars(call.dims)
    if pattern(axes).bind(desc.shape, sizes, partial(passes, chex.assert_shape, desc)):
        return None
    return f" {call.label(slot)}: expected {pattern(axes).spell(sizes)}, got {list(desc.shape)}"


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
