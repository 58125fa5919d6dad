"""The fused optimizers."""

from sim_npu.torch_backend import absent
from torch_npu.optim._base import NpuFusedOptimizerBase
from torch_npu.optim._updates import (
    NpuFusedAdadelta,
    NpuFusedAdam,
    NpuFusedAdamW,
    NpuFusedLamb,
    NpuFusedRMSprop,
    NpuFusedSGD,
)

NpuFusedAdamP = absent.class_("torch_npu.optim.NpuFusedAdamP")
NpuFusedBertAdam = absent.class_("torch_npu.optim.NpuFusedBertAdam")
NpuFusedRMSpropTF = absent.class_("torch_npu.optim.NpuFusedRMSpropTF")
