"""A call's function is run in earnest, or rehearsed for a compiler. Only `mode()` differs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

from sim_npu.gate import Call
from sim_npu.runtime import Launcher
from sim_npu.runtime.memo import remembered
from sim_npu.tensor import Format, TensorDesc
from sim_npu.torch_backend.tensors import memory

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Earnest:
    has_data = True
    remembered = staticmethod(remembered)

    def size(self, find: Callable[[], int]) -> int:
        """A number that only data or tags can tell."""
        return find()

    def format_of(self, tensor: Any, assumed: Format = Format.ND) -> Format:
        return memory.allocation(tensor).format if memory.on_npu(tensor) else Format.ND

    def infer(self, op: Launcher, descs: Sequence[TensorDesc]) -> Sequence[TensorDesc]:
        return op.infer_shape(descs)


class Rehearsal(Earnest):
    """Tensors have no data or tag, and sizes may be symbolic. Launches only allocate outputs."""

    has_data = False

    @staticmethod
    def remembered(key: Any, make: Callable[..., _T], *args: Any) -> _T:
        return make(*args)

    def size(self, find: Callable[[], int]) -> int:
        return torch.library.get_ctx().new_dynamic_size()

    def format_of(self, tensor: Any, assumed: Format = Format.ND) -> Format:
        return assumed

    def infer(self, op: Launcher, descs: Sequence[TensorDesc]) -> Sequence[TensorDesc]:
        """The gate waits for the real launch."""
        return op.operator.infer(Call(op.signature, op.device.chip, descs))


_mode = ContextVar("mode", default=Earnest())  # noqa: B039 - it has no state
_watchers: ContextVar[tuple[list[torch.Tensor], ...]] = ContextVar("watchers", default=())
mode = _mode.get


def in_earnest(function: Callable[_P, object]) -> Callable[_P, None]:
    """For an effect, or a check of data or tags: a rehearsal leaves it out."""

    @functools.wraps(function)
    def unless_rehearsed(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if mode().has_data:
            function(*args, **kwargs)

    return unless_rehearsed


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rehearsal() -> contextlib.AbstractContextManager[None]:
    return _setting(_mode, Rehearsal())


def watching(writes: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Within it, each launch adds its outputs to `writes`."""
    return _setting(_watchers, (*_watchers.get(), writes))


def note_written(*tensors: torch.Tensor) -> None:
    for writes in _watchers.get():
        writes += tensors
