"""`mega_moe`, for the ranks that `test_fused_experts.py` starts."""

import functools
import inspect
from unittest import mock

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.reference import fused_experts as reference
from sim_npu.testing.comparison import compare
from tests.torch_backend.conversions import to_torch
from tests.torch_backend.distributed.test_collectives import holes_are, same

torch = pytest.importorskip("torch")
SIZES = {"num_experts": 6, "num_max_tokens_per_rank": 4, "num_topk": 2, "hidden": 1024}
SIZES |= {"intermediate_hidden": 512}
INT8, INT4 = 258, 285
LISTS = {"weight": "weights", "scale": "weights_sf", "bias": "bias"}


def package():
    import cann_ops_transformer

    return cann_ops_transformer.ops


@functools.cache
def sample(bits, seed, experts=2, inner=512):
    params = ops.MegaMoe(weight_bits=bits, world_size=3)
    sizes = {"tokens": 2 + seed % 3, "experts": experts, "width": 1024, "inner": inner}
    return testing.make_inputs(params, dtype="bfloat16", seed=seed, **sizes)


def world(bits):
    return [sample(bits, rank) for rank in range(3)]


def buffer(bits=8, **changes):
    quantised = {"dispatch_quant_mode": 2, "dispatch_quant_out_dtype": INT8} if bits < 16 else {}
    group = torch.distributed.group.WORLD
    return package().get_symm_buffer_for_mega_moe(group, **SIZES | quantised | changes)


def lists(own, prefix=""):
    """As vLLM-Ascend has them: quantised weights are NZ, and int4 is two to an int8."""
    torch.npu.config.allow_internal_format = True
    given = {}
    for name in own:
        if (kind := name[:-1]) in LISTS:
            parts = [to_torch(each).npu() for each in own[name]]
            if kind == "weight" and own[name].dtype.kind == "i":
                parts = [torch.ops.npu.npu_format_cast(x.view(torch.int8), 29) for x in parts]
            given[f"{prefix}l{name[-1]}_{LISTS[kind]}"] = parts
    return given


def arguments(own, bits=8, **sizes):
    names = {"x": "x", "topk_ids": "expertIdx", "topk_weights": "probs"}
    names |= {"x_active_mask": "activeMask"}
    given = {name: to_torch(own[slot]).npu() for name, slot in names.items()} | lists(own)
    given |= dict.fromkeys(("weight1_type", "weight2_type"), {8: INT8, 4: INT4}.get(bits))
    return given | {"sym_buffer": buffer(bits, **sizes)}


def with_shared(given):
    types = dict.fromkeys(("shared_weight1_type", "shared_weight2_type"), INT8)
    return given | lists(sample(8, 9, 1), "shared_") | types


def agrees(results, out, counts):
    holes_are(results[0], False)
    band = ops.Tolerance(2**-6, "rms")
    result = compare(results[0].float().cpu(), out, tolerance=band, equal_nan=True)
    assert result.passed, result
    same(results[1], counts)


def mega_weights_and_activations(rank, size):
    oai = {"activation": "swigluoai", "activation_params": {"alpha": 1.702, "beta": 1.0}}
    situ = {"activation": "situglu", "activation_params": {"beta": 0.5, "linear_beta": 0.8}}
    for bits, terms, activation, shared in (
        (16, {"activation_clamp": 0.5}, reference.swiglu(0.5), None),
        (8, oai | {"activation_clamp": 0.7}, reference.swiglu(0.7, 1.702, 1), None),
        (4, situ, reference.situ(0.5, 0.8), sample(8, 9, 1)),
    ):
        given = arguments(own := world(bits)[rank], bits)
        results = package().mega_moe(**with_shared(given) if shared else given, **terms)
        agrees(results, *reference.mega_moe(world(bits), 99, activation, shared)[rank])
        same(given["topk_ids"], own["expertIdx"])


def mega_replay_meets_an_eager_call(rank, size):
    given, graph = with_shared(arguments(world(8)[rank])), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = package().mega_moe(**given)
    inputs = [own | {"expertIdx": 5 - own["expertIdx"]} for own in world(8)]
    given["topk_ids"].copy_(to_torch(inputs[rank]["expertIdx"]))
    if rank:
        graph.replay()
    else:
        results = package().mega_moe(**given)
    agrees(results, *reference.mega_moe(inputs, 99, reference.swiglu(), sample(8, 9, 1))[rank])


def mega_between_compiled_graphs(rank, size):
    given, call = arguments(world(8)[rank]), package().mega_moe
    doubled = torch.compile(lambda: 2 * call(**given)[0][:-1], backend="aot_eager")
    assert torch.equal(doubled(), 2 * call(**given)[0][:-1])


def mega_rows_past_the_capacity(rank, size):
    sanitizer = npu.torch_backend.install().sanitizer
    own = world(8)[rank] | {"expertIdx": np.tile(np.int32([0, 1]), (2 + rank, 1))}
    sanitizer.mode = "warn"
    try:
        for capacity in (12, 11):  # The first rank is sent six tokens, twice each.
            package().mega_moe(**arguments(own, max_recv_token_num=capacity))
            torch.npu.synchronize()
            found = "mega-moe.dropped-rows" in {each.rule for each in sanitizer.findings}
            assert found == (capacity == 11 and rank == 0)
    finally:
        sanitizer.mode = "strict"


def refused(rule, text, call, **given):
    with pytest.raises(npu.LaunchError, match=text) as caught:
        call(**given)
    assert caught.value.rule == rule, caught.value.rule


def mega_limits(rank, size):
    for name, taken, *others in (
        ("hidden", 8192, 8704, 1280, 512),
        ("num_topk", 16, 17, 0),
        ("num_max_tokens_per_rank", 16384, 16385),
        ("num_experts", 3, 4),
        ("max_recv_token_num", 24, 25, -1),
    ):
        buffer(**{name: taken})
        for other in others:
            refused("mega-moe.limits", name, buffer, **{name: other})
    for inner in (256, 640):
        given = arguments(sample(8, 0, inner=inner), intermediate_hidden=1024)
        refused("mega-moe.limits", "intermediate_hidden", package().mega_moe, **given)


def mega_refusals(rank, size):
    given, call = arguments(world(4)[2], 4), package().mega_moe
    smaller = {"num_max_tokens_per_rank": 3, "num_topk": 1, "intermediate_hidden": 256}
    for name, value in (smaller | {"hidden": 1536, "num_experts": 9}).items():
        refused("mega-moe.buffer", name, call, **given | {"sym_buffer": buffer(**{name: value})})
    plain = [torch.ops.npu.npu_format_cast(each, 2) for each in given["l2_weights"]]
    for rule, text, changes in (
        ("wrapper.nz-format", "l2_weights", {"l2_weights": plain}),
        ("mega-moe.weights", "l1_bias", {"l1_bias": None}),
        ("mega-moe.weights", "int4", {"l2_weights": [x.view(torch.int32) for x in plain]}),
        ("mega-moe.dtype", "activeMask", {"x_active_mask": given["x_active_mask"].bool()}),
    ):
        refused(rule, text, call, **given | changes)
    refused("hccl.group", "got str", package().get_symm_buffer_for_mega_moe, group="ep", **SIZES)
    call(**given | {"sym_buffer": buffer(intermediate_hidden=1024)})
    given["sym_buffer"].destroy()
    refused("mega-moe.buffer", "destroyed", call, **given)


def mega_ranks_that_disagree(rank, size):
    for name in ("num_max_tokens_per_rank", "intermediate_hidden", "max_recv_token_num"):
        with pytest.raises(npu.SanitizerError, match=f"differ in {name}"):
            buffer(**{name: 8} if rank == 1 else {})


def mega_what_is_not_known(rank, size):
    given = arguments(world(8)[rank])
    for text, changes in {
        "activation='gelu'": {"activation": "gelu"},
        "activation_params": {"activation": "situglu", "activation_params": {"beta": 0}},
        "activation_clamp": {"activation_clamp": 0.0},
        "weight1_type": {"weight1_type": 296},
        "dispatch_quant_mode=0": {"sym_buffer": buffer(16)},
        "topk_ids": {"sym_buffer": buffer(num_topk=3)},
        "l1_bias": {"l1_bias": given["l1_weights_sf"]},
        "x as torch.float16": {"x": given["x"].half()},
        "gradients": {"x": given["x"].clone().requires_grad_()},
        "shared_l1_weights of": with_shared({}) | {"shared_weight1_type": INT4},
        "shared_l1_weights other": lists(world(8)[0], "shared_"),
        "glu_alpha": {"glu_alpha": 1.0},
    }.items():
        with pytest.raises(npu.UnsupportedError, match=text):
            package().mega_moe(**given | changes)
    with pytest.raises(npu.UnsupportedError, match="comm_alg"):
        buffer(comm_alg="fullmesh")
    with pytest.raises(npu.UnsupportedError, match="clean_mask_buffer"):
        getattr(given["sym_buffer"], "clean_mask_buffer", None)
    probed = {"activation_params", "shared_expert_quant_out_dtype", "shared_weight2_type"}
    assert probed <= inspect.signature(package().mega_moe).parameters.keys()


def mega_on_an_a2(rank, size):
    """It runs quantised experts. Its own limits are not known, so the caller is not blamed."""
    with mock.patch("sim_npu.torch_backend.distributed.mega_moe.is_a3", return_value=False):
        package().mega_moe(**arguments(world(8)[rank]))
        with pytest.raises(npu.UnsupportedError, match="hidden=1280"):
            buffer(hidden=1280)
        with pytest.raises(npu.UnsupportedError, match="not quantised"):
            package().mega_moe(**arguments(world(16)[rank], 16))


CASES = (mega_weights_and_activations, mega_replay_meets_an_eager_call, mega_rows_past_the_capacity)
CASES += (mega_limits, mega_refusals, mega_ranks_that_disagree, mega_what_is_not_known)
CASES += (mega_between_compiled_graphs, mega_on_an_a2)
