"""Ties what a call has produced into PyTorch's autograd graph, so that the graph is never cut."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend import private

Tensors = list[torch.Tensor]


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
        try:
            _Refusing.apply(call, [tensor], tensor, *sources)
        except RuntimeError as error:  # PyTorch gives no history to a leaf, or to some views.
            message = f"{call}: autograd will miss this write. Use torch.no_grad(). {error}"
            warnings.warn(message, stacklevel=1)
