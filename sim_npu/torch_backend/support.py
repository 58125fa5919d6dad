"""What the device would make of a call to one of PyTorch's own operators, from `aten.toml`."""

import functools
import tomllib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import torch

from sim_npu.device.callers import caller, is_inside
from sim_npu.errors import Finding
from sim_npu.tensor import Format
from sim_npu.torch_backend import memory
from sim_npu.torch_backend.refusals import aten as refusals

_TABLE = tomllib.loads(resources.files("sim_npu.configs").joinpath("aten.toml").read_text("utf-8"))
_MOST_AXES = 8
_PRINTING = "torch._tensor_str"
"""It computes in float64, but torch_npu prints a copy on the host."""
_MASKS = (torch.bool, torch.uint8)


def _among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _kinds(dtype: torch.dtype) -> list[str]:
    """The table's names for a dtype."""
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex or name.startswith("float8"):
        return ["complex" if dtype.is_complex else "float8"]
    return [name] if dtype.is_floating_point else [name, "integer"]


@functools.cache
def _is_listed(name: str, dtype: torch.dtype) -> bool:
    for kind in _kinds(dtype):
        if kind in _TABLE["listed"]:
            return _among(name, _TABLE["listed"][kind] + _TABLE["any_dtype"] * (kind != "float8"))
        if _among(name, _TABLE["unlisted"].get(kind, ())):
            return False
    return True


class Support:
    """Of one operator, whose `name` is as in the table."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._routes = {route for route, names in _TABLE["routes"].items() if _among(name, names)}

    def waits(self, given: dict[str, Any]) -> str:
        """Why the call makes the host wait for the stream, if it does."""
        if self._on_host(given):
            return "runs on the host"
        if "synchronising" in self._routes and given.get("output_size") is None:
            return "has a result that the host needs"
        indices = given.get("indices")
        for index in indices if isinstance(indices, list | tuple) else ():
            if index is not None and index.is_cpu and index.dim():
                return "has an index on the host"
            fills = "values" in given and given["values"].numel() == 1
            if index is not None and index.dtype in _MASKS and not fills:
                return "has a mask for an index"
        return ""

    def _on_host(self, given: dict[str, Any]) -> bool:
        if self.name == "scatter_reduce":
            how = given["self"].dtype, given["reduce"], given.get("include_self", True)
            return how != (torch.float32, "sum", True)
        return "host" in self._routes

    def findings(
        self, given: dict[str, Any], inputs: Sequence[torch.Tensor], *, capturing: bool
    ) -> Iterator[Finding]:
        name = self.name
        for tensor in inputs[:1] if name in ("gather", "index_select") else inputs:
            if not _is_listed(name, tensor.dtype) and not is_inside(_PRINTING):
                problem = f"{name} at {caller()} is not listed for {tensor.dtype} on the device"
                yield refusals.UNLISTED_DTYPE.finding(problem)
                break
        if self._routes and self._on_host(given):
            yield refusals.HOST_ROUTE.finding(f"{name} at {caller()} falls back to the host")
        if capturing and (reason := self._uncapturable(given, inputs)):
            problem = f"{name} at {caller()} {reason}, so the device cannot capture it"
            yield refusals.UNCAPTURABLE.finding(problem)

    def _uncapturable(self, given: dict[str, Any], inputs: Sequence[torch.Tensor]) -> str:
        if reason := self.waits(given):
            return f"{reason} and synchronises (107027 or 107030)"
        if "uncapturable" in self._routes:
            return "draws its numbers outside the graph"
        is_nz = any(memory.allocation(each).format is Format.FRACTAL_NZ for each in inputs)
        return "has an NZ operand (aclop)" if is_nz and "nz" not in self._routes else ""


def of_copy(source: torch.Tensor, target: torch.Tensor) -> Iterator[Finding]:
    """For a copy within the device."""
    if target.dtype == torch.float64 != source.dtype and not is_inside(_PRINTING):
        problem = f"A cast at {caller()} asks for float64 (double), and the device gives float32"
        yield refusals.NO_DOUBLE.finding(problem)
    for dtype in {source.dtype, target.dtype}:
        if dtype.itemsize == 1 and _kinds(dtype) == ["float8"] and not is_inside(_PRINTING):
            yield refusals.UNLISTED_DTYPE.finding(f"A copy at {caller()} has no kernel for {dtype}")
    if target.dim() > _MOST_AXES and not (source.is_contiguous() and target.is_contiguous()):
        problem = f"A copy at {caller()} has {target.dim()} axes, and the device takes {_MOST_AXES}"
        yield refusals.MANY_AXES.finding(problem)


def of_argsort(keys: torch.Tensor) -> Iterator[Finding]:
    if keys.dtype in (torch.int32, torch.int64):
        yield refusals.SLOW_ROUTE.finding(f"argsort at {caller()} sorts {keys.dtype} on the AI CPU")
