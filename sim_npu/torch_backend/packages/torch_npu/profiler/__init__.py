"""There is no profiler. sim-npu records traces of its own."""

from torch_npu.profiler import dynamic_profile
