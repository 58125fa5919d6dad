"""Signatures and rules as data, and the gate that checks them through chex. Not a public API."""

from sim_npu.gate.call import Call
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
    "host_data",
    "parameter",
    "ranks",
    "require",
    "shaped",
    "shapes",
]
