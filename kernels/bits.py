"""Arrays held as raw unsigned bits, which XLA can gather from without copying them."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax.typing import DTypeLike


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
