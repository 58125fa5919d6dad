"""The few PyTorch operators that need more than the fallback: memory, views and copies."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from sim_npu.device.memory.accounts import Memory
from sim_npu.device.tasks.task import Work
from sim_npu.tensor import Format, lazy
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import fallback, support
from sim_npu.torch_backend.internals import pinning, private, profiling
from sim_npu.torch_backend.tensors import copies, memory

aten = torch.ops.aten

_METADATA_ONLY = (
    *(aten.as_strided.default, aten.view.default, private.reshape_alias, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
)
_RECIPES = (
    *("CompositeImplicitAutograd", "CompositeExplicitAutograd"),
    "CompositeExplicitAutogradNonFunctional",
)
_WHOLE = (aten.convolution_backward.default, aten.constant_pad_nd.default, aten.repeat.default)
"""One operator on the device, though PyTorch has only a recipe."""
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
_FILLS = (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)
_UPDATED_COPIES = (
    *(aten.copy.default, aten.select_scatter.default, aten.slice_scatter.default),
    aten.as_strided_scatter.default,
)
"""What a compiler makes of a write in place. The result stands for the tensor that was written."""


def _empty(size: Sequence[int], *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if (memory_format := options.get("memory_format")) in support.CHANNELS_LAST:
        support.refuse_format("empty", memory_format)
        like = torch.empty(size, device="meta", memory_format=memory_format)
        return _empty_strided(size, like.stride(), dtype=dtype, device=device)
    return memory.empty(size, dtype or torch.get_default_dtype(), device=device)


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    return memory.empty(size, dtype or torch.get_default_dtype(), strides=stride, device=device)


def _resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    if tensor.shape != like.shape or memory_format is not None:
        memory.lay_out(tensor, like.shape, like.stride())
    return tensor


def _empty_into(size: Sequence[int], *, out: torch.Tensor, memory_format: Any = None) -> Any:
    """In deterministic mode PyTorch's own recipe would fill it, and so hide its poison."""
    if memory_format is not None:
        raise RuntimeError("empty: 'memory_format' is incompatible with 'out'.")
    return _resize(out, size)


def _item(tensor: torch.Tensor) -> Any:
    return tensor.cpu().item()


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    streams = backend.device(stream.device_index).default_stream.current.by_id
    if (known := streams.get(stream.stream_id)) is not None:
        memory.record_stream(tensor, known)


def _zeros(size: Sequence[int], **options: Any) -> torch.Tensor:
    """Autograd's tensor of zeros without memory, which the device gets as an ordinary one."""
    return _empty(size, **options).zero_()


def _empty_like(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    result = aten.empty_like.default.redispatch(private.CPU_KERNEL, tensor, **options)
    if memory.on_npu(tensor) and memory.on_npu(result) and result.dtype == tensor.dtype:
        memory.allocation(result).format = memory.allocation(tensor).format
    return result


def _copied(tensor: torch.Tensor, dtype: torch.dtype, strides: Any = None) -> torch.Tensor:
    """PyTorch's own recipe would come back twice through the dispatcher, and poison it first."""
    where = tensor.get_device()
    return _copy(
        tensor, memory.empty(tensor.shape, dtype, strides=strides, device=where, poison=False)
    )


def _to(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    if options.get("memory_format") in support.CHANNELS_LAST:
        support.refuse_format("to", options["memory_format"])
    if options.get("dtype") is torch.float64 and "device" not in options:
        options["dtype"] = support.instead_of_double(tensor)
    if options.keys() == {"dtype"} and tensor.is_contiguous():
        return _copied(tensor, options["dtype"], tensor.stride())
    return private.to_copy.redispatch(private.CPU_KERNEL, tensor, **options)


def _fill(op: Any, tensor: torch.Tensor, *value: Any) -> torch.Tensor:
    """Clearing a large tensor gives its pages back, where the CPU's kernel would write them all."""
    support.refuse_dtype("fill", tensor.dtype)
    large = lazy.is_worthwhile(tensor.nbytes) and memory.on_npu(tensor)
    if large and value and memory.on_npu(value[0]) and value[0].dim() == 0:
        return _copy(value[0], tensor)
    if large and not any(map(memory.on_npu, value)) and (part := memory.buffer(tensor)):
        one = op(torch.empty((), dtype=tensor.dtype, device="cpu"), *value)
        if copies.clears(one, memory.alias(tensor)):
            clearing = Work(private.schema_of(op).name, part.zero, writes=[part])
            backend.stream(tensor.device).submit(clearing)
            return tensor
    return fallback.run(op, tensor, *value)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    with private.no_subclass_functions():
        if source.shape != target.shape:
            torch.empty(target.shape, device="meta").copy_(torch.empty(source.shape, device="meta"))
        if target.numel():
            if not (source.is_cpu or target.is_cpu):
                support.check_copy(source, target)
            copies.copy(source, target, non_blocking)
        return target


def _updated_copy(op: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if op is aten.copy.default:  # This way the poison follows.
        result = torch.empty_like(tensor).copy_(*args, **kwargs)
    else:
        result = fallback.run(op, tensor, *args, **kwargs)
    if memory.on_npu(result):
        memory.allocation(result).format = memory.allocation(tensor).format
    return result


def _clone(tensor: torch.Tensor, *, memory_format: Any = None) -> torch.Tensor:
    """The copy of an int8 weight, or of one expert's slice of it, stays NZ."""
    if memory_format in support.CHANNELS_LAST and private.looks_like(tensor, memory_format):
        memory_format = None  # PyTorch's own recipes ask for the order that a tensor has.
    elif memory_format in support.CHANNELS_LAST:
        support.refuse_format("contiguous or clone", memory_format)
    if memory_format is torch.contiguous_format:
        copy = _copied(tensor, tensor.dtype)
    else:
        copy = torch.empty_like(tensor, memory_format=memory_format).copy_(tensor)
    stays = tensor.dtype == torch.int8 and tensor.ndim in (2, 3)
    memory.allocation(copy).format = memory.allocation(tensor).format if stays else Format.ND
    return copy


def _widened(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A product with an `out_dtype`, which has no CPU kernel."""
    *tensors, dtype = args
    if dtype not in (torch.float32, tensors[-1].dtype):
        raise RuntimeError(f"{op}: out_dtype must be float32 or that of the inputs, got {dtype}.")
    return op(*(tensor.to(dtype) for tensor in tensors), **kwargs)


def _histogram(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Accelerators count integers too, and give the counts in that dtype."""
    if tensor.is_floating_point():
        return fallback.run(aten.histc.default, tensor, *args, **kwargs)
    return torch.histc(tensor.float(), *args, **kwargs).to(tensor.dtype)


def _outranked() -> Iterator[Any]:
    """Those that have a CPU kernel, and also a generic recipe that would outrank the fallback.

    A recipe takes several launches, and rounds between them.
    """
    recipes = {name for key in _RECIPES for name in private.kernels_for(key)}
    for name in recipes.intersection(private.kernels_for("CPU")):
        space, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if space == "aten":
            yield getattr(getattr(aten, packet), overload or "default")


def register() -> list[torch.library.Library]:
    """The libraries must be kept: dropping one removes its kernels."""
    Memory.exhausted = memory.OutOfMemoryError
    own, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels: dict[Any, Any] = {
        aten.empty.memory_format: _empty,
        aten.empty.out: _empty_into,
        aten.empty_strided.default: _empty_strided,
        private.efficient_zeros: _zeros,
        aten.empty_like.default: _empty_like,
        private.to_copy: _to,
        aten.resize_.default: _resize,
        aten.clone.default: _clone,
        aten.histc.default: _histogram,
        private.copy_from: _copy,
        private.local_scalar: _item,
        aten.convolution_overrideable.default: partial(fallback.run, aten.convolution.default),
        aten.record_stream.default: _record_stream,
    }
    kernels |= {op: private.on_cpu_kernel(op) for op in _METADATA_ONLY}
    kernels |= {op: partial(_fill, op) for op in _FILLS}
    kernels |= {op: partial(_updated_copy, op) for op in _UPDATED_COPIES}
    kernels |= {op.dtype: partial(_widened, op.default) for op in _PRODUCTS}
    kernels = {op: partial(fallback.run, op) for op in (*_outranked(), *_WHOLE)} | kernels
    for op, kernel in kernels.items():
        private.untraced(getattr(kernel, "func", kernel))
        own.impl(op, profiling.kernel(kernel), "PrivateUse1")
    pinning.register(own)
    rest.fallback(profiling.kernel(private.untraced(fallback.run)), "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Resolving such a view is itself a copy, without end.
        own.impl(private.copy_from, torch.library.fallthrough_kernel, key)
    return [own, rest]
