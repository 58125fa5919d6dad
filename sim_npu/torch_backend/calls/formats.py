"""The format tag. Shape and logical values stay as they are."""

import enum
from types import SimpleNamespace

import torch

from sim_npu import tensor
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import memory
from sim_npu.torch_backend.bridge import define, format_of, unsupported
from sim_npu.torch_backend.fallback import mixed_devices

Format = enum.IntEnum("Format", {each.name: each.value for each in tensor.Format})  # type: ignore[misc]


def _tag(call: str, a: SimpleNamespace) -> tensor.Format:
    unsupported(call, a, customize_dtype=None)
    if not memory.on_npu(a.self):
        raise mixed_devices(call)
    if a.acl_format not in (tensor.Format.ND, tensor.Format.FRACTAL_NZ):
        raise UnsupportedError(f"{call}: only ND (2) and FRACTAL_NZ (29), got {a.acl_format}.")
    return tensor.Format(a.acl_format)


@define("npu", "npu_format_cast(Tensor self, int acl_format, int? customize_dtype=None) -> Tensor")
def _cast(a: SimpleNamespace) -> torch.Tensor:
    tag = _tag("npu_format_cast", a)
    if tag == format_of(a.self):
        return a.self
    result = a.self.clone(memory_format=torch.contiguous_format)
    memory.allocation(result).format = tag
    return result


@define(
    "npu",
    "npu_format_cast_(Tensor(a!) self, int acl_format, int? customize_dtype=None) -> Tensor(a!)",
)
def _cast_in_place(a: SimpleNamespace) -> torch.Tensor:
    memory.allocation(a.self).format = _tag("npu_format_cast_", a)
    return a.self


@define("npu", "get_npu_format(Tensor self) -> int")
def _get_format(a: SimpleNamespace) -> int:
    return int(format_of(a.self))
