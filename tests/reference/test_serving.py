"""The references for ring attention and the cache movers, on cases with known answers."""

import numpy as np
import pytest

from sim_npu.reference import cache, movement
from sim_npu.reference.attention import ring
from sim_npu.serving import prefill_mask
from sim_npu.tensor import cache_to_nz, to_nz

normal = np.random.default_rng(0).standard_normal


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rings_add_up_to_causal_attention(dtype):
    old, new = 30, 650
    q, q_rope = normal((new, 2, 8)), normal((new, 2, 4))
    keys = k, k_rope, v = [normal((old + new, 1, width)) for width in (8, 4, 8)]
    scores = q.swapaxes(0, 1) @ k[:, 0].T + q_rope.swapaxes(0, 1) @ k_rope[:, 0].T
    weights = np.exp(scores) * np.tri(new, old + new, old)
    want = (weights @ v[:, 0] / weights.sum(-1, keepdims=True)).swapaxes(0, 1)

    mask = prefill_mask(dtype)
    own, lse = ring.ring_mla(q, q_rope, *(x[old:] for x in keys), [new], scale=1, mask=mask)
    earlier = q, q_rope, *(x[:old] for x in keys), [[new], [old]]
    out, total = ring.ring_mla(*earlier, scale=1, prev_out=own, prev_lse=lse)
    np.testing.assert_allclose(out, want, atol=1e-12)
    np.testing.assert_allclose(total, np.log(weights.sum(-1)), atol=1e-12)

    other, other_lse = ring.ring_mla(*earlier, scale=1)
    parts = np.stack([lse.T, other_lse.T]).reshape(2, -1), np.stack([own, other]).reshape(2, -1, 8)
    np.testing.assert_allclose(ring.fa_update(*parts), want.reshape(-1, 8), atol=1e-6)


def test_fa_update_subtracts_no_maximum():
    out = ring.fa_update(np.array([[88.0, 89.0, -200.0]]), np.ones((1, 3, 1)))
    np.testing.assert_array_equal(out[:, 0], [1, np.nan, np.nan])


@pytest.mark.parametrize("nz", [False, True])
def test_stored_rows_load_again(nz):
    rows, want = normal((18, 2, 16)).astype(np.float16), np.zeros((3, 16, 2, 16), np.float16)
    blank = cache_to_nz(want) if nz else want.copy()
    want[2], want[0, 0] = rows[:16], rows[16]
    pools = cache.reshape_and_cache(rows, -rows, blank, blank, np.r_[32:48, 0, -1], nz=nz)
    np.testing.assert_array_equal(pools[0], cache_to_nz(want) if nz else want)
    out = np.ones((18, 32) if nz else rows.shape, np.float16)
    _, value = cache.paged_cache_load(*pools, np.array([[2, 0]]), np.array([17]), out, out, nz=nz)
    np.testing.assert_array_equal(value.ravel(), np.r_[-rows[:17].ravel(), [1] * 32])


@pytest.mark.parametrize(
    ("offset", "want"), [(None, [4, 5, 0, 0, 0]), (1, [1, 2.5, 4, 5, 0]), (-1, [1, 2, 3, 4, 5])]
)
def test_compression(offset, want):
    rows, pool = np.arange(1.0, 6).reshape(5, 1, 1), np.zeros((3, 2, 1, 1))
    offsets = None if offset is None else np.array([offset])
    got, _ = cache.reshape_and_cache(rows, rows, pool, pool, *np.array([[1], [2], [5]]), offsets)
    assert got.ravel().tolist() == [0, *want]


def test_transdata_pads_and_crops():
    x = normal((2, 17, 33)).astype(np.float16)
    np.testing.assert_array_equal(movement.transdata(x), to_nz(x), strict=True)
    np.testing.assert_array_equal(movement.transdata(to_nz(x), out_crops=(17, 33)), x, strict=True)
