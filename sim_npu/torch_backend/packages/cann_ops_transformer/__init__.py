"""sim-npu's stand-in for `cann_ops_transformer`. Its calls are those of its `ops` module.

Clients choose their path by which calls it has, so one that is not modelled must stay absent.
"""

import torch_npu

from cann_ops_transformer import ops
from sim_npu.torch_backend import absent
from sim_npu.torch_backend.calls import overloads

globals().update(overloads.calls_in(__name__))
__getattr__ = absent.guard(__name__)
