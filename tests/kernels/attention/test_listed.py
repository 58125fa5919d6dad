"""The kernel for listed rows, beyond what its operators show."""

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.kernels import Bits
from sim_npu.kernels.attention.listed import Listed, attend_listed


def test_it_takes_no_memory_for_a_large_pool():
    def bits(*shape):
        return Bits(jax.ShapeDtypeStruct(shape, jnp.uint16), jnp.bfloat16)

    rows, ends = np.zeros((4, 512), np.int32), np.zeros((4, 1), np.int32)
    part = Listed(bits(1 << 16, 128, 1, 512), None, rows, ends, ends, (512,))
    program = attend_listed.lower(bits(4, 1, 16, 512), [part], np.zeros(16, np.float32), 1.0, 4)
    assert program.compile().memory_analysis().temp_size_in_bytes < 4 << 20
