"""A tensor as plain values, in the order that PyTorch has for CUDA. The device is at index 6."""

from collections.abc import Sequence
from typing import Any

import torch

from sim_npu.tensor.extent import Extent
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.tensors.sharing import checks, handles
from sim_npu.verdict.callers import caller


def reduce_npu_tensor(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    """Clients replace `rebuild_npu_tensor` in this module, so it is looked up each time."""
    shared = handles.share(tensor.untyped_storage())
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    described = type(tensor), *layout, torch.TypedStorage, tensor.dtype
    return rebuild_npu_tensor, (*described, *shared[:4], tensor.requires_grad, *shared[4:])


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: Sequence[int],
    tensor_stride: Sequence[int],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: bytes | None,
    ref_counter_offset: int,
    event_handle: bytes | None,
    event_sync_required: bool,
) -> torch.Tensor:
    """A tensor on the memory of the one that was reduced, in this process or another."""
    layout = tensor_offset, tensor_size, tensor_stride
    start, nbytes, _ = Extent.of(*layout, dtype.itemsize)
    if all(tensor_size) and not 0 <= start < start + nbytes <= storage_size_bytes:
        raise checks.HANDLE.error(
            f"rebuild_npu_tensor at {caller()}: expected a layout within {storage_size_bytes} "
            f"bytes, got one from byte {start} to {start + nbytes}"
        )
    storage = handles.attach(
        *(storage_device, storage_handle, storage_size_bytes, storage_offset_bytes),
        *(ref_counter_handle, ref_counter_offset, event_handle, event_sync_required),
    )
    tensor = memory.point(private.empty_tensor(dtype, storage.device), storage, *layout)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
