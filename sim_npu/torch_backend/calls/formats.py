"""The format tag, under which shape and logical values stay as they are, and packing as int4."""

import enum
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu import tensor
from sim_npu.errors import UnsupportedError
from sim_npu.ops.quant.int4 import ConvertWeightToInt4Pack
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.autograd import Backward
from sim_npu.torch_backend.calls.bridge import (
    format_of,
    is_nz,
    launch,
    made,
    tag,
    unsupported,
)
from sim_npu.torch_backend.calls.modes import in_earnest, mode, note_written
from sim_npu.torch_backend.calls.overloads import OWN, define
from sim_npu.torch_backend.calls.refusals import NO_FORMAT, STAYS_ND
from sim_npu.torch_backend.calls.wrapping import require_contiguous, require_elements, warn
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        return self.name


Format: Any = _Named("Format", {each.name: each.value for each in tensor.Format})  # type: ignore[call-arg, arg-type]
_ND, _NZ = tensor.Format.ND, tensor.Format.FRACTAL_NZ
_BY_RANK = {4: tensor.Format.NCHW, 5: tensor.Format.NCDHW}
"""What the device calls a tensor that was never cast. Its bytes lie as ND's do."""
_SAME_VALUES = Backward(("input",))


def _reported(x: torch.Tensor) -> tensor.Format:
    if is_nz(x):
        return _NZ
    base = memory.allocation(x).base_format
    return _BY_RANK.get(x.ndim, _ND) if base is None else base


def _wanted(call: str, a: SimpleNamespace) -> tensor.Format:
    unsupported(call, a, customize_dtype=None)
    if not memory.on_npu(a.input):
        raise memory.mixed_devices(call)
    if a.acl_format not in (_ND, _NZ, *_BY_RANK.values()):
        problem = f"only base formats and FRACTAL_NZ (29), got {a.acl_format}"
        raise UnsupportedError(f"{call}: {problem}.")
    if a.acl_format == _NZ and not backend.active.options.allow_internal_format:
        warn(STAYS_ND, f"{call} at {caller()} asks for NZ, but allow_internal_format is off")
        return _ND
    return _ND if a.acl_format == _NZ and a.input.ndim < 2 else tensor.Format(a.acl_format)


@in_earnest
def _retag(x: torch.Tensor, format: tensor.Format) -> None:
    memory.allocation(x).base_format = None if format is _NZ else format
    tag(x, _NZ if format is _NZ else _ND)


@define(
    "npu",
    "npu_format_cast(Tensor input, int acl_format, int? customize_dtype=None) -> Tensor",
    "_npu_format_cast(Tensor input, int acl_format) -> Tensor",
    backward=_SAME_VALUES,
)
def _cast(a: SimpleNamespace) -> torch.Tensor:
    """A copy tagged as ND or FRACTAL_NZ."""
    format = _wanted("npu_format_cast", a)
    _retag(copy := a.input.clone(memory_format=torch.contiguous_format), format)
    return copy


@define(
    "npu",
    "npu_format_cast_.acl_format(Tensor(a!) input, int acl_format, int? customize_dtype=None, "
    "int? input_dtype=None) -> Tensor(a!)",
    backward=_SAME_VALUES,
)
def _cast_in_place(a: SimpleNamespace) -> torch.Tensor:
    """Tags a tensor as ND or FRACTAL_NZ. A view of a larger one gets memory of its own."""
    unsupported("npu_format_cast_", a, input_dtype=None)
    x, format = a.input, _wanted("npu_format_cast_", a)
    nz = format is _NZ
    if is_nz(x, assumed=nz) != nz and x.nbytes < x.untyped_storage().nbytes():
        own = x.clone(memory_format=torch.contiguous_format)
        memory.point(x, own.untyped_storage(), 0, own.shape, own.stride())
    _retag(x, format)
    return x


@define("npu", "get_npu_format(Tensor input) -> int")
def _get_format(a: SimpleNamespace) -> int:
    """A tensor's format tag."""
    if not memory.on_npu(a.input):
        problem = f"expected a tensor on the device, got one on {a.input.device}"
        raise NO_FORMAT.error(f"get_npu_format input: {problem}")
    return int(_reported(a.input) if mode().has_data else _ND)


@define(OWN, "format_of(Tensor input) -> SymInt")
def _format_at_run_time(a: SimpleNamespace) -> int:
    """A compiled graph can hold no call that gives a plain `int`."""
    return mode().size(lambda: _get_format(a))


def get_npu_format(input: torch.Tensor) -> int:
    number = torch.ops.sim_npu.format_of(input)
    return number if torch.compiler.is_compiling() else Format(number)


def npu_format_cast(
    input: torch.Tensor, acl_format: Any, customize_dtype: Any = None, input_dtype: Any = None
) -> torch.Tensor:
    """`acl_format` may be a tensor, whose format is taken. It may return `input` itself."""
    if input_dtype is not None:
        raise UnsupportedError("npu_format_cast: the stand-in does not model input_dtype.")
    if isinstance(acl_format, torch.Tensor):
        acl_format = get_npu_format(acl_format)
    traced = (
        torch.compiler.is_compiling()
        or not memory.on_npu(input)
        or private.takes_over_dispatch(input)
    )
    if not traced and isinstance(acl_format, int):  # The operator may not return its argument.
        a = SimpleNamespace(input=input, acl_format=acl_format, customize_dtype=customize_dtype)
        acl_format = _wanted("npu_format_cast", a)
        if (acl_format is _NZ) == is_nz(input):
            if acl_format != _reported(input):  # Only the name changes.
                _retag(input, acl_format)
            return input
    return torch.ops.npu.npu_format_cast(input, acl_format, customize_dtype)


@define(
    "npu",
    "npu_format_cast_(Tensor(a!) input, Tensor src, int? customize_dtype=None) -> Tensor(a!)",
)
def _cast_from(a: SimpleNamespace) -> torch.Tensor:
    """Tags a tensor as ND or FRACTAL_NZ. With `src` it copies that in, and has no gradient."""
    unsupported("npu_format_cast_", a, customize_dtype=None)
    note_written(a.input)
    return a.input.copy_(a.src)


def empty_with_format(size: Any, *, acl_format: int = _ND, **options: Any) -> torch.Tensor:
    """`options` are those of `torch.empty`."""
    options["device"] = options.get("device") or "npu"
    return torch.ops.npu.npu_format_cast_(torch.empty(size, **options), int(acl_format))


def get_storage_size(input: torch.Tensor) -> int:
    """How many elements its whole storage has, in its format."""
    if not memory.on_npu(input):
        raise memory.mixed_devices("get_storage_size")
    rows, columns = (1, 1, *input.shape)[-2:]
    if is_nz(input) and (rows % 16 or columns % max(16, 32 // input.itemsize)):
        problem = f"the padding of an NZ tensor of shape {list(input.shape)} is not modelled"
        raise UnsupportedError(f"get_storage_size: {problem}.")
    return input.untyped_storage().nbytes() // input.itemsize


@in_earnest
def _wait_for_stream() -> None:
    backend.stream().synchronize()


@define("npu", "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor")
def _pack_as_int4(a: SimpleNamespace) -> torch.Tensor:
    """ConvertWeightToInt4Pack, which keeps the format tag.

    The real call does the work on the host, so it waits for the stream and cannot be captured.
    """
    call = "npu_convert_weight_to_int4pack"
    require_elements(call, a, "weight")
    require_contiguous(call, a, "weight")
    _wait_for_stream()
    (words,) = launch(made(ConvertWeightToInt4Pack), [a.weight], aclnn=True)
    return tag(words, format_of(a.weight))
