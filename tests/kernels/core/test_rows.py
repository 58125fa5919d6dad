"""Row access to a pool, whatever shape it is held in."""

import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels.core.rows import put_rows, take_rows


@pytest.mark.parametrize(
    ("shape", "width", "in_place"),
    [
        ((24, 16, 1, 64), 64, True),
        ((24, 16, 1, 64), 16, True),
        ((24, 16, 1, 64), 256, True),
        ((1, 96, 16, 16), 16, True),
        ((24, 4, 16, 16), 16, True),
        ((24, 16, 2, 32), 64, True),
        ((24576,), 64, True),
        ((24, 16, 1, 64), 48, False),
    ],
)
def test_rows_are_replaced_without_a_temporary_pool(shape, width, in_place):
    rng = np.random.default_rng(0)
    model = rng.integers(0, 2**16, shape, np.uint16).reshape(-1, width)
    at = np.int32([len(model) - 1, len(model), 0, 37])
    rows = rng.integers(0, 2**16, (4, width), np.uint16)
    pool = jnp.array(model.reshape(shape))
    program = put_rows.lower(pool, at, rows).compile()
    pool = program(pool, at, rows)
    model[at[[0, 2, 3]]] = rows[[0, 2, 3]]
    np.testing.assert_array_equal(pool, model.reshape(shape), strict=True)
    np.testing.assert_array_equal(take_rows(pool, at[2:], width), rows[2:])
    if in_place:  # The address does not tell: XLA may copy the pool out and back.
        assert program.memory_analysis().temp_size_in_bytes < model.nbytes // 8
