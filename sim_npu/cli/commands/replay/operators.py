"""What a name in msProbe's dump may call. A dump is data, so this is operators and nothing else."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend.calls import overloads
from sim_npu.torch_backend.internals import private

Operator = Callable[..., Any]

_BARRED = re.compile(
    r"from_file|set_?(data)?|data|.*sparse.*|.*(cudnn|miopen|mkldnn|fbgemm|quantize).*"
    r"|cpu|cuda|pin_memory|(as_)?tensor|resize_?(as_?)?|new_.*|segment_reduce|slice_inverse"
    r"|(col|row|crow|ccol)_indices.*|get_gradients|[a-z].*_backward.*"
    r"|range|combinations|histogram(dd)?|vander"
)
"""PyTorch's operators that reach for files, storage or other back ends, that trust their indices,
or whose size cannot be rehearsed."""
_PRIVATE = re.compile(
    r"_(foreach_\w+|fused_adamw?_|softmax_backward_data|convolution|aminmax|add_relu_?"
    r"|adaptive_avg_pool2d|batch_norm_impl_index)"
)
"""The private ones that msProbe dumps. Many others trust their arguments."""
_METHODS = re.compile(
    r"__[ri]?(add|sub|mul|matmul|(true|floor)?div|mod|pow|and|or|xor|[lr]shift)__"
    r"|__(eq|ne|[lg][te]|neg|invert|abs|bool|nonzero|[gs]etitem)__"
    r"|bfloat16|bool|byte|cfloat|char|double|float|half|int|long|short|unique"
)
"""Those of a tensor that have no operator of their own name."""
_NOT_FOR_VALUES = re.compile(r"swap_blocks|register_|device_|_view_from|supports_")
"""The device's calls that take bare addresses, or act on the host."""


def _is_aten(name: str) -> bool:
    """`torch.ops.aten` also has TorchScript's `save`, `manual_seed` and so on."""
    if _BARRED.fullmatch(name) or (name.startswith("_") and not _PRIVATE.fullmatch(name)):
        return False
    if not hasattr(packet := getattr(torch.ops.aten, name, None), "overloads"):
        return False
    assert packet is not None
    schemas = (private.schema_of(getattr(packet, each)) for each in packet.overloads())
    gives_tensors = any("Tensor" in str(x.type) for each in schemas for x in each.returns)
    return gives_tensors or name.startswith("_") or name in ("equal", "allclose")


def _is_functional(name: str) -> bool:
    function = vars(torch.nn.functional).get(name)
    is_own = inspect.isfunction(function) and function.__module__ == "torch.nn.functional"
    return (is_own and not re.match("_|assert", name)) or name == "logsigmoid" or _is_aten(name)


@functools.lru_cache(4096)
def find(family: str, name: str) -> list[Operator]:
    """There may be two, since msProbe calls both `torch.norm` and `linalg.norm` "Torch.norm"."""
    owners: list[Any] = []
    if not re.fullmatch(r"\w+", name, re.ASCII):
        return []
    if family == "Tensor" and (_METHODS.fullmatch(name) or _is_aten(name)):
        owners = [torch.Tensor]
    elif family == "Functional" and _is_functional(name):
        owners = [torch.nn.functional]
    elif family == "Aten" and _is_aten(name):
        owners = [torch.ops.aten]
    elif family in ("Torch", "VF"):
        owners = [torch] * _is_aten(name) + [torch.linalg] * _is_aten(f"linalg_{name}")
    elif family != overloads.OWN and not _NOT_FOR_VALUES.search(name):
        spaces = ("npu", "atb") if family == "NPU" else (family,)
        owners = [getattr(torch.ops, x) for x in spaces if (x, name) in overloads.DEFINED]
    found = (getattr(owner, name, None) for owner in owners)
    return [each for each in found if callable(each) and not isinstance(each, type)]
