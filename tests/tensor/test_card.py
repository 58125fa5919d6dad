"""A buffer on a card holds the same bytes as one on the host, and never downloads them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels import Bits
from sim_npu.tensor import Buffer
from sim_npu.tensor.card import CardBuffer
from tests.cards import downloads

BYTE, TYPES = np.dtype(np.uint8), [*map(np.dtype, ("int8", "uint16", "int32"))]


def test_downloads_are_seen_however_they_are_made():
    with downloads() as seen:
        np.asarray(jnp.ones(1))
        np.zeros(2)[:] = jnp.ones(2)
        np.concatenate([jnp.ones(3)])
        bool(jnp.ones(4).any())
    assert {each.shape for each in seen} == {(1,), (2,), (3,), ()}


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_leave_the_same_bytes_as_on_the_host(seed):
    rng, size = np.random.default_rng(seed), (48, 50)[seed % 2]
    host, card = (kind(size, jax.devices()[0]) for kind in (Buffer, CardBuffer))
    for _ in range(12):
        dtype, given = TYPES[rng.integers(3)], (np.asarray, jnp.asarray)[rng.integers(2)]
        at = rng.permutation(size // (2 * dtype.itemsize))[:3]
        values = rng.integers(0, 100, rng.choice([6, size // dtype.itemsize, 60])).astype(dtype)
        with downloads() as seen:
            if rng.integers(2):
                card.write(given(values))
                meant = host.write, values
            else:
                card.write_rows(at, given(values[:6].reshape(3, 2)), pool=bool(rng.integers(2)))
                meant = host.write_rows, at, values[:6].reshape(3, 2)
            views = card.data(dtype, (2, 7)), card.bits(dtype, (3, 4)).array
            rows = card.data_rows(at, 2, dtype)
        assert not seen
        meant[0](*meant[1:])
        np.testing.assert_array_equal(views[0], host.peek(dtype, (2, 7)), strict=True)
        np.testing.assert_array_equal(views[1], host.bits(dtype, (3, 4)).array, strict=True)
        for got in (rows, card.read_rows(at, 2, dtype)):
            np.testing.assert_array_equal(got, host.read_rows(at, 2, dtype), strict=True)
        np.testing.assert_array_equal(card.peek(BYTE, (size,)), host.peek(BYTE, (size,)))


def test_what_the_host_wrote_is_read_back_without_a_download():
    card, table = CardBuffer(1 << 20, jax.devices()[0]), np.arange(1 << 18, dtype=np.int32)
    card.write(table)
    with downloads() as seen:
        card.bits(table.dtype, (512, 512))
        np.testing.assert_array_equal(card.peek(table.dtype, table.shape), table)
    assert not seen


def test_a_write_in_place_spares_a_buffer_that_was_copied():
    first, second = (CardBuffer(8, jax.devices()[0]) for _ in range(2))
    first.write(Bits(jnp.arange(8, dtype=BYTE), BYTE))
    second.write(first.bits(BYTE, (8,)).array)
    second.write_rows(np.array([0]), np.full((1, 4), 9, BYTE), pool=True)
    assert first.peek(BYTE, (8,)).tolist() == [*range(8)]
    assert second.peek(BYTE, (8,)).tolist() == [9, 9, 9, 9, 4, 5, 6, 7]


def test_a_pool_keeps_its_memory_and_its_view_however_its_rows_are_used():
    pool, half, at = CardBuffer(1 << 12, jax.devices()[0]), np.dtype("f2"), np.array([3, 1])
    address = pool.bits(half, (4, 16, 1, 32)).array.unsafe_buffer_pointer()
    pool.write(np.ones(5, half))
    pool.write_rows(at, jnp.ones((2, 16), half), pool=True)
    with downloads() as seen:
        assert pool.read_rows(at, 16, half).all()
        assert pool.read_rows(at[:0], 32, half).shape == (0, 32)
    assert all(each.size < pool.nbytes // 2 for each in seen)
    assert pool.bits(half, (4, 16, 1, 32)).array.unsafe_buffer_pointer() == address
