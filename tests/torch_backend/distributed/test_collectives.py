"""Every collective against NumPy, on 2 and 4 ranks. A case returns nothing unless it fails."""

import copy

import numpy as np
import pytest

from sim_npu import SanitizerError
from tests.torch_backend.distributed import ranks

torch = pytest.importorskip("torch")
dist = torch.distributed


def data(size, *shape, dtype=np.float32):
    """Every rank's values."""
    return np.random.default_rng(0).integers(1, 4, (size, *shape)).astype(dtype)


def put(array):
    return torch.from_numpy(array.copy()).to("npu")


def same(tensor, array):
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def reductions(rank, size):
    kinds = {"SUM": np.sum, "MIN": np.min, "MAX": np.max, "PRODUCT": np.prod, "AVG": np.mean}
    for name, function in kinds.items():
        integers = {"AVG": [], "PRODUCT": [np.int32]}.get(name, [np.int8, np.int16, np.int64])
        for dtype in (np.float16, np.float32, *integers):
            x, op = data(size, size, 3, dtype=dtype), getattr(dist.ReduceOp, name)
            want = function(x, 0)
            dist.all_reduce(got := put(x[rank]), op)
            same(got, want)
            dist.reduce(got := put(x[rank]), 1, op)
            same(got, want if rank == 1 else x[rank])
            dist.reduce_scatter_tensor(got := put(x[rank, :1]), put(x[rank]), op)
            same(got[0], want[rank])
            dist.reduce_scatter(got := put(x[rank, 0]), list(put(x[rank])), op)
            same(got, want[rank])
    dist.all_reduce(flags := put(np.array([rank == 0, True, False])))
    same(flags, [True, True, False])
    dist.all_reduce(got := put(np.ones(2, np.float32)), dist._make_nccl_premul_sum(0.5))
    same(got, [size / 2] * 2)


def copies(rank, size):
    for dtype in (np.float64, np.uint8, bool):
        x = data(size, size, 2, dtype=dtype)
        dist.broadcast(got := put(x[rank]), 1)
        same(got, x[1])
        dist.all_gather_into_tensor(got := put(0 * np.vstack(x)).to(got.dtype), put(x[rank]))
        same(got, np.vstack(x))
        dist.all_to_all_single(got := put(x[rank]), put(x[rank]))
        same(got, x[:, rank])
        dist.scatter(got := put(x[0, 0]), list(put(x[1])) if rank == 1 else None, 1)
        same(got, x[1, rank])
    x = data(size, size, 2)
    dist.all_gather(
        parts := [put(0 * x[r, : r + 1].T).T for r in range(size)], put(x[rank, : rank + 1])
    )
    same(torch.cat(parts), np.vstack([x[r, : r + 1] for r in range(size)]))
    dist.all_to_all(parts := list(put(0 * x[rank])), list(put(x[rank])))
    same(torch.stack(parts), x[:, rank])
    got, sent = put(np.zeros(size * rank, np.int32)), np.arange(sum(range(size)), dtype=np.int32)
    dist.all_to_all_single(got, put(sent + 100 * rank), [rank] * size, list(range(size)))
    same(got, [sum(range(rank)) + at + 100 * r for r in range(size) for at in range(rank)])
    dist.gather(put(x[rank]), parts := list(put(0 * x)) if rank == 0 else None)
    assert rank or (torch.stack(parts).cpu().numpy() == x).all()
    dist.all_gather_object(names := [None] * size, "a" * rank)
    assert names == ["a" * r for r in range(size)]
    dist.barrier()


def messages_and_sub_groups(rank, size):
    x, before, after = data(size, 5), (rank - 1) % size, (rank + 1) % size
    got = torch.empty(5, device="npu")
    pair = [dist.P2POp(dist.irecv, got, before), dist.P2POp(dist.isend, put(x[rank]), after)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    same(got, x[before])
    groups = [dist.new_group([r, r + 1]) for r in range(0, size, 2)]
    dist.all_reduce(got := put(x[rank]), group=groups[rank // 2])
    same(got, x[rank] + x[rank ^ 1])
    if rank < 2:
        (dist.recv if rank else dist.send)(got := put(x[rank]), 1 - rank)
        same(got, x[0])


def capture_and_replay(rank, size):
    x, graph = torch.zeros(3, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(y := x + rank)
        y = 2 * y
    for step in (1, 2):
        x.fill_(step)
        graph.replay()
        same(y, [2 * (size * step + sum(range(size)))] * 3)


def training(rank, size):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    x, y = torch.randn(size, 4, 6), torch.randn(size, 4, 1)
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain).npu(), device_ids=[rank])
    losses = []
    for net, inputs, targets in ((plain, x, y), (model, x[rank].npu(), y[rank].npu())):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := (net(inputs) - targets).square().mean()).backward()
            optimizer.step()
            losses.append(loss.detach())
    dist.all_reduce(ours := torch.stack(losses[4:]), dist.ReduceOp.AVG)
    torch.testing.assert_close(ours.cpu(), torch.stack(losses[:4]))


def sharded_training(rank, size):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    x, model = torch.randn(size, 4, 6), copy.deepcopy(plain).npu()
    for part in (model[0], model[2], model):
        fully_shard(part)
    for net, inputs in ((plain, x), (model, x[rank].npu())):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            net(inputs).square().mean().backward()
            optimizer.step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor().cpu(), theirs)


def holed(holes, dtype=torch.int32):
    """Ones, but never written where `holes` is set."""
    x = torch.empty(holes.shape, dtype=dtype, device="npu")
    for index in np.argwhere(~holes):
        x[tuple(index)] = 1
    return x


def holes_are(tensor, holes):
    from sim_npu.torch_backend.tensors import memory, poison

    mask = poison.of(memory.alias(tensor))
    got = np.zeros(tensor.shape, bool) if mask is None else mask.expand(tensor.shape).numpy()
    np.testing.assert_array_equal(got, holes)


def poison_lands_with_its_elements(rank, size):
    holes = np.zeros((size, size, 3), bool)
    holes[1, 0, 2] = holes[1, 1, 0] = holes[size - 1, 1, 1] = True
    own, some, empty = holes[rank], holes.any(0), np.ones_like(holes)
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
        dist.all_reduce(got := holed(own), op)
        holes_are(got, some)
    dist.reduce(got := holed(own), 0)
    holes_are(got, own if rank else some)
    dist.reduce_scatter_tensor(got := holed(empty[0, :1]), holed(own, torch.int32))
    holes_are(got[0], some[rank])
    for root in (0, 1):
        dist.broadcast(got := holed(own, torch.half), root)
        holes_are(got, holes[root])
    dist.all_gather_into_tensor(got := holed(np.vstack(empty)), holed(own))
    holes_are(got, np.vstack(holes))
    dist.all_gather(parts := [holed(each.T).T for each in empty], holed(own))
    holes_are(parts[1], holes[1])
    holes_are(parts[0], holes[0])
    dist.all_to_all_single(got := holed(empty[0]), holed(own))
    holes_are(got, holes[:, rank])
    dist.scatter(got := holed(empty[0, 0]), list(holed(own)) if rank == 1 else None, 1)
    holes_are(got, holes[1, rank])
    if rank < 2:
        (dist.send if rank else dist.recv)(got := holed(own), 1 - rank)
        holes_are(got, holes[1])
    for sent in (holes, ~empty):  # The second call reads what the first has yet to write.
        dist.all_gather_into_tensor(
            got := holed(np.vstack(empty)), holed(sent[rank]), async_op=True
        )
        dist.all_reduce(got[size:])
        holes_are(got, np.vstack(sent))


def poison_in_a_factor(rank, size):
    for hole in (True, False):
        factor = holed(np.array([[hole and rank == 1]]), torch.float32)
        op = dist._make_nccl_premul_sum(factor if rank else 1.0)
        dist.all_reduce(got := torch.ones(3, dtype=torch.half, device="npu"), op)
        holes_are(got, hole)
    same(got, [size] * 3)


def a_group_is_destroyed_in_place_of_wait(rank, size):
    group, got = dist.new_group(), torch.empty(size, device="npu")
    dist.all_gather_into_tensor(got, put(np.float32([rank])), group, async_op=True)
    dist.destroy_process_group(group)
    torch.npu.synchronize()
    holes_are(got, False)
    same(got, np.arange(size))


def poison_in_a_replay(rank, size):
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(y := x.clone())
    for hole in (True, False):
        x.copy_(holed(np.array([hole and rank == 1, False]), torch.float32))
        graph.replay()
        holes_are(y, [hole, False])


def poison_from_another_rank_is_no_index(rank, size):
    table, rows = torch.ones(4, 8, device="npu"), holed(np.array([rank == 1, False]))
    dist.broadcast(rows, 1)
    torch.ops.npu.npu_scatter_nd_update_(table, rows[1:, None], table[:1] + 1)
    origin = r"test_collectives.py:\d+" + ("" if rank == 1 else " on rank 1")
    with pytest.raises(SanitizerError, match=origin):
        torch.ops.npu.npu_scatter_nd_update_(table, rows[:1, None], table[:1] + 1)


def comm_name():
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def fused_products(rank, size):
    torch.manual_seed(0)
    x, w, bias = (
        torch.randn(size, 8, 256).half(),
        torch.randn(size, 256, 16).half() / 16,
        torch.ones(16).half(),
    )
    want, own = (x.double() @ w.double()).sum(0), (x[rank].npu(), w[rank].npu(), comm_name())
    got = torch.ops.npu.npu_mm_all_reduce_base(*own, bias=bias.npu())
    torch.testing.assert_close(got.cpu().double(), want + size, atol=0.02, rtol=0)
    got = torch.ops.npu.npu_mm_reduce_scatter_base(*own, size)
    torch.testing.assert_close(got.cpu().double(), want.chunk(size)[rank], atol=0.02, rtol=0)


def poison_in_a_fused_product(rank, size):
    x, w = torch.empty(8, 256, dtype=torch.half, device="npu"), torch.ones(256, 16).half().npu()
    if rank != 1:
        x.zero_()
    holes_are(torch.ops.npu.npu_mm_all_reduce_base(x, w, comm_name()), True)
    holes_are(torch.ops.npu.npu_mm_reduce_scatter_base(x, w, comm_name(), size), True)
    holes_are(torch.ops.npu.npu_mm_all_reduce_base(x.zero_(), w, comm_name()), False)


def dispatch_and_combine(rank, size):
    """Expert e multiplies by e + 1. Ranks have different batches, whose last token is masked."""
    torch.manual_seed(rank)
    x, (weights, ids) = torch.randn(3 + rank, 1024).half(), torch.rand(3 + rank, 8).topk(3)
    mask = torch.arange(3 + rank) < 2 + rank
    group = comm_name(), size, rank, 8
    options = {"x_active_mask": mask.npu(), "global_bs": size * (2 + size)}
    rows, _, assist, counts, received, *_ = torch.ops.npu.npu_moe_distribute_dispatch_v2(
        x.npu(), ids.int().npu(), *group, **options
    )
    factors = (torch.arange(8 // size) + rank * 8 // size + 1).repeat_interleave(counts.cpu())
    rows[: len(factors)] *= factors[:, None].npu()
    got = torch.ops.npu.npu_moe_distribute_combine_v2(
        rows, ids.int().npu(), assist, received, weights.npu(), *group, **options
    )
    holes_are(got[:-1], False)
    want = x * (weights * (ids + 1)).sum(1, keepdim=True)
    torch.testing.assert_close(got.cpu()[mask].float(), want[mask], atol=1e-3, rtol=2e-3)


CASES = (reductions, copies, messages_and_sub_groups, capture_and_replay, training)
CASES += (sharded_training, fused_products, dispatch_and_combine, poison_lands_with_its_elements)
CASES += (poison_in_a_replay, poison_from_another_rank_is_no_index, poison_in_a_fused_product)
CASES += (poison_in_a_factor, a_group_is_destroyed_in_place_of_wait)
NAMES = [case.__name__ for case in CASES]


@pytest.fixture(scope="module", params=[(2, "Ascend910_9391"), (4, "Ascend910B2")], ids=str)
def outcomes(request, tmp_path_factory):
    size, chip = request.param
    return ranks.run(
        "tests.torch_backend.distributed.test_collectives",
        NAMES,
        size,
        tmp_path_factory.mktemp("ranks"),
        chip,
    )


@pytest.mark.parametrize("name", NAMES)
def test_on_every_rank(outcomes, name):
    assert not any(outcomes[name]), "\n".join(filter(None, outcomes[name]))
