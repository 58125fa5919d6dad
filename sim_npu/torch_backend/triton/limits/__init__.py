"""What Triton-Ascend's compiler refuses or gets wrong, although Triton's front end accepts it."""

from sim_npu.device.chips import Chip
from sim_npu.errors import Finding
from sim_npu.torch_backend.triton.compiler.ir import Op
from sim_npu.torch_backend.triton.limits import buffer, carries, dtypes


def check(kernel: Op, name: str, chip: Chip, *, multibuffer: bool) -> list[Finding]:
    """Raises `LaunchError` if the device's compiler must fail, and returns what it may do."""
    found = dtypes.check(kernel, name) + carries.check(kernel, name)
    return found + buffer.check(kernel, name, chip, multibuffer=multibuffer)
