import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels import Bits
from sim_npu.kernels.experts import expert_product


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("depth", [8, 72, 75])
def test_a_single_row_meets_every_row_of_the_matrix(dtype, depth):
    normal = np.random.default_rng(depth).standard_normal
    x, matrix = normal((1, depth)).astype(dtype), normal((depth, 37)).astype(dtype)
    operands = (Bits(each.view(np.uint16), dtype) for each in (x, matrix))
    got = expert_product(*operands, None, transposed=False, dtype=jnp.float32)
    want = x.astype(np.float64) @ matrix.astype(np.float64)
    np.testing.assert_allclose(np.asarray(got.array).view(np.float32), want, atol=1e-5)
