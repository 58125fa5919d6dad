"""Signatures and rules as data, and the gate that checks them through chex. Not a public API."""

from sim_npu.gate.call import Call, by_shapes
from sim_npu.gate.rules import host_data, parameter, ranks, require, shaped, shapes
from sim_npu.gate.signature import ACLNN, ATB, HALF, Rule, Signature, Slot, Stage

__all__ = [
    "ACLNN",
    "ATB",
    "HALF",
    "Call",
    "Rule",
    "Signature",
    "Slot",
    "Stage",
    "by_shapes",
    "host_data",
    "parameter",
    "ranks",
    "require",
    "shaped",
    "shapes",
]
