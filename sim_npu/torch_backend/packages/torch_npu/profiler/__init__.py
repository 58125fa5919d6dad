"""There is no profiler. sim-npu records traces of its own."""

from sim_npu.torch_backend import absent
from torch_npu.profiler import dynamic_profile

__getattr__ = absent.getter(__name__)
