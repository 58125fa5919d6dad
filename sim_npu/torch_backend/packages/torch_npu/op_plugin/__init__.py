"""Where clients ask for ATB's calls to be loaded."""

from torch_npu.op_plugin import atb
