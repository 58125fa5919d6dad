"""PyTorch's own profilers list what the program called, and nothing of how it is simulated."""

import collections
import cProfile
import json
import random

import pytest

import sim_npu as npu
from tests.torch_backend.every_call import members, sample

torch = pytest.importorskip("torch")


def counts(program, profile=torch.profiler.profile, **options):
    with profile(**options) as recorded:
        program()
    return {each.key: each.count for each in recorded.key_averages()}


def ones(*shape):
    return torch.ones(shape, device="npu")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activities": [torch.profiler.ProfilerActivity.CPU], "record_shapes": True},
        {"profile": torch.autograd.profiler.profile},
        {"profile": torch.autograd.profiler.profile, "use_device": "npu"},
    ],
)
def test_an_operator_counts_once(options, capfd):
    x = ones(4, 4)
    assert counts(lambda: torch.addmm(x, x, x).sum(), **options) == {
        "aten::addmm": 1,
        "aten::sum": 1,
    }
    assert "Exception" not in capfd.readouterr().err


STEPS = {
    "aten::add": lambda x: x + x,
    "aten::mm": lambda x: torch.mm(x, x),
    "aten::neg_": lambda x: x.neg_(),
    "aten::clone": lambda x: x.clone(),
    "aten::zero_": lambda x: x.zero_(),
    "aten::cat": lambda x: torch.cat([x, x])[:4],
    "aten::cumsum": lambda x: x.cumsum(0),
}


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_is_listed_as_it_was_written(seed):
    names, x = random.Random(seed).choices(list(STEPS), k=30), ones(4, 4)
    want = collections.Counter(names)
    want.update(["aten::slice", "aten::as_strided"] * want["aten::cat"])
    assert counts(lambda: [STEPS[name](x) for name in names]) == want


@pytest.mark.parametrize("family", ["npu::npu_swiglu", "npu_grouped_matmul", "format"])
def test_a_call_of_torch_npu_is_all_that_is_listed(family):
    for name in members(family):
        op, arguments = sample(name)
        assert counts(lambda: op(**arguments)) == {name.partition(".")[0]: 1}  # noqa: B023


def test_attention_is_one_operator():
    x = ones(1, 2, 4, 8)
    attend = torch.nn.functional.scaled_dot_product_attention
    assert counts(lambda: attend(x, x, x)) == {"aten::scaled_dot_product_attention": 1}


def test_autocast_does_not_count_an_operator_again():
    x = ones(4, 4)
    with torch.autocast("npu"):
        assert counts(lambda: torch.mm(x, x)) == {"aten::mm": 1}


def test_a_backward_pass_has_its_nodes_and_their_operators():
    x, w = ones(4, 4), ones(4, 4).requires_grad_()
    listed = counts(lambda: torch.mm(x, w).backward(x))
    assert (listed["aten::mm"], listed["MmBackward0"]) == (2, 1)
    assert not listed.keys() & {"aten::empty", "aten::set_", "aten::resolve_conj"}


def test_operators_on_the_host_are_listed_as_ever():
    x, host = ones(4, 4), torch.ones(4, 4)
    alone = counts(lambda: host.sum())
    assert len(alone) > 1
    assert counts(lambda: (x + x, host.sum())) == alone | {"aten::add": 1}


def test_a_replay_is_one_call_even_if_it_runs_later():
    x, event = ones(4, 4), torch.npu.ExternalEvent()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        event.wait()
        y = torch.mm(x, x) + x
    replay, side = graph.replay, torch.npu.Stream()
    listed = counts(lambda: (replay(), event.record(side), torch.npu.synchronize()))
    assert listed == {"NPUGraph.replay": 1} and y.cpu().eq(5).all()


def test_a_copy_that_lands_later_adds_nothing():
    x, host = ones(4), torch.zeros(4, pin_memory=True)
    listed = counts(lambda: (host.copy_(x, non_blocking=True), torch.npu.synchronize()))
    assert listed == {"aten::copy_": 1, "aten::_copy_from": 1} and host.eq(1).all()


def test_a_triton_kernel_has_its_name():
    global tl  # Triton looks for names among the globals.
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def doubled(x):
        tl.store(x, 2 * tl.load(x))

    x = ones(1)
    assert counts(lambda: [doubled[(1,)](x) for _ in range(2)]) == {"doubled": 2}
    assert x.item() == 4


@pytest.mark.filterwarnings("ignore:barrier")
def test_collectives_have_the_names_of_their_operators():
    dist, x, y = torch.distributed, ones(4), ones(4)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        listed = counts(lambda: (dist.all_reduce(x), dist.all_gather_single(y, x), dist.barrier()))
    finally:
        dist.destroy_process_group()
    assert listed == {"c10d::allreduce_": 1, "c10d::_allgather_base_": 1, "c10d::barrier": 1}


def test_recording_goes_on_after_a_refusal():
    x = ones(4, 3)

    def program():
        with pytest.raises(npu.LaunchError):
            torch.ops.npu.npu_swiglu(x)
        x.neg()

    assert counts(program) == {"npu::npu_swiglu": 1, "aten::neg": 1}


def test_stacks_have_the_programs_frames_and_not_the_kernels(tmp_path):
    def own_step(x):
        return torch.mm(x, x)

    x = ones(4, 4)
    with torch.profiler.profile(with_stack=True) as profile:
        own_step(x), own_step(x)
    profile.export_chrome_trace(str(path := tmp_path / "stacks.json"))
    names = [each["name"] for each in json.loads(path.read_text())["traceEvents"]]
    assert sum(name.endswith(": own_step") for name in names) == 2
    assert not [name for name in names if "launches.py" in name]


def test_a_profiler_that_has_stopped_costs_nothing():
    def entered():
        (profile := cProfile.Profile()).runcall(torch.neg, x)
        return {getattr(each.code, "co_filename", "") for each in profile.getstats()}

    x = ones(4)
    counts(x.neg)
    files = [name.rpartition("/")[2] for name in entered()]
    assert "fallback.py" in files and "profiling.py" not in files
