import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from sim_npu.kernels.core.bits import Bits, in_place, widen
from tests.cards import on_the_host


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_widening_is_exact_for_every_bit_pattern(dtype):
    patterns = np.arange(2**16, dtype=np.uint16)
    wanted = patterns.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(widen(Bits(patterns, dtype)), wanted, strict=True)


@on_the_host
def test_a_bfloat16_pool_is_viewed_and_not_copied():
    host = np.ones((64, 64), bfloat16)
    assert np.shares_memory(in_place(host).array, host)
    pool = jnp.asarray(host)
    assert in_place(pool).array.unsafe_buffer_pointer() == pool.unsafe_buffer_pointer()
