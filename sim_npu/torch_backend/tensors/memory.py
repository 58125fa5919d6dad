"""`npu` tensors: ordinary `torch.Tensor`s whose storage says `npu` and points at host memory.

Since they are no subclass, views, `.data`, `deepcopy` and autograd are PyTorch's own. Each storage
carries its `Allocation`, through which torch's CPU kernels and ours reach the same bytes.
"""

import functools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from sim_npu.device import Stream
from sim_npu.errors import LaunchError, NpuError
from sim_npu.tensor import Format, lazy
from sim_npu.tensor.borrowed import BorrowedBuffer, LazyBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.shadow import Mark
from sim_npu.tensor.spaced import SpacedBuffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import caller

_CPU = torch.device("cpu")
_SET = private.on_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
_named = functools.cache(functools.partial(torch.device, "npu"))
_strided_extent = functools.lru_cache(1024)(Extent.of)


class OutOfMemoryError(LaunchError, torch.OutOfMemoryError):
    """A full device, for code that catches either."""


@dataclass(eq=False)
class Allocation:
    """It lasts as long as its storage, and is the caller's claim on the device's memory."""

    host: torch.UntypedStorage
    buffer: BorrowedBuffer | None
    """`None` if there are no bytes."""
    format: Format = Format.ND
    """The tag that `npu_format_cast` sets. Views share it, as they do on the device."""
    base_format: Format | None = None
    """What a cast has named its plain layout."""
    last_view: "View | None" = None


class View(NamedTuple):
    """A tensor's `alias` and `buffer`. The alias is shared, so keep it only for one call."""

    layout: tuple[Any, ...]
    alias: torch.Tensor
    buffer: BorrowedBuffer | None


def on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.device.type == "npu"


def mixed_devices(name: str, what: str = "", other: object = "cpu") -> RuntimeError:
    fix = ".npu()" if other == "cpu" else ".to()"
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"npu:{backend.current()} and {other}! ({name}{what}: move it with {fix}.)"
    )


def device_of(name: object, *values: Any) -> AbstractContextManager[None]:
    """Makes the device of these arguments of a call the current one. They must agree."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    indices = [x.device.index for x in flat if on_npu(x)]
    if len(set(indices)) > 1:
        with backend.using(min(indices)):
            raise mixed_devices(f"{name}", other=f"npu:{max(indices)}")
    elsewhere = indices and indices[0] != backend.current()
    return backend.using(indices[0]) if elsewhere else nullcontext()


def _borrow(host: torch.UntypedStorage, origin: str = "") -> Allocation:
    if not host.nbytes():
        return Allocation(host, None)
    memory = _bytes_of(host).numpy()
    return Allocation(host, BorrowedBuffer(memory, backend.device().jax_device, origin=origin))


def _bytes_of(host: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host)


def _storage(allocation: Allocation, device: torch.device) -> torch.UntypedStorage:
    storage = private.storage_at(allocation.host.data_ptr(), device, allocation.host.nbytes())
    storage.allocation = allocation
    return storage


def _claimed(allocation: Allocation) -> torch.UntypedStorage:
    device = backend.device()
    if (buffer := allocation.buffer) is not None:
        stream = device.current_stream
        device.memory.lend(buffer, stream, allocation)
        if not stream.defers:  # Otherwise it is the recording's to keep.
            buffer.holder = weakref.ref(allocation)
    return _storage(allocation, _named(backend.checked(None)))


def point(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """`set_`, without autograd or the dispatcher noticing."""
    return _SET(tensor, storage, offset, size, stride)


def _laid_out(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    tensor = private.empty_tensor(like.dtype, storage.device)
    return point(tensor, storage, like.storage_offset(), like.shape, like.stride())


def new_storage(nbytes: int) -> torch.UntypedStorage:
    """Poison."""
    device = backend.device()
    device.memory.check_room(nbytes)
    if lazy.is_worthwhile(nbytes):
        large = LazyBuffer(nbytes, device.jax_device, origin=caller())
        fresh = Allocation(torch.from_numpy(large.memory).untyped_storage(), large)
    else:
        fresh = _borrow(private.new_storage(torch.UntypedStorage, nbytes), caller())
    if fresh.buffer is not None:
        fresh.buffer.poison()
    return _claimed(fresh)


def allocate(like: torch.Tensor) -> torch.Tensor:
    """A poisoned tensor with the dtype, shape and strides of `like`, which is on `meta`."""
    return _laid_out(new_storage(like.untyped_storage().nbytes()), like)


def adopt(result: torch.Tensor) -> torch.Tensor:
    """Makes the memory of a fresh CPU tensor the device's. `result` becomes its alias."""
    fresh = _borrow(result.untyped_storage())
    result.root = fresh.buffer
    return _laid_out(_claimed(fresh), result)


def adopt_storage(host: torch.UntypedStorage) -> torch.UntypedStorage:
    return _claimed(_borrow(host))


def resize_storage(
    storage: torch.UntypedStorage, nbytes: int, *, keep: bool = True
) -> torch.UntypedStorage:
    """Moves it to new memory, for every tensor that views it. To `keep` the bytes queues a copy."""
    with backend.using(storage.device):
        new, kept = new_storage(nbytes), min(nbytes, storage.nbytes())
        if keep and kept:
            empty = (private.empty_tensor(torch.uint8, new.device) for _ in range(2))
            target, source = map(point, empty, (new, storage), (0, 0), [(kept,)] * 2, [(1,)] * 2)
            target.copy_(source)
    new.allocation.format = storage.allocation.format
    exchange(storage, new)
    return storage


def exchange(storage: torch.UntypedStorage, new: torch.UntypedStorage) -> None:
    """Gives a storage the memory of a new one, which is not to be used again."""
    private.swap_memory(storage, private.storage_at(0, storage.device, 0))  # Sizes may differ.
    private.swap_memory(storage, new)
    storage.allocation, new.allocation = new.allocation, None


def lay_out(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], *, keep: bool = True
) -> torch.Tensor:
    """Gives a tensor another shape where it lies, and its storage more room if that is needed."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if all(shape):
        extent = Extent.of(offset, shape, strides, tensor.itemsize)
        if extent.offset + extent.nbytes > storage.nbytes():
            resize_storage(storage, extent.offset + extent.nbytes, keep=keep)
    return point(tensor, storage, offset, shape, strides)


def weak_reference(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with no claim on it."""
    if not on_npu(tensor):
        return tensor.detach()
    held = allocation(tensor)
    if held.buffer is not None:
        held.buffer.holder, held.buffer.lease.weakly_held = None, True
    return _laid_out(_storage(replace(held), tensor.device), tensor)


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if (whole := allocation(tensor).buffer) is not None:
        whole.lease.recorded.add(stream.queue)


def allocation(tensor: torch.Tensor) -> Allocation:
    storage = tensor.untyped_storage()
    return getattr(storage, "allocation", None) or _found_by_address(storage)


def _found_by_address(storage: torch.UntypedStorage) -> Allocation:
    """PyTorch's C++ makes storages from bare addresses, as when it reads a pickle."""
    for each in backend.device(storage.device).memory.buffers():
        if isinstance(each, BorrowedBuffer) and each.memory.ctypes.data == storage.data_ptr():
            storage.allocation = Allocation(torch.from_numpy(each.memory).untyped_storage(), each)
            return storage.allocation
    if storage.nbytes():
        raise NpuError("This npu tensor's storage was not allocated by the simulated device.")
    storage.allocation = Allocation(torch.UntypedStorage(0), None)
    return storage.allocation


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a CPU tensor, whose `root` is the buffer of the whole allocation.

    It keeps the bytes alive, but not the caller's claim.
    """
    held = allocation(tensor)
    if held.buffer is None and tensor.numel():
        raise RuntimeError("The tensor has elements, but its storage has been resized to nothing.")
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(held.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = private.negative_view(view) if tensor.is_neg() else view
    view = view.conj() if tensor.is_conj() else view
    view.root = held.buffer
    return view


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_neg(), x.is_conj()


def shared_view(tensor: torch.Tensor, known: torch.Tensor | None = None) -> View:
    """Memory is mostly used as it was made or last used, so that is kept. `known` is its alias."""
    held, layout = allocation(tensor), _layout(tensor)
    # A few CPU kernels reshape their inputs.
    if (last := held.last_view) is None or not layout == last.layout == _layout(last.alias):
        view = alias(tensor) if known is None else known
        last = held.last_view = View(layout, view, buffer(tensor))
    return last


def extent(tensor: torch.Tensor) -> Extent:
    if tensor.is_contiguous():
        return Extent(tensor.storage_offset() * tensor.itemsize, tensor.nbytes)
    return _strided_extent(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)


def buffer(tensor: torch.Tensor) -> BorrowedBuffer | None:
    """The bytes from the tensor's first element to its last; `None` if it has no elements."""
    whole = allocation(tensor).buffer
    return whole.part(extent(tensor)) if whole is not None and tensor.numel() else None


def is_spaced(tensor: torch.Tensor) -> bool:
    """Whether it is strided only in that there are gaps between the blocks along its first axis."""
    if not on_npu(tensor) or tensor.ndim < 3 or tensor.is_contiguous():
        return False
    return tensor[0].is_contiguous() and tensor.stride(0) > tensor[0].numel()


def spaced_buffer(tensor: torch.Tensor) -> SpacedBuffer:
    span, blocks = buffer(tensor), len(tensor)
    assert span is not None, "A tensor without elements is contiguous."
    return SpacedBuffer(span, blocks, tensor.nbytes // blocks, tensor.stride(0) * tensor.itemsize)


def mark_written(part: BorrowedBuffer) -> None:
    """Gaps between its elements count too."""
    part.root.shadow.fill_range(part.offset, part.offset + part.nbytes, Mark.WRITTEN)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among arguments or results, in order."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []
