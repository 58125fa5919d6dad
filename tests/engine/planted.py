"""A worker extension with a bug, to be found inside the engine's process."""

import torch
import torch_npu


class Planted:
    def write_past_the_cache(self):
        key, cache = (torch.zeros(*rows, 1, 64).half().npu() for rows in ([1], [2, 128]))
        slots = torch.tensor([256], dtype=torch.int32).npu()
        torch_npu._npu_reshape_and_cache(key, key, cache, cache.clone(), slots)
