"""The lesser names of `torch.npu` and `torch_npu`, each by what it means."""

import importlib
import pickle
import random
import warnings

import pytest
import torch

import sim_npu as npu

npu.torch_backend.install()
import torch_npu  # noqa: E402


def test_all_lists_what_a_program_may_use_and_nothing_that_was_only_imported():
    names = {}
    exec("from torch_npu.npu import *", names)
    assert {"Stream", "IntTensor", "config", "mstx", "memory_snapshot"} <= names.keys()
    assert not {"torch", "backend", "Any", "Scheduling", "pools", "Reusable"} & names.keys()


@pytest.mark.parametrize("name", ["utils", "memory", "random", "streams", "graphs", "amp"])
def test_a_module_is_the_same_by_every_road(name):
    loaded = map(importlib.import_module, (f"torch.npu.{name}", f"torch_npu.npu.{name}"))
    assert {*loaded} == {getattr(torch.npu, name)}


@pytest.mark.parametrize("name", [x for x in torch.npu.__all__ if x.endswith("Tensor")])
def test_a_typed_constructor_does_what_the_cpus_does(name):
    ours, hosts = getattr(torch.npu, name), getattr(torch, name)
    x = ours([[1, 0, 1]])
    assert x.is_npu
    torch.testing.assert_close(x.cpu(), hosts([[1, 0, 1]]))
    for args in (), (2,), (2, 3), (torch.Size([2, 3]),), ((1, 0),):
        assert (ours(*args).shape, ours(*args).dtype) == (hosts(*args).shape, hosts.dtype)
    assert ours(x).data_ptr() == x.data_ptr()
    assert isinstance(x, ours) and not isinstance(x.cpu(), ours)
    assert x.cpu().type(ours).type() == f"torch.npu.{name}"
    with pytest.raises(TypeError, match=r"\.to\(\)"):
        ours(x.cpu())


def test_a_typed_constructor_of_sizes_leaves_memory_unwritten():
    assert torch.npu.FloatTensor(3).cpu().isnan().all()
    assert not isinstance(torch.npu.FloatTensor(3), torch.npu.HalfTensor)


@pytest.mark.parametrize("seed", range(3))
def test_a_snapshot_accounts_for_every_byte(seed):
    draw, kept = random.Random(seed), []
    streams = torch.npu.current_stream(), torch.npu.Stream()
    for _ in range(40):
        with torch.npu.stream(draw.choice(streams)):
            kept.append(torch.empty(int(2 ** draw.uniform(0, 21)), dtype=torch.int8, device="npu"))
        if draw.random() < 0.4:
            del kept[draw.randrange(len(kept))]
    segments = torch.npu.memory_snapshot()
    assert sum(x["total_size"] for x in segments) == torch.npu.memory_reserved()
    assert sum(x["allocated_size"] for x in segments) == torch.npu.memory_allocated()
    assert all(sum(x["size"] for x in each["blocks"]) == each["total_size"] for each in segments)
    assert {x["stream"] for x in segments} == {x.npu_stream for x in streams}
    live = [x for each in segments for x in each["blocks"] if x["state"] == "active_allocated"]
    found = {x["address"]: x["requested_size"] for x in live}
    assert found == {x.data_ptr(): x.nbytes for x in kept}
    assert b"torch_npu" not in pickle.dumps(segments)


def test_a_snapshot_has_the_memory_of_graphs_and_pools():
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        captured = torch.ones(4, device="npu")
    with torch.npu.use_mem_pool(pool := torch.npu.MemPool()):
        pooled = torch.ones(4, device="npu")
    blocks = [x for each in torch.npu.memory_snapshot() for x in each["blocks"]]
    assert {captured.data_ptr(), pooled.data_ptr()} <= {x.get("address") for x in blocks}
    del graph, pool


def test_nested_statistics_agree_and_name_what_is_not_kept():
    x = torch.empty(1000, dtype=torch.int8, device="npu")
    nested = torch.npu.memory_stats_as_nested_dict(x.device)
    assert nested["allocated_bytes"]["all"]["current"] == 1536
    with pytest.raises(npu.UnsupportedError, match=r"allocated_bytes: 'large_pool' is not"):
        nested["allocated_bytes"]["large_pool"]
    with pytest.raises(KeyError, match="is not modelled"):
        torch.npu.memory_stats()["segment.all.current"]


def test_raw_memory_counts_until_it_is_deleted():
    stream = torch.npu.Stream()
    address = torch.npu.caching_allocator_alloc(1000, 0, stream.npu_stream)
    (segment,) = torch.npu.memory_snapshot()
    assert (segment["stream"], segment["blocks"][0]["address"]) == (stream.npu_stream, address)
    assert (torch.npu.memory_allocated(), torch.npu.get_allocator_backend()) == (1536, "native")
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)
    with pytest.raises(TypeError, match="expected a stream"):
        torch.npu.caching_allocator_alloc(8, stream="first")


def test_host_statistics_count_live_pinned_memory():
    before = torch.npu.host_memory_stats()
    x = torch.empty(1000, dtype=torch.int8, pin_memory=True)
    torch.npu.host_empty_cache(), torch.npu.reset_peak_host_memory_stats()
    after = torch.npu.host_memory_stats_as_nested_dict()
    assert after["active_bytes"]["current"] - before["active_bytes.current"] == 1024
    assert after["active_requests"]["current"] - before["active_requests.current"] == x.dim()
    with pytest.raises(npu.UnsupportedError, match="peak"):
        before["active_bytes.peak"]


WAITING = {
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(2).npu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "stream": lambda x: torch.npu.current_stream().synchronize(),
}


@pytest.mark.parametrize("name", WAITING)
def test_the_sync_debug_mode_warns_or_raises_at_the_callers_line(name):
    x, wait = torch.ones(2).npu(), WAITING[name]
    torch.npu.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing NPU operation") as caught:
        wait(x)
    assert (caught[0].filename, caught[0].lineno) == (__file__, wait.__code__.co_firstlineno)
    torch.npu.set_sync_debug_mode(2)
    assert torch.npu.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match="synchronizing NPU operation"):
        wait(x)
    torch.npu.set_sync_debug_mode("default")
    with warnings.catch_warnings(action="error"):
        wait(x)


def test_the_sync_debug_mode_lets_asynchronous_work_pass():
    torch.npu.set_sync_debug_mode("error")
    x = torch.ones(2, 8).pin_memory().to("npu", non_blocking=True)
    x[0, 0] = 0
    y = torch_npu.npu_swiglu(x * 2).to("cpu", non_blocking=True)
    torch.npu.synchronize()
    assert y[0, 0] == 0
    with pytest.raises(RuntimeError, match="expected 0, 1, 2"):
        torch.npu.set_sync_debug_mode("loud")


def test_graphed_callables_train_as_the_plain_ones_without_running_python():
    calls = []

    class Counted(torch.nn.Linear):
        def forward(self, x):
            calls.append(x)
            return super().forward(x).tanh()

    torch.manual_seed(0)
    plain, ours = Counted(4, 3), Counted(4, 3)
    ours.load_state_dict(plain.state_dict())
    ours = torch.npu.make_graphed_callables(ours.npu(), (torch.ones(2, 4).npu(),))
    calls.clear()
    for x in torch.randn(3, 2, 4):
        for model in plain, ours:
            model(x.to(model.weight.device)).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    torch.testing.assert_close(ours.weight.cpu(), plain.weight)
    assert len(calls) == 3


def test_graphed_callables_refuse_what_a_capture_does():
    x = torch.ones(2).npu()
    with pytest.raises(npu.LaunchError, match="captur"):
        torch.npu.make_graphed_callables(lambda x: x * x.sum().item(), (x,))
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="cache_enabled=False"):
        torch.npu.make_graphed_callables(torch.sin, (x,))


def test_a_registered_generator_moves_on_with_each_replay():
    generator, graph = torch.Generator("npu").manual_seed(1), torch.npu.NPUGraph()
    expected = [torch.rand(4, device="npu", generator=generator).tolist() for _ in range(2)]
    graph.register_generator_state(generator.manual_seed(1))
    with torch.npu.graph(graph):
        x = torch.rand(4, device="npu", generator=generator)
    assert [graph.replay() or x.tolist() for _ in range(2)] == expected
    with pytest.raises(TypeError, match="npu"):
        graph.register_generator_state(torch.Generator())


def test_the_compile_mode_is_remembered():
    assert torch.npu.is_jit_compile_false()
    torch.npu.set_compile_mode(jit_compile=True)
    assert not torch.npu.is_jit_compile_false()


def test_an_overflow_shows_in_the_values_and_not_in_a_flag(monkeypatch):
    utils, x = torch_npu.npu.utils, torch.full([2], 6e4).half().npu()
    assert utils.is_support_inf_nan()
    assert [*map(utils.npu_check_overflow, (x, x + x, torch.nan))] == [False, True, True]
    with pytest.raises(RuntimeError, match="npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()
    with pytest.warns(UserWarning, match="no overflow flag"):
        torch.npu.clear_npu_overflow_flag()
    monkeypatch.setenv("INF_NAN_MODE_ENABLE", "0")
    with pytest.raises(npu.UnsupportedError, match="saturation"):
        utils.npu_check_overflow(x)


def test_a_streams_limit_outranks_its_devices(device):
    stream, vectors = torch.npu.Stream(), device.chip.vector_cores
    torch.npu.set_device_limit(0, cube_num=12)
    torch.npu.set_stream_limit(stream, vector_num=16)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 16}
    torch.npu.reset_stream_limit(stream)
    expected = {"cube_core_num": 12, "vector_core_num": vectors}
    assert torch.npu.get_stream_limit(stream) == torch.npu.get_device_limit(0) == expected
    with pytest.raises(RuntimeError, match=f"up to {vectors}"):
        torch.npu.set_stream_limit(stream, 1, vectors + 1)


def test_a_lazy_call_is_made_at_once():
    torch.npu._lazy_init()
    torch.npu._lazy_call(lambda: torch.npu.manual_seed(5))
    assert torch.npu.initial_seed() == 5


@pytest.mark.parametrize("erased", [False, True])
def test_erasing_a_stream_takes_back_what_recording_it_gave(erased):
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with side:
        x.neg_()
    x.record_stream(side)
    if erased:
        torch_npu.npu.utils._erase_stream(x, side)
    del x
    if erased:
        with pytest.raises(npu.SanitizerError, match="reused-too-soon"):
            torch.ones(4, device="npu")
    else:
        assert torch.ones(4, device="npu").sum() == 4


def test_storage_is_made_and_measured_in_its_format():
    x = torch_npu.empty_with_format(size=(2, 16, 32), dtype=torch.half, device="npu", acl_format=29)
    assert (torch_npu.get_npu_format(x), x.cpu().isnan().all()) == (29, True)
    assert torch_npu.get_storage_size(x) == torch_npu.get_storage_size(x[0]) == 1024
    assert torch_npu.get_storage_size(torch_npu.empty_with_format((3, 5))) == 15
    with pytest.raises(npu.UnsupportedError, match="padding"):
        torch_npu.get_storage_size(torch_npu.empty_with_format((3, 5), acl_format=29))


def test_what_has_no_true_answer_is_refused():
    assert torch_npu.distributed.is_hccl_available()
    assert torch_npu.utils.get_cann_version() == torch.version.cann
    for call in torch.npu.utilization, torch_npu.distributed.reinit_process_group:
        with pytest.raises(npu.UnsupportedError, match=call.__name__):
            call()
