"""Tensors that are sent to other processes."""

from torch_npu.multiprocessing import reductions
