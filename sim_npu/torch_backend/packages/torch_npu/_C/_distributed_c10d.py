"""The process group behind the `hccl` back end."""

from sim_npu.torch_backend.distributed.hccl import ProcessGroupHCCL as ProcessGroupHCCL
