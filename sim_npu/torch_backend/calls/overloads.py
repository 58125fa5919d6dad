"""A call in `torch.ops`: its kernel, shapes, effects and gradient, all from one function.

To find a call's shapes, and the arguments that it writes, the function is rehearsed: its launches
only allocate. A compiler is then shown a twin that writes to copies and returns them.
"""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import autograd, bridge
from sim_npu.torch_backend.calls.modes import mode, rehearsal, watching
from sim_npu.torch_backend.calls.refusals import REQUIRED
from sim_npu.torch_backend.internals import private, profiling
from sim_npu.torch_backend.runtime import graphs
from sim_npu.torch_backend.tensors import memory

Implementation = Callable[[SimpleNamespace], Any]

OWN = "sim_npu"
"""The namespace of the calls that only compiled graphs and backward passes make."""
NAMESPACES = ("npu", "atb", "_C_ascend", "cann_ops_transformer")
"""Those of `torch.ops` in which the device's packages have their calls."""


class Entry(NamedTuple):
    """A call's line in the manual."""

    does: str
    gradients: tuple[str, ...]
    """The arguments that a backward pass reaches, in any overload."""


DEFINED: dict[tuple[str, str], Entry] = {}
"""By namespace and name."""


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def define(
    namespace: str,
    *schemas: str,
    does: str = "",
    updatable: Implementation | None = None,
    **options: Any,
) -> Callable[[Implementation], Implementation]:
    """Implements one or more overloads in `torch.ops.<namespace>`, by their real schemas.

    The function gets one namespace of all arguments by name, with defaults filled in and `given`
    naming those that the caller set. An argument that only another of these overloads has is
    `None`. `updatable` says whether `NPUGraph.update` reaches a call; see `graphs.dispatch`.
    `does` is its line in the manual, and by default the first of the function's docstring. The
    other options are `Overload`'s.
    """

    def decorate(function: Implementation) -> Implementation:
        names = (each.name for text in schemas for each in private.parse_schema(text).arguments)
        blank = dict.fromkeys(names)
        run = functools.partial(_updatable, updatable, function) if updatable else function
        for text in schemas:
            overload = Overload(namespace, text, run, blank, **options)
            key, line = (namespace, overload.name), (does or function.__doc__ or "").split("\n")[0]
            earlier = DEFINED[key].gradients if key in DEFINED else ()
            DEFINED[key] = Entry(line, overload.backward.to if overload.backward else earlier)
        return function

    return decorate


def calls_in(namespace: str) -> dict[str, Any]:
    """Those that have been defined so far, by name."""
    calls = getattr(torch.ops, namespace)
    return {name: getattr(calls, name) for space, name in DEFINED if space == namespace}


def _updatable(wanted: Implementation, function: Implementation, a: SimpleNamespace) -> Any:
    return graphs.dispatch(function, a) if mode().has_data and wanted(a) else function(a)


class Overload:
    """One schema, registered with the dispatcher.

    nullable: arguments that may be `None` although the schema asks for a tensor.
    hides_writes: whether the call may write to an argument although the schema does not say so.
    backward: without one, a backward pass that reaches a result or a written argument is refused.
    """

    def __init__(
        self,
        namespace: str,
        text: str,
        function: Implementation,
        blank: dict[str, None],
        *,
        nullable: tuple[str, ...] = (),
        hides_writes: bool = False,
        backward: autograd.Backward | None = None,
    ) -> None:
        schema, library = private.parse_schema(text), _library(namespace)
        self.function, self.backward, self.nullable = function, backward, nullable
        self.text, self.name = text, schema.name
        self.parameters = {each.name: each for each in schema.arguments}
        self.defaults = blank | {each.name: each.default_value for each in schema.arguments}
        self.required = [
            each.name
            for each in schema.arguments
            if isinstance(each.type, torch.TensorType) and each.name not in nullable
        ]
        kinds = [(each.name, str(each.type)) for each in schema.arguments]
        self.operands = {name: "List" in kind for name, kind in kinds if "Tensor" in kind}
        if backward and (unknown := set(backward.to) - self.operands.keys()):
            raise ValueError(f"{self.name} has no tensor {min(unknown)!r} to give a gradient to.")
        library.define(text)
        packet = getattr(getattr(torch.ops, namespace), schema.name)
        self.op = getattr(packet, schema.overload_name or "default")
        library.impl(self.op, profiling.kernel(self._run), "CompositeExplicitAutograd")
        library.impl(self.op, profiling.kernel(self._track), "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._rehearse, lib=library)
        if hides_writes or schema.is_mutable:
            kind = private.FunctionalTensorMode
            torch.library.register_torch_dispatch(self.op, kind, self._functionalise, lib=library)

    def _named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def _tensors(self, given: dict[str, Any]) -> list[torch.Tensor]:
        return memory.tensors_in([given.get(name) for name in self.parameters])

    def _call(self, given: dict[str, Any]) -> Any:
        for name in self.required:
            if given[name] is None:
                raise REQUIRED.error(f"{self.name} {name}: expected a tensor, got None")
        a = SimpleNamespace(**self.defaults | given, given=frozenset(given))
        here = None, backend.active.thread.index  # The host has no index.
        for name in given:
            if name in self.operands and (value := given[name]) is not None:
                for tensor in value if self.operands[name] else (value,):
                    if tensor is not None and tensor.device.index not in here:
                        with memory.device_of(self.name, *given.values()):
                            return self.function(a)
        return self.function(a)

    @private.untraced
    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._named(args, kwargs))

    def _rehearse(self, /, *args: Any, **kwargs: Any) -> Any:
        with rehearsal():
            return self._run(*args, **kwargs)

    # Effects.

    def _twin(self, kind: str, first: str, function: Implementation) -> Any:
        """A call with one more argument in front, which writes to none and returns a list."""
        head, _, rest = re.sub(r"\(\w!?\)", "", self.text.rpartition("->")[0]).partition("(")
        name = f"{self.op.namespace}_{head.replace('.', '_')}_{kind}"
        text = f"{name}({first}, {rest} -> Tensor[]"
        return Overload(
            OWN, text, function, dict.fromkeys(self.defaults), nullable=self.nullable
        ).op

    @functools.cached_property
    def _functional(self) -> Any:
        """Returns copies of the tensors `written_at`, written to, and then any other results."""

        def on_copies(a: SimpleNamespace) -> list[torch.Tensor]:
            given = {name: vars(a)[name] for name in a.given - {"written_at"}}
            tensors = self._tensors(given)
            copies = {id(tensors[at]): bridge.copy_of(tensors[at]) for at in a.written_at}
            given = private.tree_map(lambda value: copies.get(id(value), value), given)
            return [*copies.values(), *_others(self._call(given), self._tensors(given))]

        # A call may only set a tag, which no result shows.
        return torch.fx.has_side_effect(self._twin("functional", "int[] written_at", on_copies))

    def _functionalise(self, tracer: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tensors = self._tensors(self._named(args, kwargs))
        writes: list[torch.Tensor] = []
        with tracer, watching(writes):
            blanks = self._rehearse(*args, **kwargs)
        written = _among(tensors, writes)
        if not written and not private.schema_of(op).is_mutable:
            return tracer.__torch_dispatch__(op, types, args, kwargs)
        with tracer:
            results = iter(self._functional(list(written), *args, **kwargs))
            for tensor in written.values():
                tensor.copy_(next(results))
        real = dict(zip(map(id, _others(blanks, tensors)), results, strict=True))
        return private.tree_map(lambda value: real.get(id(value), value), blanks)

    # Gradients.

    @functools.cached_property
    def _gradients(self) -> Any:
        assert self.backward and self.backward.function
        return self._twin("backward", "Tensor?[] grads", self.backward.function)

    @private.untraced
    def _track(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = keys & private.AFTER_AUTOGRAD
        if not (torch.is_grad_enabled() and private.any_requires_grad(*args, **kwargs)):
            with private.below_autograd():
                return self.op.redispatch(below, *args, **kwargs)
        given = self._named(args, kwargs)
        tensors, writes = self._tensors(given), list[torch.Tensor]()
        with private.below_autograd(), watching(writes):
            result = self.op.redispatch(below, *args, **kwargs)
        fresh, written = _others(result, tensors), list(_among(tensors, writes).values())
        if self.backward and not written:
            autograd.connect(fresh, given, self.backward, lambda: self._gradients)
        else:
            autograd.refuse(self.name, fresh, written, [x for x in tensors if x.requires_grad])
        return result


def _others(results: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The results that are none of these tensors, each once."""
    known = set(map(id, tensors))
    return [*{id(x): x for x in memory.tensors_in(results) if id(x) not in known}.values()]


def _among(tensors: list[torch.Tensor], writes: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Those that were written, each once, by position."""
    first = {id(tensor): at for at, tensor in reversed(list(enumerate(tensors)))}
    return {first[id(tensor)]: tensor for tensor in writes if id(tensor) in first}


@define(OWN, "no_gradient(str call, Tensor grad) -> Tensor")
def _no_gradient(a: SimpleNamespace) -> torch.Tensor:
    """A call, so that tracing a backward pass succeeds and only running it fails."""
    if not mode().has_data:
        return a.grad.new_empty(())
    raise UnsupportedError(
        f"{a.call}: the stand-in has no gradient for this call. Make it under torch.no_grad(), "
        "detach its inputs, or compute it with PyTorch's own operators."
    )
