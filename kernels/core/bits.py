"""Arrays held as raw unsigned bits, which XLA can gather from without copying them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

ALIGNMENT = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bits:
    """An array of `dtype`, held as unsigned integers of the same width.

    XLA's CPU back end widens a whole bfloat16 array before it reads any part of it, so one small
    gather from a large pool costs a copy of the pool. The same bytes as uint16 are gathered in
    place, and the kernels widen only what they gathered.
    """

    array: Any
    dtype: DTypeLike = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


Operand = jax.Array | np.ndarray | Bits


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that XLA's CPU back end can use where it lies."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def rearrange(x: Operand, move: Callable[[Any], Any]) -> Operand:
    """Applies a slice, reshape or other function that only moves elements, keeping bits as bits."""
    return Bits(move(x.array), x.dtype) if isinstance(x, Bits) else move(x)


def widen(x: Operand) -> jax.Array:
    """Returns the values of `x` as float32, exactly."""
    if not isinstance(x, Bits):
        return jnp.asarray(x).astype(jnp.float32)
    if jnp.dtype(x.dtype) == jnp.bfloat16:  # The upper half of a float32.
        return lax.bitcast_convert_type(x.array.astype(jnp.uint32) << 16, jnp.float32)
    return lax.bitcast_convert_type(x.array, x.dtype).astype(jnp.float32)


def narrow(x: jax.Array, dtype: DTypeLike) -> Bits:
    """Rounds `x` to the nearest values of `dtype`, as `Bits`."""
    return as_bits(x.astype(dtype))


def in_place(pool: Operand) -> Operand:
    """Views a bfloat16 array in host memory as `Bits`, without a copy; returns others unchanged.

    This works only outside `jit`: within it, the bitcast itself would copy the pool.
    """
    if isinstance(pool, Bits | jax.core.Tracer) or pool.dtype != jnp.bfloat16:
        return pool
    if isinstance(pool, np.ndarray):
        return Bits(pool.view(np.uint16), pool.dtype)
    device, *others = pool.devices()
    if others or device.platform != "cpu":
        return pool
    bits = np.asarray(pool).view(np.uint16)
    return Bits(jax.device_put(bits, device, may_alias=True), pool.dtype)


def as_bits(x: Operand) -> Bits:
    """Returns `x` as `Bits`. Inside `jit` this may copy it once."""
    if isinstance(x, Bits):
        return x
    return Bits(lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")), x.dtype)


def from_bits(x: Operand) -> jax.Array:
    """Returns `x` as an array of its own dtype."""
    return lax.bitcast_convert_type(x.array, x.dtype) if isinstance(x, Bits) else jnp.asarray(x)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to `dtype` and widens again. Without the barrier XLA may drop the pair of casts."""
    return widen(lax.optimization_barrier(narrow(x, dtype)))
