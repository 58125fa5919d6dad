"""The wrappers of ATB's operations, which are put here from their declarations."""

from sim_npu.torch_backend import absent

__getattr__ = absent.guard(__name__)
