"""Tools round the device."""

import torch

from sim_npu.errors import UnsupportedError
from torch_npu.utils import storage as storage


def get_cann_version(module: str = "CANN") -> str:
    if module != "CANN":
        raise UnsupportedError(f'get_cann_version: only "CANN" is modelled, got {module!r}.')
    return torch.version.cann
