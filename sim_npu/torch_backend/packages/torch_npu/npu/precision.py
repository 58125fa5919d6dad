"""Whether float32 products may be taken in HF32, the cube unit's format with fewer digits.

They keep all their digits here, so a program may read each switch and may turn it off.
"""

from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent, backend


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
