"""From an entry of msProbe's dump to a call. What the dump leaves open is tried each way."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from sim_npu.files.msprobe import Entry, Named, Recorded, leaves
from sim_npu.files.torch_tensors import Saved
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory, poison

_DEVICE = re.compile(r"(npu|cuda)(:[0-9]+)?")
_HALVES = torch.bfloat16, torch.float16
_LEFT_OUT = Named("")


class Unrecorded(Exception):
    """An argument that cannot be made again from what the dump says of it."""


class Output(NamedTuple):
    tensor: torch.Tensor
    """On the CPU."""
    unwritten: np.ndarray | None = None


def dtype_named(name: str) -> torch.dtype | None:
    return dtype if isinstance(dtype := vars(torch).get(name), torch.dtype) else None


def _first_dtype(tensors: Sequence[Recorded]) -> torch.dtype | None:
    return dtype_named(tensors[0].dtype) if tensors else None


@dataclass(frozen=True)
class Attempt:
    entry: Entry
    saved: Mapping[str | None, Saved]
    """By the name of its file."""
    function: Callable[..., Any]
    moves: bool
    """Whether tensors that were saved from the host go to the device too."""
    sequence: type
    """A dump does not tell a list from a tuple, and an index does."""
    autocast: torch.dtype | None
    widens: bool
    """Whether to compute in float32 and round once, as a device does and a CPU may not."""

    def tensor(self, recorded: Recorded) -> Saved:
        """One without elements has no file."""
        if recorded.file in self.saved:
            return self.saved[recorded.file]
        is_on_host = bool(self.saved) and all(x.was_on_host for x in self.saved.values())
        return Saved(torch.empty(recorded.shape, dtype=dtype_named(recorded.dtype)), is_on_host)

    def arguments(
        self, make: Callable[[Saved], Any], npu: str = "npu"
    ) -> tuple[list[Any], dict[str, Any]]:
        """`make` gives each tensor, and `npu` is the device that stands for the dump's."""
        entry, made = self.entry, partial(self._made, make=make, npu=npu)
        args = list(entry.args or ())
        if entry.operator == "to" and len(args) > 1:
            has_dtype = _LEFT_OUT in args[2:] or None in args[2:3] or "dtype" in entry.kwargs
            if type(args[1]) is int or (args[1] == _LEFT_OUT and has_dtype):
                args[1] = "npu"
        return [*map(made, args)], {key: made(each) for key, each in entry.kwargs.items()}

    def _made(self, value: Any, make: Callable[[Saved], Any], npu: str) -> Any:
        match value:
            case Recorded():
                return make(self.tensor(value))
            case list():
                return self.sequence(self._made(each, make, npu) for each in value)
            case str() if _DEVICE.fullmatch(value):
                return npu
            case Named("device", name):
                return "cpu" if name.startswith("cpu") and npu == "npu" else npu
            case Named("dtype", name) if name.isdecimal():
                return int(name)
            case Named("dtype" | "memory_format", name) if isinstance(
                known := vars(torch).get(name), torch.dtype | torch.memory_format
            ):
                return known
            # msProbe leaves out a dtype or a device that is not given by keyword.
            case Named("") if dtype := _first_dtype(self.entry.tensors_out):
                return dtype
            case Named() | dict():
                raise Unrecorded("The dump does not say what one of its arguments was.")
        return value

    def _device_of(self, each: Saved) -> str:
        return "cpu" if each.was_on_host and not self.moves else "npu"

    def elements(self) -> float:
        """About how many the results would have, found without making them."""
        tensors = [self.tensor(each).tensor for each in self.entry.tensors_in if each.numel]
        count = len(self.entry.args or ()) + len(self.entry.kwargs)
        match self.entry.operator, tensors:  # The sizes of these follow from values.
            case "bincount", [first, *_]:
                given = leaves([self.entry.args, self.entry.kwargs])
                return max([float(first.max()), *(x for x in given if isinstance(x, int))])
            case "masked_select", [first, mask, *_]:
                return math.prod(np.broadcast_shapes(first.shape, mask.shape))
            case "one_hot", [first]:
                least = float(first.max()) * first.numel()
            case "repeat_interleave", [*others, repeats] if others or count == 1:
                least = float(repeats.double().mean()) * (others or [repeats])[0].numel()
            case _:
                least = 0

        def blank(each: Saved) -> torch.Tensor:
            device = "meta" if self.entry.is_pytorchs else self._device_of(each)
            return torch.empty(each.tensor.shape, dtype=each.tensor.dtype, device=device)

        mode = torch.device("meta") if self.entry.is_pytorchs else private.FakeTensorMode()
        with contextlib.suppress(Exception), mode, self._casting():  # Some calls need values.
            args, kwargs = self.arguments(blank, "meta" if self.entry.is_pytorchs else "npu")
            results = leaves(self.function(*args, **kwargs))
            return max(least, sum(x.numel() for x in results if isinstance(x, torch.Tensor)))
        return least

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in ("npu", "cpu") if self.autocast else ():
                stack.enter_context(torch.autocast(kind, self.autocast))
            yield

    def run(self, change: Callable[[torch.Tensor], torch.Tensor] = torch.detach) -> list[Any]:
        """The results, flat, with an `Output` for each tensor. `change` is for each input."""

        def placed(each: Saved) -> torch.Tensor:
            tensor = change(each.tensor)
            dtype = torch.float32 if self.widens and tensor.dtype in _HALVES else tensor.dtype
            return tensor.to(self._device_of(each), dtype, copy=True)

        def fetched(result: torch.Tensor) -> Output:
            unwritten = None
            if memory.on_npu(result):
                mask = poison.of(result := memory.alias(result))
                unwritten = None if mask is None else mask.expand(result.shape).numpy()
            is_widened = self.widens and result.dtype == torch.float32
            dtype = _first_dtype(self.entry.tensors_out) if is_widened else None
            return Output(result.to(dtype or result.dtype, copy=True), unwritten)

        args, kwargs = self.arguments(placed)
        with self._casting():
            results = [*leaves(self.function(*args, **kwargs))]
        torch.get_device_module("npu").synchronize()
        return [fetched(x) if isinstance(x, torch.Tensor) else x for x in results]


def attempts(
    entry: Entry, saved: Mapping[str | None, Saved], functions: Sequence[Callable[..., Any]]
) -> Iterator[Attempt]:
    """The plainest first."""
    inputs = [saved[x.file] for x in entry.tensors_in if x.file in saved]
    floats = {x.tensor.dtype for x in inputs if x.tensor.is_floating_point()}
    made = _first_dtype(entry.tensors_out)
    precisions: list[tuple[torch.dtype | None, bool]] = [(None, False)]
    if made and floats - {made}:
        precisions += [(low, False) for low in _HALVES if low == made or low in floats]
    elif entry.is_pytorchs and made in _HALVES and floats:
        precisions.append((None, True))
    moves = [False, True] if any(each.was_on_host for each in inputs) else [False]
    sequences = [tuple, list] if entry.operator == "__getitem__" else [tuple]
    ways = itertools.product(functions, moves, sequences, precisions)
    for function, move, sequence, precision in ways:
        yield Attempt(entry, saved, function, move, sequence, *precision)
