"""The calls themselves are in `torch_npu.atb`."""

from torch_npu.op_plugin.atb import _atb_ops
