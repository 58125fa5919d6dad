"""Both routes for bfloat16 products, whichever this machine takes by itself."""

import sys

import jax
import numpy as np
import pytest

from sim_npu import kernels, ops, testing
from sim_npu.kernels.core import products, shares, threads
from sim_npu.kernels.core.programs import make_room
from sim_npu.runtime import programs
from tests.cards import on_the_host
from tests.helpers import mla

CASES = [
    (mla(), {"lengths": [700, 1]}),
    (mla(head_num=64, cache_mode="nzcache"), {"lengths": [130]}),
    (mla(head_num=128, cache_mode="int8_nzcache"), {"lengths": [600]}),
    (mla(kv_head_num=16, calc_type="prefill", mask_type="causal_mask"), {"lengths": [600]}),
    (ops.Linear(), {"m": 9}),
    (ops.GroupedMatmul(), {"rows": 40}),
    (ops.GroupedMatmul(), {"rows": 1}),
    (ops.GroupedMatmul(), {"rows": 5, "k": 1100, "n": 1500}),
]


def check(params, **sizes):
    inputs = testing.make_inputs(params, **sizes)
    outputs = testing.launch(params, inputs)
    for comparison in testing.compare_outputs(
        params, inputs, outputs, testing.reference(params, inputs)
    ):
        assert comparison.passed, comparison
    return outputs[0]


@on_the_host
def test_the_other_route_meets_the_references_and_leaves_float16_alone(monkeypatch, request):
    own = check(mla(), dtype="float16", lengths=[700])
    monkeypatch.setattr(products, "_native", not products.has_bfloat16())
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    for params, sizes in CASES:
        check(params, dtype="bfloat16", **sizes)
    np.testing.assert_array_equal(check(mla(), dtype="float16", lengths=[700]), own)


@on_the_host
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_sequence_is_split_between_cores(monkeypatch, dtype):
    monkeypatch.setattr(threads, "cores", lambda: 3)
    monkeypatch.setattr(shares, "_LEAST_WORK", 1000)
    assert shares.spans([3000, 0, 90], 16) == [(0, 512), (512, 1536), (1536, 3000)]
    inputs = testing.make_inputs(mla(), dtype=dtype, lengths=[3000, 1, 90])
    inputs["contextLens"][1] = 0
    out, lse = kernels.mla_decode(*inputs.values(), scale=mla().qk_scale, return_lse=True)
    assert not out[1].any() and np.isneginf(lse[1]).all()
    inputs["contextLens"][1] = 1
    testing.assert_close(np.asarray(out)[::2], testing.reference(mla(), inputs)[0][::2])


@on_the_host
def test_small_pools_share_a_program(compilations):
    for blocks in (32, 33):
        check(mla(), lengths=[200], blocks=blocks)
    with compilations() as seen:
        check(mla(), lengths=[700], blocks=34)
    assert not seen


def test_programs_are_dropped_after_many_sizes_of_pool(compilations):
    double = jax.jit(lambda x: 2 * x)
    double(1)
    for sizes, compiles in ((20, 0), (40, 1)):
        for size in range(sizes):
            make_room(double, (size,))
        with compilations() as seen:
            double(1)
        assert len(seen) == compiles


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits mappings.")
def test_all_programs_are_dropped_near_the_limit_of_mappings(monkeypatch):
    dropped = []
    monkeypatch.setattr(jax, "clear_caches", lambda: dropped.append(True))
    for most in (10**6, 10):
        monkeypatch.setattr(programs, "MOST_MAPPINGS", most)
        monkeypatch.setattr(programs, "_compiled", 100)
        programs.trim()
    assert dropped == [True]
