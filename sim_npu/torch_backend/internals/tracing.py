"""What lets `torch.compile` put the launch of a Triton kernel on `npu` into a graph.

PyTorch imports these modules late, and they are slow to import, so each is changed when it comes.
"""

from typing import Any


def _count_npu(utilities: Any) -> None:
    """PyTorch recognises a kernel only if it knows of a device that Triton compiles for."""
    utilities.has_triton = utilities.has_triton_package


def _pass_through(launches: Any) -> None:
    """A launch has no gradient and no autocast, on any device."""
    keys = launches.DispatchKey
    for kind in ("mutation", "functional"):
        for key in (keys.AutogradPrivateUse1, keys.AutocastPrivateUse1):
            getattr(launches, f"triton_kernel_wrapper_{kind}").fallthrough(key)


CHANGES = {
    "torch.utils._triton": _count_npu,
    "torch._higher_order_ops.triton_kernel_wrap": _pass_through,
}
