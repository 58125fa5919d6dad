"""What Triton-Ascend's compiler refuses in a kernel that Triton's front end accepts."""

from sim_npu.device.chips import Chip
from sim_npu.errors import Finding
from sim_npu.torch_backend.triton.compiler.ir import Op
from sim_npu.torch_backend.triton.limits import buffer, dtypes


def check(kernel: Op, name: str, chip: Chip, *, multibuffer: bool) -> list[Finding]:
    """Raises `LaunchError` if the device's compiler must fail, and returns why it may."""
    return dtypes.check(kernel, name) + buffer.check(kernel, name, chip, multibuffer=multibuffer)
