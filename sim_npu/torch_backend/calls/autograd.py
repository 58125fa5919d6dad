"""Ties what a call has produced into PyTorch's autograd graph, so that the graph is never cut."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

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


class Backward(NamedTuple):
    """A call's backward pass. One that the device does not have must not be stated."""

    to: tuple[str, ...]
    """The arguments that get a gradient. The others are constants."""
    function: Callable[[SimpleNamespace], Tensors] | None = None
    """It gets the arguments and `grads`, with an entry for each result, and gives a gradient for
    each floating-point tensor of `to`. Without it the call keeps the values of that one tensor."""
    from_all: bool = False
    """Whether every floating-point result is differentiable, and not only the first."""

    def sources(self, arguments: Mapping[str, Any]) -> Tensors:
        return [*filter(is_floating, private.tree_leaves([*map(arguments.get, self.to)]))]


class _Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, source: torch.Tensor) -> torch.Tensor:
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, grad


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, gradients: Any, saved: Tensors, *_: Any) -> Any:
        ctx.gradients = gradients
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, None, *ctx.gradients(grads, iter(ctx.saved_tensors))


def connect(
    results: Tensors, given: dict[str, Any], backward: Backward, call: Callable[[], Any]
) -> None:
    """`call()` gives `backward.function` as a call in `torch.ops`, which compilers can trace."""
    floats = [at for at, result in enumerate(results) if is_floating(result)]
    floats, count = floats if backward.from_all else floats[:1], len(results)
    if not floats:
        return
    if not backward.function:
        _Unchanged.apply(results, *backward.sources(given))
        return
    # A router's bias only steers the choice, and may be updated before the backward pass.
    constants = (name for name in given if name not in backward.to and is_floating(given[name]))
    given = given | {name: given[name].detach().clone() for name in constants}
    hole = object()  # Autograd keeps the tensors itself, and notices if they change.
    frame = private.tree_map(lambda value: hole if torch.is_tensor(value) else value, given)
    saved, op = [*filter(torch.is_tensor, private.tree_leaves(given))], call()

    def gradients(grads: Tensors, saved: Iterator[torch.Tensor]) -> Tensors:
        filled = private.tree_map(lambda value: next(saved) if value is hole else value, frame)
        return op([*map(dict(zip(floats, grads, strict=True)).get, range(count))], **filled)

    _Differentiable.apply(
        [results[at] for at in floats], gradients, saved, *backward.sources(given)
    )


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
