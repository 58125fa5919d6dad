import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels import Bits
from sim_npu.kernels.core import shares, threads


@pytest.mark.parametrize("join", [shares.joined_on_host, shares.joined_on_device])
def test_a_join_takes_each_sequence_from_its_owner_alone(join, monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 4)
    rng, owner = np.random.default_rng(0), np.int32([2, 0, 1, 1, 0])
    bits, floats = rng.integers(2**16, size=(5, 3, 2), dtype="u2"), rng.random((5, 3), "f4")
    parts = [
        (
            Bits(jnp.where(own[:, None, None], bits, 0xFFFF), jnp.bfloat16),
            jnp.where(own[:, None], floats, jnp.nan),
        )
        for own in owner == np.arange(3)[:, None]
    ]
    out, lse = join(owner, parts)
    np.testing.assert_array_equal(out.array, bits, strict=True)
    np.testing.assert_array_equal(lse, floats, strict=True)
