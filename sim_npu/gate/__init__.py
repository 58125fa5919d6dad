"""Signatures and rules as data, and the gate that checks them through chex. Not a public API."""

# ruff: noqa: F401

from sim_npu.gate.axes import Sizes
from sim_npu.gate.call import Call, by_shapes
from sim_npu.gate.rules import host_data, parameter, ranks, require, shaped, shapes
from sim_npu.gate.signature import ACLNN, ATB, HALF, Rule, Signature, Slot, Stage
