"""The runtime."""

from sim_npu.torch_backend import absent

memcpy = absent.function("acl.rt.memcpy")
__getattr__ = absent.getter(__name__)
