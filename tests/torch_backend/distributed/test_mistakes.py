"""Ranks that disagree are told at once. Each case's docstring is what rank 0 must be told."""

import datetime
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import sim_npu as npu
from tests.torch_backend.distributed import ranks
from tests.torch_backend.distributed.test_collectives import comm_name

torch = pytest.importorskip("torch")
dist = torch.distributed
CASES = {}
MODULE = "tests.torch_backend.distributed.test_mistakes"


def case(function):
    CASES[function.__name__] = function.__doc__
    return function


def ones(*shape, **options):
    return torch.ones(shape or 4, device="npu", **options)


@case
def other_call(rank, size):
    r"in call.*rank 0: all_reduce\(.*test_mistakes.py:\d+.*rank 1: broadcast\(.*test_mistakes.py"
    dist.broadcast(ones(), 0) if rank else dist.all_reduce(ones())


@case
def other_count(rank, size):
    "in count.*count=4.*count=5"
    dist.all_reduce(ones(4 + rank))


@case
def other_dtype(rank, size):
    "in dtype.*=float16.*=bfloat16"
    dist.all_reduce(ones(dtype=(torch.half, torch.bfloat16)[rank]))


@case
def other_op(rank, size):
    "in op.*SUM.*MAX"
    dist.all_reduce(ones(), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[rank])


@case
def other_root(rank, size):
    "in root"
    dist.broadcast(ones(), rank)


@case
def other_format(rank, size):
    "in format.*ND.*FRACTAL_NZ"
    torch.npu.config.allow_internal_format = True
    dist.all_reduce(torch.ops.npu.npu_format_cast(ones(16, 16).half(), (2, 29)[rank]))


@case
def other_splits(rank, size):
    "rank 0 sends 3 and its rank 1 expects 2"
    dist.all_to_all_single(ones(3 + rank), ones(), [1 + rank, 2], [1 + rank, 3 - rank])


@case
def longer_message(rank, size):
    "rank 1 sends 5 and its rank 0 expects 4"
    dist.send(ones(5), 0) if rank else dist.recv(ones(), 1)


@case
def groups_in_opposite_orders(rank, size):
    "rank 0 waits for rank 1 in all_reduce.*rank 1 waits for rank 0 in all_reduce.*hccl.deadlock"
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(ones(), group=groups[rank])


@case
def both_receive(rank, size):
    "rank 0 waits for rank 1 in recv"
    dist.recv(ones(), 1 - rank)


@case
def both_send(rank, size):
    "rank 0 waits for rank 1 in send.*rank 1 waits for rank 0 in send.*hccl.deadlock"
    dist.send(ones(), 1 - rank)
    dist.recv(ones(), 1 - rank)


@case
def both_send_and_synchronize(rank, size):
    "rank 0 waits for rank 1 in send.*hccl.deadlock"
    dist.isend(ones(), 1 - rank)
    torch.npu.synchronize()


@case
def send_before_a_collective_that_the_receiver_makes_first(rank, size):
    "rank 0 waits for rank 1 in send.*rank 1 waits for rank 0 in all_reduce.*hccl.deadlock"
    if not rank:
        dist.send(ones(), 1)
    dist.all_reduce(ones())


@case
def both_send_without_waiting(rank, size):
    r"^\[2.0, 3.0\]$"
    works = [dist.isend(ones(1) * (rank + step), 1 - rank) for step in (1, 2)]
    for part in (got := ones(2)).split(1):
        dist.recv(part, 1 - rank)
    for work in works:
        work.wait()
    return got.tolist()


@case
def sends_do_not_hold_the_host(rank, size):
    r"^\[1.0, 2.0\]$"
    hosts, x = dist.new_group(backend="gloo"), ones(1)
    for _ in range(2 * rank):
        dist.send(x, 0)
        x += 1
    dist.barrier(hosts)
    for part in () if rank else (got := ones(2)).split(1):
        dist.recv(part, 1)
    torch.npu.synchronize()
    return rank or got.tolist()


@case
def sent_tensor_written_before_wait(rank, size):
    "aten::add_.* writes .*send at .*stream.race"
    if rank:
        return dist.recv(ones(), 0)
    dist.isend(x := ones(), 1)
    x += 1


@case
def factor_written_before_wait(rank, size):
    "aten::add_.* writes .*all_reduce at .*stream.race"
    dist.all_reduce(ones(), dist._make_nccl_premul_sum(factor := ones(1)), async_op=True)
    factor += 1


@case
def unreadable_buffer_size(rank, size):
    "ValueError: Expected HCCL_BUFFSIZE to be 1 or more, in MiB, got '1G'"
    with mock.patch.dict(os.environ, HCCL_BUFFSIZE="1G"):
        dist.new_group()


@case
def groups_that_are_left_at_once(rank, size):
    "^None$"
    for _ in range(30):
        dist.destroy_process_group(dist.new_group())
    dist.barrier()


def in_two_threads(rank, function):
    groups = [dist.new_group(), dist.new_group()]
    with ThreadPoolExecutor(2, initializer=torch.npu.set_device, initargs=[rank]) as pool:
        return list(pool.map(function, (0, 1), groups))


@case
def a_thread_that_starts_late(rank, size):
    r"^\[2.0, 4.0\]$"

    def reduce(index, group):
        threading.Event().wait(2.5 * (index == rank))
        dist.all_reduce(x := ones(1) + index, group=group)
        return x.item()

    return in_two_threads(rank, reduce)


@case
def all_threads_receive(rank, size):
    "rank 0 waits for rank 1 in recv.*rank 0 waits.*rank 1 waits.*rank 1 waits.*hccl.deadlock"
    barrier = threading.Barrier(2)

    def receive(_, group):
        work = dist.irecv(ones(), 1 - rank, group)
        barrier.wait()
        with pytest.raises(npu.SanitizerError, match=r"hccl\.deadlock") as raised:
            work.wait()
        return str(raised.value)

    return max(in_two_threads(rank, receive), key=len)  # The later one may see the first gone.


@case
def root_out_of_range(rank, size):
    "^None$"
    for call in (dist.broadcast, dist.reduce):
        for root in (2, -1):
            with pytest.raises(npu.LaunchError, match=f"below 2, got {root}.*hccl.root"):
                call(ones(), root)
    with pytest.raises(npu.LaunchError, match=r"gather.*hccl.root"):
        dist.gather(ones(), dst=2)
    with pytest.raises(npu.LaunchError, match=r"scatter.*hccl.root"):
        dist.scatter(ones(), src=2)


@case
def wait_with_a_timeout(rank, size):
    r"^\[2.0\]$"
    hosts, x = dist.new_group(backend="gloo"), ones(1)
    if rank:
        dist.barrier(hosts)
    work = dist.all_reduce(x, async_op=True)
    if not rank:
        with pytest.raises(dist.DistBackendError, match=r"all_reduce.*after 0.1 s"):
            work.wait(datetime.timedelta(seconds=0.1))
        assert not work.is_completed()
        dist.barrier(hosts)
    assert work.wait(datetime.timedelta(seconds=60)) and work.is_completed()
    return x.tolist()


@case
def synchronize_in_place_of_wait(rank, size):
    r"^\[2.0\]$"
    time.sleep(0.2 * rank)
    dist.all_reduce(x := ones(1), async_op=True)
    torch.npu.synchronize()
    return x.tolist()


@case
def swapped_calls(rank, size):
    r"rank 0 calls all_reduce.*py:\d+ after the like call at .*rank 1 calls.*hccl.swapped"
    calls = [
        lambda: dist.all_reduce(ones()),
        lambda: dist.all_reduce(ones(5)),
        lambda: dist.all_reduce(2 * ones()),
    ]
    for call in calls[:: 1 - 2 * rank]:
        call()


@case
def calls_from_different_lines(rank, size):
    "^None$"
    for root in (0, 1, 0, 1):
        if rank == root:
            dist.broadcast(ones(), root)
        else:
            dist.broadcast(torch.empty(4, device="npu"), root)
        if rank:
            dist.all_reduce(ones())
        else:
            dist.all_reduce(2 * ones())


@case
def result_used_before_wait(rank, size):
    "aten::mul.* reads .*all_reduce at .*stream.race"
    dist.all_reduce(x := ones(), async_op=True)
    return (x * 2).tolist()


@case
def result_copied_before_wait(rank, size):
    "device to host at .*all_reduce at .*stream.race"
    dist.all_reduce(x := ones(), async_op=True)
    return x.tolist()


@case
def result_copied_after_an_earlier_wait(rank, size):
    "device to host at .*all_reduce at .*stream.race"
    earlier, y = dist.all_reduce(x := ones(), async_op=True), ones()
    dist.all_reduce(y, async_op=True)
    earlier.wait()
    assert x.tolist() == [2] * 4
    return y.tolist()


@case
def mismatch_that_nobody_waits_for(rank, size):
    r"found: hccl.mismatch at .*test_mistakes.py; raised: .*count=4.*count=5"
    group, device = dist.new_group(), npu.torch_backend.install()
    dist.all_reduce(ones(4 + rank), group=group, async_op=True)
    deadline = time.monotonic() + 60
    while not device.findings and time.monotonic() < deadline:
        time.sleep(0.01)
    (finding,) = device.findings
    try:
        dist.destroy_process_group(group)
    except npu.SanitizerError as error:
        return f"found: {finding.rule} at {finding.file}; raised: {error}"


@case
def not_waited_for_in_a_capture(rank, size):
    "not joined .*all_reduce.*UNJOINED"
    with torch.npu.graph(torch.npu.NPUGraph()):
        dist.all_reduce(ones(), async_op=True)


@case
def other_capture(rank, size):
    "differ in capture"
    graphs = [torch.npu.NPUGraph(), torch.npu.NPUGraph()]
    for graph in graphs:
        with torch.npu.graph(graph):
            dist.all_reduce(ones())
    graphs[rank].replay()


def dispatch(rank, ids):
    x, ids = ones(len(ids), 64).half(), torch.tensor(ids, dtype=torch.int32).npu()
    return torch.ops.npu.npu_moe_distribute_dispatch_v2(x, ids, comm_name(), 2, rank, 4), ids


@case
def other_batch_without_global_bs(rank, size):
    "differ in tokens, or pass global_bs"
    dispatch(rank, [[0, 1]] * (1 + rank))


@case
def repeated_expert(rank, size):
    r"token 0 of rank 1 has the experts \[1, 1\]"
    dispatch(rank, [[rank, 1]])


@case
def other_ids_in_combine(rank, size):
    "moe-distribute.changed-routing"
    (rows, _, assist, _, received, *_), ids = dispatch(rank, [[0, 3]])
    weights = ones(1, 2)
    torch.ops.npu.npu_moe_distribute_combine_v2(
        rows, ids.flip(1), assist, received, weights, comm_name(), 2, rank, 4
    )


@case
def dispatch_on_a_shared_group(rank, size):
    "hccl.shared-group"
    dist.barrier()
    dispatch(rank, [[0, 1]])


@case
def buffers_lie_outside_the_allocator(rank, size):
    r"^\[400, 0, 16, 0\]$"

    def megabytes(options=None):
        x, group = ones(), dist.new_group(pg_options=options)
        free, allocated = torch.npu.mem_get_info()[0], torch.npu.memory_allocated()
        dist.all_reduce(x, group=group)
        taken = free - torch.npu.mem_get_info()[0], torch.npu.memory_allocated() - allocated
        dist.destroy_process_group(group)
        assert torch.npu.mem_get_info()[0] == free
        return [each >> 20 for each in taken]

    options = type(dist.group.WORLD).Options(hccl_config={"hccl_buffer_size": 8})
    return megabytes() + megabytes(options)


@case
def list_with_gaps(rank, size):
    r"all_gather: .*dense, but member 0 .*\[2, 2\] with strides \[4, 1\]"
    x = torch.arange(4.0).view(2, 2).npu()
    dist.all_gather(permuted := [ones(2, 2).T, ones(2, 2).T], x)
    assert permuted[1].tolist() == x.tolist()
    with pytest.raises(npu.LaunchError, match="member 1"):
        dist.reduce_scatter(x, [ones(2, 2), ones(2).expand(2, 2)])
    dist.all_gather(list(ones(2, 4).chunk(2, -1)), x)


@case
def barrier_under_another_default_dtype(rank, size):
    "^None$"
    torch.set_default_dtype((torch.float32, torch.bfloat16)[rank])
    try:
        dist.barrier()
    finally:
        torch.set_default_dtype(torch.float32)


@case
def skipped_call(rank, size):
    "rank 1 has exited or left it"
    if not rank:
        dist.all_reduce(ones())


@case
def late_rank(rank, size):
    "rank 1 has not arrived after 2 s.*HCCL_EXEC_TIMEOUT"
    dist.barrier()
    os.environ["HCCL_EXEC_TIMEOUT"] = "2"
    group = dist.new_group()
    del os.environ["HCCL_EXEC_TIMEOUT"]
    time.sleep(4) if rank else dist.all_reduce(ones(), group=group)


@case
def killed_rank(rank, size):
    r"Rank 0 waits on group \[0, 1\] in all_reduce.*rank 1 has exited"
    dist.barrier()
    os._exit(1) if rank else dist.all_reduce(ones())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return ranks.run(MODULE, list(CASES), 2, tmp_path_factory.mktemp("ranks"))


def sends_and_exits(rank, size):
    x = torch.full((1 << 20,), rank, device="npu")
    if rank:
        dist.send(x, 0)
        torch.npu.current_stream().synchronize()
        os._exit(0)
    time.sleep(0.5)
    dist.recv(x, 1)
    return x.sum().item()


def test_a_send_outlasts_its_rank(tmp_path):
    outcome = ranks.run(MODULE, ["sends_and_exits"], 2, tmp_path)
    assert outcome == {"sends_and_exits": [1 << 20, "exited"]}


@pytest.mark.parametrize("name", CASES)
def test_rank_0_is_told(outcomes, name):
    assert re.search(CASES[name], str(outcomes[name][0]), re.S), outcomes[name]
