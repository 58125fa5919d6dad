"""The calls themselves are in `torch_npu.atb`."""

from sim_npu.torch_backend import absent
from torch_npu.op_plugin.atb import _atb_ops

__getattr__ = absent.getter(__name__)
