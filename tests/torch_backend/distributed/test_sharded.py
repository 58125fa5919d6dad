"""PyTorch's sharded training on two ranks of `cpu:gloo,npu:hccl`, against one process on the CPU.

A case returns nothing unless it fails.
"""

import sys

import pytest

from sim_npu import LaunchError, UnsupportedError
from tests.torch_backend.distributed import ranks

torch = pytest.importorskip("torch")
fsdp = pytest.importorskip("torch.distributed.fsdp")
dist, nn = torch.distributed, torch.nn


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16))
    return model, *torch.randn(2, 2, 4, 16)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)


def train(model, device, rank=slice(None), optimizer=None, steps=3, clip=True):
    _, x, y = problem()
    optimizer = optimizer or adam(model)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rank].to(device)).float(), y[rank].to(device)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return optimizer


def agrees(model, tolerance=1e-4, clip=True):
    plain, x, _ = problem()
    train(plain, "cpu", clip=clip)
    with torch.no_grad():
        torch.testing.assert_close(model(x.npu()).float().cpu(), plain(x), atol=tolerance, rtol=0)


def mesh():
    return dist.init_device_mesh("npu", (2,))


def sharded(**options):
    model = problem()[0].npu()
    for part in (model[0], model[2], model):
        fsdp.fully_shard(part, mesh=mesh(), **options)
    return model


def each_tensor_goes_to_its_own_back_end(rank, size):
    other = dist.new_group(backend="npu:hccl,cpu:gloo")
    for group in (dist.group.WORLD, other):
        for device in ("cpu", "npu"):
            mine, both = torch.tensor([rank + 1.0], device=device), torch.zeros(2, device=device)
            dist.all_gather_single(both, mine, group)
            assert both.tolist() == [1, 2]
            dist.reduce_scatter_single(mine, both, group=group)
            assert mine.item() == 2 * (rank + 1)
            dist.all_reduce(mine, group=group, async_op=True).wait()
            dist.send(mine + 1, 1, group) if rank == 0 else dist.recv(mine, 0, group)
            assert mine.item() == 6 + rank
        dist.all_reduce(torch.ones(1, dtype=torch.float64), group=group)  # HCCL would refuse it.
        with pytest.raises(LaunchError, match=r"hccl\.contiguous"):
            dist.all_reduce(torch.ones(2, 2, device="npu").T, group=group)
    dist.destroy_process_group(other)


def objects_and_barriers_leave_the_device_alone(rank, size):
    names, free = [None, None], torch.npu.mem_get_info()[0]
    dist.all_gather_object(names, f"rank {rank}")
    dist.barrier()
    assert names == ["rank 0", "rank 1"] and torch.npu.mem_get_info()[0] == free
    dist.barrier(device_ids=[rank])
    assert torch.npu.mem_get_info()[0] < free, "HCCL takes its buffers at its first call."


def a_barrier_waits_for_the_device_that_its_group_was_given(rank, size):
    dist.destroy_process_group()
    place = {"rank": rank, "world_size": size, "device_id": torch.device("npu", rank)}
    dist.init_process_group("cpu:gloo,npu:hccl", f"file://{sys.argv[2]}/bound", **place)
    for group in None, dist.new_group(), dist.init_device_mesh("npu", (2, 1)).get_group(1):
        with torch.npu.stream(torch.npu.Stream()):
            x = torch.ones(2, device="npu")
        dist.barrier(group)
        assert x.tolist() == [1, 1]


def hccl_alone_has_nothing_for_the_cpu(rank, size):
    group = dist.new_group(backend="hccl")
    with pytest.raises(LaunchError, match="cpu:gloo,npu:hccl"):
        dist.all_reduce(torch.ones(1), group=group)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        group._get_backend(torch.device("cpu"))
    with pytest.raises(UnsupportedError, match="npu:hccl,cpu:mpi"):
        dist.new_group(backend="npu:hccl,cpu:mpi")


def data_parallel_on_the_cpu(rank, size):
    model = nn.parallel.DistributedDataParallel(problem()[0])
    train(model, "cpu", rank)
    agrees(model.module.npu())


def mixed_precision(rank, size):
    model = sharded(mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model, "npu", rank)
    agrees(model, tolerance=0.1)


def offloading(rank, size):
    """The gradients are clipped on the CPU, so their norm goes by Gloo."""
    model = sharded(offload_policy=fsdp.CPUOffloadPolicy())
    train(model, "npu", rank)
    agrees(model)


def shards_draw_their_own_numbers(rank, size):
    layer = fsdp.fully_shard(nn.Linear(16, 32, device="meta"), mesh=mesh())
    layer.to_empty(device="npu").reset_parameters()
    whole = layer.weight.full_tensor().cpu()
    assert whole.isfinite().all() and not torch.equal(*whole.chunk(2))


def first_fsdp(rank, size):
    model = fsdp.FullyShardedDataParallel(problem()[0], device_id=torch.device("npu", rank))
    train(model, "npu", rank, clip=False)
    agrees(model, clip=False)


def tensor_parallel(rank, size):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(problem()[0].npu(), mesh(), plan)
    train(model, "npu", clip=False)
    agrees(model, clip=False)


def resumes(rank, name, save):
    from torch.distributed.checkpoint import load, state_dict

    def state_of(*both):
        return dict(zip(("model", "optimizer"), state_dict.get_state_dict(*both), strict=True))

    model, folder = sharded(), f"{sys.argv[2]}/{name}"
    save(state_of(model, train(model, "npu", rank, steps=2)), checkpoint_id=folder)
    optimizer = adam(model := sharded())
    load(state := state_of(model, optimizer), checkpoint_id=folder)
    state_dict.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, "npu", rank, optimizer, steps=1)
    agrees(model)


def checkpoint(rank, size):
    from torch.distributed.checkpoint import save

    resumes(rank, "saved", save)


def checkpoint_in_a_thread(rank, size):
    from torch.distributed.checkpoint import async_save

    resumes(rank, "threaded", lambda *args, **kwargs: async_save(*args, **kwargs).result())


def checkpoint_staged_in_a_thread(rank, size):
    from torch.distributed.checkpoint import async_save, staging

    def save(*args, **kwargs):
        stager = staging.DefaultStager(staging.StagingOptions(False, False))
        torch.npu.synchronize()  # The stager's stream does not wait for the optimizer's step.
        async_save(*args, **kwargs, async_stager=stager).upload_completion.result()
        stager.close()

    resumes(rank, "staged", save)


CASES = (each_tensor_goes_to_its_own_back_end, objects_and_barriers_leave_the_device_alone)
CASES += (hccl_alone_has_nothing_for_the_cpu, data_parallel_on_the_cpu, mixed_precision, offloading)
CASES += (shards_draw_their_own_numbers, first_fsdp, tensor_parallel, checkpoint)
CASES += (checkpoint_in_a_thread, checkpoint_staged_in_a_thread)
CASES += (a_barrier_waits_for_the_device_that_its_group_was_given,)
NAMES = [case.__name__ for case in CASES]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    module, folder = (
        "tests.torch_backend.distributed.test_sharded",
        tmp_path_factory.mktemp("ranks"),
    )
    return ranks.run(module, NAMES, 2, folder, backend="cpu:gloo,npu:hccl")


@pytest.mark.parametrize("name", NAMES)
def test_on_both_ranks(outcomes, name):
    assert not any(outcomes[name]), "\n".join(filter(None, outcomes[name]))
