"""DeepSeek-V4's attention, at the sizes of V4-Flash: 64 heads, a window of 128 and 512 entries."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sim_npu.bench import peers
from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Measurement
from sim_npu.ops.attention.shared_key.attention import SparseAttnSharedkv
from sim_npu.ops.define.protocol import Arrays

_HEADS, _WINDOW, _PAGE = 64, 128, 128
_SCALE = 512**-0.5
_SELECTING, _SHARING = 8, 16
"""How many tokens PyTorch takes at a time. None of 2 to 64 was clearly faster."""

Step = tuple[slice, Any, Any, Any]
"""Some tokens, the slots of their windows and of their entries, and any mask."""


def _slots(table: Any, owners: Any, positions: Any) -> Any:
    return table[owners, positions // _PAGE] * _PAGE + positions % _PAGE


def _selected(torch: Any, t: dict[str, Any], owner: Any, p: Any) -> Iterator[Step]:
    """Each token has keys of its own, so the products are batched."""
    window = _slots(t["oriBlockTable"], owner[:, None], p[:, None] - torch.arange(_WINDOW))
    entries = _slots(t["cmpBlockTable"], owner[:, None], t["cmpSparseIndices"][:, 0])
    for first in range(0, len(p), _SELECTING):
        own = slice(first, first + _SELECTING)
        yield own, window[own], entries[own], None


def _compressed(torch: Any, t: dict[str, Any], owner: Any, p: Any) -> Iterator[Step]:
    """Neighbours in one request share their keys, under a mask."""
    for first in range(0, len(p), _SHARING):
        last, b = p[own := slice(first, first + _SHARING), None], owner[first]
        tokens = torch.arange(last[0, 0] + 1 - _WINDOW, last[-1, 0] + 1)
        entries = torch.arange((finished := (last + 1) // 128)[-1, 0])
        hidden = torch.cat([(tokens > last) | (tokens <= last - _WINDOW), entries >= finished], -1)
        rows = _slots(t["oriBlockTable"], b, tokens), _slots(t["cmpBlockTable"], b, entries)
        yield own, *rows, hidden


def _tokens(torch: Any, t: dict[str, Any]) -> tuple[Any, Any]:
    """Each token's request, and its position there."""
    owner = torch.repeat_interleave(t["cuSeqlensQ"].diff())
    return owner, (t["sequsedKv"] - t["cuSeqlensQ"][1:])[owner] + torch.arange(len(owner))


def _plain(inputs: Arrays, dtype: str) -> Callable[[], Any]:
    """For full windows and lists: a loop over tokens that gathers, multiplies and normalises."""
    torch = importlib.import_module("torch")
    t, wide = {name: peers.to_torch(x) for name, x in inputs.items()}, getattr(torch, dtype)
    sinks, lists = t["sinks"].to(wide)[:, None], t.get("cmpSparseIndices")

    def rows(cache: str, owner: int, positions: Any) -> Any:
        slots = _slots(t[f"{cache}BlockTable"], owner, positions)
        return t[f"{cache}Kv"].flatten(0, 2).index_select(0, slots)

    def attend(at: int, owner: int, p: int) -> Any:
        entries = torch.arange((p + 1) // 128) if lists is None else lists[at, 0]
        window = p - torch.arange(_WINDOW)
        keys = torch.cat([rows("ori", owner, window), rows("cmp", owner, entries)]).to(wide)
        scores = torch.cat([_SCALE * (t["q"][at].to(wide) @ keys.T), sinks], -1)
        return scores.softmax(-1)[:, :-1] @ keys

    @torch.inference_mode()
    def run() -> Any:
        owners, positions = (each.tolist() for each in _tokens(torch, t))
        return torch.stack([*map(attend, range(len(owners)), owners, positions)])

    return run


def _tuned(inputs: Arrays, dtype: str) -> Callable[[], Any]:
    """The same for several tokens at a time, which it gathers into a buffer that it keeps."""
    torch = importlib.import_module("torch")
    t = {name: peers.to_torch(array) for name, array in inputs.items()}
    q, wide = t["q"], getattr(torch, dtype)
    steps = _selected if "cmpSparseIndices" in t else _compressed
    sinks, kept = t["sinks"].to(wide)[:, None], q.new_empty(2, _SELECTING * 512, 512)

    def gather(part: int, cache: str, rows: Any) -> Any:
        into = kept[part, : rows.numel()]
        torch.index_select(t[cache].flatten(0, 2), 0, rows.flatten(), out=into)
        return into.view(*rows.shape, -1).to(wide)

    @torch.inference_mode()
    def run() -> Any:
        out = torch.empty_like(q)
        for own, window, entries, hidden in steps(torch, t, *_tokens(torch, t)):
            near, far = gather(0, "oriKv", window), gather(1, "cmpKv", entries)
            query = _SCALE * q[own].to(wide)
            scores = torch.cat(
                [query @ near.mT, query @ far.mT, sinks.expand(len(query), -1, 1)], -1
            )
            if hidden is not None:
                scores[..., :-1].masked_fill_(hidden[:, None], -torch.inf)
            first, second, _ = scores.softmax(-1).split([near.shape[-2], far.shape[-2], 1], -1)
            out[own] = (first.contiguous() @ near).add_(second.contiguous() @ far)
        return out

    return run


def _attention(bench: Bench, *, ratio: int, lengths: list[int], tokens: int) -> Measurement:
    params = SparseAttnSharedkv(
        layout_q="TND",
        ori_win_left=_WINDOW - 1,
        cmp_ratio=ratio,
        softmax_scale=_SCALE,
        head_num=_HEADS,
    )
    ours = bench.launcher(params, lengths=lengths, q_lengths=tokens, block_size=_PAGE)
    loops = {
        f"{name} in {dtype}": make(ours.inputs, dtype)
        for name, make in {"PyTorch": _plain, "tuned PyTorch": _tuned}.items()
        for dtype in peers.dtypes(bench.dtype)
    }
    return bench.race(ours, loops, error=0.03)


WORKLOADS = [
    Workload(
        f"shared-key-{name}",
        f"{batch} x {tokens} tokens x {_HEADS} heads, at {context} with a ratio of {ratio}",
        partial(_attention, ratio=ratio, lengths=[context] * batch, tokens=tokens),
        needs_torch=True,
    )
    for name, ratio, batch, tokens, context in (
        ("decode", 4, 32, 1, 8192),
        ("decode-8", 4, 8, 1, 8192),
        ("prefill", 4, 1, 1024, 8192),
        ("prefill-128", 128, 1, 1024, 32768),
    )
]
