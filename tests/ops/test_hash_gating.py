"""Choosing experts by token id."""

import numpy as np
import pytest

from sim_npu import ops, testing
from tests.helpers import check, found
from tests.ops.limits import Limits, f32, i32, i64
from tests.ops.test_poison_survives import launched, rows_of

Gating, limits = ops.MoeGatingTopKHash, Limits()
HASHED, IMAGES = (Gating(**Gating.modes[name]) for name in ("hashed", "images"))


def without(inputs, *names):
    return {name: inputs[name] for name in inputs if name not in names}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_token_gets_its_row_in_order_unless_it_is_an_image(dtype):
    inputs = testing.make_inputs(IMAGES, tokens=5)
    table = inputs["tid2eid"] = inputs["tid2eid"].astype(dtype)
    inputs["inputIds"], inputs["biasVl"][:6] = np.array([3, -1, 11, 12, 16], dtype), 50
    weights, experts, _ = check(IMAGES, inputs)
    np.testing.assert_array_equal(experts[:3], table[[3, 0, 11]])
    assert np.sort(experts[3:]).tolist() == [[*range(6)]] * 2
    np.testing.assert_allclose(weights.astype(float).sum(1), 1, atol=0.01)


def test_without_a_table_the_experts_are_ranked():
    inputs = without(testing.make_inputs(IMAGES), "tid2eid")
    ranked = check(IMAGES, without(inputs, "biasVl", "inputIds"))[1]
    is_image = inputs["inputIds"] >= 12
    np.testing.assert_array_equal((check(IMAGES, inputs)[1] != ranked).any(1), is_image)
    assert 0 < is_image.sum() < len(is_image)


@pytest.mark.parametrize("renorm", [0, 1])
def test_a_softmax_is_that_of_the_plain_operator(renorm):
    options = {"k": 4, "k_group": 1, "group_count": 2, "renorm": renorm, "out_flag": True}
    inputs = testing.make_inputs(plain := ops.MoeGatingTopK(**options))
    for got, want in zip(check(Gating(**options), inputs), check(plain, inputs), strict=True):
        np.testing.assert_array_equal(got, want)


def test_the_root_of_softplus_is_computed_as_written():
    inputs = testing.make_inputs(IMAGES, tokens=5)
    inputs["x"][0, :3] = -18, 88, 89
    low, high, beyond = testing.launch(IMAGES, inputs)[2][0, :3]
    assert (low, beyond) == (0, np.inf) and high == pytest.approx(88**0.5)


@pytest.mark.parametrize("token", [-2, 17, 2**32])
def test_an_id_outside_the_table(token):
    inputs = testing.make_inputs(IMAGES, tokens=2) | {"inputIds": np.array([0, token])}
    with found("input.out-of-range", match=f"position 1 is {token}, outside -1 to 11"):
        check(IMAGES, inputs)


def test_only_the_rows_of_the_table_that_are_used_must_be_sound():
    inputs = testing.make_inputs(HASHED, tokens=2) | {"inputIds": np.array([0, 4], np.int32)}
    inputs["tid2eid"][5, 2] = 32
    check(HASHED, inputs)
    assert rows_of(launched(HASHED, inputs, tid2eid=[5], x=[1])[0]) == [1]
    assert rows_of(launched(HASHED, inputs, x=[1])[1]) == []
    with found("memory.poisoned-index"):
        launched(HASHED, inputs, tid2eid=[4])
    with found("input.out-of-range", match="token id 5 has the expert 32, outside 0 to 31"):
        check(HASHED, inputs | {"inputIds": np.array([0, 5])})


def test_a_table_of_another_width():
    inputs = testing.make_inputs(HASHED)
    with found("moe-gating-hash.table-width", match=r"k=6\], got \[12, 12\]"):
        check(HASHED, inputs | {"tid2eid": np.tile(inputs["tid2eid"], 2)})


def test_groups_that_exclude_experts_ignore_the_table():
    params, inputs = Gating(k=6, norm_type=1, group_count=2), testing.make_inputs(HASHED)
    with found("moe-gating-hash.ignored-table", "warning"):
        check(params, inputs)
    ranked = check(params, without(inputs, "tid2eid", "inputIds"))[1]
    np.testing.assert_array_equal(testing.launch(params, inputs)[1], ranked)


@limits(
    ("experts", 2048, 2049, "moe-gating-hash.experts"),
    ("k", 8, 9, "moe-gating-hash.k"),
    ("k", 1, 0, "moe-gating-hash.k"),
    ("norm_type", 2, 3, "moe-gating-hash.norm-type"),
    ("eps", 1e-30, 0.0, "moe-gating-hash.eps"),
    ("routed_scaling_factor", 0.1, 0.0, "moe-gating-hash.factor"),
    ("norm_type", 1, 2, "moe-gating-hash.root-renorm", {"renorm": 1}),
    ("norm_type", 1, 2, "moe-gating-hash.root-groups", {"group_count": 2}),
    ("group_count", 1, 2, "moe-gating-hash.image-groups", {"given": "inputIds biasVl"}),
    ("given", "inputIds tid2eid", "tid2eid", "moe-gating-hash.ids"),
    ("given", "inputIds biasVl", "biasVl", "moe-gating-hash.ids"),
    ("ids", 3, 4, "moe-gating-hash.shapes", {"given": "inputIds tid2eid"}),
    ("renorm", 0, 1, "moe-gating-hash.unused-ids", {"given": "inputIds"}),
    ("norm_type", 2, 1, "moe-gating-hash.unused-ids", {"given": "inputIds replicas"}),
)
def gating(experts=8, ids=3, given="", **options):
    others = {"inputIds": i64(ids), "tid2eid": i32(5, 1), "biasVl": f32(experts)}
    tensors = {name: others[name] for name in others if name in given}
    replicas = i32(2, experts) if "replicas" in given else None
    return Gating(**options), tensors | {
        "x": f32(3, experts),
        "expertReplicaRoutingTable": replicas,
    }


test_limit = limits.as_test()
