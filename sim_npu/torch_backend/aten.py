"""The few PyTorch operators that need more than the fallback: memory, views and copies."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from sim_npu.device import Stream
from sim_npu.device.memory import Memory
from sim_npu.device.scheduler import Group
from sim_npu.tensor import lazy
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend import fallback, memory, pinning, private, state
from sim_npu.torch_backend.distributed import collective

aten = torch.ops.aten

_METADATA_ONLY = (
    *(aten.as_strided.default, aten.view.default, private.reshape_alias, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
)
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
_FILLS = (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)
_UPDATED_COPIES = (
    *(aten.copy.default, aten.select_scatter.default, aten.slice_scatter.default),
    aten.as_strided_scatter.default,
)
"""What a compiler makes of a write in place. The result stands for the tensor that was written."""
_FOLLOWED_ELEMENTS = 1 << 20
"""Poison follows a copy element by element up to this size, and beyond it only as a whole."""


def _empty(size: Sequence[int], *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    like = torch.empty(size, dtype=dtype, device="meta", memory_format=options.get("memory_format"))
    with state.using(device):
        return memory.allocate(like)


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    with state.using(device):
        return memory.allocate(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def _resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    held = storage.nbytes() // tensor.itemsize
    if offset + like.numel() > held:
        grown = torch.empty(offset + like.numel(), dtype=tensor.dtype, device=tensor.device)
        grown[:held] = tensor.as_strided((held,), (1,), 0)
        storage = grown.untyped_storage()
    if tensor.shape != like.shape or memory_format is not None:
        memory.point(tensor, storage, offset, like.shape, like.stride())
    return tensor


def _fill(op: Any, tensor: torch.Tensor, *value: Any) -> torch.Tensor:
    """Clearing a large tensor gives its pages back, where the CPU's kernel would write them all."""
    large = lazy.is_worthwhile(tensor.nbytes) and memory.on_npu(tensor)
    if large and value and memory.on_npu(value[0]) and value[0].dim() == 0:
        return _copy(value[0], tensor)
    if large and not any(map(memory.on_npu, value)) and (part := memory.buffer(tensor)):
        one = op(torch.empty((), dtype=tensor.dtype, device="cpu"), *value)
        if _clears(one, memory.alias(tensor)):

            def work() -> None:
                part.zero()
                memory.mark_written(part)

            state.stream(tensor.device).submit(
                fallback.TorchWork(private.schema_of(op).name, work, writes=[part])
            )
            return tensor
    return fallback.run(op, tensor, *value)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements leave no gaps, in whatever order they lie."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()


def _clears(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether this copy between host tensors leaves one large run of zero bytes."""
    if not lazy.is_worthwhile(target.nbytes) or not _is_dense(target) or target.is_neg():
        return False
    if any(size > 1 and step for size, step in zip(source.shape, source.stride(), strict=True)):
        return False
    value = torch.empty(1, dtype=target.dtype, device="cpu").copy_(source[(0,) * source.dim()])
    return not value.view(torch.uint8).any()


def _item(tensor: torch.Tensor) -> Any:
    return tensor.cpu().item()


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    sides = [memory.buffer(each) if memory.on_npu(each) else None for each in (source, target)]
    out_of, into = (memory.alias(x) if memory.on_npu(x) else x.detach() for x in (source, target))
    name = " to ".join("device" if memory.on_npu(each) else "host" for each in (source, target))
    stream, *peers = (state.stream(x.device) for x in (source, target) if memory.on_npu(x))
    torch.empty(target.shape, device="meta").copy_(torch.empty(source.shape, device="meta"))
    if not target.numel():
        return target

    def work() -> None:
        marks = _poison_of(sides[0], out_of, into)
        if sides[1] is not None and _clears(out_of, into):
            sides[1].zero()
        else:
            with torch.inference_mode():
                into.copy_(out_of)
        if sides[1] is not None:
            memory.mark_written(sides[1])
            if marks is not None and sides[0] is not None:
                sides[1].shadow.write(
                    sides[1].nbytes // len(marks), np.flatnonzero(marks), Mark.POISON
                )
                sides[1].shadow.origin = sides[0].shadow.origin

    asynchronous = all(sides) or (
        non_blocking and all(memory.on_npu(each) or each.is_pinned() for each in (source, target))
    )
    # Host values are taken as they are now if the copy has to wait its turn. A scalar is passed
    # by value, which is how `tensor[i] = 1` gets through a capture.
    by_value = sides[0] is None and (
        source.dim() == 0 if stream.defers else _is_awaited(sides[1], stream)
    )
    if asynchronous or by_value:
        out_of = out_of if asynchronous else out_of.clone()
        reads, writes = ([side] if side else [] for side in sides)
        peers = [peer for peer in peers if peer is not stream]
        for peer in peers:  # A copy between devices is ordered with the work of both.
            stream.wait_stream(peer)
        stream.submit(fallback.TorchWork(name, work, reads=reads, writes=writes, kind="copy"))
        for peer in peers:
            peer.wait_stream(stream)
        return target
    collective.check_host_copy(name, *sides)
    with stream.scheduler.blocking_copy(name, target.nbytes, *sides):
        # Behind a replay, only the work on these buffers is waited for: the update may come next.
        if not stream.defers and not stream.queue.entries:
            stream.synchronize()
        work()
    return target


def _is_awaited(part: BorrowedBuffer | None, stream: Stream) -> bool:
    """Whether a task that is still queued on the stream uses this allocation."""
    with stream.scheduler.lock:
        tasks = [entry.task for entry in stream.queue.entries]
    tasks += [each for task in tasks if isinstance(task, Group) for each in task.tasks]
    used = (buffer.root for task in tasks for buffer in (*task.reads, *task.writes))
    return part is not None and any(root is part.root for root in used)


def _poison_of(
    part: BorrowedBuffer | None, source: torch.Tensor, target: torch.Tensor
) -> np.ndarray | None:
    """Which elements of a copy are poison, if any may be. A single flag stands for all."""
    if part is None or not part.shadow.may_hold & Mark.POISON or not target.is_contiguous():
        return None
    count = part.nbytes // source.itemsize
    if max(count, target.numel()) > _FOLLOWED_ELEMENTS:
        return np.ones(1, bool) if part.root.shadow.is_all(Mark.POISON) else None
    marks = part.shadow.read(source.itemsize, np.arange(count)) & Mark.POISON.value
    spread = torch.from_numpy(marks).as_strided(source.shape, source.stride()).expand(target.shape)
    return spread.reshape(-1).numpy() != 0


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
    copy = torch.empty_like(tensor, memory_format=memory_format).copy_(tensor)
    if tensor.dtype == torch.int8 and tensor.ndim in (2, 3):
        memory.allocation(copy).format = memory.allocation(tensor).format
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


def _convolution(*args: Any) -> Any:
    return fallback.run(aten.convolution.default, *args)


def register() -> list[torch.library.Library]:
    """The libraries must be kept: dropping one removes its kernels."""
    Memory.exhausted = memory.OutOfMemoryError
    own, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels: dict[Any, Any] = {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten.resize_.default: _resize,
        aten.clone.default: _clone,
        aten.histc.default: _histogram,
        private.copy_from: _copy,
        private.local_scalar: _item,
        aten.convolution_overrideable.default: _convolution,
        aten.record_stream.default: lambda tensor, stream: None,  # A queued task holds its memory.
    }
    kernels |= {op: partial(op.redispatch, private.CPU_KERNEL) for op in _METADATA_ONLY}
    kernels |= {op: partial(_fill, op) for op in _FILLS}
    kernels |= {op: partial(_updated_copy, op) for op in _UPDATED_COPIES}
    kernels |= {op.dtype: partial(_widened, op.default) for op in _PRODUCTS}
    for op, kernel in kernels.items():
        private.untraced(getattr(kernel, "func", kernel))
        own.impl(op, kernel, "PrivateUse1")
    pinning.register(own)
    rest.fallback(private.untraced(fallback.run), "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Resolving such a view is itself a copy, without end.
        own.impl(private.copy_from, torch.library.fallthrough_kernel, key)
    return [own, rest]
