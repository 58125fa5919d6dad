"""What operators are made from: the protocol, declarations, parameters and the registry."""

from sim_npu.gate import ACLNN, ATB
from sim_npu.ops.define.computed import Rowwise, Whole
from sim_npu.ops.define.conditions import Require, Work
from sim_npu.ops.define.declared import Declared
from sim_npu.ops.define.params import Bool, Float, Int, Ints, param
from sim_npu.ops.define.protocol import Check, Operator, Tolerance
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.slots import ANY, FLOATS, HALVES, T
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.ops.define.values import Within

__all__ = [
    "ACLNN",
    "ANY",
    "ATB",
    "FLOATS",
    "HALVES",
    "Bool",
    "Check",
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
    "param",
    "register",
]
