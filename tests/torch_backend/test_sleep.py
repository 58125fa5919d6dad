"""Memory pools, and segments that sleep and wake. Each mistake stands beside its fix."""

import contextlib
import gc
import random
import sys
import threading

import pytest
from helpers import found, line_of, refused

import sim_npu as npu
from tests.torch_backend import test_one_verdict as kinds
from tests.torch_backend.test_large_memory import resident
from tests.torch_backend.test_one_verdict import VALUES, both_ways, launch, through  # noqa: F401

torch = pytest.importorskip("torch")
npu.torch_backend.install()

import acl  # noqa: E402
import torch_npu  # noqa: E402

from tests.torch_backend.sleeping import Sleeper  # noqa: E402

MIB = 1 << 20
PLACES = (
    f"allocated at .*{line_of(Sleeper.own, 'tensor.to')} and put to sleep at "
    f".*{line_of(Sleeper.sleep, 'python_unmap')}"
)


def error(rule, unless=False, match=PLACES):
    return contextlib.nullcontext() if unless else found(rule, match=match)


def free():
    torch.npu.empty_cache()
    return torch.npu.mem_get_info()[0]


def live(pool):
    blocks = (block for segment in pool.snapshot() for block in segment["blocks"])
    return {x["address"] for x in blocks if x["state"] == "active_allocated"}


# Pools.

MAKERS = {
    "empty": lambda x: torch.empty(3, device="npu").copy_(x[0, :3]),
    "a CPU kernel's result": lambda x: x.t() + 1,
    "a second result": lambda x: x.sort(descending=True)[1],
    "a grown out": lambda x: torch.mul(x, 2, out=x.new_empty(0)),
    "a resized tensor": lambda x: x[0].clone().resize_(9).fill_(2),
    "an operator's result": lambda x: torch_npu.npu_swiglu(x),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_kind_of_new_tensor_joins_the_pool_and_survives_a_backup(sleeper, make):
    x = torch.tensor(VALUES).float().npu()
    with torch.npu.use_mem_pool(sleeper.pool):
        made = make(x)
    assert live(sleeper.pool) == {made.untyped_storage().data_ptr()}
    assert {x["address"] for x in sleeper.pool.snapshot()} == set(sleeper.handles)
    sleeper.sleep(keep=True)  # Dead segments too.
    sleeper.wake()
    assert torch.equal(made, make(x)) and made.stride() == make(x).stride()


def test_contexts_nest_and_hold_for_one_thread_and_one_device():
    npu.torch_backend.install(npu.Device(), devices=2)
    outer, inner, others = torch.npu.MemPool(), torch.npu.memory.MemPool(), []
    with torch.npu.use_mem_pool(outer):
        with torch.npu.memory.use_mem_pool(inner):
            a = torch.ones(4, device="npu")
            assert (outer.use_count(), inner.use_count()) == (2, 2)
        b = torch.ones(4, device="npu")
        thread = threading.Thread(target=lambda: others.append(torch.ones(4, device="npu")))
        thread.start()
        thread.join()
        others.append(torch.ones(4, device="npu:1"))
    others.append(a + b)
    npu.torch_backend.install(npu.Device(), devices=1)
    assert (live(inner), live(outer)) == ({a.data_ptr()}, {b.data_ptr()})
    assert len(others) == 3 and outer.use_count() == 1 and outer.id != inner.id


def test_a_plain_pool_keeps_its_memory_until_it_is_dropped():
    pool, before = torch.npu.MemPool(), free()
    with torch.npu.use_mem_pool(pool):
        address = torch.empty(40 * MIB, dtype=torch.int8, device="npu").data_ptr()
        (segment,) = pool.snapshot()
        assert (segment["allocated_size"], segment["blocks"][0]["state"]) == (0, "inactive")
        x = torch.empty(40 * MIB, dtype=torch.int8, device="npu")
    assert x.data_ptr() == address and pool.snapshot()[0]["allocated_size"] == 40 * MIB
    del x
    assert before - free() >= 40 * MIB
    del pool
    assert free() == before


@pytest.mark.parametrize("use_on_oom", [False, True])
def test_dead_tensors_make_room_in_their_pool_and_elsewhere_if_it_says_so(use_on_oom):
    pool, most = torch.npu.MemPool(use_on_oom=use_on_oom), free() * 3 // 4
    with torch.npu.use_mem_pool(pool):
        for less in range(3):
            torch.empty(most - less * MIB, dtype=torch.int8, device="npu")
    with contextlib.nullcontext() if use_on_oom else pytest.raises(torch.OutOfMemoryError):
        torch.empty(most, dtype=torch.int8, device="npu")


def test_the_allocator_hears_of_a_dead_segment_only_when_a_dropped_pool_is_emptied(sleeper):
    kept = sleeper.own(torch.ones(4))
    sleeper.own(torch.ones(5))
    torch.npu.empty_cache()
    del sleeper.pool
    gc.collect()
    assert len(sleeper.handles) == 2
    torch.npu.empty_cache()
    assert [*sleeper.handles] == [kept.data_ptr()]
    sleeper.sleep(keep=True)
    sleeper.wake()
    assert kept.sum() == 4


def test_a_released_segment_keeps_its_address_from_new_tensors(sleeper):
    address = sleeper.own(torch.ones(4)).data_ptr()
    sleeper.sleep()
    assert sleeper.own(torch.ones(4)).data_ptr() != address and len(sleeper.handles) == 2


@pytest.mark.parametrize("plugged", [False, True])
def test_only_an_allocators_backup_may_copy_a_dead_tensor(sleeper, plugged):
    with torch.npu.use_mem_pool(pool := sleeper.pool if plugged else torch.npu.MemPool()):
        address = torch.ones(4, device="npu").data_ptr()
    torch.npu.synchronize()
    assert [each["address"] for each in pool.snapshot()] == [address]
    host = torch.zeros(4).pin_memory()
    lists = torch.tensor([[address], [host.data_ptr()], [16]])
    with error("copy.bad-address", match="no live allocation"):
        torch.ops._C_ascend.swap_blocks_batch(*lists, 1)
    with error("copy.bad-address", plugged, match="no live allocation"):
        assert acl.rt.memcpy(host.data_ptr(), 16, address, 16, 2) == 0


@both_ways
def test_a_pools_memory_is_reused_too_soon(fixed):
    pool, side = torch.npu.MemPool(), torch.npu.Stream()
    with torch.npu.use_mem_pool(pool):
        x = torch.ones(4, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.sum()
    if fixed:
        x.record_stream(side)
    del x
    with error("memory.reused-too-soon", fixed, None), torch.npu.use_mem_pool(pool):
        torch.ones(4, device="npu")


def test_bad_input_is_refused(sleeper):
    x = sleeper.own(torch.ones(4))
    device, nbytes, address, token = sleeper.handles[x.data_ptr()]
    for handle in ((device, 2 * nbytes, address, token), (device, nbytes, address + 4, token)):
        with refused("PARAM_INVALID", "runtime", "memory.unknown-segment"):
            sleeper.extension.python_unmap_and_release(*handle)
    with pytest.raises(TypeError, match="two functions"):
        sleeper.extension.init_module(None, None)
    with pytest.raises(TypeError, match="allocator"):
        torch.npu.MemPool(sleeper.allocator)
    for arguments in ((None, "malloc", "free"), ("mine.so", "my_malloc", "my_free")):
        with pytest.raises(npu.UnsupportedError, match="only my_malloc"):
            torch.npu.memory.NPUPluggableAllocator(*arguments)
    with pytest.raises(npu.UnsupportedError, match="graph's memory"):
        torch.npu.NPUGraph().capture_begin(sleeper.pool.id)
    npu.torch_backend.install(npu.Device())
    with refused("MEMORY_ALLOCATION", "runtime", "memory.allocator-callbacks"):
        sleeper.own(torch.ones(4))


# Giving memory back.


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("count, nbytes", [(1, 48 * MIB), (16, 2 * MIB), (1024, 24_000)])
def test_the_device_and_the_host_get_their_memory_back(sleeper, count, nbytes):
    ones = torch.ones(nbytes, dtype=torch.int8)
    tensors = [sleeper.own(ones) for _ in range(count)]
    device, host, allocated = free(), resident(), torch.npu.memory_allocated()
    sleeper.sleep()
    sleeper.sleep()
    assert count * nbytes <= free() - device < 1.1 * count * nbytes
    assert host - resident() > 0.8 * count * nbytes
    assert torch.npu.memory_allocated() == allocated, "PyTorch's allocator knows nothing of it."
    sleeper.wake()
    assert free() == device and tensors[-1][:2].tolist() == [-1, -1]


def test_others_may_fill_the_device_and_then_waking_fails(sleeper):
    most = free() * 3 // 4
    with torch.npu.use_mem_pool(sleeper.pool):
        x = torch.empty(most, dtype=torch.int8, device="npu")
    sleeper.sleep()
    other = torch.empty(most, dtype=torch.int8, device="npu")
    with pytest.raises(RuntimeError, match="out of memory"):
        sleeper.wake()
    del other
    sleeper.wake()
    assert x[:4].fill_(1).sum() == 4


def test_random_programs_keep_their_values_and_their_accounts(sleeper):
    draw, start, model = random.Random(0), free(), []
    for step in range(100):
        if (choice := draw.random()) < 0.5:
            values = torch.full([draw.choice([1, 100, 5000])], step)
            model.append((sleeper.own(values), values))
        elif choice < 0.9 and model:
            del model[draw.randrange(len(model))]
        else:
            awake = free()
            sleeper.sleep(keep=True)
            assert free() == start
            del model[: draw.randrange(2)]
            sleeper.wake()
            assert free() == awake
        assert live(sleeper.pool) == {x.data_ptr() for x, _ in model}
        assert start - free() >= sum(x.nbytes for x, _ in model)
    assert model and all(torch.equal(x.cpu(), values) for x, values in model)
    del sleeper.pool, model
    assert (free(), sleeper.handles) == (start, {})


def test_a_hook_sees_each_live_tensor_before_it_sleeps(sleeper, device):
    x, seen = sleeper.own(torch.ones(2, dtype=torch.uint8)), []
    sleeper.own(torch.ones(5))
    device.memory.on_release.append(lambda x: seen.append((x.memory.ctypes.data, [*x.memory])))
    sleeper.sleep()
    assert seen == [(x.data_ptr(), [1, 1])]


# Memory that sleeps.


@through()
@both_ways
@pytest.mark.parametrize("which", [0, 1], ids=["source", "target"])
def test_a_launch_uses_a_view_of_sleeping_memory(sleeper, launch, which, fixed):  # noqa: F811
    operands = kinds.operands()
    operands[which] = sleeper.own(operands[which].repeat(2, 1))[4:]
    sleeper.sleep(keep=True)
    if fixed:
        sleeper.wake()
    with error("memory.asleep", fixed):
        launch(*operands)
        assert operands[1].tolist() == VALUES


@through()
@both_ways
def test_a_replay_uses_sleeping_memory(sleeper, launch, fixed):  # noqa: F811
    (source, target, rows), graph = kinds.operands(), torch.npu.NPUGraph()
    source = sleeper.own(source)
    with torch.npu.graph(graph):
        launch(source, target, rows)
    graph.replay()
    target.zero_()
    sleeper.sleep(keep=True)
    if fixed:
        sleeper.wake()
    with error("memory.asleep", fixed):
        graph.replay()
        assert target.tolist() == VALUES


def test_the_host_copies_sleeping_memory(sleeper):
    x = sleeper.own(torch.ones(4))
    sleeper.sleep()
    for use in (x.cpu, x[0].item, lambda: x.copy_(torch.ones(4)), lambda: sleeper.sleep(keep=True)):
        with error("memory.asleep"):
            use()


@both_ways
@pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
def test_a_release_before_the_host_has_waited(sleeper, dropped, fixed):
    tensors = [sleeper.own(torch.ones(4))]
    tensors[0].sum()
    del tensors[:dropped]
    with error("memory.released-in-use", fixed, f"{PLACES}.*aten::sum.*has not waited"):
        sleeper.sleep(wait=fixed)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_release_while_work_is_queued(sleeper, fixed):
    x, event, side = sleeper.own(torch.ones(4)), torch.npu.ExternalEvent(), torch.npu.Stream()
    event.wait(side)
    with torch.npu.stream(side):
        x.add_(1)
    if fixed:
        event.record(), side.synchronize()
        sleeper.sleep(wait=False)
        return
    with error("memory.released-in-use", match=f"{PLACES}.*aten::add_.*still queued"):
        sleeper.sleep(wait=False)
    with error("memory.asleep"):
        event.record()


def test_mapping_twice(sleeper):
    x = sleeper.own(torch.ones(4))
    with error("memory.mapped-twice", match="never put to sleep"):
        sleeper.wake()
    sleeper.sleep(keep=True)
    sleeper.wake()
    with error("memory.mapped-twice", match=f"{PLACES}, and woken at"):
        sleeper.wake()
    assert x.sum() == 4


# Memory that has been woken.

COMPUTATIONS = {
    "sum": lambda x: x + 1,
    "in place": lambda x: x.mul_(2),
    "of a copy": lambda x: x.t().contiguous().float() + 1,
    "position": lambda x: x.argmax(),
    "product": lambda x: x.new_ones(2, 4) @ x,
    "of a look-up": lambda x: torch.embedding(x, torch.tensor([3]).npu()) + 1,
    "operator": lambda x: torch_npu.npu_swiglu(x),
    "operator's weight": lambda x: torch_npu.npu_rms_norm(x.new_ones(2, 16), x.view(16))[0],
    "beside padding": lambda x: torch_npu.npu_rms_norm(x.new_empty(2, 16), x.view(16))[0][:0],
}


@pytest.mark.parametrize("compute", COMPUTATIONS.values(), ids=COMPUTATIONS)
@pytest.mark.parametrize("rewritten", [0, 3, 4])
def test_computing_with_what_was_discarded(sleeper, compute, rewritten):
    values = torch.tensor(VALUES).half()
    x = sleeper.own(values)
    sleeper.discard()
    assert x.cpu().isnan().all(), "The host may look."
    x[:rewritten] = values[:rewritten]
    with error("memory.discarded", rewritten == 4):
        result = compute(x)
    assert rewritten < 4 or torch.equal(result, compute(values.npu()))


@through(kinds.kernel)
@pytest.mark.parametrize("rewritten", [0, 3, 4])
def test_a_kernel_loads_what_was_discarded(sleeper, launch, rewritten):  # noqa: F811
    values, target, rows = kinds.operands()
    source = sleeper.own(values)
    sleeper.discard()
    source[:rewritten] = values[:rewritten]
    with error("memory.discarded", rewritten == 4):
        launch(source, target, rows)
        assert target.tolist() == VALUES


@through(kinds.kernel, kinds.indexing, kinds.call, kinds.collective, kinds.copy)
def test_a_partly_written_block_may_be_moved(sleeper, launch):  # noqa: F811
    values, _, rows = kinds.operands()
    blocks = sleeper.own(values.repeat(2, 1))
    sleeper.discard()
    blocks[:3] = values[:3]
    launch(blocks[:4], blocks[4:], rows)
    assert (blocks[4:7] * 1).tolist() == VALUES[:3]
    with error("memory.discarded"):
        blocks[4:] * 1


@both_ways
def test_a_replay_names_the_parameter_that_was_not_reloaded(sleeper, fixed):
    with torch.npu.use_mem_pool(sleeper.pool):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, device="npu") for _ in range(2)))
    saved = {name: x.cpu() for name, x in model.state_dict().items()}
    x, graph = torch.ones(1, 4).npu(), torch.npu.NPUGraph()
    with torch.no_grad(), torch.npu.graph(graph):
        y = model(x)
    want = model(x).tolist()
    sleeper.discard()
    model.load_state_dict({k: v for k, v in saved.items() if fixed or k != "1.bias"}, strict=False)
    with error("memory.discarded", fixed, r"the parameter 1\.bias \(16 bytes\), allocated at"):
        graph.replay()
        assert y.tolist() == want


def test_random_numbers_rewrite_a_tensor(sleeper):
    x = sleeper.own(torch.ones(2, 4))
    sleeper.discard()
    x[0].uniform_(), x[1].normal_()
    assert x.sum().isfinite()


@both_ways
def test_a_woken_cache_is_written_before_it_is_read(sleeper, fixed):
    keys, values = (sleeper.own(torch.zeros(2, 128, 1, 128).half()) for _ in range(2))
    sleeper.discard()
    token, out = torch.ones(3, 1, 128).half().npu(), torch.empty(1, 1, 128).half().npu()
    for slots in ([-1, -1, -1], [128, 129, 130 if fixed else -1]):
        torch_npu._npu_reshape_and_cache(
            token, token, keys, values, torch.tensor(slots).int().npu()
        )
    table, lengths = torch.tensor([[1]]).int().npu(), torch.tensor([3]).int()
    wrong = pytest.raises(npu.SanitizerError, match=f"slot 130 .*{PLACES}.*cache.unwritten-slot")
    with contextlib.nullcontext() if fixed else wrong:
        torch_npu._npu_paged_attention(token[:1], keys, values, 1, 1, 0.1, table, lengths, out)
        assert out.eq(1).all()


@both_ways
def test_padding_attends_a_woken_block_0_and_the_host_leaves_its_result_alone(sleeper, fixed):
    keys, values = (sleeper.own(torch.zeros(2, 128, 1, 128).half()) for _ in range(2))
    sleeper.discard()
    token, out = (torch.ones(2, 1, 128).half().npu() for _ in range(2))
    torch_npu._npu_reshape_and_cache(
        token, token, keys, values, torch.tensor([128, -1]).int().npu()
    )
    table, lengths = torch.tensor([[1], [0]]).int().npu(), torch.tensor([1, 1]).int()
    torch_npu._npu_paged_attention(token, keys, values, 1, 1, 0.1, table, lengths, out)
    with error("memory.discarded", fixed):
        assert (2 * out)[: 1 if fixed else 2].cpu().eq(2).all()


def test_a_backup_keeps_what_was_never_written_and_does_not_blame_the_sleep(sleeper):
    with torch.npu.use_mem_pool(sleeper.pool):
        index = torch.empty(2, dtype=torch.int64, device="npu")
    index[0], table = 1, torch.arange(3).npu()
    sleeper.sleep(keep=True)
    sleeper.wake()
    assert table[(index + 1)[:1]] == 2
    with found("memory.poisoned-index"):
        table[index]
