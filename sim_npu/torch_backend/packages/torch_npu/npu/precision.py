"""The digits of float32 products, and the order of sums.

Products keep all their digits here, and are never taken in HF32, the cube unit's shorter format. So
a program may read each of those switches, and may turn it off.
"""

from typing import Any

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.refusals import DETERMINISTIC_LEVEL


class _Switches(backend.State):
    def __init__(self) -> None:
        self.chosen: dict[str, bool] = {}


class _Precision:
    name: str
    default: bool

    @property
    def allow_hf32(self) -> bool:
        return backend.state(_Switches).chosen.get(self.name, self.default)

    def __setattr__(self, option: str, value: Any) -> None:
        if option != "allow_hf32" or (value and not self.default):
            raise UnsupportedError(f"{self.name}.{option}: {value!r} is not modelled.")
        backend.state(_Switches).chosen[self.name] = bool(value)


class _Matmul(_Precision):
    name, default = "torch.npu.matmul", False
    __getattr__: Any = staticmethod(absent.guard(name))


class _Conv(_Precision):
    name, default = "torch.npu.conv", True
    __getattr__: Any = staticmethod(absent.guard(name))


matmul, conv = _Matmul(), _Conv()


def set_deterministic_level(level: int) -> None:
    """From 1 it turns PyTorch's deterministic mode on. The order of sums here is not a device's."""
    if not isinstance(level, int) or not 0 <= level <= 3:
        raise DETERMINISTIC_LEVEL.error(f"set_deterministic_level: expected 0 to 3, got {level!r}")
    torch.use_deterministic_algorithms(level >= 1)
