"""The format tag. Shape and logical values stay as they are."""

import enum
from types import SimpleNamespace

import torch

from sim_npu import tensor
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import memory
from sim_npu.torch_backend.bridge import format_of, rehearsing, tag, unsupported
from sim_npu.torch_backend.overloads import OWN, define

Format = enum.IntEnum("Format", {each.name: each.value for each in tensor.Format})  # type: ignore[misc]


def _format(call: str, a: SimpleNamespace) -> tensor.Format:
    unsupported(call, a, customize_dtype=None)
    if not memory.on_npu(a.self):
        raise memory.mixed_devices(call)
    if a.acl_format not in (tensor.Format.ND, tensor.Format.FRACTAL_NZ):
        raise UnsupportedError(f"{call}: only ND (2) and FRACTAL_NZ (29), got {a.acl_format}.")
    return tensor.Format(a.acl_format)


@define(
    "npu",
    "npu_format_cast(Tensor self, int acl_format, int? customize_dtype=None) -> Tensor",
    backward=lambda a: [a.grads[0].clone()],
)
def _cast(a: SimpleNamespace) -> torch.Tensor:
    """A copy tagged as ND or FRACTAL_NZ."""
    format = _format("npu_format_cast", a)
    if format == format_of(a.self) and not rehearsing():
        return a.self
    return tag(a.self.clone(memory_format=torch.contiguous_format), format)


@define(
    "npu",
    "npu_format_cast_(Tensor(a!) self, int acl_format, int? customize_dtype=None) -> Tensor(a!)",
)
def _cast_in_place(a: SimpleNamespace) -> torch.Tensor:
    """Tags a tensor as ND or FRACTAL_NZ."""
    return tag(a.self, _format("npu_format_cast_", a))


@define("npu", "get_npu_format(Tensor self) -> int")
def _get_format(a: SimpleNamespace) -> int:
    """A tensor's format tag."""
    return int(format_of(a.self))


@define(OWN, "format_of(Tensor self) -> SymInt")
def _format_at_run_time(a: SimpleNamespace) -> int:
    """A compiled graph can hold no call that gives a plain `int`."""
    return torch.library.get_ctx().new_dynamic_size() if rehearsing() else _get_format(a)
