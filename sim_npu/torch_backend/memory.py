"""`npu` tensors: ordinary `torch.Tensor`s whose storage says `npu` and points at host memory.

Since they are no subclass, views, `.data`, `deepcopy` and autograd are PyTorch's own. Each storage
carries its `Allocation`, through which torch's CPU kernels and ours reach the same bytes.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sim_npu.device.memory import caller
from sim_npu.errors import LaunchError, NpuError
from sim_npu.tensor import Format, lazy
from sim_npu.tensor.borrowed import BorrowedBuffer, LazyBuffer
from sim_npu.tensor.shadow import Mark
from sim_npu.tensor.spaced import SpacedBuffer
from sim_npu.torch_backend import private, state

_COARSE_ABOVE, _COARSE_GRAIN = 1 << 22, 32
"""In a large allocation a write counts by whole 32 bytes, which keeps its shadow small."""


class OutOfMemoryError(LaunchError, torch.OutOfMemoryError):
    """A full device, for code that catches either."""


@dataclass
class Allocation:
    host: torch.UntypedStorage
    buffer: BorrowedBuffer | None
    """`None` if there are no bytes."""
    format: Format = Format.ND
    """The tag that `npu_format_cast` sets. Views share it, as they do on the device."""


def on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def mixed_devices(name: str, what: str = "", other: object = "cpu") -> RuntimeError:
    fix = ".npu()" if other == "cpu" else ".to()"
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"npu:{state.current()} and {other}! ({name}{what}: move it with {fix}.)"
    )


def device_of(name: object, *values: Any) -> AbstractContextManager[None]:
    """Makes the device of these arguments of a call the current one. They must agree."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    indices = [x.device.index for x in flat if on_npu(x)]
    if len(set(indices)) > 1:
        with state.using(min(indices)):
            raise mixed_devices(f"{name}", other=f"npu:{max(indices)}")
    elsewhere = indices and indices[0] != state.current()
    return state.using(indices[0]) if elsewhere else nullcontext()


def _borrow(host: torch.UntypedStorage, origin: str = "") -> Allocation:
    if not host.nbytes():
        return Allocation(host, None)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host).numpy()
    return Allocation(host, BorrowedBuffer(memory, state.device().jax_device, origin=origin))


def _storage(allocation: Allocation) -> torch.UntypedStorage:
    host, buffer = allocation.host, allocation.buffer
    storage = private.storage_at(
        host.data_ptr(), torch.device("npu", state.checked(None)), host.nbytes()
    )
    storage.allocation = allocation
    if buffer is not None:
        state.device().memory.adopt(buffer)
        if not state.stream().defers:  # Otherwise it is the recording's to keep.
            reference = StorageWeakRef(storage)
            buffer.holder = lambda: None if reference.expired() else reference
    return storage


def point(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """`set_`, without autograd or the dispatcher noticing."""
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    return set_.redispatch(private.CPU_KERNEL, tensor, storage, offset, size, stride)


def _laid_out(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    tensor = private.empty_tensor(like.dtype, storage.device)
    return point(tensor, storage, like.storage_offset(), like.shape, like.stride())


def allocate(like: torch.Tensor) -> torch.Tensor:
    """A poisoned tensor with the dtype, shape and strides of `like`, which is on `meta`."""
    nbytes, device = like.untyped_storage().nbytes(), state.device()
    device.memory.check_room(nbytes)
    if lazy.is_worthwhile(nbytes):
        large = LazyBuffer(nbytes, device.jax_device, origin=caller())
        fresh = Allocation(torch.from_numpy(large.memory).untyped_storage(), large)
    else:
        fresh = _borrow(torch.UntypedStorage(nbytes), caller())
    if fresh.buffer is not None:
        fresh.buffer.poison()
    return _laid_out(_storage(fresh), like)


def adopt(result: torch.Tensor) -> torch.Tensor:
    """Makes the memory of a fresh CPU tensor the device's."""
    return _laid_out(_storage(_borrow(result.untyped_storage())), result)


def allocation(tensor: torch.Tensor) -> Allocation:
    storage = tensor.untyped_storage()
    if not hasattr(storage, "allocation"):
        raise NpuError("This npu tensor's storage was not allocated by the simulated device.")
    return storage.allocation


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a CPU tensor. It keeps the bytes alive, but not the caller's claim."""
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    point(view, allocation(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = private.negative_view(view) if tensor.is_neg() else view
    return view.conj() if tensor.is_conj() else view


def buffer(tensor: torch.Tensor) -> BorrowedBuffer | None:
    """The bytes from the tensor's first element to its last; `None` if it has no elements."""
    whole = allocation(tensor).buffer
    if whole is None or not tensor.numel():
        return None
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return whole.part(tensor.storage_offset() * tensor.itemsize, span * tensor.itemsize)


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
    """Whatever a torch operator writes to counts as initialised, gaps between strides included."""
    grain = _COARSE_GRAIN if part.root.nbytes > _COARSE_ABOVE else 1
    start, stop = part.offset // grain * grain, -(-(part.offset + part.nbytes) // grain) * grain
    part.root.shadow.fill_range(start, min(stop, part.root.nbytes), Mark.WRITTEN)
