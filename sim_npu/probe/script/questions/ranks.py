"""Questions for two devices. Both ranks ask, in a group that already works."""

from __future__ import annotations

from typing import Any

from sim_npu.probe.script.asking import (
    control,
    dist,
    ones,
    question,
    tensor,
    torch,
    torch_npu,
    zeros,
)


@question("devices.md: A group takes twice its `hccl_buffer_size`", within=100, devices=2)
def group_memory() -> Any:
    """A group takes 400 MiB, outside PyTorch's allocator."""
    x = ones(1)
    free, held = torch.npu.mem_get_info()[0], torch.npu.memory_allocated()
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    torch.npu.synchronize()
    return {
        "device": (free - torch.npu.mem_get_info()[0]) / 2**20,
        "allocator": (torch.npu.memory_allocated() - held) / 2**20,
    }


@question("hccl.contiguous", devices=2)
def list_with_gaps() -> Any:
    """`all_gather` refuses a list whose tensors have gaps."""
    out = zeros(4, 4)
    with control():
        dist.all_gather(list(out.chunk(2, dim=0)), zeros(2, 4))
    dist.all_gather(list(out.chunk(2, dim=1)), ones(4, 2))
    return out.cpu().sum().item()


@question("MoeDistributeDispatch", risky=True, devices=2)
def dispatch_order() -> Any:
    """Dispatch orders its rows by expert, then by rank, then by token.

    A row holds its token's number, plus 10 on the second rank.
    """
    rank = dist.get_rank()
    x = tensor([[10 * rank + token] * 1024 for token in range(2)])
    with control():  # Many releases take only larger groups.
        name = dist.new_group([0, 1])._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
        ids = tensor([[0, 2], [1, 0]], "int32")
        rows, _, _, counts, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, name, 2, rank, 4)
    return rows[: int(counts.cpu().sum())].cpu()[:, 0].tolist()


@question("hccl.mismatch", harmless=2, risky=True, devices=2)
def other_dtype() -> Any:
    """After a group's first call nothing compares the ranks' dtypes, so their bytes are mixed."""
    with control():
        dist.all_reduce(ones(64))
        dist.all_reduce(ones(64, dtype="bfloat16"))
    x = ones(64, dtype=("float16", "bfloat16")[dist.get_rank()])
    dist.all_reduce(x)
    return x.cpu()[0].item()


@question("hccl.deadlock", harmless="through", refusable=True, risky=True, devices=2)
def both_send() -> Any:
    """Two ranks that both send first never get through."""
    x, y, other = ones(2**21), zeros(2**21), 1 - dist.get_rank()
    with control():
        (dist.send if other else dist.recv)(x, other)
    dist.send(x, other)
    dist.recv(y, other)
    torch.npu.synchronize()
    return "through"
