"""Where clients ask for ATB's calls to be loaded."""

from sim_npu.torch_backend import absent
from torch_npu.op_plugin import atb

__getattr__ = absent.getter(__name__)
