"""Fused layers of experts on three ranks, whose batches differ. A case returns only a failure."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.reference.fused_experts import dispatch_ffn_combine as reference
from sim_npu.testing.comparison import compare
from tests.torch_backend.conversions import to_torch
from tests.torch_backend.distributed import ranks
from tests.torch_backend.distributed.mega_moe_cases import CASES as MEGA
from tests.torch_backend.distributed.test_collectives import comm_name, holes_are, same

torch = pytest.importorskip("torch")
LISTS = ("weight1", "weight2", "scale1", "scale2", "bias1", "bias2")
BAND = ops.Tolerance(2**-6, "rms")


def to_npu(array):
    return to_torch(array).npu()


def world(size, bits=16, seed=0, **sizes):
    """Every rank's inputs."""
    params = ops.DispatchFfnCombine(weight_bits=bits, world_size=size)
    return [
        testing.make_inputs(params, dtype="bfloat16", seed=9 * seed + r, tokens=2 + 3 * r, **sizes)
        for r in range(size)
    ]


def arguments(own, listed=False, **changes):
    torch.npu.config.allow_internal_format = True
    given = {"x": own["x"], "expert_idx": own["expertIdx"], "probs": own["probs"]}
    given = {name: to_npu(x) for name, x in (given | {"x_active_mask": own["activeMask"]}).items()}
    for name in LISTS:
        parts = [] if name not in own else own[name] if listed else [own[name]]
        given[name] = [to_npu(part) for part in parts] or [torch.tensor([])]
        if "weight" in name:
            given[name] = [torch.ops.npu.npu_format_cast(each, 29) for each in given[name]]
    counts = torch.empty(len(own["weight1"]), dtype=torch.int32, device="npu")
    given |= {"out": torch.empty_like(given["x"]), "expert_token_nums": counts}
    return given | {"group": comm_name(), "max_output_size": 64} | changes


def call(given):
    torch.ops._C_ascend.dispatch_ffn_combine(**given)
    return given


def agrees(given, out, counts, ids):
    holes_are(given["out"], False)
    result = compare(given["out"].float().cpu(), out, tolerance=BAND, equal_nan=True)
    assert result.passed, result
    same(given["expert_token_nums"].flatten(), counts)
    same(given["expert_idx"], ids)


def each_kind_of_weight(rank, size):
    for seed, bits in enumerate((16, 8, 4) * 2):
        inputs, limit = world(size, bits, seed), seed % 2 * 0.5
        given = arguments(inputs[rank], listed=seed > 2, swiglu_limit=limit)
        given["expert_token_nums"] = given["expert_token_nums"].view([-1] if limit else [1, -1])
        agrees(call(given), *reference(inputs, 64, limit)[rank])


def a_rank_that_gets_nothing_and_one_that_sends_nothing(rank, size):
    inputs = world(size, 8)
    inputs[0]["activeMask"][:] = False
    for each in inputs:
        each["expertIdx"] %= 3
    agrees(call(arguments(inputs[rank])), *reference(inputs, 64, 0)[rank])


def a_replay_meets_an_eager_call(rank, size):
    inputs, graph = world(size, 8), torch.npu.NPUGraph()
    given = arguments(inputs[rank])
    with torch.npu.graph(graph):
        call(given)
    for turn in range(size):
        for own, other in zip(inputs, world(size, 8, turn + 1), strict=True):
            own |= {name: other[name] for name in ("x", "expertIdx")}
        given["x"].copy_(to_npu(inputs[rank]["x"]))
        given["expert_idx"].copy_(to_npu(inputs[rank]["expertIdx"]))
        call(given) if rank == turn else graph.replay()
        agrees(given, *reference(inputs, 64, 0)[rank])


def a_compiled_call_overwrites_the_ids_too(rank, size):
    inputs = world(size, 8)
    torch.compile(call, backend="aot_eager", fullgraph=True)(given := arguments(inputs[rank]))
    agrees(given, *reference(inputs, 64, 0)[rank])


def rows_past_the_capacity(rank, size):
    inputs, sanitizer = world(size), npu.torch_backend.install().sanitizer
    rows = [counts.sum() for _, counts, _ in reference(inputs, 64, 0)]
    sanitizer.mode = "warn"
    try:
        for capacity in (max(rows), max(rows) - 1, 3):
            given = call(arguments(inputs[rank], max_output_size=int(capacity)))
            agrees(given, *reference(inputs, capacity, 0)[rank])
            found = {each.rule for each in sanitizer.findings}
            assert found == (
                {"dispatch-ffn-combine.dropped-rows"} if rows[rank] > capacity else set()
            )
    finally:
        sanitizer.mode = "strict"


def rows_with_holes(out, rows):
    holes_are(out, np.broadcast_to(rows[:, None], out.shape))


def poison_goes_with_its_rows(rank, size):
    own = world(size, 8)[rank]
    own["expertIdx"][own["expertIdx"] == 4] = 5
    own["expertIdx"][[0, -1], 1] = 4  # The last token is masked.
    given, first = arguments(own), np.arange(len(own["x"])) == 0
    given["x"][0] = torch.empty_like(given["x"][0])
    rows_with_holes(call(given)["out"], first)
    given = arguments(own)
    if rank == 1:
        given["scale2"][0][1] = torch.empty_like(given["scale2"][0][1])
    rows_with_holes(call(given)["out"], first)
    with pytest.raises(npu.SanitizerError, match=r"py:\d+" + " on rank 1" * (rank != 1)):
        given["x"][given["out"][0, :1].long()]


def refusals(rank, size):
    given = arguments(world(size, 4)[rank])
    plain = [torch.ops.npu.npu_format_cast(given["weight2"][0], 2)]
    mistakes = {
        "wrapper.nz-format": {"weight2": plain},
        "dispatch-ffn-combine.lists": {"bias1": []},
        "dispatch-ffn-combine.outputs": {"expert_token_nums": given["expert_token_nums"].long()},
        "hccl.group-size": {"world_size": size + 1},
        "hccl.group": {"group": "nobody"},
    }
    for rule, changes in mistakes.items():
        with pytest.raises(npu.LaunchError) as caught:
            call(given | changes)
        assert caught.value.rule == rule, caught.value.rule
    call(given | {"world_size": size})


def a_small_buffer(rank, size):
    for mebibytes in (11, 10):
        options = torch.distributed.group.WORLD._get_backend(torch.device("npu")).Options()
        options.hccl_config = {"hccl_buffer_size": mebibytes}
        group = torch.distributed.new_group(pg_options=options)._get_backend(torch.device("npu"))
        given = arguments(world(size)[rank], group=group.get_hccl_comm_name(rank))
        if mebibytes == 11:
            call(given)
    with pytest.raises(npu.LaunchError, match="HCCL_BUFFSIZE"):
        call(given)


def ranks_that_disagree(rank, size):
    mistakes = {"experts": {"experts": 2}, "width": {"width": 32}, "weight_bits": {"bits": 8}}
    for term, changes in mistakes.items():
        given = arguments(world(size, **changes if rank == 1 else {})[rank])
        with pytest.raises(npu.SanitizerError, match=f"differ in {term}"):
            call(given)
    with pytest.raises(npu.SanitizerError, match="differ in call"):
        call(given) if rank else torch.distributed.all_reduce(given["probs"])


def the_estimate_counts_arithmetic_and_travel(rank, size):
    given = arguments(world(size)[rank])
    with npu.torch_backend.install().trace() as trace:
        call(given)
    totals = trace.summary().operators
    assert totals["DispatchFfnCombine"].flops == 6 * given["probs"].numel() * 64 * 32
    for step in ("dispatch", "combine"):
        assert totals[f"dispatch_ffn_combine's {step}"].estimated_seconds > 1e-5


def a_rank_that_leaves(rank, size):
    if rank:
        with pytest.raises(npu.SanitizerError, match=r"hccl\.absent-rank"):
            call(arguments(world(size)[rank]))


CASES = (each_kind_of_weight, a_rank_that_gets_nothing_and_one_that_sends_nothing, refusals)
CASES += (a_replay_meets_an_eager_call, a_compiled_call_overwrites_the_ids_too, a_small_buffer)
CASES += (rows_past_the_capacity, poison_goes_with_its_rows, ranks_that_disagree)
CASES += (the_estimate_counts_arithmetic_and_travel, *MEGA, a_rank_that_leaves)
globals().update({case.__name__: case for case in MEGA})
NAMES = [case.__name__ for case in CASES]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    module = "tests.torch_backend.distributed.test_fused_experts"
    return ranks.run(module, NAMES, 3, tmp_path_factory.mktemp("ranks"), "Ascend910_9391")


@pytest.mark.parametrize("name", NAMES)
def test_on_every_rank(outcomes, name):
    assert not any(outcomes[name]), "\n".join(filter(None, outcomes[name]))
