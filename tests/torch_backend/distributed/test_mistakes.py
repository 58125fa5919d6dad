"""Ranks that disagree are told at once. Each case's docstring is what rank 0 must be told."""

import os
import re
import time

import pytest

import sim_npu as npu
from tests.torch_backend.distributed import ranks
from tests.torch_backend.distributed.test_collectives import comm_name

torch = pytest.importorskip("torch")
dist = torch.distributed
CASES = {}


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
    module = "tests.torch_backend.distributed.test_mistakes"
    return ranks.run(module, list(CASES), 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_rank_0_is_told(outcomes, name):
    assert re.search(CASES[name], str(outcomes[name][0]), re.S), outcomes[name]
