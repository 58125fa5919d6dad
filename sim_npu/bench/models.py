"""The steps of a whole model that are not MLA, through the `torch_npu` stand-in."""

from functools import partial
from typing import Any

from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Measurement

_EXPERTS, _CHOICES, _HIDDEN, _INNER = 64, 6, 2048, 1408
"""DeepSeek-V2-Lite's."""
_HEADS, _KEY_HEADS, _WIDTH, _PAGE = 32, 8, 128, 128
"""Qwen3-8B's."""
_BATCH, _LENGTH = 16, 2048
_AGREEMENT = 0.02


def _experts(tokens: int, bench: Bench) -> Measurement:
    torch, npu, dtype = bench.installed()
    x, logits = torch.randn(tokens, _HIDDEN).to(dtype), torch.randn(tokens, _EXPERTS).to(dtype)
    up, down = (
        torch.stack([(torch.randn(k, n) * k**-0.5).to(dtype)] * _EXPERTS)
        for k, n in ((_HIDDEN, 2 * _INNER), (_INNER, _HIDDEN))
    )
    on_device = [each.npu() for each in (x, logits, up, down)]

    def ours() -> Any:
        x, logits, up, down = on_device
        weights, ids, _ = npu.npu_moe_gating_top_k(logits, _CHOICES)
        rows, index, totals, _ = npu.npu_moe_init_routing_v2(
            x, ids, expert_num=_EXPERTS, expert_tokens_num_flag=True
        )
        product = partial(npu.npu_grouped_matmul, group_list=totals, split_item=2, group_type=0)
        (rows,) = product([npu.npu_swiglu(*product([rows], [up]))], [down])
        return (npu.npu_moe_token_unpermute(rows, index, weights),)

    def loop(kind: Any, up: Any, down: Any) -> Any:
        weights, ids = logits.float().softmax(-1).sort(stable=True, descending=True)
        out, ids = torch.zeros(tokens, _HIDDEN), ids[:, :_CHOICES]
        for expert in ids.unique().tolist():
            token, choice = (ids == expert).nonzero().T
            gate, value = (x[token].to(kind) @ up[expert].to(kind)).chunk(2, -1)
            rows = (torch.nn.functional.silu(gate) * value) @ down[expert].to(kind)
            out.index_add_(0, token, rows * weights[token, choice, None])
        return out

    stored = [each.mT.contiguous().mT for each in (up, down)]  # As `torch.nn.Linear` has them.
    peers = {
        "PyTorch": partial(loop, torch.float32, up, down),
        "PyTorch in half precision": partial(loop, dtype, *stored),
    }
    values, used = 3 * _HIDDEN * _INNER, min(tokens * _CHOICES, _EXPERTS)
    work = 2 * tokens * _CHOICES * values, 2 * used * values
    return bench.race(ours, peers, error=_AGREEMENT, work=work)


def _grouped_decode(bench: Bench) -> Measurement:
    torch, npu, dtype = bench.installed()
    table = torch.randperm(_BATCH * _LENGTH // _PAGE, dtype=torch.int32).view(_BATCH, -1)
    query = (3 * torch.randn(_BATCH, _HEADS, _WIDTH)).to(dtype)
    caches = torch.randn(2, table.numel(), _PAGE, _KEY_HEADS * _WIDTH).to(dtype)
    ours = partial(
        npu.npu_fused_infer_attention_score,
        *(each.npu() for each in (query, *caches)),
        block_table=table.npu(),
        block_size=_PAGE,
        actual_seq_lengths=list(range(1, _BATCH + 1)),
        actual_seq_lengths_kv=[_LENGTH] * _BATCH,
        num_heads=_HEADS,
        num_key_value_heads=_KEY_HEADS,
        scale=_WIDTH**-0.5,
        input_layout="TND",
    )

    def loop(kind: Any) -> Any:
        """Each key head's queries are the rows of one problem, so that its keys are read once."""
        rows = []
        for q, pages in zip(query, table, strict=True):
            k, v = (
                cache.index_select(0, pages).view(1, -1, _KEY_HEADS, _WIDTH) for cache in caches
            )
            operands = q.view(1, _KEY_HEADS, -1, _WIDTH), k.transpose(1, 2), v.transpose(1, 2)
            attend = torch.nn.functional.scaled_dot_product_attention
            rows.append(attend(*(each.to(kind) for each in operands)).reshape(q.shape))
        return torch.stack(rows)

    kinds = {"PyTorch": torch.float32, "PyTorch in half precision": dtype}
    peers = {name: partial(loop, kind) for name, kind in kinds.items()}
    flops = 4 * _BATCH * _LENGTH * _HEADS * _WIDTH
    return bench.race(ours, peers, error=_AGREEMENT, work=(flops, caches.nbytes))


_LAYER = f"{_EXPERTS} experts of {_HIDDEN} x {_INNER}, {_CHOICES} a token"
WORKLOADS = (
    Workload("moe-1", f"{_LAYER}, 1 token", partial(_experts, 1), needs_torch=True),
    Workload("moe-256", f"{_LAYER}, 256 tokens", partial(_experts, 256), needs_torch=True),
    Workload("gqa-decode", "batch 16 x 32 heads on 8 x 2048", _grouped_decode, needs_torch=True),
)
