"""Mixed precision."""

import functools

import torch

from sim_npu.torch_backend import absent

autocast = functools.partial(torch.autocast, "npu")
__getattr__ = absent.getter(__name__)
