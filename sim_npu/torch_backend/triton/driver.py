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
from sim_npu.torch_backend.triton import dialect
from sim_npu.torch_backend.triton.options import parse


def _no_compiler(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("Triton-Ascend's own stages are not modelled. Use kernel[grid](...).")


class Compiler(BaseBackend):
    """What Triton's dispatch and its front end ask of a back end."""

    add_stages = _no_compiler

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == "npu"

    def hash(self) -> str:
        return f"sim-npu-{self.target.arch}"

    def parse_options(self, options: dict[str, Any]) -> SimpleNamespace:
        return parse(options)

    def load_dialects(self, context: object) -> None:
        """Triton's own are enough."""

    def get_codegen_implementation(self, options: object = None) -> dict[str, Any]:
        return dialect.CODEGEN_FNS

    def get_module_map(self) -> dict[str, Any]:
        return {}


class Utils:
    def get_arch(self) -> str:
        return backend.device().chip.name

    def get_aicore_num(self) -> int:
        return backend.device().chip.cube_cores

    def get_aivector_core_num(self) -> int:
        return backend.device().chip.vector_cores

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        """`max_shared_mem` is a placeholder on the device too, and clients know it for one."""
        cores = {
            "num_aicore": self.get_aicore_num(),
            "num_vectorcore": self.get_aivector_core_num(),
        }
        return {"max_shared_mem": 1} | cores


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
        return backend.current()

    def get_current_stream(self, device: object = None) -> int:
        return backend.stream(device).id

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("npu", self.get_current_device())

    def get_benchmarker(self) -> Callable[..., Any]:
        raise UnsupportedError("A simulated Triton kernel's time says nothing of the device's.")

    get_empty_cache_for_benchmark = get_benchmarker


def install() -> None:
    """Clients expect exactly one active driver, so that of a GPU in this machine has to go."""
    triton.backends.backends.clear()
    triton.backends.backends["ascend"] = triton.backends.Backend(Compiler, Driver)
    driver.set_active(Driver())
