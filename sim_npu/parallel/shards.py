"""Cuts one paged launch into the launches that several NPUs would make. All of it is host work."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import NpuError, UnsupportedError
from sim_npu.gate import Signature
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.ops.attention.mla.masks import HIDES
from sim_npu.ops.attention.mla.params import CalcType
from sim_npu.parallel.checked import CACHES, Checked, check
from sim_npu.parallel.mesh import check_sizes
from sim_npu.runtime import Launcher

Arrays = dict[str, np.ndarray]

_HIDDEN = -10000.0
"""Not -inf, since a token may see none of a shard's keys and the device would then give NaN."""
_SPLIT_LIMITS = frozenset({"mla.heads"})
"""What binds each shard, but not the launch that they add up to."""


@dataclass(frozen=True)
class Shard:
    """One NPU's launch: `params` on `inputs()`, which has passed the gate and the sanitizer."""

    position: Mapping[str, int]
    """Its index along batch, context and heads."""
    params: MultiLatentAttention
    tokens: slice
    heads: slice
    pages: np.ndarray
    """For each page of its own pool, the page of the whole cache that it holds."""
    checked: Checked
    arrays: Arrays
    """Its inputs but for the caches."""
    _whole: Arrays

    def cache(self, slot: str) -> np.ndarray:
        """A copy of its pages of `kvCache` or `kvCacheRope`."""
        return self._whole[slot][self.pages]

    def page_shape(self, slot: str) -> tuple[int, ...]:
        return self._whole[slot].shape[1:]

    def inputs(self) -> Arrays:
        return self.arrays | {slot: self.cache(slot) for slot in CACHES}


class _Share(NamedTuple):
    """The part of one sequence that lies on one device."""

    pages: np.ndarray
    keys: int
    visible: np.ndarray
    """[queries], counted among these keys."""
    bias: np.ndarray | None
    """[queries, keys]."""


def split(
    params: MultiLatentAttention,
    inputs: Mapping[str, Any],
    *,
    batch: int = 1,
    context: int = 1,
    heads: int = 1,
    device: Device | None = None,
) -> list[Shard]:
    """The launches whose results, merged by log-sum-exp along `context`, are that of `params`.

    Sequences and heads are cut into consecutive runs. Page `p` of the cache lies on the devices
    at `p % context`. `device` supplies the chip, the lifted limits and the sanitizer.

    Returns:
        The shards, with batch varying slowest and heads fastest.

    Raises:
        LaunchError, SanitizerError: for the whole launch or, with a note saying which, a shard.
    """
    check_sizes(batch=batch, context=context, heads=heads)
    if not isinstance(params, MultiLatentAttention) or params.calc_type == CalcType.PREFILL:
        raise UnsupportedError("Only the paged modes of MultiLatentAttention can be split.")
    if params.head_num % heads:
        raise ValueError(f"heads={heads} does not divide {params.head_num} heads.")
    device = device or Device()
    lenient = Device(device.chip, jax_device=device.jax_device, relax=device.relax | _SPLIT_LIMITS)
    lenient.sanitizer = device.sanitizer
    arrays = _by_slot(Launcher(params, lenient).signature, inputs)
    whole = check(params, arrays, lenient)
    live = np.flatnonzero(whole.plan.queries)
    if batch > len(live):
        raise ValueError(f"batch={batch} needs at least as many sequences, got {len(live)}.")
    narrow = replace(params, head_num=params.head_num // heads)
    return [
        shard
        for b, sequences in enumerate(np.array_split(live, batch))
        for c in range(context)
        for shard in _by_heads(narrow, arrays, whole, sequences, (b, c), (batch, context), device)
    ]


def _by_slot(signature: Signature, inputs: Mapping[str, Any]) -> Arrays:
    slots = signature.inputs
    arrays = {signature.input_name(key) or key: np.asarray(x) for key, x in inputs.items()}
    names = [slot.name for slot in slots]
    if not {slot.name for slot in slots if not slot.optional} <= arrays.keys() <= set(names):
        raise ValueError(f"Expected the inputs {', '.join(names)}, got {', '.join(inputs)}.")
    return arrays


def _by_heads(
    params: MultiLatentAttention,
    arrays: Arrays,
    whole: Checked,
    sequences: np.ndarray,
    at: tuple[int, int],
    sizes: tuple[int, int],
    device: Device,
) -> Iterator[Shard]:
    """The shards at one position along batch and context, which differ only in their queries."""
    (b, c), (batch, context) = at, sizes
    shares = [_share(arrays, whole, sequence, c, context) for sequence in sequences]
    pages = np.arange(c, len(arrays["kvCache"]), context)
    if batch > 1:
        pages = np.unique(np.concatenate([share.pages for share in shares]))
    if not pages.size:  # The device refuses an empty pool, even one that it would not read.
        pages = np.zeros(1, int)
    table = np.zeros((len(shares), max(1, *(len(share.pages) for share in shares))), np.int32)
    for row, share in zip(table, shares, strict=True):
        row[: len(share.pages)] = np.searchsorted(pages, share.pages)
    params, lengths = _describe(params, shares, table, arrays["queryRope"].dtype, context > 1)

    tokens = slice(*np.searchsorted(whole.owner, [sequences[0], sequences[-1] + 1]).tolist())
    pools = {
        slot: np.broadcast_to(arrays[slot][0], (len(pages), *arrays[slot].shape[1:]))
        for slot in CACHES
    }
    for h, first in enumerate(range(0, arrays["query"].shape[1], params.head_num)):
        position = {"batch": b, "context": c, "heads": h}
        heads = slice(first, first + params.head_num)
        own = {slot: arrays[slot][tokens, heads] for slot in ("query", "queryRope")} | lengths
        if whole.plan.mode.int8:
            own |= {slot: arrays[slot].ravel()[heads] for slot in ("qkDescale", "pvDescale")}
        try:
            checked = check(params, own | pools, device)
        except NpuError as error:
            error.add_note(f"This is the launch of the shard at batch={b}, context={c}, heads={h}.")
            raise
        yield Shard(position, params, tokens, heads, pages, checked, own, arrays)


def _share(arrays: Arrays, whole: Checked, sequence: int, c: int, context: int) -> _Share:
    """A device's pages keep their order, so a token sees a leading run of its keys there too."""
    size = arrays["kvCache"].shape[2 if whole.plan.mode.nz else 1]
    length = whole.plan.keys[sequence]
    pages = arrays["blockTables"][sequence, : -(-length // size)]
    mine = pages % context == c
    positions = np.flatnonzero(mine.repeat(size)[:length])
    visible = np.searchsorted(positions, whole.visible[whole.owner == sequence])
    start, values = whole.biases[sequence]
    inside = (positions >= start) & (positions < start + values.shape[1])
    bias = None
    if inside.any():
        bias = np.zeros((len(visible), len(positions)), np.float32)
        bias[:, inside] = values[:, positions[inside] - start]
    return _Share(pages[mine], len(positions), visible, bias)


def _describe(
    params: MultiLatentAttention,
    shares: list[_Share],
    table: np.ndarray,
    half: np.dtype,
    ring: bool,
) -> tuple[MultiLatentAttention, Arrays]:
    """The mode and inputs with which the device shows each token exactly its visible keys."""
    mode = params.mode
    ring |= mode.ring
    plain = replace(params, mask_type="undefined", mask_use_status_type="undefined")
    keys = np.array([share.keys for share in shares], np.int32)
    counts = np.array([len(share.visible) for share in shares], np.int32)
    if mode.spec:
        spec = replace(plain, calc_type="spec_and_ring" if ring else "spec")
        lengths = {"blockTables": table, "contextLens": keys, "qSeqlen": counts}
        if params.head_num != 128 and not mode.int8:
            return replace(spec, mask_type="spec"), lengths | {"mask": _mask(shares, half)}
        shares = [_without_bias(share) for share in shares]
        if None not in (status := [_status(share) for share in shares]):
            if not ring and all(status):
                return spec, lengths
            spec = replace(spec, calc_type="spec_and_ring", mask_use_status_type="batch_mask")
            return spec, lengths | {"maskUseStatus": np.array(status, np.int32)}
    # Decode; or draft tokens that no status describes, each of which becomes a sequence.
    visible = np.concatenate([share.visible for share in shares]).astype(np.int32)
    rows = {"blockTables": table.repeat(counts, axis=0), "contextLens": visible}
    return replace(plain, calc_type="ring" if ring else "undefined"), rows


def _mask(shares: list[_Share], half: np.dtype) -> np.ndarray:
    """The shard's own `[tokens, max keys]` mask."""
    width, rows = max(1, *(share.keys for share in shares)), []
    for _, keys, visible, bias in shares:
        mask = np.zeros((len(visible), width), half)
        if bias is not None:
            mask[:, :keys] = np.where(np.isneginf(bias), _HIDDEN, bias)
        mask[:, :keys][np.arange(keys) >= visible[:, None]] = _HIDDEN
        rows.append(mask)
    return np.concatenate(rows)


def _without_bias(share: _Share) -> _Share:
    """Turns a mask that only hides each token's last keys into counts of visible keys."""
    if share.bias is None:
        return share
    hidden = share.bias <= HIDES
    visible = (~hidden).sum(axis=1)
    if np.where(np.arange(share.keys) < visible[:, None], share.bias != 0, ~hidden).any():
        raise UnsupportedError(
            "Shards of 128 heads never read a mask, and this one does more than hide each "
            "token's last keys. Split the heads further."
        )
    return share._replace(visible=np.minimum(share.visible, visible), bias=None)


def _status(share: _Share) -> int | None:
    """The maskUseStatus that gives this share's tokens their visible keys, if either does."""
    causal = np.arange(share.keys - len(share.visible), share.keys) + 1
    if causal[0] > 0 and (share.visible == causal).all():
        return 1
    return 0 if (share.visible == share.keys).all() else None
