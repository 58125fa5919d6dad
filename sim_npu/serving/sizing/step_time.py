"""The work of a decode step and of a prefill, with nothing overlapping."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Demand
from sim_npu.serving.sizing import weights
from sim_npu.serving.sizing.deployment import Deployment, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Experts, Grouped, Latent, Mixer
from sim_npu.serving.sizing.weights import Matrix

_SMALL_LAUNCHES = {"mixer": 4, "dense": 2, "experts": 5}
"""Norms, rotations, cache writes, activations and routing, each about one pass over the rows."""
_MOST_CHUNKS = 16
"""Of a longer prompt, so many are timed, each for those round it."""


class Pass(NamedTuple):
    """One run through the model."""

    batch: int
    queries: int
    keys: int
    """Of each sequence, with its queries."""
    decodes: bool

    @property
    def tokens(self) -> int:
        return self.batch * self.queries


def decode(d: Deployment, batch: int) -> Counter[Demand]:
    """Each piece of work on one device of each stage, and how often it comes."""
    return _demands(d, {Pass(batch, 1 + d.drafts, d.context_len, True): 1})


def prefill(d: Deployment) -> Counter[Demand]:
    """The same for one prompt that fills the context, in chunks."""
    chunks, rest = divmod(d.context_len, d.chunk)
    passes = {Pass(1, rest, d.context_len, False): 1} if rest else {}
    stride = share(chunks, _MOST_CHUNKS) or 1
    for first in range(0, chunks, stride):
        count = min(stride, chunks - first)
        passes[Pass(1, d.chunk, d.chunk * (2 * first + count + 1) // 2, False)] = count
    return _demands(d, passes)


def _demands(d: Deployment, passes: dict[Pass, int]) -> Counter[Demand]:
    m, head, total = d.model, weights.head(d), Counter[Demand]()
    kinds = Counter((layer, weights.of_layer(d, at, layer)) for at, layer in enumerate(m.layers))
    for step, repeats in passes.items():
        rows, sampled = 2 * step.tokens * m.hidden, step.tokens if step.decodes else step.batch
        summed = [work.collective("all_reduce", d.tensor, rows)] * (d.tensor > 1)
        for (layer, own), count in kinds.items():
            small = _SMALL_LAUNCHES["mixer"] + _SMALL_LAUNCHES["experts" if own.expert else "dense"]
            pieces = [*_products(step.tokens, own.beside_experts()), *_mixer(d, layer.mixer, step)]
            pieces += [Demand(bytes=2 * rows * (m.streams or 1))] * small + 2 * summed
            if layer.experts:
                pieces += _experts(d, layer.experts, own.expert[0], step)
            for piece in pieces:
                total[piece] += repeats * count
        ends = [*_products(sampled, [head]), Demand(bytes=8 * sampled * m.vocabulary)]
        ends += [work.collective("all_gather", d.tensor, 2 * sampled * head.columns)] * len(summed)
        for piece in ends + [work.collective("send", 2, 2 * rows)] * (d.pipeline - 1):
            total[piece] += repeats
    return total


def _itemsize(matrix: Matrix) -> float:
    """A product whose rows stay in floats is timed as one of floats."""
    return matrix.scheme.bits / 8 if matrix.scheme and matrix.scheme.int8_rows else 2


def _products(tokens: int, matrices: Iterable[Matrix]) -> list[Demand]:
    return [work.matmul(tokens, x.rows, x.columns, _itemsize(x)) for x in matrices if x.rows > 1]


def _mixer(d: Deployment, m: Mixer, step: Pass) -> Iterator[Demand]:
    batch, queries, keys, decodes = step
    heads, kind = d.split(m.heads), "attention_decode" if decodes else "attention_prefill"
    if isinstance(m, Delta):
        state = heads * m.key_width * m.width
        kept = 8 * state * (step.tokens if decodes else share(queries, 64))
        yield Demand(8 * step.tokens * state, kept + 8 * step.tokens * d.split(m.channels))
        return
    pooled, seen = (m.ratio if isinstance(m, Compressed) else 1), keys - (queries - 1) // 2
    if (index := m.indexer) and not index.borrowed:
        scored = share(seen, pooled * (index.pool if isinstance(m, Latent) else 1))
        yield work.indexer(batch, queries, scored, index.heads, index.width)
    match m:
        case Grouped():
            reach = index.top_k if index else m.window or keys
            sizes = heads, d.split(m.kv_heads), m.width
            if reach < seen:
                yield work.attention(kind, batch, queries, reach, *sizes, causal=False)
            else:
                yield work.attention(kind, batch, queries, keys, *sizes)
        case Compressed():
            entries = pooled and min(seen // pooled, index.top_k if index else seen)
            chosen = min(seen, m.window) + entries
            yield work.latent_attention(
                "sparse_attention", step.tokens, 1, chosen, heads, 2 * m.width
            )
        case Latent():
            row = m.rank * (1 if d.cache_mode == "int8_nzcache" else 2) + 2 * m.rope
            if index:
                chosen = min(seen, index.top_k)
                yield work.latent_attention("sparse_attention", step.tokens, 1, chosen, heads, row)
            elif decodes:
                yield work.latent_attention("mla_decode", batch, queries, keys, heads, row)
            else:  # Each head gets keys and values of its own, those of earlier chunks again.
                if earlier := keys - queries:
                    yield work.matmul(earlier, m.rank, heads * (m.nope + m.value))
                width = (m.nope + m.rope + m.value) // 2
                yield work.attention(kind, batch, queries, keys, heads, heads, width)


def _experts(d: Deployment, m: Experts, matrix: Matrix, step: Pass) -> Iterator[Demand]:
    everyones, (held, width), size = step.tokens * d.data, d.held(m), _itemsize(matrix)
    reached = work.experts_reached(everyones, m.top_k, m.count, held)
    yield work.experts(everyones * m.top_k * held / m.count, reached, m.hidden, width, size)
    if d.expert_parallel and d.data > 1:
        own, ranks = d.split(step.tokens), d.stage_devices
        for kind, sent in (("moe_dispatch", 1 if size < 2 else 2), ("moe_combine", 2)):
            exchange = work.token_exchange(kind, own, m.top_k, m.hidden, sent, ranks)
            yield exchange if step.decodes else work.collective("all_to_all", ranks, exchange.bytes)
    elif d.data > 1:
        for call in ("all_gather", "reduce_scatter"):
            yield work.collective(call, d.data, 2 * step.tokens * m.hidden)
