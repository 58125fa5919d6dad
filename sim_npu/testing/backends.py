"""The JAX platforms of this machine, for running one test on each."""

from typing import Any

import jax.extend.backend

from sim_npu.device import Device


def platforms() -> list[str]:
    """Such as `["cpu", "gpu"]`. It starts JAX's back ends, which `JAX_PLATFORMS` narrows."""
    return sorted({client.platform for client in jax.extend.backend.backends().values()})


def devices(**options: Any) -> list[Device]:
    """A new simulated NPU on each platform. `options` go to `Device`: `chip=`, `sanitize=`."""
    return [Device(jax_device=platform, **options) for platform in platforms()]
