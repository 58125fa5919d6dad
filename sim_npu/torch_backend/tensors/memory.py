"""`npu` tensors: ordinary `torch.Tensor`s whose storage says `npu` and points at host memory.

Since they are no subclass, views, `.data`, `deepcopy` and autograd are PyTorch's own. Each storage
carries its `Allocation`, through which torch's CPU kernels and ours reach the same bytes.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sim_npu import _shortcuts
from sim_npu._forks import use_device
from sim_npu.device import Device, Stream
from sim_npu.device.memory.segments import UserPool
from sim_npu.device.sanitizer import operands
from sim_npu.errors import LaunchError, NpuError
from sim_npu.tensor import Format, lazy
from sim_npu.tensor.borrowed import BorrowedBuffer, LazyBuffer, PooledBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.shadow import Mark
from sim_npu.tensor.spaced import SpacedBuffer
from sim_npu.tensor.strided import StridedBuffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import caller

_CPU = torch.device("cpu")
_MOST_CACHES = 1024
point = private.on_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
"""`set_(storage, offset, size, stride)`, without autograd or the dispatcher noticing."""
_named = functools.cache(functools.partial(torch.device, "npu"))
_extent = functools.lru_cache(4096)(Extent.of)


class OutOfMemoryError(LaunchError, torch.OutOfMemoryError):
    """A full device, for code that catches either."""


View = tuple[torch.Tensor, BorrowedBuffer | None]
"""A tensor's `alias` and its `buffer`."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Allocation:
    """It lasts as long as its storage, and is the caller's claim on the device's memory."""

    host: Any
    """The storage of its bytes on the host."""
    buffer: BorrowedBuffer | None
    """`None` if there are no bytes."""
    format: Format = Format.ND
    """The tag that `npu_format_cast` sets. Views share it, as they do on the device."""
    base_format: Format | None = None
    """What a cast has named its plain layout."""
    last: tuple[object, View] | None = None
    """The layout under which it was last viewed, and that view."""
    spaced: dict[object, SpacedBuffer] | None = None
    """The caches that lie in it, by their layouts."""


def on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.device.type == "npu"


def mixed_devices(name: str, what: str = "", other: object = "cpu") -> LaunchError:
    return operands.mixed_devices(f"{name} at {caller()}{what}", f"npu:{backend.current()}", other)


def device_of(name: object, *values: Any) -> AbstractContextManager[None]:
    """Makes the device of these arguments of a call the current one. They must agree."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    indices = [x.device.index for x in flat if on_npu(x)]
    if len(set(indices)) > 1:
        with backend.using(min(indices)):
            raise mixed_devices(f"{name}", other=f"npu:{max(indices)}")
    elsewhere = indices and indices[0] != backend.current()
    return backend.using(indices[0]) if elsewhere else nullcontext()


def _flat(host: torch.UntypedStorage) -> np.ndarray:
    """From now on the storage cannot be resized, which would move it."""
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host).numpy()


def _claimed(
    host: torch.UntypedStorage, buffer: BorrowedBuffer | None, device: Device, stream: Stream
) -> torch.UntypedStorage:
    """The device's storage for the bytes of `host`, which `buffer` has."""
    nbytes = buffer.nbytes if buffer else 0
    storage = private.storage_at(host.data_ptr(), _named(device.memory.index), nbytes)
    storage.allocation, host.is_taken = Allocation(host, buffer), True
    if buffer:
        device.memory.lend(buffer, stream, storage.allocation)
    return storage


def _pooled(
    nbytes: int, device: Device, stream: Stream, pool: UserPool | None = None
) -> torch.UntypedStorage:
    """In a pool of the program's, or else in that of the graph which is being captured."""
    buffer = PooledBuffer(nbytes, device.jax_device, caller())
    device.memory.lend(buffer, stream, held := Allocation(None, buffer), pool)
    if pool:
        buffer.lease.announce()
    held.host = host = torch.from_numpy(buffer.memory).untyped_storage()
    storage = private.storage_at(host.data_ptr(), _named(device.memory.index), nbytes)
    storage.allocation, host.is_taken = held, True
    return storage


def _pool_in_use(nbytes: int, device: Device, stream: Stream) -> UserPool | None:
    """The one that this thread has chosen, unless the memory is a graph's."""
    is_ours = nbytes and not stream.recording
    return device.memory.user_pools.routes.get(threading.get_ident()) if is_ours else None


def _moved_to_pool(
    host: torch.UntypedStorage, device: Device, stream: Stream
) -> torch.UntypedStorage | None:
    """A copy of the host's bytes in the pool that is in use, if any. Shared memory stays put."""
    if not (pool := _pool_in_use(host.nbytes(), device, stream)) or host.is_shared():
        return None
    storage, host.is_taken = _pooled(host.nbytes(), device, stream, pool), True
    ctypes.memmove(storage.data_ptr(), host.data_ptr(), host.nbytes())
    storage.allocation.buffer.shadow.fill(Mark.WRITTEN)
    return storage


def new_storage(
    nbytes: int, which: Any = None, *, poison: bool = True, on: tuple[Device, Stream] | None = None
) -> torch.UntypedStorage:
    """Poison can be spared for memory that the stream, unless it defers, is about to fill.

    A launch with several results looks its device and stream up once, and gives them as `on`.
    """
    is_traced = on is None  # A launch names itself as the origin of what it poisons.
    if on is None:
        use_device()
        backend.checked(which)
        on = (device := backend.device(which)), device.current_stream
    device, stream = on
    if stream.recording and nbytes and _shortcuts.shared_pools:
        return _pooled(nbytes, device, stream)
    if device.memory.user_pools.routes and (pool := _pool_in_use(nbytes, device, stream)):
        (storage := _pooled(nbytes, device, stream, pool)).allocation.buffer.poison()
        return storage
    buffer: BorrowedBuffer | None = None
    poison = poison or bool(stream.recording or stream.open_group or stream.queue.entries)
    if nbytes >= lazy.SMALLEST and lazy.is_worthwhile(nbytes):
        device.memory.check_room(nbytes)
        buffer, poison = LazyBuffer(nbytes, device.jax_device, origin=caller()), True
        flat = torch.from_numpy(buffer.memory)
    else:
        flat = torch.empty(nbytes, dtype=torch.uint8, device=_CPU)
        if nbytes:
            origin = caller() if poison or is_traced else ""
            buffer = BorrowedBuffer(nbytes, flat.numpy, device.jax_device, origin)
    if buffer and poison:
        buffer.poison()
    return _claimed(flat.untyped_storage(), buffer, device, stream)


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: Any) -> tuple[Any, int]:
    """The strides, which by default are contiguous, and the bytes that they need."""
    with private.no_dispatch_modes():
        like = torch.empty(shape, dtype=dtype, device="meta")
        like = like if strides is None else like.new_empty_strided(shape, strides)
    return like.stride(), like.untyped_storage().nbytes()


def empty(
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    strides: Sequence[int] | None = None,
    device: Any = None,
    poison: bool = True,
    on: tuple[Device, Stream] | None = None,
) -> torch.Tensor:
    strides, nbytes = _layout(tuple(shape), strides if strides is None else tuple(strides), dtype)
    storage = new_storage(nbytes, device, poison=poison, on=on)
    return point(private.empty_tensor(dtype, storage.device), storage, 0, shape, strides)


def _borrowed(host: torch.UntypedStorage, device: Device) -> BorrowedBuffer | None:
    nbytes, find = host.nbytes(), functools.partial(_flat, host)
    return BorrowedBuffer(nbytes, find, device.jax_device) if nbytes else None


def adopt(
    result: torch.Tensor, device: Device, stream: Stream
) -> tuple[torch.Tensor, torch.Tensor, BorrowedBuffer | None]:
    """Makes the memory of a CPU kernel's result the device's. Returns that tensor, and its view."""
    host, dtype = result.untyped_storage(), result.dtype
    if result.is_neg() or (dtype.is_complex and result.is_conj()) or "is_taken" in host.__dict__:
        return adopt(result.clone(), device, stream)
    layout = result.storage_offset(), result.shape, result.stride()
    routes = device.memory.user_pools.routes
    if routes and (storage := _moved_to_pool(host, device, stream)) is not None:
        tensor = point(private.empty_tensor(dtype, storage.device), storage, *layout)
        return tensor, *view(tensor)
    result.root = whole = _borrowed(host, device)
    storage = _claimed(host, whole, device, stream)
    tensor = point(private.empty_tensor(dtype, storage.device), storage, *layout)
    if whole is None or 0 in layout[1]:
        return tensor, result, None
    extent = _extent(*layout, result.itemsize)
    part = whole if extent == whole.extent else whole.part(extent)
    storage.allocation.last = (*layout, dtype), (result, part)
    return tensor, result, part


def adopt_storage(host: torch.UntypedStorage) -> torch.UntypedStorage:
    use_device()
    device = backend.device()
    if (storage := _moved_to_pool(host, device, device.current_stream)) is not None:
        return storage
    return _claimed(host, _borrowed(host, device), device, device.current_stream)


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
    storage = private.storage_at(held.host.data_ptr(), tensor.device, held.host.nbytes())
    storage.allocation = replace(held)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return point(private.empty_tensor(tensor.dtype, tensor.device), storage, *layout)


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if (whole := allocation(tensor).buffer) is not None:
        whole.lease.recorded |= {stream.queue}


def allocation(tensor: torch.Tensor) -> Allocation:
    storage = tensor.untyped_storage()
    try:
        return storage.allocation or found_by_address(storage)
    except AttributeError:
        return found_by_address(storage)


def found_by_address(storage: torch.UntypedStorage) -> Allocation:
    """PyTorch's C++ makes storages from bare addresses, as when it reads a pickle."""
    accounts, address = backend.device(storage.device).memory, storage.data_ptr()
    for each in (accounts.pooled_at(address), *accounts.buffers()):
        if isinstance(each, BorrowedBuffer) and each.memory.ctypes.data == address:
            storage.allocation = Allocation(torch.from_numpy(each.memory).untyped_storage(), each)
            return storage.allocation
    if storage.nbytes():
        raise NpuError("This npu tensor's storage was not allocated by the simulated device.")
    storage.allocation = Allocation(torch.UntypedStorage(0), None)
    return storage.allocation


def shared_view(tensor: torch.Tensor) -> View:
    """A `view` that other work may have too, so that its layout must be left as it is."""
    held = allocation(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    if tensor.is_neg() or (layout[3].is_complex and tensor.is_conj()):
        return view(tensor)
    if (last := held.last) is None or last[0] != layout or not _shortcuts.remembered:
        last = held.last = layout, view(tensor)
    return last[1]


def view(tensor: torch.Tensor, *, written: int = 0) -> View:
    """One that is `written` cannot be made to outgrow its storage."""
    held, layout = allocation(tensor), (tensor.storage_offset(), tensor.shape, tensor.stride())
    whole, filled = held.buffer, 0 not in layout[1]
    if filled and whole is None:
        raise RuntimeError("The tensor has elements, but its storage has been resized to nothing.")
    extent = _extent(*layout, tensor.itemsize)
    if whole and (written or extent.offset + extent.nbytes > whole.nbytes):
        whole.memory  # noqa: B018, since this fixes the storage's size.
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(held.host, *layout)
    alias = private.negative_view(alias) if tensor.is_neg() else alias
    alias = alias.conj() if tensor.dtype.is_complex and tensor.is_conj() else alias
    alias.root = whole
    if whole is None or not filled:
        return alias, None
    return alias, whole if extent == whole.extent else whole.part(extent)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a CPU tensor, whose `root` is the buffer of the whole allocation.

    It keeps the bytes alive, but not the caller's claim.
    """
    return view(tensor, written=True)[0]


def extent(tensor: torch.Tensor) -> Extent:
    return _extent(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)


def buffer(tensor: torch.Tensor) -> BorrowedBuffer | None:
    """The bytes from the tensor's first element to its last; `None` if it has no elements."""
    whole = allocation(tensor).buffer
    if whole is None or 0 in (shape := tensor.shape):
        return None
    part = _extent(tensor.storage_offset(), shape, tensor.stride(), tensor.itemsize)
    return whole if part == whole.extent else whole.part(part)


def buffers(tensors: Sequence[torch.Tensor]) -> list[BorrowedBuffer]:
    return [part for tensor in tensors if (part := buffer(tensor))]


def is_nz(tensor: torch.Tensor) -> bool:
    return on_npu(tensor) and allocation(tensor).format is Format.FRACTAL_NZ


def is_spaced(tensor: torch.Tensor) -> bool:
    """Whether it is strided only in that there are gaps between the blocks along its first axis."""
    if not on_npu(tensor) or tensor.is_contiguous():
        return False
    return _has_spaced_blocks(tensor.shape, tensor.stride())


@functools.lru_cache(256)
def _has_spaced_blocks(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    size = 1
    for length, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        if length > 1 and stride != size:
            return False
        size *= length
    return strides[0] > size


def spaced_buffer(tensor: torch.Tensor) -> SpacedBuffer:
    held, blocks = allocation(tensor), tensor.shape[0]
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize
    if held.spaced is None or len(held.spaced) >= _MOST_CACHES or not _shortcuts.remembered:
        held.spaced = {}
    if layout not in held.spaced:
        span, pitch = buffer(tensor), tensor.stride(0) * tensor.itemsize
        assert span is not None, "A tensor without elements is contiguous."
        held.spaced[layout] = SpacedBuffer(span, blocks, tensor.nbytes // blocks, pitch)
    return held.spaced[layout]


def strided_buffer(tensor: torch.Tensor) -> StridedBuffer:
    """For a tensor whose last axis is dense."""
    (*outer, run), item, span = tensor.shape, tensor.itemsize, buffer(tensor)
    assert span is not None, "A tensor without elements is contiguous."
    strides = (stride * item for stride in tensor.stride()[:-1])
    return StridedBuffer(span, (*outer, run * item), (*strides, 1))


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among arguments or results, in order."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []
