"""Run by test_processes.py in a process of its own, since devices are fixed when JAX starts."""

import math
import re

import jax
import numpy as np
from jax.sharding import Mesh
from test_shards import merged

import sim_npu as npu
from sim_npu import parallel, testing

parallel.simulate_devices(4)

SPEC = {"calc_type": "spec_and_ring", "mask_type": "spec"}
CASES = [
    (16, SPEC, {"context": 4}),
    (16, {}, {"heads": 2, "batch": 2}),
    (128, SPEC, {"context": 4}),
    (128, SPEC, {"heads": 4}),
    (128, {"calc_type": "spec", "cache_mode": "int8_nzcache"}, {"batch": 2, "context": 2}),
]


def collective_sizes(hlo):
    """The element counts of everything that the collectives return, which bound what they take."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter|send|recv"
    results = re.findall(rf" = (.*?) (?:{kinds})(?:-start)?\(", hlo)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


for heads, options, sizes in CASES:
    options = {"cache_mode": "krope_ctkv"} | options
    params = npu.ops.MultiLatentAttention(head_num=heads, kv_head_num=1, qk_scale=0.07, **options)
    drafts = 3 if "calc_type" in options else 1
    inputs = testing.make_inputs(
        params, dtype="float16", lengths=[129, 5, 300, 258], q_lengths=drafts, blocks=12
    )
    mesh = Mesh(np.reshape(jax.devices(), list(sizes.values())), tuple(sizes))
    launch = parallel.ShardedLaunch(params, inputs, mesh, device=npu.Device(sanitize="strict"))
    outputs = launch()
    if inputs["query"].dtype == np.int8:  # Each shard rounds its own tiles of probabilities.
        expected = [merged(launch.shards, inputs["query"].shape)]
    else:
        expected = testing.launch(params, inputs)
    for comparison in testing.compare_outputs(params, inputs, outputs, expected):
        assert comparison.passed, (heads, sizes, str(comparison))

    if sizes == {"context": 4}:
        assert any(0 in shard.checked.plan.keys for shard in launch.shards)
        for slot in ("kvCache", "kvCacheRope"):
            held = launch.operands[slot].array.addressable_shards
            assert [each.data.nbytes for each in held] == [inputs[slot].nbytes // 4] * 4
        # Only four devices' outputs and log-sum-exps travel, and neither pool has those sizes.
        rows = len(launch.operands["visible"].addressable_shards[0].data) * heads
        moved = set(collective_sizes(launch.compiled_text()))
        assert {4 * rows * 512, 4 * rows} <= moved <= {4 * rows * 512, 4 * rows, rows * 512, rows}
    print("ok")
