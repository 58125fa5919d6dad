"""Ties what a call has produced into PyTorch's autograd graph, so that the graph is never cut."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private

Tensors = list[torch.Tensor]


class _Guards(backend.State):
    lasting = True  # The hooks are on the program's own tensors.

    def __init__(self) -> None:
        self.hooks = WeakIdKeyDictionary()
        """The hook on each tensor whose gradient would miss a write."""


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, gradients: Callable[..., Any], *saved: Any) -> Any:
        ctx.gradients = gradients
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, *ctx.gradients(list(grads), iter(ctx.saved_tensors))


def connect(results: Tensors, given: dict[str, Any], backward: Callable[..., Tensors]) -> None:
    """`backward(grads, **given)` has a gradient for each floating-point tensor, in schema order."""
    names = [each.name for each in private.schema_of(backward).arguments if each.name in given]
    values = [given[name] for name in names]
    hole = object()  # Autograd keeps the tensors itself, and notices if they change.
    frame = private.tree_map(lambda value: hole if is_floating(value) else value, values)

    def gradients(grads: Tensors, saved: Any) -> Tensors:
        filled = private.tree_map(lambda value: next(saved) if value is hole else value, frame)
        return backward(grads, **dict(zip(names, filled, strict=True)))

    _Differentiable.apply(results, gradients, *filter(is_floating, private.tree_leaves(values)))


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: str, box: Tensors, *sources: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.likes = call, [(source.shape, source.dtype) for source in sources]
        if box[0] is sources[0]:
            ctx.mark_dirty(box[0])
        return box[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        never = torch.ops.sim_npu.no_gradient(ctx.call, grad)
        return None, None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.likes)


def refuse(call: str, results: Tensors, written: Tensors, sources: Tensors) -> None:
    """Makes a backward pass fail if it reaches one of the results, or a tensor that was written."""
    for result in filter(is_floating, results):
        _Refusing.apply(call, [result], *sources)
    for tensor in filter(is_floating, written):
        if not _give_history(call, tensor, sources):
            _guard(call, [tensor, *sources])


def _give_history(call: str, tensor: torch.Tensor, sources: Tensors) -> bool:
    """False for a tensor whose history PyTorch cannot replace, such as a leaf or a view of one."""
    if tensor.is_inference():
        return False
    base = private.base_of(tensor)
    # PyTorch bars writes to some views, such as those from `split`. Lift that for this one, and
    # keep the version that it shares with the others, or their next use would fail.
    barred = base is not None and private.view_origin(tensor) != private.ORDINARY_VIEW
    if barred and tensor.output_nr:
        return False
    with private.keeping_versions((tensor,) * barred):
        if barred:
            private.set_view_origin(tensor, private.ORDINARY_VIEW)
            torch.autograd.graph.increment_version(tensor)
        if any(x is not None and x.is_leaf and x.requires_grad for x in (tensor, base)):
            return False
        _Refusing.apply(call, [tensor], tensor, *sources)
    return True


def _guard(call: str, tensors: Tensors) -> None:
    """Fails the first backward pass that reaches one of these, or what it is a view of."""
    guards = backend.state(_Guards).hooks

    def fail(grad: torch.Tensor) -> None:
        while guards:
            guards.popitem()[1].remove()
        torch.ops.sim_npu.no_gradient(call, grad)

    for tensor in (*tensors, private.base_of(tensors[0])):
        if tensor is not None and tensor.requires_grad and tensor not in guards:
            guards[tensor] = tensor.register_hook(fail)
