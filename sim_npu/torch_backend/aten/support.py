"""What the device would make of a call to one of PyTorch's own operators, from `aten.toml`."""

import functools
import sys
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import resources
from types import FrameType
from typing import Any

import torch

from sim_npu.errors import LaunchError, Refusal, UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import refusals
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors.memory import is_nz
from sim_npu.verdict.callers import caller, is_inside

_TABLE = tomllib.loads(resources.files("sim_npu.configs").joinpath("aten.toml").read_text("utf-8"))
_MOST_AXES = 8
CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_MASKS = (torch.bool, torch.uint8)
_SCALERS = (torch.amp.GradScaler.__module__, "torch.distributed.fsdp.sharded_grad_scaler")
"""They invert their scale in float64, and go back to float32 at once."""
Inputs = Sequence[tuple[str, torch.Tensor]]
"""The `npu` tensors that a call reads, each with the name of its argument."""


def _among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _kinds(dtype: torch.dtype) -> list[str]:
    """The table's names for a dtype."""
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex or name.startswith("float8"):
        return ["complex" if dtype.is_complex else "float8"]
    return [name] if dtype.is_floating_point else [name, "integer"]


@functools.cache
def is_refused(name: str, dtype: torch.dtype) -> bool:
    return any(_among(name, _TABLE["refused"].get(kind, ())) for kind in _kinds(dtype))


@functools.cache
def _is_listed(name: str, dtype: torch.dtype) -> bool:
    if is_refused(name, dtype):
        return False
    for kind in _kinds(dtype):
        if kind in _TABLE["listed"]:
            return _among(name, _TABLE["listed"][kind] + _TABLE["any_dtype"])
        if _among(name, _TABLE["unlisted"].get(kind, ())):
            return False
    return True


def refuse_dtype(name: str, dtype: torch.dtype) -> None:
    """If the device is known to."""
    if is_refused(name, dtype) and not is_inside(private.PRINTING):
        refusal = refusals.NO_FLOAT8 if "float8" in _kinds(dtype) else refusals.NO_KERNEL
        raise refusal.error(f"{name} at {caller()} has no kernel for {dtype} on the device")


def _is_promoted(tensor: torch.Tensor, inputs: Inputs) -> bool:
    """Whether it is a scalar that takes the dtype of another operand."""
    is_scalar = not tensor.dim() and tensor.is_floating_point()
    return is_scalar and any(x.dim() and x.is_floating_point() for _, x in inputs)


def is_masked_fill(given: dict[str, Any]) -> bool:
    """Whether an `index_put` has only masks and one value, so that no address is computed."""
    masks = (index is None or index.dtype in _MASKS for index in given["indices"])
    return given["values"].numel() == 1 and all(masks)


class Support:
    """Of one operator, whose `name` is as in the table."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self._routes = {route for route, names in _TABLE["routes"].items() if _among(name, names)}
        waits = self._routes & {"host", "synchronising"}
        self.may_wait = bool(waits) or "indices" in arguments or name == "scatter_reduce"

    def waits(self, given: dict[str, Any]) -> tuple[Refusal, str] | None:
        """Why the call makes the host wait for the stream, if it does, and a capture's refusal."""
        if self._on_host(given):
            return refusals.CAPTURED_WAIT, "runs on the host"
        if "synchronising" in self._routes and given.get("output_size") is None:
            return refusals.CAPTURED_WAIT, "has a result that the host needs"
        indices = given.get("indices")
        for index in indices if isinstance(indices, list | tuple) else ():
            if index is not None and index.is_cpu and index.dim():
                return refusals.CAPTURED_COPY, "has an index on the host"
            fills = "values" in given and given["values"].numel() == 1
            if index is not None and index.dtype in _MASKS and not fills:
                return refusals.CAPTURED_WAIT, "has a mask for an index"
        return None

    def _on_host(self, given: dict[str, Any]) -> bool:
        if self.name == "scatter_reduce":
            how = given["self"].dtype, given["reduce"], given.get("include_self", True)
            return how != (torch.float32, "sum", True)
        return "host" in self._routes

    def check(self, given: dict[str, Any], inputs: Inputs) -> None:
        """Raises for a dtype that the device lacks, and reports what is only slow."""
        name = self.name
        for _, tensor in inputs[:1] if name in ("gather", "index_select") else inputs:
            if not _is_listed(name, tensor.dtype):
                self._check_unlisted(tensor, inputs)
        if self.may_wait and self._on_host(given):
            problem = f"{name} at {caller()} falls back to the host"
            backend.device().sanitizer.report([refusals.HOST_ROUTE.finding(problem)])

    def _check_unlisted(self, tensor: torch.Tensor, inputs: Inputs) -> None:
        refuse_dtype(self.name, tensor.dtype)
        if not (_is_promoted(tensor, inputs) or _is_only_looked_at()):
            raise UnsupportedError(
                f"aten::{self.name} at {caller()} is not listed for {tensor.dtype} on the device, "
                f"so whether it runs there is unknown. {refusals.NO_KERNEL.fix}"
            )

    def capture_refusal(self, given: dict[str, Any], inputs: Inputs) -> LaunchError | None:
        if waits := self.waits(given):
            refusal, reason = waits[0], f"{waits[1]} and synchronises"
        elif "uncapturable" in self._routes:
            refusal, reason = refusals.CAPTURED_ROUTE, "draws its numbers outside the graph"
        elif "nz" not in self._routes and any(is_nz(x) for _, x in inputs):
            refusal, reason = refusals.CAPTURED_ROUTE, "has an NZ operand (aclop)"
        else:
            return None
        return refusal.error(f"{self.name} at {caller()} {reason}, so the device cannot capture it")


def check_copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """For a copy within the device."""
    refuse_dtype("copy", source.dtype)
    refuse_dtype("copy", target.dtype)
    if target.dim() > _MOST_AXES and not (source.is_contiguous() and target.is_contiguous()):
        problem = f"A copy at {caller()} has {target.dim()} axes, and the device takes {_MOST_AXES}"
        if not is_inside(private.PRINTING):
            raise refusals.MANY_AXES.error(problem)


def _is_only_looked_at() -> bool:
    return is_inside(private.PRINTING) or is_inside(private.COMPARING)


def _is_autograds() -> bool:
    """Whether autograd is asking by itself, to match a gradient to a tensor that exists."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("sim_npu.", private.CALLING)):
        frame = frame.f_back
    return frame is None or frame.f_code is private.run_backward.__code__


def refuse_format(name: str, memory_format: torch.memory_format) -> None:
    if not _is_autograds():
        raise refusals.CHANNELS_LAST.error(f"{name} at {caller()} asks for {memory_format}")


def instead_of_double(tensor: torch.Tensor) -> torch.dtype:
    """What a cast to float64 gives if it names no device."""
    is_exempt = _is_only_looked_at() or _is_autograds()
    if tensor.dtype == torch.float64 or is_exempt:
        return torch.float64
    if not any(map(is_inside, _SCALERS)):
        problem = f"A cast at {caller()} asks for float64 (double), and the device gives float32"
        backend.device().sanitizer.report([refusals.NO_DOUBLE.finding(problem)])
    return torch.float32
