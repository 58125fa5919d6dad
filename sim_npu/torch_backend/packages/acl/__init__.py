"""sim-npu's stand-in for CANN's `acl`."""

import torch_npu

from acl import rt
from sim_npu.torch_backend import absent

__getattr__ = absent.guard(__name__)
