"""Questions on mixtures of experts."""

from __future__ import annotations

from typing import Any

from sim_npu.probe.script.asking import (
    NAN,
    control,
    ones,
    question,
    tensor,
    torch_npu,
    written_rows,
    zeros,
)


def grouped(x: Any, weights: list[Any], totals: list[int], group_type: int = 0) -> Any:
    return torch_npu.npu_grouped_matmul(
        [x], weights, group_list=tensor(totals, "int64"), split_item=3, group_type=group_type
    )[0]


def route(ids: list[int], experts: int) -> Any:
    """Each token's row and each expert's count."""
    _, rows, counts, _ = torch_npu.npu_moe_init_routing_v2(
        zeros(len(ids), 64),
        tensor([[each] for each in ids], "int32"),
        expert_num=experts,
        expert_tokens_num_flag=True,
        expert_tokens_num_type=1,
    )
    return rows.tolist(), counts.tolist()


@question("GroupedMatmul")
def spare_rows() -> Any:
    """A grouped product takes a total below its row count, and leaves the other rows unwritten.

    The device's manual forbids it, but expert parallelism relies on it.
    """
    x, weights = ones(4, 64), [ones(2, 64, 64)]
    with control():
        grouped(x, weights, [2, 4])
    return written_rows(lambda: grouped(x, weights, [1, 2]))


@question("GroupedMatmulSplitK")
def untransposed_x() -> Any:
    """With `group_type=2`, `x` need not be a transposed view."""
    with control():
        grouped(ones(48, 64).T, [ones(48, 32)], [16, 48], 2)
    return grouped(ones(64, 48), [ones(48, 32)], [16, 48], 2).cpu()[:, 0, 0].tolist()


@question("grouped-matmul.group-count", risky=True)
def one_listed_weight() -> Any:
    """In a grouped product, a list of weights that has only one matrix serves every group."""
    x, weight = ones(4, 64), ones(64, 64)
    with control():
        grouped(x, [weight, weight.clone()], [2, 4])
    return grouped(x, [weight], [2, 4]).cpu()[:, 0].tolist()


@question("moe.unwritten-row")
def zero_weight() -> Any:
    """Unpermuting does not read a row whose weight is 0, which in vLLM may hold NaN."""
    rows, order = tensor([[1.0] * 64, [NAN] * 64]), tensor([0, 1], "int32")
    return torch_npu.npu_moe_token_unpermute(rows, order, tensor([[1.0, 0.0]])).cpu()[0, 0].item()


@question("moe.unknown-expert", risky=True)
def unknown_expert() -> Any:
    """Routing drops a choice of an expert that does not exist, in silence."""
    with control():
        route([1, 3], 4)
    rows, counts = route([1, 9], 4)
    return {"rows": rows, "counts": counts}


@question("wrapper.second-expert-range", harmless=[0, 1, 0, 0, 0, 0, 1, 0], risky=True)
def second_range() -> Any:
    """Routing keeps the default range of experts of its first call, so it gives too few counts."""
    with control():
        route([1, 3], 4)
    return route([1, 6], 8)[1]


@question("MoeGatingTopK")
def gating_ties() -> Any:
    """Gating breaks ties towards the lower expert, and gives valid ids for a row of NaN."""
    tied, padded = torch_npu.npu_moe_gating_top_k(tensor([[0.0] * 64, [NAN] * 64]), 2)[1].tolist()
    return {"tied": tied, "valid": all(0 <= each < 64 for each in padded)}


@question("moe-gating.renorm", within=0.01)
def gating_renorm() -> Any:
    """Gating honours `renorm=1`, which vLLM-Ascend passes and the device's manual forbids."""
    with control():
        torch_npu.npu_moe_gating_top_k(zeros(1, 64), 2)
    return torch_npu.npu_moe_gating_top_k(zeros(1, 64), 2, renorm=1)[0].tolist()
