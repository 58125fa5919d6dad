"""Inputs, references and comparisons for your own tests. Nothing here needs torch or pytest.

Names are exported lazily: pytest imports this package for its plugin, in every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sim_npu.testing.backends import devices, platforms
    from sim_npu.testing.comparison import Comparison, assert_close, compare, compare_outputs
    from sim_npu.testing.conformance import check_mla
    from sim_npu.testing.contract import check_operator
    from sim_npu.testing.inputs import launch, make_inputs, reference, to_device

__all__ = [
    "Comparison",
    "assert_close",
    "check_mla",
    "check_operator",
    "compare",
    "compare_outputs",
    "devices",
    "launch",
    "make_inputs",
    "platforms",
    "reference",
    "to_device",
]

_HOMES = ("inputs", "comparison", "backends", "conformance", "contract")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{home}")
        if hasattr(module, name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
