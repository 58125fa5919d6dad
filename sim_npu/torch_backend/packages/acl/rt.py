"""The runtime."""

from sim_npu.torch_backend import absent

memcpy = absent.function("acl.rt.memcpy")
