"""Random numbers on the `npu`. As there, a generator's state is a seed and an offset."""

import copy
import functools
import itertools
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch

from sim_npu._config import MAX_DEVICES
from sim_npu.device import Recording
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private, vtables
from sim_npu.torch_backend.refusals import CAPTURED_GENERATOR, HOST_GENERATOR
from sim_npu.verdict.callers import caller

_STEP = 4
_MIXER = 0x9E3779B1
"""Odd, so that each offset changes the 32 bits of a seed that the CPU's generator uses."""


class _Known(backend.State):
    lasting = True  # A program's own generators serve the next device too.

    def __init__(self) -> None:
        self.generators: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
        """By address: the dispatcher hands a kernel a new Python object for the same generator."""


class _Generators(backend.State):
    def __init__(self) -> None:
        seed, indices = torch.initial_seed(), range(MAX_DEVICES)
        self.defaults = tuple(Generator.__new__(Generator)._place(each, seed) for each in indices)
        self.captures: weakref.WeakKeyDictionary[Recording, dict[Generator, _Captured]]
        self.captures = weakref.WeakKeyDictionary()


def _refuse_in_capture(what: str) -> None:
    if backend.stream().recording:
        raise CAPTURED_GENERATOR.error(f"{what} at {caller()} is within a capture")


class Generator(private.Generator):
    """Each operator draws on the host, from a stream that the seed and the offset determine."""

    def __new__(cls) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(self) -> None:
        _refuse_in_capture("Making a generator")
        self._place(backend.current(), super().initial_seed())

    def _place(self, index: int, seed: int) -> Self:
        self._index, self._seed, self._offset = index, seed, 0
        vtables.relabel(self, index)
        backend.state(_Known).generators[private.generator_address(self)] = self
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self)

    def __setstate__(self, values: dict[str, int]) -> None:
        self._place(values["_index"], values["_seed"])._offset = values["_offset"]

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        if (seed := super().initial_seed()) != self._seed:
            _refuse_in_capture(f"A change of seed from {self._seed} to {seed}")
        if not backend.stream().recording:
            self._seed, self._offset = seed, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        _refuse_in_capture("get_offset")
        return self._offset

    def set_offset(self, offset: int) -> Self:
        _refuse_in_capture("set_offset")
        self._offset = _checked(offset)
        return self

    def get_state(self) -> torch.Tensor:
        pair = [self._seed, self._counter()._offset]
        return torch.from_numpy(np.array(pair, np.uint64).view(np.uint8))

    def set_state(self, new_state: torch.Tensor) -> Self:
        if new_state.dtype != torch.uint8 or new_state.numel() < 16:
            raise RuntimeError("RNG state must be a torch.ByteTensor, as get_state() gives it.")
        seed, offset = new_state.numpy()[:16].view(np.uint64).tolist()
        self.manual_seed(seed)._counter()._offset = _checked(offset)
        return self

    def clone_state(self) -> Self:
        return copy.copy(self)

    def _counter(self) -> "Generator | _Captured":
        """Whose offset counts now."""
        if (recording := backend.stream().recording) is None:
            return self
        captures = backend.state(_Generators).captures
        return captures.setdefault(recording, {}).setdefault(self, _Captured(self))


class _Captured:
    """A generator within one graph. Its offsets count from where the generator is at a replay."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._offset = generator, 0
        self._replays = self._start = 0

    def at(self, offset: int, replays: Iterator[int]) -> torch.Generator:
        """The first draw of each replay moves the generator past them all."""
        generator = self._generator
        if (replay := next(replays)) > self._replays:
            self._replays, self._start = replay, generator._offset
            generator._offset += self._offset
        return _on_host(generator._seed, self._start + offset)


def _checked(offset: int) -> int:
    if offset % _STEP or offset < 0:
        raise RuntimeError(f"offset must be a multiple of {_STEP} and not negative: {offset}")
    return offset


def _on_host(seed: int, offset: int) -> torch.Generator:
    return private.Generator("cpu").manual_seed((seed + offset // _STEP * _MIXER) % 2**64)


def defaults() -> tuple[Generator, ...]:
    """One for each device that there could be."""
    return backend.state(_Generators).defaults


def draw(name: str, given: torch.Generator | None) -> Callable[[], torch.Generator]:
    """Takes the device's next numbers. The result makes a CPU generator of them for each run."""
    known = backend.state(_Known).generators
    if given is None:
        generator = defaults()[backend.current()]
    elif (address := private.generator_address(given)) in known:
        generator = known[address]
    else:
        raise HOST_GENERATOR.error(
            f"{name} at {caller()}: Expected a 'npu' device type for generator but found "
            f"'{given.device.type}'"
        )
    counter = generator._counter()
    offset = counter._offset
    counter._offset += _STEP
    if isinstance(counter, _Captured):
        return functools.partial(counter.at, offset, itertools.count(1))
    return functools.partial(_on_host, generator._seed, offset)


def dropout(
    input: torch.Tensor, p: float, train: bool | None, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """`native_dropout` on the host, whose own kernel takes no generator."""
    if train is False:
        return torch.native_dropout(input, p, train)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return (input * kept).mul_(0 if p == 1 else 1 / (1 - p)), kept
