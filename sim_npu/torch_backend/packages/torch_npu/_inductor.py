"""Inductor generates no code for the simulated device."""

from sim_npu.torch_backend import absent

__getattr__ = absent.getter(__name__)
