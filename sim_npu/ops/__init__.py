"""Operators. Each is a frozen dataclass of parameters, launched through `Operation`.

Every operator beneath this package is found and exported, beside what declares one.
"""

import importlib
import pkgutil
from typing import Any

from sim_npu.ops.cache.tables import BlockTable
from sim_npu.ops.define import Declared, Require, Rowwise, T, TorchCall, Whole, Work, register
from sim_npu.ops.define.params import Bool, Float, Int, Ints, param
from sim_npu.ops.define.protocol import Operator, Tolerance
from sim_npu.ops.define.registry import from_json, operators, registered
from sim_npu.ops.define.values import Within

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
_FOUND = {kind.__name__: kind for kind in registered() if kind.__module__.startswith(__name__)}

__all__ = [
    "BlockTable",
    "Bool",
    "Declared",
    "Float",
    "Int",
    "Ints",
    "Operator",
    "Require",
    "Rowwise",
    "T",
    "Tolerance",
    "TorchCall",
    "Whole",
    "Within",
    "Work",
    "from_json",
    "operators",
    "param",
    "register",
]
__all__ += sorted(_FOUND)


def __getattr__(name: str) -> Any:
    if name not in _FOUND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FOUND[name]


def __dir__() -> list[str]:
    return sorted(__all__)
