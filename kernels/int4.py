"""Values from -8 to 7, eight to an int32: value `8j + i` is bits `4i` to `4i + 3` of word `j`."""

import jax
import jax.numpy as jnp
import numpy as np

PER_WORD = 8
_SHIFTS = 4 * np.arange(PER_WORD, dtype=np.int32)


def pack(values: jax.Array) -> jax.Array:
    """Whole numbers [..., 8 * W] as int32 [..., W]. Each keeps its low four bits."""
    nibbles = values.astype(jnp.int32).reshape(*values.shape[:-1], -1, PER_WORD) & 15
    return (nibbles << _SHIFTS).sum(axis=-1)


def unpack(words: jax.Array) -> jax.Array:
    """int32 [..., W] as int32 [..., 8 * W]."""
    return (words[..., None] << _SHIFTS[::-1] >> 28).reshape(*words.shape[:-1], -1)
