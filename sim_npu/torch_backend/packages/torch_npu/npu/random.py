"""The devices' default generators."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.runtime import generators


class _Defaults(Sequence[generators.Generator]):
    """They are the `Backend`'s, and so start afresh on a new device."""

    def __getitem__(self, index: Any) -> Any:
        return generators.defaults()[index]

    def __len__(self) -> int:
        return len(generators.defaults())


default_generators = _Defaults()


def _of(device: Any = None) -> generators.Generator:
    return generators.defaults()[backend.index_of(device)]


def get_rng_state(device: Any = None) -> torch.Tensor:
    return _of(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    _of(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(len(backend.physical_ids()))]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def initial_seed() -> int:
    return _of().initial_seed()


def manual_seed(seed: int) -> None:
    _of().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in generators.defaults():
        generator.manual_seed(seed)


def seed() -> int:
    return _of().seed()


def seed_all() -> None:
    manual_seed_all(seed())
