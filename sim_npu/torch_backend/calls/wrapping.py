"""What the real ATB wrappers do round an operation: string enums, contiguity, workspaces."""

import weakref
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.errors import Check
from sim_npu.ops import Operator
from sim_npu.tensor import Format
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.bridge import fresh_like, is_nz, workspace_bytes
from sim_npu.torch_backend.calls.modes import in_earnest, mode
from sim_npu.torch_backend.calls.refusals import (
    BASE_FORMAT,
    EMPTY_INPUT,
    ENUM,
    HOST_LENGTHS,
    IGNORED_STRIDES,
    LOST_OUTPUT,
    NZ_FORMAT,
    SMALL_WORKSPACE,
    STRIDED_INPUT,
    STRIDED_OUTPUT,
)
from sim_npu.torch_backend.tensors import memory


class _Workspaces(backend.State):
    def __init__(self) -> None:
        self.queried: weakref.WeakSet[memory.Allocation] = weakref.WeakSet()


@in_earnest
def warn(check: Check, problem: str) -> None:
    backend.device().sanitizer.report([check.finding(problem)])


@in_earnest
def require_format(call: str, format: Format, arguments: Mapping[str, Any]) -> None:
    """Refuses a tensor that is not tagged NZ or, if `format` is ND, one that is."""
    nz = format is Format.FRACTAL_NZ
    for name, value in arguments.items():
        if memory.on_npu(value) and is_nz(value) != nz:
            rule, got = (NZ_FORMAT, "ND") if nz else (BASE_FORMAT, "NZ")
            raise rule.error(f"{call} {name}: expected {rule.text}, got {got}")


@in_earnest
def require_contiguous(call: str, a: SimpleNamespace, *names: str) -> None:
    """Refuses any of these arguments that is given and is strided."""
    for name in names:
        if (tensor := getattr(a, name)) is not None and not tensor.is_contiguous():
            raise STRIDED_INPUT.error(
                f"{call} {name}: expected a contiguous tensor, got shape {list(tensor.shape)} with "
                f"strides {list(tensor.stride())}",
                f"Pass {name}.contiguous(), or allocate a cache on its own.",
            )


@in_earnest
def require_elements(call: str, a: SimpleNamespace, name: str) -> None:
    """For a call that refuses a batch of no rows, where most launch nothing."""
    if not (tensor := getattr(a, name)).numel():
        raise EMPTY_INPUT.error(f"{call} {name}: expected elements, got shape {list(tensor.shape)}")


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


@in_earnest
def check_strides(call: str, tensors: Mapping[str, Any]) -> None:
    """For a kernel that is given addresses and nothing else."""
    for name, tensor in tensors.items():
        if layout := _strided(tensor):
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


def workspace(params: Operator, inputs: Sequence[Any]) -> torch.Tensor:
    """What a workspace query returns."""
    tensor = torch.empty(workspace_bytes(params, inputs), dtype=torch.uint8, device="npu")
    if mode().has_data:
        backend.state(_Workspaces).queried.add(memory.allocation(tensor))
    return tensor


@in_earnest
def check_workspace(call: str, given: Any, params: Operator, inputs: Sequence[Any]) -> None:
    """The size needed is our estimate, so it binds only a workspace that a query of ours made."""
    ours = memory.on_npu(given) and memory.allocation(given) in backend.state(_Workspaces).queried
    if ours and given.nbytes < (needed := workspace_bytes(params, inputs)):
        problem = f"expected at least {needed} bytes, got {given.nbytes}"
        raise SMALL_WORKSPACE.error(f"{call} workspace: {problem}")
