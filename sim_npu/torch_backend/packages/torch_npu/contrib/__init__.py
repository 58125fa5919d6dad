"""Modules that have an effect when they are imported."""

from sim_npu.torch_backend import absent

__getattr__ = absent.getter(__name__)
