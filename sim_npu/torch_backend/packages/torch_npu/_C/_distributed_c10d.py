"""The process group behind the `hccl` back end."""

from sim_npu.torch_backend import absent
from sim_npu.torch_backend.distributed.hccl import ProcessGroupHCCL as ProcessGroupHCCL

__getattr__ = absent.getter(__name__)
