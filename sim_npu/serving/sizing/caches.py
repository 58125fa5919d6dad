"""What a sequence costs one device in keys, values and states, as vLLM-Ascend allocates them.

vLLM puts the layers in groups, each of one kind. A sequence takes blocks for each group from one
pool, in which every block is as large as any group needs. So its cost is the blocks of all groups
times the size of one, and that is often well above the bytes that it fills.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sim_npu.ops.attention.mla.params import BLOCK_SIZE
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.serving.sizing.deployment import Deployment, Stage, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Grouped, Latent, Mixer

_HALF, _FLOAT = 2, 4
_STATES = 2
"""With prefix caching, a sequence keeps the state at its last block's edge beside the live one."""


class _Layer(NamedTuple):
    mixer: Mixer
    is_here: bool
    """Whether the stage has it. Groups are formed from the layers of all stages."""
    is_int8: bool
    is_draft: bool


def usual_block_size(model: Architecture) -> int:
    return 64 if isinstance(model.layers[0].mixer, Compressed) else BLOCK_SIZE


def cache_bytes(d: Deployment, stage: Stage) -> int:
    """Of one sequence of `context_len` tokens."""
    layers: list[_Layer] = []
    for each in d.stages:
        for number, layer in each:
            is_int8 = d.cache_mode == "int8_nzcache" or d.quantization.int8_cache(number)
            layers.append(_Layer(layer.mixer, each is stage, is_int8, layer.is_draft))
    kinds = {type(layer.mixer) for layer in layers}
    pool = _compressed if Compressed in kinds else _hybrid if Delta in kinds else _attention
    blocks, block_bytes = pool(d, layers)
    return blocks * block_bytes


def _key_bytes(d: Deployment, layer: _Layer) -> int:
    """Of a token's keys and values, or its latent, which no device splits."""
    if isinstance(m := layer.mixer, Grouped):
        return 2 * d.split(m.kv_heads) * m.width * (1 if layer.is_int8 else _HALF)
    assert isinstance(m, Latent)
    return m.int8_row if layer.is_int8 else (m.rank + m.rope) * _HALF


def _index_bytes(layer: _Layer, tokens: int) -> int:
    """Of an indexer's keys. Beside a latent cache, it has one for each pool of tokens."""
    if isinstance(m := layer.mixer, Delta) or not m.indexer or not m.indexer.cached:
        return 0
    return tokens // (m.indexer.pool if isinstance(m, Latent) else 1) * m.indexer.width * _HALF


def _blocks(d: Deployment, block_size: int, window: int = 0) -> int:
    """A window is kept behind the tokens of every step in flight, and may start inside a block."""
    if not window:
        return share(d.context_len, block_size)
    in_flight = (d.pipeline + 1) * d.chunk
    return share(min(window - 1 + in_flight, d.context_len), block_size) + 1


def _group_size(counts: Sequence[int]) -> int:
    """The layers of the rarest kind, or of the commonest if that is not half as many again."""
    return max(counts) if 2 * max(counts) < 3 * min(counts) else min(counts)


def _fullest_group(layers: Sequence[_Layer], groups: int) -> int:
    """The most layers that one group has in the stage. Groups take layers in turn."""
    return max((sum(x.is_here for x in layers[at::groups]) for at in range(groups)), default=0)


def _attention(d: Deployment, layers: list[_Layer]) -> tuple[int, int]:
    """The plug-in gives each layer room for every block, even for those of other groups.

    So layers with a window, among layers without, cost more than if they had none.
    """
    windows = [x.mixer.window if isinstance(x.mixer, Grouped) else 0 for x in layers]
    counts = {window: windows.count(window) for window in set(windows)}
    size, tokens = _group_size([*counts.values()]), d.block_size
    blocks = sum(share(n, size) * _blocks(d, tokens, window) for window, n in counts.items())
    here = (layer for layer in layers if layer.is_here)
    return blocks, sum(tokens * _key_bytes(d, x) + _index_bytes(x, tokens) for x in here)


def _state_bytes(d: Deployment, m: Delta) -> int:
    history = (m.taps - 1 + d.drafts) * d.split(m.channels) * _HALF
    return history + d.split(m.heads) * m.key_width * m.width * (_FLOAT if m.float32 else _HALF)


def _hybrid(d: Deployment, layers: list[_Layer]) -> tuple[int, int]:
    """A state takes a layer's part of a block, so blocks get as many tokens as make room for it."""
    linear = [layer for layer in layers if isinstance(layer.mixer, Delta)]
    full = [layer for layer in layers if not isinstance(layer.mixer, Delta)]
    state = max(_state_bytes(d, x.mixer) for x in linear if isinstance(x.mixer, Delta))
    states = _STATES + d.drafts
    if not full:
        return states, state * _fullest_group(linear, 1)
    m, token = full[0].mixer, max(_key_bytes(d, layer) for layer in full)
    fitted, full_groups, tails = token, 1, 0
    if not (isinstance(m, Latent) and m.indexer):
        size = _group_size([len(linear), len(full)])
        groups, full_groups = share(len(linear), size), share(len(full), size)
    elif m.indexer.pool > 1:  # One more block holds the pool that is not yet whole.
        runs = itertools.groupby(layers, lambda layer: isinstance(layer.mixer, Delta))
        groups, tails = max(len([*run]) for is_linear, run in runs if is_linear), 1
    else:  # The block is sized before the plug-in adds an int8 latent's scales.
        groups = share(len(linear), len(full))
        fitted = m.rank + m.rope if full[0].is_int8 else token
    tokens = share(state, fitted * d.block_size) * d.block_size
    blocks = full_groups * _blocks(d, tokens) + groups * states + tails
    pages = max(_fullest_group(linear, groups), _fullest_group(full, full_groups))
    return blocks, pages * tokens * token + sum(_index_bytes(x, tokens) for x in full if x.is_here)


def _least_padding(counts: Sequence[int], least: int) -> int:
    """The size of group that leaves the fewest places empty, and of those the largest."""
    sizes = range(max(counts), max(least, 1) - 1, -1)
    return min(sizes, key=lambda size: sum(-count % size for count in counts))


def _compressed(d: Deployment, layers: list[_Layer]) -> tuple[int, int]:
    """A layer's part of a block has a page for keys and a small one for an indexer's int8 keys.

    The window, the entries of each ratio and each ratio's compressor all take blocks of their own.
    A compressor's state is a window too, of float32 values and gates, so few tokens fill a page.
    """
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, Compressed)]
    page = d.block_size * mixers[0].width * _HALF
    small = d.block_size * max(m.indexer.width + _HALF if m.indexer else 0 for m in mixers)
    kinds = [(layers, _blocks(d, d.block_size, mixers[0].window))]
    for m in dict.fromkeys(m for m in mixers if m.ratio):
        tokens = page // (2 * m.overlap * m.width * _FLOAT)
        if m.indexer:
            tokens = min(tokens, small // (2 * m.overlap * m.indexer.width * _FLOAT))
        alike = [layer for layer in layers if layer.mixer == m]
        kinds.append((alike, _blocks(d, d.block_size * m.ratio)))
        kinds.append((alike, _blocks(d, max(tokens, 1), m.overlap * m.ratio)))
    indexed = sum(bool(m.indexer) for m in mixers)
    size = _least_padding([len(alike) for alike, _ in kinds], indexed)
    blocks = sum(share(len(alike), size) * each for alike, each in kinds)
    pages = max(
        _fullest_group([x for x in alike if not x.is_draft], share(len(alike), size))
        for alike, _ in kinds
    )
    pages += sum(layer.is_draft and layer.is_here for layer in layers)  # It shares with no other.
    return blocks, pages * (page + small)
