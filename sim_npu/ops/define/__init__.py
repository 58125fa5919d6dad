"""What operators are made from: the protocol, declarations, parameters and the registry."""

# ruff: noqa: F401

from sim_npu.ops.define.computed import Rowwise, Whole
from sim_npu.ops.define.conditions import Require, Work
from sim_npu.ops.define.declared import Declared, Rules
from sim_npu.ops.define.groups import Groups
from sim_npu.ops.define.params import Bool, Choice, Dtype, Float, Int, Ints, Text, param, reserved
from sim_npu.ops.define.protocol import Arrays, Operator, Tolerance, Writes
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.slots import ANY, FLOATS, HALVES, T, Tensors
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.ops.define.values import Divisor, Shapes, Within
