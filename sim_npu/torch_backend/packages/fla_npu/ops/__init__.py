"""The operators."""

from fla_npu.ops import ascendc
from sim_npu.torch_backend import absent

__getattr__ = absent.getter(__name__)
