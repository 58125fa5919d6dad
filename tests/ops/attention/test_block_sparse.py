"""MiniMax-M3's attention: its edges, its findings, the padding that is none, and its limits."""

import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check, found
from tests.ops.limits import Limits, bf16, f16, i32, i64, plan

Attention, Metadata = ops.GenericBlockSparseAttention, ops.GenericBlockSparseAttentionMetadata
PARAMS = Attention(softmax_precision=0)


def changed(inputs, slot, at, value):
    inputs = inputs | {slot: inputs[slot].copy()}
    inputs[slot][at] = value
    return inputs


def planned(inputs, **options):
    slots = Metadata.inputs
    (metadata,) = testing.launch(Metadata(**options), {slot: inputs[slot] for slot in slots})
    return inputs | {"metadata": metadata}


def test_a_step_of_prefill_decode_and_padding_on_small_pages():
    params = Attention(softmax_precision=0, softmax_scale=0.2)
    sizes = {"lengths": (1, 128, 129, 0, 50, 1300), "q_lengths": (1, 1, 3, 1, 0, 40)}
    (out,) = check(params, testing.make_inputs(params, block_size=48, top_k=7, **sizes))
    assert not out[5].any()


def test_blocks_may_come_in_any_order_repeat_or_lie_in_the_future():
    inputs = testing.make_inputs(PARAMS)
    inputs["sparseBlockIdx"][:, :2] = [[5, 0, 5, 2], [2**31 - 1, 3, 6, 3]]
    inputs["sparseBlockIdx"][0, 2:, 1:], inputs["sparseBlockCount"][1, 3] = 0, 0
    inputs["blockTable"][0, [1, 4]] = -1
    (out,) = check(PARAMS, inputs)
    assert out[3, :8].any() and not out[3, 8:].any()


def test_layers_that_choose_other_blocks_share_their_metadata():
    inputs = testing.make_inputs(PARAMS)
    check(PARAMS, inputs | {"metadata": planned(testing.make_inputs(PARAMS, seed=1))["metadata"]})


@pytest.mark.parametrize(
    ("slot", "at", "value", "rule", "text"),
    [
        ("sparseBlockCount", (1, 2), 5, "block-sparse.choice", r"0 to 4 at \[1, 2], got 5"),
        ("sparseBlockCount", (0, 1), -1, "block-sparse.choice", "got -1"),
        ("sparseBlockCount", (1, 3), 2, "block-sparse.choice", r"a block at \[1, 3, 1], got -1"),
        ("blockTable", (0, 5), 8, "paged.block-id", "sequence 0, position 640"),
        ("cuSeqlensQ", 2, 2**32 + 4, "attention.device-length", "expected 2 to 4"),
        ("cuSeqlensQ", 1, 1, "metadata.stale", r"cu_seqlens_q = \[0, 2, 4]"),
        ("sequsedKv", 1, 39, "metadata.stale", r"seqused_kv = \[700, 40]"),
    ],
)
def test_what_the_device_does_not_check(slot, at, value, rule, text):
    with found(rule, match=text):
        check(PARAMS, changed(testing.make_inputs(PARAMS), slot, at, value))


def test_metadata_for_other_heads():
    with found("metadata.stale", match="num_heads_q = 8, but this call's is 16"):
        check(PARAMS, planned(testing.make_inputs(PARAMS), num_heads_q=8))


limits = Limits()


@limits(
    ("half", f16, bf16, "block-sparse.precision", {"softmax_precision": 1}),
    ("heads", 6, 5, "block-sparse.groups"),
    ("offsets", i64, i32, "block-sparse.dtype"),
)
def attention(half=bf16, heads=16, width=128, offsets=i64, **options):
    given = [half(6, heads, width), *[half(9, 128, 2, width)] * 2, i32(2, 6), i32(2, 6, 16)]
    given += [offsets(3), i32(2), i32(2, 4), i32(1024)]
    return Attention(**{"softmax_precision": 0} | options), given


@limits(
    ("num_heads_q", 2, 3, "block-sparse.planned-groups"),
    ("num_heads_kv", 2, 4, "block-sparse.key-heads"),
)
def metadata(**options):
    return Metadata(**options), [i32(2, 6), i32(2, 6, 16), i64(3), i32(2)]


test_limit = limits.as_test()


@pytest.mark.parametrize("other", [{"width": 256}, {"block_shape": [1, 64]}], ids=str)
def test_what_other_models_use_is_not_modelled(other):
    with pytest.raises(npu.UnsupportedError, match="128"):
        plan(attention, **other)
