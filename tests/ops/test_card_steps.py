"""A card takes a ragged batch in padded steps. Here they are so small that there are several."""

import numpy as np
import pytest

from sim_npu import ops, testing
from sim_npu.kernels.attention.ranking import best_keys
from sim_npu.ops.attention.listed import launch
from sim_npu.ops.attention.sparse import attention, ranking
from sim_npu.ops.define import indexing
from sim_npu.ops.define.rows import as_operand
from sim_npu.ops.linear_attention import chunked
from tests.cards import as_on_a_card
from tests.helpers import check, found

RAGGED = {"lengths": (300, 0, 2, 40), "q_lengths": (18, 1, 3, 0)}
CASES = [
    (ops.SparseFlashAttention, "statistics", RAGGED),
    (ops.KvQuantSparseFlashAttentionVllm, "plain", RAGGED),
    (ops.LightningIndexer, "batched", RAGGED),
    (ops.PoolKeyIndexer, "paged", RAGGED),
    (ops.SparseAttnSharedkv, "compressed", {"lengths": (300, 2, 40), "q_lengths": (27, 3, 6)}),
    (ops.ChunkGatedDeltaRuleFwd, "qwen", {"lengths": (1030, 0, 5, 70, 1, 64, 9, 3, 2, 60)}),
]


@pytest.fixture(autouse=True)
def no_row_is_written_twice(monkeypatch):
    """A CPU scatters in order, which would hide that."""
    put = indexing._put

    def checked(whole, at, rows):
        real = at[at < len(whole)]
        assert len(np.unique(real)) == len(real)
        return put(whole, at, rows)

    monkeypatch.setattr(indexing, "_put", checked)


@pytest.mark.parametrize(("kind", "mode", "sizes"), CASES, ids=[x[0].__name__ for x in CASES])
def test_steps_join_up(kind, mode, sizes, monkeypatch):
    monkeypatch.setattr(attention, "_GATHERED", 1024)
    monkeypatch.setattr(ranking, "_CARD_SCORES", 1 << 18)
    monkeypatch.setattr(launch, "_LISTED_AT_ONCE", 4)
    monkeypatch.setattr(chunked, "_CARD_TOKENS", 256)
    params = kind(**kind.modes[mode])
    with as_on_a_card():
        check(params, testing.make_inputs(params, **sizes))


def test_a_value_is_compared_with_the_key_only_where_it_is_selected():
    params = ops.SparseFlashAttention(scale_value=0.07)
    inputs = testing.make_inputs(params, lengths=[300], q_lengths=1)
    chosen = inputs["sparseIndices"].ravel()
    unused = np.setdiff1d(np.arange(300), chosen)[0]
    value = inputs["key"].copy()
    with as_on_a_card():
        value[0, unused, 0, -1] += 1
        check(params, inputs | {"value": value})
        value[0, chosen.max(), 0, -1] += 1
        with found(attention.IGNORED_VALUE.name, "warning"):
            check(params, inputs | {"value": value})


def test_ties_go_to_the_lower_position_and_nan_comes_last():
    keys = np.float32([np.nan, 0, 2, -1, 2, 9]).reshape(1, 6, 1)
    query, weights = np.ones((1, 2, 1, 1), np.float32), np.float32([[[1], [-1]]])
    q, weights, keys = map(as_operand, (query, weights, keys))
    best, scores = best_keys([q, weights, None, keys, None], np.int32([[5, 4]]), count=7)
    assert best.tolist() == [[[2, 4, 1, 3, 0, -1, -1], [1, 3, 2, 0, -1, -1, -1]]]
    np.testing.assert_array_equal(scores[0, 0], [2, 2, 0, 0, np.nan, -np.inf, -np.inf])
