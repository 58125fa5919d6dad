"""The calls of `torch.ops._C_ascend` that move cache blocks to host memory and back."""

from types import SimpleNamespace

import numpy as np
import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.refusals import (
    COPY_DIRECTION,
    COPY_LISTS,
    COPY_SIZE,
    HOST_RELEASED,
    REGISTRATION,
    UNREGISTRATION,
)
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.tensors.raw import copies
from sim_npu.torch_backend.tensors.raw.holders import Holders
from sim_npu.verdict.callers import caller

_DIRECTIONS = {0: copies.TO_DEVICE, 1: copies.TO_HOST, 2: copies.WITHIN_DEVICE}
_PAGE = 4096


def _listed(a: SimpleNamespace) -> np.ndarray:
    """A row of source, destination and size for each copy, as they are now."""
    for name in "xyz":
        tensor, call = getattr(a, name), f"swap_blocks_batch {name} at {caller()}"
        if tensor.dtype != torch.int64 or not tensor.is_cpu:
            got = f"{tensor.dtype} on {tensor.device}"
            raise COPY_LISTS.error(f"{call}: expected int64 on the CPU, got {got}")
        if tensor.ndim != 1 or len(tensor) != len(a.x):
            wanted = "one axis" if tensor.ndim != 1 else f"{len(a.x)} entries, as x has"
            raise COPY_LISTS.error(f"{call}: expected {wanted}, got shape {list(tensor.shape)}")
    rows = torch.stack((a.x, a.y, a.z), dim=1).numpy()
    if (negative := rows[:, 2] < 0).any():
        got = f"{rows[negative.argmax(), 2]} in entry {negative.argmax()}"
        raise COPY_SIZE.error(f"{call}: expected sizes from 0 up, got {got}")
    return rows


@define(
    "_C_ascend",
    "swap_blocks_batch(Tensor x, Tensor y, Tensor z, int direction, bool prefer_small_async=False) "
    "-> ()",
)
@in_earnest
def _swap_blocks_batch(a: SimpleNamespace) -> None:
    """Queues copies of `z[i]` bytes from the address `x[i]` to `y[i]`."""
    with copies.refusals_reported():
        if a.direction not in _DIRECTIONS:
            raise COPY_DIRECTION.error(
                f"swap_blocks_batch direction at {caller()}: expected 0, 1 or 2, got {a.direction}"
            )
        copies.copy("swap_blocks_batch", _listed(a), _DIRECTIONS[a.direction], backend.stream())


@define("_C_ascend", "supports_eccpu_offload() -> bool")
def _supports_offload(a: SimpleNamespace) -> bool:
    """Gives `True`: the device copies in batches, and registers host memory."""
    return True


def _obstacle(tensor: torch.Tensor, registered: dict[int, int]) -> str | None:
    if not tensor.is_cpu:
        return f"a CPU tensor, got one on {tensor.device}"
    if not tensor.numel():
        return f"elements, got shape {list(tensor.shape)}"
    if not tensor.is_contiguous():
        return f"a contiguous tensor, got shape {list(tensor.shape)} with strides {tensor.stride()}"
    if (start := tensor.data_ptr()) % _PAGE:
        return f"an address that is a multiple of {_PAGE}, got {start:#x}"
    for first, end in registered.items():
        if first < start + tensor.nbytes and start < end:
            return f"memory that is not registered, but {end - first} bytes at {first:#x} are"
    return None


@define("_C_ascend", "register_pinned_host_mmap(Tensor x) -> ()")
@in_earnest
def _register(a: SimpleNamespace) -> None:
    """Pins a CPU tensor's memory where it lies. `is_pinned()` does not show that."""
    holders = backend.state(Holders)
    with backend.stream().scheduler.lock, copies.refusals_reported():
        if obstacle := _obstacle(a.x, holders.registered):
            call = f"register_pinned_host_mmap x at {caller()}"
            raise REGISTRATION.error(f"{call}: expected {obstacle}")
        holders.add(a.x)
        holders.registered[a.x.data_ptr()] = a.x.data_ptr() + a.x.nbytes


@define("_C_ascend", "unregister_pinned_host_mmap(Tensor x) -> ()")
@in_earnest
def _unregister(a: SimpleNamespace) -> None:
    """Undoes `register_pinned_host_mmap`."""
    holders, scheduler = backend.state(Holders), backend.stream().scheduler
    start, call = a.x.data_ptr(), f"unregister_pinned_host_mmap x at {caller()}"
    with scheduler.lock, copies.refusals_reported():
        if (stop := holders.registered.get(start)) is None:
            raise UNREGISTRATION.error(f"{call}: expected a registered address, got {start:#x}")
        if stop - start != a.x.nbytes:
            problem = f"expected the {stop - start} bytes that were registered, got {a.x.nbytes}"
            raise UNREGISTRATION.error(f"{call}: {problem}")
        del holders.registered[start]
        holder = holders.known(start)
        if holder and (storage := holder.storage()) is not None:
            host = transfers.bytes_of(
                storage, start - holder.start, min(stop, holder.stop) - holder.start
            )
            for each in transfers.overlapping(host, transfers.Transfer)[:1]:
                problem = f"{call}: nothing has waited for {each.run}, which {each.verb} it"
                scheduler.sanitizer.report([HOST_RELEASED.finding(problem)])
