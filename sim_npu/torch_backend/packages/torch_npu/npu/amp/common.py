"""Whether mixed precision can be used."""

import torch


def amp_definitely_not_available() -> bool:
    return not torch.npu.is_available()
