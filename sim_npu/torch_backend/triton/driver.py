"""The `ascend` back end that Triton lists, whose driver describes the simulated chip."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import triton.backends
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime import driver

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend


def _no_compiler(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("Triton kernels are interpreted, not compiled. Use kernel[grid](...).")


class Compiler(BaseBackend):
    """Enough for clients to work out which specialisations of a kernel they would warm up."""

    add_stages = load_dialects = get_module_map = _no_compiler

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == "npu"

    def hash(self) -> str:
        return f"sim-npu-{self.target.arch}"

    def parse_options(self, options: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(**options)


class Utils:
    def get_arch(self) -> str:
        return backend.device().chip.name

    def get_aicore_num(self) -> int:
        return backend.device().chip.cube_cores

    def get_aivector_core_num(self) -> int:
        return backend.device().chip.vector_cores

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {"num_aicore": self.get_aicore_num(), "num_vectorcore": self.get_aivector_core_num()}


class Driver(DriverBase):
    utils = Utils()
    map_python_to_cpp_type = _no_compiler

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", self.utils.get_arch(), 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.get_device_module("npu")

    def get_current_device(self) -> int:
        return self.get_device_interface().current_device()

    def get_current_stream(self, device: object = None) -> int:
        return backend.stream().id

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("npu", self.get_current_device())

    def get_benchmarker(self) -> Callable[..., Any]:
        raise UnsupportedError("An interpreted Triton kernel's time says nothing of the device's.")

    get_empty_cache_for_benchmark = get_benchmarker


def install() -> None:
    """Clients expect exactly one active driver, so that of a GPU in this machine has to go."""
    triton.backends.backends.clear()
    triton.backends.backends["ascend"] = triton.backends.Backend(Compiler, Driver)
    driver.set_active(Driver())
