"""What `torch_npu` adds to `torch.distributed`."""

import torch

from sim_npu.torch_backend import absent

reinit_process_group = absent.function(f"{__name__}.reinit_process_group")


def is_hccl_available() -> bool:
    return torch.distributed.is_hccl_available()
