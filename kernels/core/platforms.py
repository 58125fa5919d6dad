"""Where programs run: on the host, which shares NumPy's memory, or on an accelerator's card."""

from typing import Any

import jax

BEFORE_0_11 = jax.__version_info__ < (0, 11)
_HOST = "cpu"


def default_device() -> Any:
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def on_card(device: Any = None) -> bool:
    """Whether a JAX device or platform is an accelerator. By default it is this thread's."""
    device = device or default_device() or jax.default_backend()
    return bool(getattr(device, "platform", device) != _HOST)


def is_hopper(device: Any = None) -> bool:
    """Whether it is an H100 or a relative, the only GPUs with the instructions that those have."""
    device = device or default_device()
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return getattr(device, "compute_capability", None) == "9.0"
