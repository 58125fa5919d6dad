"""The references for attention over lists of keys or blocks, on cases with known answers."""

import numpy as np
import pytest

from sim_npu.reference.attention.block_sparse import block_sparse_attention
from sim_npu.reference.attention.shared_key import shared_key_attention


def tally(length, rows=1, **options):
    """How often each query of a request counts each of 8 cache slots, and then of 8 entries.

    Keys are unit vectors and every logit is 0. The request has pages 1 and 0, in that order.
    """
    window, entries = np.eye(16).reshape(2, 2, 4, 1, 16)
    table = np.array([[1, 0]])
    if "ratio" in options:
        options |= {"entry_cache": entries, "entry_table": table}
    operands = np.zeros((rows, 1, 16)), [0, rows], [length], window, table, np.zeros(1)
    out, lse = shared_key_attention(*operands, scale=1, left=1, **options)
    counts = np.rint(out * np.exp(lse)).astype(int)[:, 0]
    np.testing.assert_allclose(np.exp(lse).ravel(), counts.sum(axis=1) + 1)  # One is the sink.
    return [np.arange(16).repeat(row).tolist() for row in counts]


def listed(*values):
    return np.array([[values]])


def test_the_window_includes_both_ends_and_stays_within_the_request():
    assert tally(3, rows=4, right=1) == [[], [4, 5], [4, 5, 6], [5, 6]]


def test_only_as_many_listed_entries_count_as_are_finished_and_a_repeat_counts_twice():
    assert tally(7, ratio=2, entry_indices=listed(2, 0, 2, 1)) == [[1, 2, 12, 14, 14]]
    assert tally(7, ratio=2, entry_indices=listed(1)) == [[1, 2, 13]]


@pytest.mark.parametrize("entry", [-1, 3])
def test_an_entry_that_is_not_finished_has_no_answer(entry):
    with pytest.raises(ValueError, match="3 finished entries"):
        tally(7, ratio=2, entry_indices=listed(0, entry))


def test_listed_slots_replace_the_window_unless_entries_are_listed_too():
    slots = listed(7, 0, 3, -1, 5)
    assert tally(7, window_slots=slots) == [[0, 3, 7]]
    assert tally(2, window_slots=slots) == [[0, 7]]
    assert tally(7, window_slots=slots, ratio=4) == [[0, 3, 7, 12]]
    assert tally(7, window_slots=slots, ratio=4, entry_indices=listed(0)) == [[1, 2, 12]]


def test_block_sparse_attention_is_dense_attention_under_a_mask():
    rng = np.random.default_rng(0)
    q, (k, v) = rng.standard_normal((5, 4, 8)), rng.standard_normal((2, 2, 12, 2, 8))
    table = rng.permutation(6).reshape(2, 3)
    caches = np.empty((2, 6, 4, 2, 8))
    caches[:, table] = np.stack([k, v]).reshape(2, 2, 3, 4, 2, 8)
    indices, counts = rng.permuted(np.tile(range(4), (2, 5, 1)), axis=2), rng.choice([2, 3], (2, 5))
    out, lse = block_sparse_attention(
        q, [0, 3, 5], [11, 8], *caches, table, indices, counts, scale=0.5, block=3
    )

    request, position = [0, 0, 0, 1, 1], np.array([8, 9, 10, 6, 7])
    chosen = (indices.argsort() < counts[..., None]).repeat(3, axis=2)
    mask = (chosen & (np.arange(12) <= position[:, None])).repeat(2, axis=0).swapaxes(0, 1)
    weights = mask * np.exp(0.5 * np.einsum("thd,tjhd->thj", q, k[request].repeat(2, axis=2)))
    total = weights.sum(axis=2, keepdims=True)
    want = np.einsum("thj,tjhd->thd", weights / total, v[request].repeat(2, axis=2))
    np.testing.assert_allclose(out, want, atol=1e-12)
    np.testing.assert_allclose(lse, np.log(total), atol=1e-12)
