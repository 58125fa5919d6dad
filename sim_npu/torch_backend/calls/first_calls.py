"""What the real wrappers keep from their first call, and then use whatever they are given.

They keep it for the life of the process. Here it lasts as long as the installed `Device`.
"""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.device import Device
from sim_npu.errors import Check
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.bridge import rehearsing
from sim_npu.torch_backend.calls.refusals import SECOND_RANGE, SECOND_TABLE
from sim_npu.torch_backend.calls.wrapping import warn
from sim_npu.torch_backend.tensors import memory

_kept: weakref.WeakKeyDictionary[Device, dict[Check, Any]] = weakref.WeakKeyDictionary()


def _first(check: Check, value: Any) -> Any:
    return _kept.setdefault(backend.first(), {}).setdefault(check, value)


def check_table(a: SimpleNamespace) -> None:
    if memory.on_npu(a.cos_sin_cache) and not rehearsing():
        first = _first(SECOND_TABLE, table := memory.alias(a.cos_sin_cache))
        if not (first.is_set_to(table) or torch.equal(first, table)):
            problem = "expected the table of the first call, got another"
            warn(SECOND_TABLE, f"_npu_rotary_embedding cos_sin_cache: {problem}")


def _check_range(a: SimpleNamespace) -> None:
    if rehearsing() or a.active_expert_range or a.expert_num <= 0:  # The gate refuses the last.
        return
    if (first := _first(SECOND_RANGE, a.expert_num)) != a.expert_num:
        problem = (
            f"expected {first}, got {a.expert_num}. Without active_expert_range, the device keeps "
            f"the range [0, {first}) of the first such call"
        )
        warn(SECOND_RANGE, f"npu_moe_init_routing_v2 expert_num: {problem}")


CHECKS: dict[str, Callable[[SimpleNamespace], None]] = {"npu_moe_init_routing_v2": _check_range}
"""For the calls that are bound from an operator's declaration."""
