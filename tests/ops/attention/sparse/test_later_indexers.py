"""The indexers over entries and over pools: what a query sees, and what the device refuses."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check, found, refused
from tests.ops.limits import A3, Limits, f16, i8, i32, i64

Entries, Metadata, Pools = (
    ops.QuantLightningIndexerV2,
    ops.QuantLightningIndexerV2Metadata,
    ops.PoolKeyIndexer,
)
MODES = {f"{x.__name__}-{name}": x(**x.modes[name]) for x in (Entries, Pools) for name in x.modes}


def with_metadata(params, inputs, **changes):
    """The inputs, with metadata that is made from their own lengths."""
    shared = params.parameters.keys() & Metadata().parameters.keys()
    options = {name: params.parameters[name] for name in shared} | {"num_heads_q": 32}
    maker = Metadata(**options | changes)
    lengths = {slot: inputs[slot] for slot in maker.inputs if slot in inputs}
    return inputs | {"metadata": testing.launch(maker, lengths)[0]}


@pytest.mark.parametrize("name", MODES)
def test_random_steps_match_the_reference(name):
    rng, params = np.random.default_rng(0), MODES[name]
    for seed in range(4):
        sizes = {"lengths": [*rng.integers(0, 3, 2), 90], "q_lengths": [*rng.integers(0, 5, 2), 4]}
        check(params, testing.make_inputs(params, seed=seed, heads=32, **sizes))


def test_a_query_sees_an_entry_once_its_last_token_has_come():
    params = Entries(topk=4)
    inputs = testing.make_inputs(params, lengths=[2], q_lengths=9) | {"cmpResidualK": np.int32([1])}
    (chosen,) = check(params, with_metadata(params, inputs))
    assert (chosen >= 0).sum(axis=(1, 2)).tolist() == [0, 0, 0, 1, 1, 1, 1, 2, 2]


def test_the_ranks_that_share_keys_see_each_visible_one_once():
    seen = [[] for _ in range(4)]
    for rank in range(3):
        params = Entries(**Entries.modes["shared"] | {"cp_rank": rank})
        own = [p for p in range(30) if p // 4 % 3 == rank]
        inputs = testing.make_inputs(params, lengths=[len(own)], q_lengths=4)
        inputs["causalSeqlensKvGlobal"] = np.int32([30])
        for row, chosen in zip(seen, check(params, with_metadata(params, inputs))[0], strict=True):
            row += [own[j] for j in chosen[0] if j >= 0]
    assert [sorted(row) for row in seen] == [list(range(n)) for n in (27, 28, 29, 30)]


@pytest.mark.parametrize("padded", [True, False])
def test_rows_that_no_request_uses(padded):
    params = Entries(**Entries.modes["shared"], initialize_outputs=padded)
    inputs = testing.make_inputs(params)
    inputs |= {"cuSeqlensQ": np.int32([0, 2, 3]), "sequsedQ": np.int32([1, 1])}
    _, values = check(params, with_metadata(params, inputs))
    assert np.isneginf(values[[1, 3]].astype(float)).all() == padded


STALE = [
    (
        "paged",
        {"cuSeqlensQ": [0, 1, 4]},
        {},
        r"query lengths = \[1, 3\], but this call's is \[2, 2",
    ),
    ("paged", {"sequsedK": [299, 40]}, {}, "key lengths"),
    ("paged", {"cmpResidualK": [0, 0]}, {}, "cmp_residual_k"),
    ("paged", {}, {"topk": 64}, "topk = 64"),
    ("paged", {}, {"cmp_ratio": 8}, "cmp_ratio"),
    ("paged", {}, {"num_heads_q": 64}, "num_heads_q"),
    ("batched", {}, {"mask_mode": 3, "cmp_ratio": 1}, "cmp_ratio"),
    ("shared", {}, {"mask_mode": 0}, "mask_mode"),
    ("shared", {}, {"cp_rank": 2}, "cp_rank"),
    ("shared", {"causalSeqlensKvGlobal": [7, 7]}, {}, "causal_seqlens_kv_global"),
]


@pytest.mark.parametrize(("mode", "lengths", "options", "words"), STALE)
def test_stale_metadata_is_found(mode, lengths, options, words):
    inputs = testing.make_inputs(params := Entries(**Entries.modes[mode]))
    other = inputs | {slot: np.int32(values) for slot, values in lengths.items()}
    inputs["metadata"] = with_metadata(params, other, **options)["metadata"]
    with found("metadata.stale", match=words):
        testing.launch(params, inputs)


def test_lengths_that_fill_their_axes_may_be_given_to_the_metadata_alone():
    params = Entries(**Entries.modes["batched"])
    full, short = (testing.make_inputs(params, lengths=(300, n)) for n in (300, 40))
    del full["sequsedQ"], full["sequsedK"]
    check(params, full)
    with found("metadata.stale", match="key lengths"):
        check(params, full | {"metadata": short["metadata"]})


def test_hints_do_not_make_metadata_stale():
    inputs = testing.make_inputs(params := Entries(topk=128))
    check(params, with_metadata(params, inputs, batch_size=9, max_seqlen_q=5, max_seqlen_k=-1))


@pytest.mark.parametrize(
    ("slot", "values"),
    [
        *(("cuSeqlensQ", values) for values in ([1, 2, 4], [0, 3, 2])),
        ("sequsedQ", [3, 1]),
        ("sequsedK", [300, -1]),
        *(("cmpResidualK", values) for values in ([0, 4], [-1, 0])),
    ],
)
def test_only_the_maker_of_metadata_refuses_bad_lengths(slot, values):
    inputs = testing.make_inputs(params := Entries(topk=128)) | {slot: np.int32(values)}
    with found("sparse.length", match=slot):
        testing.launch(params, inputs)
    with refused("PARAM_INVALID", "execute", "indexer.metadata-lengths", slot):
        with_metadata(params, inputs)


def test_a_row_of_pools_ends_with_the_leftover_tokens():
    params = Pools(topk=12, pool_size=4)
    inputs = testing.make_inputs(params, lengths=[2], q_lengths=4) | {"poolTailK": np.int64([2])}
    inputs["key"][:] = 0  # Ties go to the earlier pool.
    first, *_, last = check(params, inputs)[0].tolist()
    assert first == [0, 1, 2, 3, *[-1] * 8, 8, 9, -1] and last == [*range(8), *[-1] * 4, 8, 9, -1]
    with found("sparse.length", match="is 4, expected 0 to 3"):
        testing.launch(params, inputs | {"poolTailK": np.int64([4])})


def test_a_step_without_any_pool_is_a_fault_only_on_the_a3():
    inputs = testing.make_inputs(params := Pools(**Pools.modes["paged"]), lengths=[0, 0])
    check(params, inputs)
    check(params, testing.make_inputs(params, lengths=[0, 1]), npu.Device(**A3))
    with found("indexer.no-pool"):
        testing.launch(params, inputs, npu.Device(**A3))


def test_the_scores_of_int8_pools_are_not_guessed():
    with pytest.raises(npu.UnsupportedError, match="return_value"):
        npu.Operation(Pools(quant_mode=2, return_value=True), npu.Device())


limits = Limits()
DCP = {"enable_dcp": True, "cmp_ratio": 1, "return_value": 1}
DCP |= {"given": "causalSeqlensKvGlobal", "without": "cmpResidualK"}


@limits(
    ("quant_mode", 2, 1, "indexer.quant-mode"),
    ("heads", 32, 16, "indexer.head-counts"),
    ("heads", 64, 48, "indexer.head-counts"),
    ("topk", 1, 0, "indexer.topk"),
    ("topk", 2048, 3072, "indexer.topk"),
    ("cmp_ratio", 128, 256, "indexer.ratio"),
    ("cmp_ratio", 2, 3, "indexer.ratio"),
    ("cmp_ratio", 2, 1, "indexer.residual"),
    ("mask_mode", 3, 0, "indexer.residual"),
    ("mask_mode", 3, 4, "indexer.mask-mode"),
    ("layout_k", "PA_BBND", "PA_BSND", "indexer.layouts"),
    ("block", 16, 24, "indexer.block-size"),
    ("without", "", "cmpResidualK", "indexer.residual"),
    ("without", "", "sequsedK", "indexer.key-counts"),
    ("without", "", "cuSeqlensQ", "indexer.query-totals"),
    ("without", "", "blockTable", "indexer.block-table"),
    ("without", "", "metadata", "indexer.metadata"),
    ("given", "sequsedQ", "cuSeqlensK", "indexer.key-totals"),
    ("given", "", "causalSeqlensKvGlobal", "indexer.dcp-lengths"),
    ("cp_world", 1, 2, "indexer.dcp-options"),
    ("cp_rank", 0, 1, "indexer.dcp-ranks", DCP),
    ("cmp_ratio", 1, 2, "indexer.dcp-layouts", DCP),
    ("return_value", 1, 0, "indexer.dcp-values", DCP),
)
def entries(heads=64, block=128, given="", without="", **options):
    inputs = {"query": i8(4, heads, 128), "key": i8(8, block, 1, 128), "weights": f16(4, heads)}
    inputs |= {"queryDequantScale": f16(4, heads), "keyDequantScale": f16(8, block, 1)}
    inputs |= {"metadata": i32(1024), "blockTable": i32(2, 4), "cuSeqlensQ": i32(3)}
    inputs |= {"sequsedK": i32(2), "cmpResidualK": i32(2), given: i32(2), without: None}
    return Entries(**options), inputs


@limits(
    ("num_heads_q", 32, 16, "indexer.head-counts"),
    ("num_heads_k", 1, 2, "indexer.key-shape"),
    ("head_dim", 128, 64, "indexer.key-shape"),
)
def metadata(**options):
    return Metadata(**options), {"cuSeqlensQ": i32(3), "sequsedK": i32(2)}


@limits(
    ("pool_size", 128, 256, "indexer.pool-size"),
    ("pool_size", 1, 0, "indexer.pool-size"),
    ("topk", 2032, 2040, "indexer.pool-size"),
    ("quant_mode", -1, 0, "indexer.pool-quant-mode"),
    ("heads", 64, 65, "indexer.heads"),
)
def pools(heads=32, **options):
    inputs = [f16(4, heads, 128), f16(8, 32, 1, 128), f16(4, heads), i64(2), i32(2, 4)]
    return Pools(**options), [*inputs, i64(2), i32(2)]


test_limit = limits.as_test()
