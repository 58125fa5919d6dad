"""Where the real package keeps the calls that communicate."""

from cann_ops_transformer.ops.mc2 import common
from sim_npu.torch_backend import absent

__all__ = ["common"]
__getattr__ = absent.guard(__name__)
