"""The memory of the fullest device, and how many sequences it has room for.

vLLM loads the model, runs its largest step without a cache, and gives the cache what that leaves of
its share. What it allocates before or after, such as captured graphs, is outside that share.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sim_npu._config import hccl_buffer_bytes
from sim_npu.device.chips import Chip
from sim_npu.runtime.context import DEFAULT_POOL_BYTES
from sim_npu.serving.sizing import weights
from sim_npu.serving.sizing.caches import cache_bytes
from sim_npu.serving.sizing.deployment import Deployment, Stage, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Grouped, Latent, Layer, Tower

UTILIZATION = 0.92
"""vLLM's default `gpu_memory_utilization`."""
_SAMPLED = 256
"""vLLM's default `max_num_seqs`."""
_LOGIT_BYTES = 10
"""The sampler holds a logit in 16 bits, and twice in float32."""
_GROUP_BUFFER, _REPLICAS_BUFFER = 200 << 20, 50 << 20
"""The plug-in's choices. `HCCL_BUFFSIZE` sizes only the group that dispatches to experts."""


class Memory(NamedTuple):
    """In bytes, but for `sequences`."""

    budget: int
    """vLLM's share of what the device offers."""
    weights: int
    workspace: int
    buffers: int
    prefilling: int
    """The cache of a sequence, with the chunks in flight behind each window."""
    decoding: int

    def cache(self, batch: int) -> int:
        """All sequences share the chunks in flight, so one is counted as in prefill."""
        return self.prefilling + (batch - 1) * self.decoding

    @property
    def room(self) -> int:
        """For the cache."""
        return max(self.budget - self.weights - self.workspace - self.buffers, 0)

    @property
    def sequences(self) -> int:
        return max((self.room - self.prefilling) // self.decoding + 1, 0)


def fullest(d: Deployment, chip: Chip) -> Memory:
    """Of the stage that has room for the fewest sequences."""
    exchanges = chip.generation == "A3" and d.expert_parallel and d.stage_devices > 1
    steady = replace(d, chunk=min(1 + d.drafts, d.chunk))
    stages = (
        Memory(
            budget=int(chip.memory_bytes * d.utilization),
            weights=weights.weight_bytes(d, stage),
            workspace=_standing_bytes(d, stage) + _peak_bytes(d, stage, exchanges),
            buffers=_buffer_bytes(d, stage, exchanges),
            prefilling=cache_bytes(d, stage),
            decoding=cache_bytes(steady, same),
        )
        for stage, same in zip(d.stages, steady.stages, strict=True)
        if stage
    )
    return min(stages, key=lambda each: (each.sequences, -each.weights))


def _buffer_bytes(d: Deployment, stage: Stage, exchanges: bool) -> int:
    """HCCL's two for each group that is in use by then, which that of the stages is not."""
    sizes = [_GROUP_BUFFER] * (d.tensor > 1)
    if any(layer.experts for _, layer in stage):
        sizes += [_REPLICAS_BUFFER] * (d.data > 1 and not exchanges)
        if d.expert_parallel and d.stage_devices > 1:
            sizes += [_GROUP_BUFFER, hccl_buffer_bytes()]
    return 2 * sum(sizes)


def _standing_bytes(d: Deployment, stage: Stage) -> int:
    """ATB's pool, the rotary tables, the indexer's choices, copies of weights, and spare states."""
    mixers = [layer.mixer for _, layer in stage]
    indexers = (m.indexer for m in mixers if isinstance(m, Latent | Compressed))
    chosen = 4 * d.chunk * max((each.top_k for each in indexers if each), default=0)
    copies = sum(matrix.nbytes(d) for each in stage for matrix in weights.copies(d, *each))
    tables = d.model.rotary.nbytes(d.context_len)
    return DEFAULT_POOL_BYTES + tables + chosen + copies + _sampled(d) * _spare_state_bytes(d)


def _sampled(d: Deployment) -> int:
    return min(_SAMPLED, d.chunk)


def _spare_state_bytes(d: Deployment) -> int:
    """Kimi's layers share one for each sequence. GLM's, beside an indexer that pools, have none."""
    mixers = {layer.mixer for layer in d.model.layers}
    if any(isinstance(m, Latent) and m.indexer and m.indexer.pool > 1 for m in mixers):
        return 0
    kimis = (m for m in mixers if isinstance(m, Delta) and m.by_channel)
    return sum(4 * d.split(m.heads) * m.key_width * m.width for m in kimis)


def _peak_bytes(d: Deployment, stage: Stage, exchanges: bool) -> int:
    """The tower, the layers and the sampler run in turn."""
    m, layers = d.model, {layer for _, layer in stage}
    widest = max(width for each in layers for width in _widths(d, each, exchanges))
    peaks = [2 * d.chunk * (max(3, 4 * m.streams) * m.hidden + widest)]
    if d.tower and stage is d.stages[0]:
        peaks.append(_tower_bytes(d, d.tower))
    if stage is d.stages[-1]:
        peaks.append(_LOGIT_BYTES * _sampled(d) * m.vocabulary)
    return max(peaks)


def _widths(d: Deployment, layer: Layer, exchanges: bool) -> Iterator[int]:
    """The 16-bit values that a token has at once in each part of a layer, beside the residual.

    The measured step skips latent attention. Experts get the tokens of every replica, unless
    devices exchange just those that are routed to them.
    """
    match layer.mixer:
        case Grouped() as m:
            yield m.width * (d.split(m.heads) * (3 + 2 * m.gated) + 4 * d.split(m.kv_heads))
        case Delta() as m:
            yield 2 * d.split(m.channels) + 3 * d.split(m.heads) * m.width
        case Compressed():  # The streams are mixed in float32.
            yield 4 * d.model.streams * d.model.hidden
    yield 3 * d.split(layer.mlp)
    if many := layer.experts:
        routed = many.top_k * ((2 + exchanges) * many.hidden + 3 * d.held(many)[1])
        yield share(routed, d.tensor) if exchanges else routed * d.data


def _tower_bytes(d: Deployment, t: Tower) -> int:
    """It encodes as many of the largest images as a chunk has room for, and at least one.

    Pixels are there in 32 and 16 bits, beside a float32 copy or later a block's activations.
    """
    image = d.model.image
    block = 5 * t.hidden + (2 + t.gated) * d.split(t.mlp)
    patches = max(d.chunk // image.tokens, 1) * image.patches
    return 2 * patches * (3 * t.patch + max(2 * t.patch, block))
