"""What files that were saved on the device name, and so msProbe tells `torch.load` to trust."""

from sim_npu.torch_backend import absent

_rebuild_npu_tensor = absent.function(f"{__name__}._rebuild_npu_tensor")
_rebuild_npu_tensor.__module__ = __name__  # By this `torch.load` knows it.
