"""DeepSeek-V4's attention: its edges, its findings, the padding that is none, and its limits."""

import dataclasses

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, found
from tests.ops.limits import Limits, bf16, f16, f32, i32

Attention, Metadata = ops.SparseAttnSharedkv, ops.SparseAttnSharedkvMetadata
SELECTED, COMPRESSED, WINDOW = (Attention(**mode) for mode in Attention.modes.values())
PACKED_WINDOW = dataclasses.replace(SELECTED, cmp_ratio=1)
PAGES = 32
"""Every cache is padded to so many, so that few programs are compiled."""


def sample(params, **sizes):
    inputs = testing.make_inputs(params, **sizes)
    for slot in inputs.keys() & {"oriKv", "cmpKv"}:
        spare = np.full((PAGES - len(inputs[slot]), *inputs[slot].shape[1:]), np.nan)
        inputs[slot] = np.concatenate([inputs[slot], spare.astype(inputs[slot].dtype)])
    return inputs


def planned(inputs, **changes):
    """With metadata from the operator that makes it, which suits `SELECTED`."""
    options = {"layout_q": "TND", "num_heads_q": 16, "cmp_topk": 512, "ori_win_left": 127}
    lengths = {slot: changes.pop(slot, inputs[slot]) for slot in ("sequsedKv", "cuSeqlensQ")}
    return inputs | {"metadata": testing.launch(Metadata(**options | changes), lengths)[0]}


def changed(inputs, slot, at, value):
    inputs = inputs | {slot: inputs[slot].copy()}
    inputs[slot][at] = value
    return inputs


def launched(params, inputs, **poisoned):
    """The output's values and which of its rows are poison, with poison in these elements."""
    op = npu.Operation(params, device := npu.Device(sanitize="strict"))
    tensors = testing.to_device(params, inputs, device)
    for slot, tensor in zip(op.signature.inputs, tensors, strict=True):
        if slot.name in poisoned:
            array = inputs[slot.name]
            at = np.arange(array.size).reshape(array.shape)[poisoned[slot.name]]
            tensor.buffer.shadow.write(array.itemsize, np.ravel(at), Mark.POISON)
    out = device.empty(tensors[0].desc)
    op.setup(pack := npu.VariantPack(tensors, [out]))
    op.execute(pack)
    marks = out.buffer.shadow.read(16 * 512 * 2, np.arange(out.desc.numel // (16 * 512)))
    return out.numpy(), np.flatnonzero(marks & Mark.POISON).tolist()


@pytest.mark.parametrize("params", [SELECTED, COMPRESSED, PACKED_WINDOW], ids=lambda x: x.cmp_ratio)
@pytest.mark.parametrize("seed", range(2))
def test_random_steps_of_prefill_decode_drafts_and_padding(params, seed):
    rng = np.random.default_rng(seed)
    lengths = [
        *rng.choice([1, 3, 4, 127, 128, 129, 256], 3),
        0,
        90,
        *rng.integers([130, 2040], 2400),
    ]
    queries = [1, 1, 1, 1, 0, 3, rng.integers(17, 50)]
    check(params, sample(params, lengths=lengths, q_lengths=queries, seed=seed))


def test_a_long_prefill_whose_lists_are_nearly_or_wholly_full():
    check(SELECTED, sample(SELECTED, lengths=[1700, 2300], q_lengths=[2, 260]))


def test_a_window_may_reach_ahead_and_queries_may_outnumber_the_keys():
    params = dataclasses.replace(COMPRESSED, ori_win_left=5, ori_win_right=3)
    (out,) = check(params, sample(params, lengths=[14, 140], q_lengths=20))
    assert not out[:6].any() and out[6].any()


def test_padded_queries_take_lists_and_leave_spare_rows_unwritten():
    params = dataclasses.replace(SELECTED, layout_q="BSND")
    inputs = sample(params, q_lengths=[1, 3])
    out, poison = launched(params, inputs)
    assert poison == [1, 2]
    out[0, 1:] = 0
    testing.assert_close(out, testing.reference(params, inputs)[0])


def test_the_log_sum_exp_has_the_sink_and_is_0_without_keys():
    inputs = sample(WINDOW, lengths=[1, 200])
    inputs["sinks"][:2] = 90, -np.inf
    _, lse = check(WINDOW, inputs)
    assert not lse[0, 0].any() and np.allclose(lse[1, :, 0], 90)


def test_exactly_the_finished_entries_count_and_a_repeated_one_counts_twice():
    inputs = sample(SELECTED)
    (plain,) = check(SELECTED, inputs)
    for beyond in (0, 2**30):  # The last row has finished 10.
        out = check(SELECTED, changed(inputs, "cmpSparseIndices", (3, 0, slice(10, None)), beyond))
        assert np.array_equal(out[0], plain)
    check(SELECTED, changed(inputs, "cmpSparseIndices", (3, 0, slice(10)), 7))


def test_slots_replace_the_window_up_to_the_first_negative_or_the_length():
    inputs = sample(COMPRESSED, slots=256, lengths=[300, 5], q_lengths=3)
    lists = inputs["oriSparseIndices"]
    lists[0, 0, 9], lists[1, 0, 0], lists[5, 0, 5:] = -2, -1, lists[0, 0, 0]
    check(COMPRESSED, inputs | {"oriBlockTable": np.full_like(inputs["oriBlockTable"], -1)})
    with found("cache.slot-range", match="element 2 of row 4 is slot 4096"):
        check(COMPRESSED, changed(inputs, "oriSparseIndices", (4, 0, 2), PAGES * 128))


def test_drafts_are_planned_by_the_lengths_of_their_lists():
    inputs = sample(PACKED_WINDOW, slots=256)
    options = {"has_cmp_kv": False, "cmp_topk": 0, "ori_mask_mode": 0}
    check(PACKED_WINDOW, planned(inputs, sequsedKv=np.int32([130, 40]), **options))


def test_slots_beside_a_list_of_entries_are_ignored():
    inputs = sample(SELECTED, slots=256)
    check(SELECTED, inputs, device := npu.Device())
    assert [(x.rule, x.severity) for x in device.findings] == [
        ("shared-key.ignored-slots", "warning")
    ]


def test_pages_that_no_row_needs_may_be_anything():
    inputs = sample(SELECTED, lengths=[3000], q_lengths=1)
    inputs["cmpSparseIndices"] = inputs["cmpSparseIndices"] % 128 + 256
    assert (inputs["oriBlockTable"][0, :22] == -1).all()
    inputs["cmpBlockTable"][0, [0, 1, 3, 4, 5]] = 2**31 - 1
    check(SELECTED, inputs)
    unread = np.arange(PAGES) != inputs["cmpBlockTable"][0, 2]
    left = inputs["oriBlockTable"][0, 22], slice(3000 % 128)
    tables = {"oriBlockTable": (0, slice(22)), "cmpBlockTable": (0, 0)}
    lists = {"cmpKv": unread, "oriKv": left}
    assert launched(SELECTED, inputs, **tables, **lists)[1] == []


def test_a_padded_token_spoils_only_its_own_row():
    inputs = sample(SELECTED)
    assert launched(SELECTED, inputs, q=2, cmpSparseIndices=2)[1] == [2]
    assert launched(SELECTED, inputs, cmpSparseIndices=(3, 0, slice(10, None)))[1] == []
    short = planned(changed(changed(inputs, "cuSeqlensQ", 2, 3), "sequsedKv", 1, 39))
    assert launched(SELECTED, short, cmpSparseIndices=3)[1] == [3]


@pytest.mark.parametrize(
    ("slot", "at", "value", "rule", "text"),
    [
        ("cuSeqlensQ", 0, 1, "attention.device-length", "position 0 is 1, expected 0"),
        ("cuSeqlensQ", 2, 1, "attention.device-length", "position 2 is 1, expected 2 to 4"),
        ("cuSeqlensQ", 2, 5, "attention.device-length", "position 2 is 5, expected 2 to 4"),
        ("sequsedKv", 1, -1, "attention.device-length", "position 1 is -1, expected 0 or more"),
        ("sequsedKv", 0, 385, "paged.table-width", "position 384 is read, but 3 blocks"),
        ("sequsedKv", 0, 2**31 - 1, "paged.table-width", "position 2147483646 is read"),
        ("oriBlockTable", (0, 1), PAGES, "paged.block-id", "sequence 0, position 171 is in"),
        ("cmpBlockTable", (1, 0), -1, "paged.block-id", "sequence 1, .* block -1"),
        ("cmpSparseIndices", (3, 0, 9), -1, "shared-key.unfetched-entry", "element 9 of row 3"),
        ("cmpSparseIndices", ..., -1, "shared-key.unfetched-entry", "and 3 more rows"),
        ("cmpSparseIndices", (2, 0, 0), 9, "shared-key.unfetched-entry", "9 finished .* got 9"),
    ],
)
def test_what_the_device_does_not_check(slot, at, value, rule, text):
    with found(rule, match=text):
        check(SELECTED, planned(changed(sample(SELECTED), slot, at, value)))


def test_whatever_is_read_must_have_been_written():
    inputs = sample(SELECTED)
    near, far = inputs["oriBlockTable"][0, 1], inputs["cmpBlockTable"][1, 0]
    for slot, at, rule, text in [
        ("oriKv", (near, 43, 0, 511), "cache.unwritten-slot", "sequence 0, position 171"),
        ("cmpKv", (far, 9), "cache.unwritten-slot", "sequence 1, position 9"),
        ("oriBlockTable", (0, 1), "memory.poisoned-index", "sequence 0, position 1"),
        ("cmpSparseIndices", (3, 0, 9), "memory.poisoned-index", "element 9 of row 3"),
        ("metadata", 5, "memory.poisoned-index", "sharedkv_metadata, but it is uninitialised"),
    ]:
        with found(rule, match=text):
            launched(SELECTED, inputs, **{slot: at})


@pytest.mark.parametrize(
    ("changes", "severity", "text"),
    [
        (
            {"cuSeqlensQ": np.int32([0, 1, 4])},
            "error",
            r"\[0, 1, 4], but this call's is \[0, 2, 4]",
        ),
        ({"num_heads_q": 8, "ori_win_left": 3}, "error", "num_heads_q = 8"),
        ({"layout_q": "BSND"}, "error", "layout_q = BSND"),
        ({"sequsedKv": np.int32([299, 39])}, "warning", r"seqused_kv = \[299, 39]"),
        ({"ori_win_left": 128}, "warning", "ori_win_left = 128"),
        ({"ori_win_right": 1}, "warning", "ori_win_right = 1"),
        ({"has_cmp_kv": False}, "warning", "has_cmp_kv = False"),
        ({"cmp_ratio": 128}, "warning", "cmp_ratio = 128"),
        ({"cmp_topk": 1024}, "warning", "cmp_topk = 1024"),
    ],
)
def test_stale_metadata(changes, severity, text):
    with found("metadata.stale" if severity == "error" else "metadata.unbalanced", severity, text):
        check(SELECTED, planned(sample(SELECTED), **changes))


def test_query_lengths_that_fill_their_axis_may_be_given_to_one_call_alone():
    full, short = sample(WINDOW), sample(WINDOW, q_lengths=[1, 2])
    maker = Metadata(num_heads_q=16, ori_win_left=127, has_cmp_kv=False)
    (bare,) = testing.launch(maker, {"sequsedKv": full["sequsedKv"]})
    check(WINDOW, full | {"metadata": bare})
    with found("metadata.stale", match="seqused_q = None"):
        check(WINDOW, short | {"metadata": bare})
    del full["sequsedQ"]
    check(WINDOW, full)
    with found("metadata.stale", match=r"seqused_q = \[1, 2]"):
        check(WINDOW, full | {"metadata": short["metadata"]})


def test_metadata_tells_long_batches_apart_by_their_last_request():
    inputs = sample(SELECTED, lengths=[0] * 1100 + [9, 9], q_lengths=[0] * 1100 + [1, 2])
    check(SELECTED, planned(inputs, batch_size=7))
    with found("metadata.stale", match="and 1095 more, but this call's differs further on"):
        check(SELECTED, changed(inputs, "cuSeqlensQ", -2, 2))


def test_metadata_that_was_never_filled_or_is_another_operators():
    inputs, other = sample(SELECTED), ops.GenericBlockSparseAttentionMetadata()
    with found("metadata.unfilled", match="was never filled"):
        check(SELECTED, changed(inputs, "metadata", slice(None), 0))
    with found("metadata.unfilled", match="made by generic_block_sparse_attention_metadata"):
        check(SELECTED, inputs | {"metadata": testing.launch(other, testing.make_inputs(other))[0]})


@pytest.mark.parametrize("copied", [512, 1023])
def test_metadata_that_was_copied_only_in_part(copied):
    """The rest of the engine's buffer is new, or is left from the step before."""
    inputs, earlier = sample(SELECTED), sample(SELECTED, lengths=[299, 39])["metadata"]
    for rest in (0, earlier[copied:]):
        with found("metadata.unfilled", match="holds only a part of one"):
            check(SELECTED, changed(inputs, "metadata", slice(copied, None), rest))


def test_caches_that_are_not_paged_are_not_modelled():
    with pytest.raises(npu.UnsupportedError, match="layout_kv"):
        testing.make_inputs(Attention(layout_q="TND", layout_kv="TND"))


limits = Limits()
NO_ENTRIES = ("cmpKv", "cmpBlockTable", "cmpSparseIndices")


@limits(
    ("heads", 12, 6, "shared-key.heads"),
    ("width", 512, 576, "shared-key.shapes"),
    ("half", f16, bf16, "shared-key.dtype"),
    ("page", 16, 8, "shared-key.block-size"),
    ("page", 1024, 1040, "shared-key.block-size"),
    ("entry_page", 48, 24, "shared-key.entry-block-size"),
    ("slots", 256, 192, "shared-key.slot-count"),
    ("slots", 2048, 2176, "shared-key.slot-count"),
    ("slots", 0, 128, "shared-key.slot-layout", {"layout_q": "BSND", "without": ["cuSeqlensQ"]}),
    ("cmp_ratio", 128, 8, "shared-key.ratio"),
    ("without", NO_ENTRIES, ["sequsedQ"], "shared-key.ratio", {"cmp_ratio": 1}),
    ("without", NO_ENTRIES, ["cmpKv"], "shared-key.entry-list"),
    ("without", ["cmpSparseIndices"], ["cmpBlockTable"], "shared-key.entry-table"),
    ("without", [], ["cuSeqlensQ"], "shared-key.query-lengths"),
    ("without", ["cuSeqlensQ"], [], "shared-key.query-lengths", {"layout_q": "BSND"}),
    ("counts", False, True, "shared-key.query-lengths"),
    ("without", [], ["sinks"], "tensor.rank"),
    ("without", [], ["metadata"], "tensor.rank"),
    ("ori_win_left", 0, -1, "shared-key.window"),
    ("ori_win_right", 9, -1, "shared-key.window"),
    ("ori_mask_mode", 4, 0, "shared-key.window-mask"),
    ("cmp_mask_mode", 3, 0, "shared-key.entry-mask"),
    ("layout_q", "TND", "BNSD", "shared-key.layouts"),
)
def attention(
    heads=64, width=512, half=f16, page=128, entry_page=128, slots=0, counts=False, without=(), **p
):
    params = Attention(**{"layout_q": "TND", "cmp_ratio": 4} | p)
    rows = (2, 3) if params.layout_q == "BSND" else (6,)
    given = {"q": f16(*rows, heads, width), "sinks": f32(heads), "metadata": i32(1024)}
    given |= {"oriKv": f16(9, page, 1, width), "cmpKv": half(5, entry_page, 1, width)}
    given |= {"oriBlockTable": i32(2, 4), "cmpBlockTable": i32(2, 1), "sequsedKv": i32(2)}
    given |= {"cuSeqlensQ": i32(3), "sequsedQ": counts and i32(2)}
    given |= {
        "cmpSparseIndices": i32(*rows, 1, 7),
        "oriSparseIndices": slots and i32(*rows, 1, slots),
    }
    return params, {slot: tensor for slot, tensor in given.items() if slot not in without}


@limits(
    ("cmp_topk", 1024, 2048, "shared-key.top-k"),
    ("cmp_topk", 0, 256, "shared-key.top-k"),
    ("num_heads_q", 4, 2, "shared-key.planned-heads"),
    ("num_heads_kv", 1, 2, "shared-key.key-row"),
    ("head_dim", 512, 128, "shared-key.key-row"),
    ("has_cmp_kv", False, True, "shared-key.planned-ratio", {"cmp_ratio": 1}),
    ("ori_mask_mode", 0, 3, "shared-key.planned-mask"),
    ("layout_q", "BSND", "TND", "shared-key.offsets"),
)
def metadata(**options):
    return Metadata(**options), {"sequsedKv": i32(2)}


test_limit = limits.as_test()
