"""sim-npu's stand-in for `fla_npu`, the package of linear attention."""

import torch_npu

from fla_npu import ops
from sim_npu.torch_backend import absent

__getattr__ = absent.guard(__name__)
