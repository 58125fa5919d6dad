"""A simulated Ascend NPU on JAX.

Names are exported lazily, so that importing the package does not import JAX.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sim_npu import (
        acl,
        device,
        graph,
        kernels,
        ops,
        parallel,
        serving,
        tensor,
        testing,
        torch_backend,
    )
    from sim_npu.catalogue import explain
    from sim_npu.device import Device, Event
    from sim_npu.errors import (
        AclStatus,
        Finding,
        LaunchError,
        NpuError,
        SanitizerError,
        Status,
        UnsupportedError,
    )
    from sim_npu.files.dump import load_dump, save_dump
    from sim_npu.files.dumping import dump_launches
    from sim_npu.files.graphs import load_graph, save_graph
    from sim_npu.graph.raw_tensor import RawTensor
    from sim_npu.runtime import Context, Operation
    from sim_npu.tensor import DType, Format, Tensor, TensorDesc, VariantPack, host_tensor

__version__ = "0.2.0"

__all__ = [
    "AclStatus",
    "Context",
    "DType",
    "Device",
    "Event",
    "Finding",
    "Format",
    "LaunchError",
    "NpuError",
    "Operation",
    "RawTensor",
    "SanitizerError",
    "Status",
    "Tensor",
    "TensorDesc",
    "UnsupportedError",
    "VariantPack",
    "acl",
    "device",
    "dump_launches",
    "explain",
    "graph",
    "host_tensor",
    "kernels",
    "load_dump",
    "load_graph",
    "ops",
    "parallel",
    "save_dump",
    "save_graph",
    "serving",
    "tensor",
    "testing",
    "torch_backend",
]

_HOMES = (  # Cheapest import first.
    *("errors", "files.dump", "tensor", "device", "runtime"),
    *("graph.raw_tensor", "files.dumping", "files.graphs", "catalogue"),
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if name in vars(module):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
