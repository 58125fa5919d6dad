"""Meshes whose axes name what they split."""

import math

import jax
import numpy as np
from jax.sharding import Mesh

AXES = ("batch", "context", "heads")


def simulate_devices(count: int) -> None:
    """Gives this process `count` CPU devices. Call it before anything that starts JAX."""
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        if (present := jax.local_device_count("cpu")) < count:
            raise ValueError(
                f"Expected to simulate {count} devices, but JAX has already started with "
                f"{present}. Call simulate_devices first, or set JAX_NUM_CPU_DEVICES={count}."
            ) from None


def make_mesh(
    *, batch: int = 1, context: int = 1, heads: int = 1, platform: str | None = None
) -> Mesh:
    """A mesh of the first `batch * context * heads` devices, counted over all processes."""
    check_sizes(batch=batch, context=context, heads=heads)
    shape = batch, context, heads
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        raise ValueError(f"JAX has no {platform!r} platform here ({error})") from None
    if len(devices) < (count := math.prod(shape)):
        raise ValueError(
            f"Expected {count} devices for this mesh, got {len(devices)}. Use a smaller mesh or, "
            f"on a CPU, call simulate_devices({count}) first."
        )
    return Mesh(np.array(devices[:count]).reshape(shape), AXES)


def check_sizes(**sizes: int) -> None:
    for axis, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{axis}: expected a number of devices, 1 or more, got {size!r}.")


def with_all_axes(mesh: Mesh) -> Mesh:
    """The same mesh with its axes in the order of `AXES`, and size 1 for those that it lacks."""
    if not set(mesh.axis_names) <= set(AXES):
        raise ValueError(f"Expected mesh axes among {AXES}, got {mesh.axis_names}. Rename them.")
    order = [mesh.axis_names.index(axis) for axis in AXES if axis in mesh.axis_names]
    shape = [mesh.shape.get(axis, 1) for axis in AXES]
    return Mesh(mesh.devices.transpose(order).reshape(shape), AXES)
