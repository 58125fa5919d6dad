"""What the real ATB wrappers do round an operation: string enums, contiguity, error wording."""

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.device.callers import caller
from sim_npu.errors import Check, LaunchError
from sim_npu.torch_backend import memory, state
from sim_npu.torch_backend.bridge import fresh_like, is_nz, rehearsing
from sim_npu.torch_backend.refusals.calls import (
    ENUM,
    HOST_LENGTHS,
    IGNORED_STRIDES,
    LOST_OUTPUT,
    REAL_CALL_REFUSES,
    STRIDED_OUTPUT,
)


def warn(check: Check, problem: str) -> None:
    if not rehearsing():
        state.device().sanitizer.report([check.finding(problem)])


def object_to(call: str, problem: str) -> None:
    """For what the real call refuses and an earlier release of the stand-in accepted."""
    warn(REAL_CALL_REFUSES, f"{call} at {caller()}: {problem}")


def refuse_nz(call: str, tensors: Mapping[str, Any]) -> None:
    """For a call that has an aclnn route and no other."""
    for name, tensor in tensors.items():
        if is_nz(tensor):
            object_to(call, f"{name} is tagged NZ, and only base formats are taken")


def choice(call: str, a: SimpleNamespace, name: str, /, **values: int) -> int:
    """The number behind a string argument. `None` selects the first of `values`."""
    given = getattr(a, name)
    if given is None:
        return next(iter(values.values()))
    if given not in values:
        raise ENUM.error(f"{call} {name}: expected one of {', '.join(values)}, got {given!r}")
    return values[given]


def on_host(call: str, a: SimpleNamespace, name: str) -> Any:
    """Lengths that setup reads, and that therefore cannot be on the device."""
    lengths = getattr(a, name)
    if memory.on_npu(lengths):
        problem = f"{call} {name}: expected lengths on the host, got a tensor on {lengths.device}"
        raise HOST_LENGTHS.error(problem, f"Keep them on the CPU, or pass {name}.cpu().")
    return lengths


def _strided(tensor: Any) -> str | None:
    if not memory.on_npu(tensor) or tensor.is_contiguous():
        return None
    return f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"


def check_strides(call: str, tensors: Mapping[str, Any]) -> None:
    """For a kernel that is given addresses and nothing else."""
    for name, tensor in tensors.items():
        if not rehearsing() and (layout := _strided(tensor)):
            warn(IGNORED_STRIDES, f"{call} {name}: has {layout}")
        elif memory.on_npu(tensor) and tensor.ndim < 4 and is_nz(tensor):
            warn(IGNORED_STRIDES, f"{call} {name}: was cast to NZ")


def destination(call: str, name: str, output: Any) -> Any:
    """Where an `atb.npu_*` call writes `output`: to a temporary, if that is strided."""
    if not (layout := _strided(output)):
        return output
    problem = f"has {layout}, so the result goes to a contiguous temporary and is lost"
    warn(LOST_OUTPUT, f"{call} {name}: {problem}")
    return fresh_like(output)


def contiguous_output(call: str, a: SimpleNamespace, name: str) -> torch.Tensor:
    """An output of an `_npu_*` call, which refuses a strided one."""
    output = getattr(a, name)
    if layout := _strided(output):
        raise STRIDED_OUTPUT.error(f"{call} {name}: expected a contiguous output, got {layout}")
    return output


@contextlib.contextmanager
def reported_as(operator: str) -> Iterator[None]:
    """Starts a refusal with the few words that the real call gives, and goes on with the reason."""
    try:
        yield
    except LaunchError as error:
        if error.phase == "runtime":
            raise
        step = "execute" if error.phase == "execute" else "setup"
        message = f"{operator}Operation {step} failed! {error.message}"
        raise LaunchError(message, error.status, error.phase, error.rule) from None
