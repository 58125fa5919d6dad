"""The work of a decode step, replayed as a graph, with nothing overlapping."""

from collections.abc import Iterator

from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Demand
from sim_npu.serving.sizing.deployment import Deployment, Matrix, share

_SMALL_LAUNCHES = {"attention": 4, "dense": 2, "experts": 5}
"""Norms, rotations, cache writes, activations and routing, each about one pass over the rows."""


def demands(d: Deployment, batch: int, drafts: int) -> Iterator[tuple[Demand, int]]:
    """Each piece of work on one device of each stage, and how often it comes."""
    m, tokens = d.model, batch * (1 + drafts)
    rows, sparse = 2 * tokens * m.hidden, len(m.expert_layers)
    small = Demand(bytes=2 * rows)
    summed = [work.collective("all_reduce", d.tensor, rows)] * (d.tensor > 1)

    def products(matrices: list[Matrix]) -> list[Demand]:
        return [work.matmul(tokens, each.rows, each.columns, each.itemsize) for each in matrices]

    attention = [*products(d.attention), *_attention(d, batch, 1 + drafts, d.context_len)]
    experts = [*products(d.mlp(experts=True)), *_experts(d, tokens)] if sparse else []
    blocks = {
        "attention": (attention, m.layers),
        "dense": (products(d.mlp(experts=False)), m.layers - sparse),
        "experts": (experts, sparse),
    }
    for name, (pieces, count) in blocks.items():
        for piece in (*pieces, *summed, *[small] * _SMALL_LAUNCHES[name]):
            yield piece, count
    yield products([d.head])[0], 1
    yield work.collective("all_gather", d.tensor, 2 * tokens * d.head.columns), d.tensor > 1
    yield Demand(bytes=8 * tokens * m.vocabulary), 1
    yield work.collective("send", 2, 2 * rows), d.pipeline - 1


def _attention(d: Deployment, batch: int, queries: int, keys: int) -> Iterator[Demand]:
    if (c := d.model.latent) is None:
        sizes = batch, queries, keys, d.heads, d.kv_heads, d.model.head_dim
        yield work.attention("attention_decode", *sizes)
        return
    row = sum(dtype.atb_size * width for dtype, width in d.cache_parts[:2])
    if c.index_topk:
        yield work.indexer(batch, queries, keys, c.index_n_heads or 64, c.index_head_dim or 128)
        chosen = min(keys, c.index_topk)
        yield work.latent_attention("sparse_attention", batch * queries, 1, chosen, d.heads, row)
    else:
        yield work.latent_attention("mla_decode", batch, queries, keys, d.heads, row)


def _experts(d: Deployment, tokens: int) -> Iterator[Demand]:
    m, everyones = d.model, tokens * d.data
    rows = everyones * m.top_k * d.held_experts / m.experts
    reached = work.experts_reached(everyones, m.top_k, m.experts, d.held_experts)
    yield work.experts(rows, reached, m.hidden, d.expert_width, d.itemsizes[2])
    if d.expert_parallel and d.data > 1:
        own, sent = share(tokens, d.tensor), 1 if d.itemsizes[2] < 2 else 2
        yield work.token_exchange("moe_dispatch", own, m.top_k, m.hidden, sent, d.stage_devices)
        yield work.token_exchange("moe_combine", own, m.top_k, m.hidden, 2, d.stage_devices)
    elif d.data > 1:
        for call in ("all_gather", "reduce_scatter"):
            yield work.collective(call, d.data, 2 * tokens * m.hidden)
