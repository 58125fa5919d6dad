"""The shards as launches in their own right, merged here in float64."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import cli, testing
from sim_npu.parallel import split


def mla(heads, **options):
    options = {"cache_mode": "krope_ctkv"} | options
    return npu.ops.MultiLatentAttention(head_num=heads, kv_head_num=1, qk_scale=0.07, **options)


def merged(shards, shape):
    total, weight = np.zeros(shape), np.zeros((*shape[:2], 1))
    for shard in shards:
        out, lse = testing.reference(shard.params, shard.inputs())
        share = np.exp(lse) * (shard.checked.plan.keys[shard.checked.owner] > 0)[:, None, None]
        total[shard.tokens, shard.heads] += share * out
        weight[shard.tokens, shard.heads] += share
    return total / weight


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("params", "heads"),
    [
        (mla(16, cache_mode="nzcache"), 2),
        (mla(16, calc_type="spec"), 1),
        (mla(16, calc_type="spec", mask_type="mask_free"), 2),
        (mla(128, calc_type="spec"), 1),
        (mla(128, calc_type="spec"), 2),
        (mla(128, calc_type="spec_and_ring", mask_use_status_type="batch_mask"), 1),
        (mla(256, calc_type="spec", mask_type="spec"), 2),
    ],
)
def test_shards_add_up_to_the_whole_launch(params, heads, seed, device):
    rng = np.random.default_rng(seed)
    lengths = (128 * rng.integers(1, 3, 2) + rng.integers(-1, 4, 2)).tolist()
    drafts = 3 if params.calc_type else 1
    inputs = testing.make_inputs(params, seed=seed, lengths=[*lengths, 4], q_lengths=drafts)
    sizes = {"batch": 1 + seed % 2, "context": 2 + seed, "heads": heads}
    got = merged(split(params, inputs, **sizes, device=device), inputs["query"].shape)
    np.testing.assert_allclose(got, testing.reference(params, inputs)[0], atol=1e-9)


def test_a_tree_mask_is_cut_to_each_shards_keys(device):
    params = mla(16, calc_type="spec", mask_type="spec")
    inputs = testing.make_inputs(params, lengths=[257, 130], q_lengths=[3, 2])
    inputs["mask"][2, 255], inputs["mask"][0, 7], inputs["mask"][3, 128:] = -10000, 4, -np.inf
    got = merged(split(params, inputs, context=3, device=device), inputs["query"].shape)
    np.testing.assert_allclose(got, testing.reference(params, inputs)[0], atol=1e-9)


@pytest.mark.parametrize(
    ("length", "lengths", "statuses"),
    [(131, [[128], [3]], [[0], [1]]), (129, [[127, 128, 128], [0, 0, 1]], [[], []])],
)
def test_128_heads_use_a_status_unless_drafts_straddle(length, lengths, statuses):
    params = mla(128, calc_type="spec")
    inputs = testing.make_inputs(params, lengths=[length], q_lengths=3)
    inputs["blockTables"][0, :2] = 0, 1
    plans = [shard.checked.plan for shard in split(params, inputs, context=2)]
    assert [plan.keys.tolist() for plan in plans] == lengths
    assert [plan.status.tolist() for plan in plans] == statuses


def test_a_shard_of_four_heads_is_refused():
    params = mla(16)
    with pytest.raises(npu.LaunchError) as error:
        split(params, testing.make_inputs(params), heads=4)
    assert error.value.rule == "mla.heads"
    assert "shard at batch=0, context=0, heads=0" in error.value.__notes__[0]


@pytest.mark.parametrize("sanitize", ["raise", "off"])
def test_a_stray_block_is_found(sanitize):
    params = mla(16)
    inputs = testing.make_inputs(params)
    inputs["blockTables"][0, 1] = len(inputs["kvCache"])
    with pytest.raises(npu.SanitizerError, match=r"paged\.block-id"):
        split(params, inputs, context=2, device=npu.Device(sanitize=sanitize))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh=experts=2", "expected batch, context or heads"),
        ("--mesh=heads=0", "size of 1 or more"),
        ("--mesh=context=9999", "at most 256 devices"),
        ("--mesh=heads=2 --process_id=1", "need all of"),
        ("--mesh=heads=2 --mode=prefill", "only the paged modes"),
    ],
)
def test_bad_mesh_flags(flags, message, capsys):
    assert cli.main(["run", *flags.split()]) == 2
    assert message in capsys.readouterr().err
