"""The weights that one device holds."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sim_npu.files.quantization import Scheme
from sim_npu.serving.sizing.deployment import Deployment, Stage, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Grouped, Latent, Layer, Tower

_MIXERS, _MLPS = "self_attn linear_attn attn", "mlp block_sparse_moe ffn"
"""What checkpoints call the two halves of a layer."""
_FUSED_HIDDEN = (*range(1024, 8193, 1024), 7680)
"""The hidden sizes at which the plug-in prepares weights for the fused prologue."""


class Matrix(NamedTuple):
    """Matrices that are multiplied as one count as one. One of a single row is never multiplied."""

    rows: int
    """Its input's width."""
    columns: int
    scheme: Scheme | None = None

    def nbytes(self, d: Deployment) -> int:
        if self.scheme:
            return self.scheme.nbytes(self.rows, self.columns)
        return self.rows * self.columns * d.dtype.atb_size


class Weights(NamedTuple):
    """Of one layer. An MLP is its gate and up projections as one, and its down projection."""

    mixer: tuple[Matrix, ...]
    mlp: tuple[Matrix, ...]
    expert: tuple[Matrix, ...]
    others: tuple[Matrix, ...]

    def beside_experts(self) -> tuple[Matrix, ...]:
        return self.mixer + self.mlp + self.others


_Named = tuple[int, int, str]
"""Rows, columns, and the names that checkpoints have for it. Without names it stays in floats."""


def _grouped(d: Deployment, m: Grouped) -> Iterator[_Named]:
    hidden, inner = d.model.hidden, d.split(m.heads) * m.width
    yield hidden, inner * (1 + m.gated) + 2 * d.split(m.kv_heads) * m.width, "q_proj"
    yield inner, hidden, "o_proj"
    if index := m.indexer:
        yield hidden, (d.split(index.heads) + 1) * index.width, ""


def _latent(d: Deployment, m: Latent) -> Iterator[_Named]:
    hidden, heads, source = d.model.hidden, d.split(m.heads), m.query_rank or d.model.hidden
    yield hidden, m.query_rank + m.rank + m.rope, "kv_a_proj_with_mqa"
    yield 1, m.query_rank + m.rank, ""
    yield source, heads * (m.nope + m.rope), "q_b_proj" if m.query_rank else "q_proj"
    yield heads * m.nope, m.rank, ""
    yield m.rank, heads * m.value, ""
    yield heads * m.value, hidden, "o_proj"
    if m.gated:
        yield hidden, heads * m.value, "g_proj"
    if (index := m.indexer) and not index.borrowed:
        yield source, index.heads * index.width, "indexer.wq_b"
        yield hidden, index.width * (1 + (index.pool > 1)) + index.heads, ""


def _compressed(d: Deployment, m: Compressed) -> Iterator[_Named]:
    hidden, inner, groups = d.model.hidden, d.split(m.heads) * m.width, d.split(m.groups)
    yield hidden, m.query_rank, "wq_a q_a_proj"
    yield m.query_rank, inner, "wq_b q_b_proj"
    yield hidden, m.width, "wkv kv_proj"
    yield inner, m.output_rank, ""  # Each group of heads has its own part of it.
    yield groups * m.output_rank, hidden, "wo_b o_b_proj"
    widths = [m.width] * bool(m.ratio)
    if index := m.indexer:
        widths.append(index.width)
        yield m.query_rank, index.heads * index.width, "indexer.wq_b compressor.indexer.q_b_proj"
        yield hidden, index.heads, ""
    for width in widths:  # A compressor's values, gates, and a bias for each place in an entry.
        yield hidden, 2 * m.overlap * width, ""
        yield 1, m.ratio * m.overlap * width, ""


def _delta(d: Deployment, m: Delta) -> Iterator[_Named]:
    hidden, heads, channels = d.model.hidden, d.split(m.heads), d.split(m.channels)
    inner = heads * m.width
    yield hidden, channels, "q_proj in_proj_qkv in_proj_qkvz"
    yield 1, channels * m.taps, ""
    yield inner, hidden, "o_proj out_proj"
    yield hidden, heads * (1 if m.by_channel else 2), ""
    for _ in range(m.by_channel + m.narrow_gate):
        yield from ((hidden, m.width, ""), (m.width, inner, ""))
    if not m.narrow_gate:
        yield hidden, inner, "g_proj in_proj_z in_proj_qkvz"


def _mixer(d: Deployment, layer: Layer) -> Iterator[_Named]:
    match layer.mixer:
        case Grouped() as m:
            return _grouped(d, m)
        case Latent() as m:
            return _latent(d, m)
        case Compressed() as m:
            return _compressed(d, m)
        case Delta() as m:
            return _delta(d, m)


def _gated(hidden: int, width: int) -> list[_Named]:
    return [(hidden, 2 * width, "gate_proj w1"), (width, hidden, "down_proj w2")] * bool(width)


def _mixing(d: Deployment, weights: int) -> list[Matrix]:
    """What hyper-connections make so many weights from."""
    return [Matrix(d.model.streams * d.model.hidden, weights)] * bool(d.model.streams)


def of_layer(d: Deployment, number: int, layer: Layer) -> Weights:
    """The layer that drafts is held as the checkpoint says, or else as the one that it is like."""
    stems = [f"layers.{len(d.model.layers)}", "mtp.layers.0", "mtp.0"] * layer.is_draft
    stems.append(f"layers.{number}")

    def held(named: Iterable[_Named], halves: str, *paths: str) -> tuple[Matrix, ...]:
        starts = [".".join(each) for each in itertools.product(stems, halves.split(), paths)]
        return tuple(
            _matrix(d, rows, columns, [start + name for start in starts for name in names.split()])
            for rows, columns, names in named
        )

    hidden, streams, expert = d.model.hidden, d.model.streams, list[_Named]()
    others = [Matrix(1, 2 * hidden), *2 * _mixing(d, streams * (streams + 2))]
    if many := layer.experts:
        expert = _gated(many.hidden, d.held(many)[1])
        others.append(Matrix(hidden, many.count))
        if many.hidden != hidden:
            ends = [(hidden, many.hidden, "down_proj"), (many.hidden, hidden, "up_proj")]
            others += held(ends, _MLPS, "routed_expert_")
    paths = ("shared_experts.", "shared_expert.") if many else ("",)
    return Weights(
        mixer=held(_mixer(d, layer), _MIXERS, ""),
        mlp=held(_gated(hidden, d.split(layer.mlp)), _MLPS, *paths),
        expert=held(expert, _MLPS, "experts.0."),
        others=tuple(others),
    )


def copies(d: Deployment, number: int, layer: Layer) -> Iterator[Matrix]:
    """Latent attention keeps projections in one layout to prefill, and in another to decode."""
    if not isinstance(m := layer.mixer, Latent):
        return
    down, _, query, *ups = of_layer(d, number, layer).mixer[:5]
    if not m.indexer:
        yield from ups
    if m.query_rank and not m.gated and (down.scheme if m.indexer else down.rows in _FUSED_HIDDEN):
        yield from (down, query)


def _matrix(d: Deployment, rows: int, columns: int, names: list[str]) -> Matrix:
    return Matrix(rows, columns, d.quantization.scheme(*names) if names else None)


def head(d: Deployment) -> Matrix:
    names = [] if d.by_flag or d.model.tied else ["lm_head", "head"]
    return _matrix(d, d.model.hidden, d.split(d.model.vocabulary), names)


def _tower(d: Deployment, t: Tower) -> Iterator[Matrix]:
    """One whose heads do not divide among the devices is repeated."""
    ways = 1 if t.heads % d.tensor else d.tensor
    inner, mlp = share(t.attention, ways), share(t.mlp, ways)
    shapes = (
        (t.hidden, 3 * inner),
        (inner, t.hidden),
        (t.hidden, mlp * (1 + t.gated)),
        (mlp, t.hidden),
    )
    yield Matrix(1, t.others)
    for block in range(t.layers):
        for at, (rows, columns) in enumerate(shapes):
            names = [t.names[at].format(block)] if t.names and not d.by_flag else []
            yield _matrix(d, rows, columns, names)
            yield Matrix(1, columns + t.hidden)  # Its bias, and a part of the norms.


def weight_bytes(d: Deployment, stage: Stage) -> int:
    m, matrices, routed = d.model, list[Matrix](), 0
    for number, layer in stage:
        matrices += (weights := of_layer(d, number, layer)).beside_experts()
        if layer.experts:
            routed += d.held(layer.experts)[0] * sum(each.nbytes(d) for each in weights.expert)
    first, last = stage is d.stages[0], stage is d.stages[-1]
    if first and not (last and m.tied):
        matrices.append(Matrix(d.split(m.vocabulary), m.hidden))
    if last:
        matrices += [head(d), *_mixing(d, m.streams)]
    if d.tower:  # vLLM builds it in every stage.
        matrices += _tower(d, d.tower)
    return routed + sum(each.nbytes(d) for each in matrices)
