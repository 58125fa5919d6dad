"""Random numbers on the `npu`. As there, a generator's state is a seed and an offset."""

import contextlib
import secrets
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from sim_npu._config import MAX_DEVICES
from sim_npu.torch_backend import private, state

_STEP = 4
_MIXER = 0x9E3779B1
"""Odd, so that each offset changes the 32 bits of a seed that the CPU's generator uses."""
_known: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()
"""By address: the dispatcher hands a kernel a new Python object for the same generator."""


class Generator(private.Generator):
    """Each operator draws on the host, from a stream that the seed and the offset determine."""

    def __new__(cls) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(self) -> None:
        self._seed, self._offset = super().initial_seed(), 0
        self._index = state.current()
        _known[private.generator_address(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self)

    def __setstate__(self, values: dict[str, int]) -> None:
        self.__dict__.update(values)

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self._index)

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        if offset % _STEP or offset < 0:
            raise RuntimeError(f"offset must be a multiple of {_STEP} and not negative: {offset}")
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.from_numpy(np.array([self._seed, self._offset], np.uint64).view(np.uint8))

    def set_state(self, new_state: torch.Tensor) -> Self:
        if new_state.dtype != torch.uint8 or new_state.numel() < 16:
            raise RuntimeError("RNG state must be a torch.ByteTensor, as get_state() gives it.")
        self._seed, self._offset = new_state.numpy()[:16].view(np.uint64).tolist()
        return self

    def clone_state(self) -> Self:
        return type(self)().set_state(self.get_state())

    def _next_seed(self) -> int:
        self._offset += _STEP
        return (self._seed + (self._offset // _STEP - 1) * _MIXER) % 2**64


def _default(index: int) -> Generator:
    generator = Generator().manual_seed(torch.initial_seed())
    generator._index = index
    return generator


_defaults = tuple(map(_default, range(MAX_DEVICES)))


@contextlib.contextmanager
def drawing(generator: torch.Generator | None) -> Iterator[None]:
    """Within it, a CPU kernel that is given this generator draws the device's next numbers."""
    if generator is not None:
        if ours := _known.get(private.generator_address(generator)):
            private.Generator.manual_seed(generator, ours._next_seed())
        yield
        return
    before = torch.get_rng_state()  # Some operators take no generator, so the CPU's is borrowed.
    torch.default_generator.manual_seed(_defaults[state.current()]._next_seed())
    try:
        yield
    finally:
        torch.set_rng_state(before)


def _manual_seed_all(seed: int) -> None:
    for generator in _defaults:
        generator.manual_seed(seed)


def _of(device: Any = None) -> Generator:
    return _defaults[state.index_of(device)]


MEMBERS: dict[str, Any] = {
    "default_generators": _defaults,
    "get_rng_state": lambda device=None: _of(device).get_state(),
    "set_rng_state": lambda new_state, device=None: _of(device).set_state(new_state),
    "initial_seed": lambda: _of().initial_seed(),
    "manual_seed": lambda seed: _of().manual_seed(seed),
    "manual_seed_all": _manual_seed_all,
    "seed": lambda: _of().seed(),
    "seed_all": lambda: _manual_seed_all(_of().seed()),
}
"""Those of `torch.npu`."""
