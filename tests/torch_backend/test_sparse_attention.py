"""The indexer and sparse attention beyond their contract: edges, findings and both namespaces."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.ops.attention.sparse.layouts import Sparse
from sim_npu.ops.define.registry import find
from tests.helpers import check
from tests.torch_backend.conversions import upload

torch = pytest.importorskip("torch")
Indexer, Attention, Prolog = map(find, ("LightningIndexer", "SparseFlashAttention", "MlaPrologV3"))
NAMES = [x.__name__ for x in ops.operators() if issubclass(x, Sparse) and "key" in x().inputs]
PAGED = {"layout_query": "TND", "layout_key": "PA_BSND"}
STEPS = {
    "below and above the top-k": {"lengths": (1, 127, 128, 129, 700), "q_lengths": 1},
    "drafts": {"lengths": (130, 4, 500), "q_lengths": 4},
    "prefill": {"lengths": (150, 300), "q_lengths": (150, 35)},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", NAMES)
def test_steps_match_the_reference(name, step):
    params = find(name)(**find(name).modes["paged"])
    inputs = testing.make_inputs(params, dtype="bfloat16", **STEPS[step])
    got = testing.launch(params, inputs, npu.Device(sanitize="strict"))
    results = testing.compare_outputs(params, inputs, got, testing.reference(params, inputs))
    assert all(result.passed for result in results), results


@pytest.mark.parametrize("space", ["npu", "_C_ascend"])
def test_ties_go_to_the_lower_position_and_padding_is_last(space):
    key = torch.zeros(1, 6, 1, 128).half()
    key[0, :, 0, 0] = torch.tensor([1, 3, -5, 3, 0, 1])
    tensors = (x.npu() for x in (torch.ones(1, 2, 1, 128).half(), key, torch.ones(1, 2, 1).half()))
    chosen, _ = getattr(torch.ops, space).npu_lightning_indexer(*tensors, sparse_count=6)
    assert chosen[0, :, 0].tolist() == [[1, 3, 0, 2, 4, -1], [1, 3, 0, 5, 2, 4]]


def attend(t, **changes):
    t = t | changes
    return torch.ops._C_ascend.npu_sparse_flash_attention(
        *(t["query"], t["key"], changes.get("value", t["key"]), t["sparseIndices"], 0.07),
        block_table=t["blockTable"],
        actual_seq_lengths_query=t["actualSeqLengthsQuery"],
        actual_seq_lengths_kv=t["actualSeqLengthsKey"],
        query_rope=t["queryRope"],
        key_rope=t["keyRope"],
        layout_query="TND",
        layout_kv="PA_BSND",
    )[0]


@pytest.fixture
def step():
    params = Attention(**PAGED, scale_value=0.07)
    return upload(params, lengths=(200, 40), q_lengths=1, top_k=256)[1]


def test_a_top_k_that_covers_the_context_is_dense_mla(step):
    slots = (step[name] for name in ("query", "queryRope", "key", "keyRope", "blockTable"))
    dense = torch.ops.atb.npu_multi_head_latent_attention(*slots, [200, 40], 16, 0.07, 1)
    torch.testing.assert_close(attend(step), dense, atol=2e-3, rtol=2e-3)


def changed(tensor, at, value):
    tensor = tensor.clone()
    tensor[at] = value
    return tensor


@pytest.mark.parametrize(
    ("slot", "change", "rule"),
    [
        ("actualSeqLengthsQuery", lambda x: changed(x, 1, 3), "sparse.length"),
        ("actualSeqLengthsKey", lambda x: changed(x, 1, -1), "sparse.length"),
        ("actualSeqLengthsKey", lambda x: changed(x, 0, 10**4), "paged.table-width"),
        ("blockTable", lambda x: changed(x, (0, 1), 99), "paged.block-id"),
        ("sparseIndices", lambda x: changed(x, (0, 0, 5), -1), "sparse-attention.after-end"),
        ("sparseIndices", lambda x: changed(x, (1, 0, 40), 3), "sparse-attention.unread-index"),
        ("sparseIndices", torch.empty_like, "memory.poisoned-index"),
        ("key", torch.empty_like, "cache.unwritten-slot"),
        ("value", lambda x: x * 2, "sparse-attention.ignored-value"),
    ],
)
def test_what_the_device_leaves_unchecked(step, slot, change, rule):
    with pytest.raises(npu.SanitizerError) as raised:
        attend(step, **{slot: change(step[slot])})
    assert raised.value.findings[0].rule == rule


@pytest.mark.parametrize("size", [4, 8])
def test_an_int8_value_other_than_the_key_is_modelled_only_where_it_is_not_read(size):
    operator = npu.ops.KvQuantSparseFlashAttention
    params = operator(**operator.modes["paged"] | {"sparse_block_size": size})
    inputs = testing.make_inputs(params, lengths=[40], top_k=8)
    check(params, inputs)
    inputs["value"] = ~inputs["value"]
    if size == 4:
        check(params, inputs, npu.Device())
    else:
        with pytest.raises(npu.UnsupportedError, match="more than 4 positions"):
            check(params, inputs, npu.Device())


def test_a_warning_does_not_hide_an_error_in_a_later_row():
    operator = npu.ops.SparseFlashAttention
    params = operator(**operator.modes["paged"] | {"head_num": 1})
    inputs = testing.make_inputs(params, lengths=[300], q_lengths=300, top_k=4)
    inputs["value"] = -inputs["value"]
    inputs["sparseIndices"][-1, 0, 0] = -1
    with pytest.raises(npu.SanitizerError, match="after-end"):
        testing.launch(params, inputs, npu.Device())


@pytest.mark.parametrize(
    ("weights", "cache", "layout"),
    [(1, 0, "PA_NZ"), (2, 0, "PA_BLK_BSND"), (1, 3, "PA_BSND"), (2, 3, "PA_BSND")],
)
def test_the_prolog_in_its_other_modes(weights, cache, layout):
    tiled = dict.fromkeys(("ckvkr_repo_mode", "quant_scale_repo_mode"), int(cache == 3))
    params = Prolog(
        weight_quant_mode=weights, kv_cache_quant_mode=cache, cache_mode=layout, **tiled
    )
    inputs = testing.make_inputs(params, tokens=40)
    got, want = testing.launch(params, inputs), testing.reference(params, inputs)
    results = testing.compare_outputs(params, inputs, got, want)
    assert all(result.passed for result in results[: 2 if cache == 3 else None]), results
    if cache == 3:
        slots = inputs["cacheIndex"]
        ours, theirs = (latents(x[2].reshape(-1, 656)[slots]) for x in (got, want))
        np.testing.assert_allclose(ours, theirs, atol=abs(theirs).max() / 100)


def latents(rows):
    """The values that rows of 656 bytes stand for."""
    rows = rows.astype(np.int8)
    codes = rows[:, :512] * rows[:, 640:].copy().view(np.float32).repeat(128, axis=1)
    return np.hstack([codes, rows[:, 512:640].copy().view("bfloat16").astype(np.float32)])


def test_the_functional_prolog_leaves_its_caches_alone():
    t = upload(Prolog())[1]
    for name in ("weightDq", "weightUqQr", "weightDkvKr"):
        t[name] = torch.ops.npu.npu_format_cast(t[name], 29)
    index, *arguments = t.pop("cacheIndex"), *t.values()
    before = t["kvCache"].clone()
    *_, kv, kr = torch.ops.npu.npu_mla_prolog_v3_functional(*arguments, cache_index=index)
    assert torch.equal(t["kvCache"], before) and not torch.equal(kv, before)
    torch.ops.npu.npu_mla_prolog_v3(*arguments, cache_index=index)
    assert torch.equal(t["kvCache"], kv) and torch.equal(t["krCache"], kr)
