"""The references for the compressor's bookkeeping and the key pool, on cases with known answers."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from sim_npu.reference.compressor import compressor, compressor_metadata, key_pool


@pytest.fixture
def normal():
    return np.random.default_rng(0).standard_normal


def test_the_compressor_stores_only_the_tokens_in_use_and_pools_those_on_page_zero_too(normal):
    x, (wkv, wgate), ape = normal((9, 5)), normal((2, 4, 5)), normal((2, 4))
    cache, table = np.full((4, 2, 8), np.nan), np.array([[0, 3], [0, 1]])
    operands = x, wkv, wgate, cache, ape, np.ones(4), np.zeros((2, 2)), np.ones((2, 2)), table
    out, new = compressor(*operands, [0, 5, 9], [0, 2], [3, 2], epsilon=0)

    values, scores = x @ wkv.T, x @ wgate.T + ape[[0, 1, 0, 1, 0, 0, 1, 0, 1]]
    cache[[3, 1, 1], [0, 0, 1]] = np.hstack([values, scores])[[2, 5, 6]]
    np.testing.assert_allclose(new, cache)
    runs = np.array([[0, 1], [5, 6]])
    want = (scipy.special.softmax(scores[runs], axis=1) * values[runs]).sum(axis=1)
    np.testing.assert_allclose(out, 2 * want / np.linalg.norm(want, axis=1, keepdims=True))


@pytest.mark.parametrize("cut", [0, 3, 4, 6])
def test_the_key_pool_however_the_request_is_cut(normal, cut):
    x, (wk, wgate), ape, norm = normal((9, 5)), normal((2, 6, 5)), normal((4, 6)), normal((2, 6))
    cache, table, entries = np.full((4, 3, 12), np.nan), np.array([[1, 2, 3]]), []
    for start, part in (0, x[:cut]), (cut, x[cut:]):
        operands = part, wk, wgate, ape, cache, table, [0, len(part)], [start]
        finished, cache = key_pool(*operands, *norm, epsilon=0)
        entries.append(finished)

    keys, scores = scipy.stats.zscore(x @ wk.T, axis=1) * norm[0] + norm[1], x @ wgate.T
    np.testing.assert_allclose(cache[1:].reshape(9, 12), np.hstack([keys, scores]))
    weights = scipy.special.softmax(scores[:8].reshape(2, 4, 6) + ape, axis=1)
    np.testing.assert_allclose(np.vstack(entries), (weights * keys[:8].reshape(2, 4, 6)).sum(1))


@pytest.mark.parametrize(
    ("flat", "want"),
    [(True, [11, 14, -1, -1, 6, -1]), (False, [[5, 1], [7, 0], [-1, 1], [-1, 1], [3, 0], [-1, 1]])],
)
def test_metadata_lists_entries_in_order_and_blanks_those_without_a_page(flat, want):
    cos = np.arange(100.0, 132)[:, None]
    table = np.array([[5, 7], [9, 9], [0, 4], [8, 8], [3, 3], [6, 6]])
    lengths = [0, 7, 15, 19, 23, 27, 31], [6, -1, 0, 16, 0]
    cosines, sines, slots = compressor_metadata(
        cos, -cos, *lengths, table, page_size=2, ratio=4, rows=6, flat_slots=flat
    )
    assert slots.tolist() == want
    assert cosines.ravel().tolist() == [104, 108, 1, 1, 100, 1]
    assert sines.ravel().tolist() == [-104, -108, 0, 0, -100, 0]
