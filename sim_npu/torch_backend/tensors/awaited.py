"""The destination of a pending copy reports any use through PyTorch, and then gets its values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sim_npu.tensor.footprint import Footprint
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory, transfers
from sim_npu.verdict.callers import caller

_LOOK_AT_NO_VALUE = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "stride"),
    *("element_size", "storage_offset", "data_ptr", "untyped_storage", "numpy", "get_device"),
    *("ndimension", "record_stream", "_is_view", "result_type", "storage", "requires_grad_"),
    "_has_compatible_shallow_copy_type",
}
_MAY_ALIAS = {
    *("__getitem__", "cpu", "npu", "to", "type", "_make_subclass"),
    *("float", "half", "bfloat16", "int", "long"),
}
_INDEXING = {"__getitem__", "__setitem__", "index_select"}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def watch(*tensors: Any) -> None:
    """They are the caller's own objects for such memory."""
    for tensor in tensors:
        if type(tensor) is torch.Tensor and (pinned := transfers.pinned_of(tensor)):
            pinned.watched[id(tensor)] = tensor
            tensor.__class__ = Awaited


def _may_alias(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return name in _MAY_ALIAS or any(overload.is_view for overload in overloads)


def _selected(name: str, args: Sequence[Any]) -> Footprint:
    """The elements of its first tensor that one of `_INDEXING` touches."""

    def select(x: torch.Tensor) -> torch.Tensor:
        return x.index_select(*args[1:]) if name == "index_select" else x[args[1]]

    host = args[0]
    if _address(part := select(host)) == _address(host) and part.numel():
        return Footprint.whole(memory.extent(part))
    places = torch.full(part.shape, host.storage_offset(), device="cpu")
    for axis, (size, stride) in enumerate(zip(host.shape, host.stride(), strict=True)):
        steps = torch.arange(size, device="cpu").view(-1, *[1] * (host.ndim - 1 - axis)) * stride
        places += select(steps.expand(host.shape))
    return Footprint(lambda: (places.numpy() * host.itemsize, host.itemsize))


class Awaited(torch.Tensor):
    """The class of a destination while its copy is pending."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, leaves = getattr(function, "__name__", ""), private.tree_leaves((args, kwargs))
        with private.no_subclass_functions():
            used = [each for each in leaves if type(each) is cls]
            harmless = name.startswith(("is_", "new_")) or name.endswith("_like")
            harmless |= name == "copy_" and any(map(memory.on_npu, leaves))  # The copy checks.
            if harmless or name in _LOOK_AT_NO_VALUE or _may_alias(name):
                result = function(*args, **kwargs or {})
                made = [x for x in private.tree_leaves(result) if isinstance(x, torch.Tensor)]
                views = [x for x in made if x.is_cpu and _address(x) in map(_address, used)]
                watch(*views)
                copied = any(x.is_cpu for x in made) and not views and _may_alias(name)
                if not copied:
                    return result
            for position, tensor in enumerate(used):
                indexed = name in _INDEXING and not (position or kwargs) and args[0] is tensor
                for each in transfers.overlapping(tensor, transfers.Download):
                    if not indexed or _selected(name, args).meets(each.footprint):
                        with each.scheduler.lock:
                            if each in each.pinned.transfers:
                                each.interrupt(f"{name} at {caller()}")
            return function(*args, **kwargs or {})
