"""DeepSeek-V4's attention, at the sizes of V4-Flash: 64 heads, a window of 128 and 512 entries."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from sim_npu.bench import peers
from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Measurement
from sim_npu.ops.attention.shared_key.attention import SparseAttnSharedkv
from sim_npu.ops.define.protocol import Arrays

_HEADS, _WINDOW, _PAGE = 64, 128, 128
_SCALE = 512**-0.5
_TOKENS = {4: 8, 128: 16}
"""By ratio, how many tokens PyTorch takes at a time. These were the fastest of 2 to 64."""


def _torch(inputs: Arrays, ratio: int, dtype: str) -> Callable[[], Any]:
    """Gathers into a buffer that it keeps, then two products and a softmax.

    Every window is full, as is every list. With lists, each token has keys of its own, and the
    products are batched. Without, neighbours share theirs under a mask.
    """
    torch = importlib.import_module("torch")
    t = {name: peers.to_torch(array) for name, array in inputs.items()}
    q, wide, step = t["q"], getattr(torch, dtype), _TOKENS[ratio]
    near, far = (t[name].flatten(0, 2) for name in ("oriKv", "cmpKv"))
    sinks, counts = t["sinks"].to(wide)[:, None], t["cuSeqlensQ"].diff()
    kept = q.new_empty(step * 1024, 512)

    def slots(table: str, owners: Any, positions: Any) -> Any:
        return t[table][owners, positions // _PAGE] * _PAGE + positions % _PAGE

    def gather(at: int, pool: Any, rows: Any) -> Any:
        keys = torch.index_select(pool, 0, rows.flatten(), out=kept[at : at + rows.numel()])
        return keys.view(*rows.shape, -1).to(wide)

    def attend(own: Any, keys: list[Any], hidden: Any = None) -> Any:
        scores = torch.cat([*(own @ k.mT for k in keys), sinks.expand(len(own), -1, 1)], -1)
        if hidden is not None:
            scores[..., :-1].masked_fill_(hidden[:, None], -torch.inf)
        first, second, _ = scores.softmax(-1).split([*(k.shape[-2] for k in keys), 1], -1)
        return (first.contiguous() @ keys[0]).add_(second.contiguous() @ keys[1])

    @torch.inference_mode()
    def run() -> Any:
        out, owner = torch.empty_like(q), torch.repeat_interleave(counts)
        p = (t["sequsedKv"] - t["cuSeqlensQ"][1:])[owner] + torch.arange(len(q))
        if ratio == 4:
            window = slots("oriBlockTable", owner[:, None], p[:, None] - torch.arange(_WINDOW))
            entries = slots("cmpBlockTable", owner[:, None], t["cmpSparseIndices"][:, 0])
        for first in range(0, len(q), step):
            own, hidden = slice(first, first + step), None
            if ratio == 4:
                rows = window[own], entries[own]
            else:
                last = p[own, None]
                i, j = torch.arange(last[0, 0] + 1 - _WINDOW, last[-1, 0] + 1), (last + 1) // ratio
                k = torch.arange(j[-1, 0])
                hidden = torch.cat([(i > last) | (i <= last - _WINDOW), k >= j], -1)
                rows = (
                    slots("oriBlockTable", owner[first], i),
                    slots("cmpBlockTable", owner[first], k),
                )
            keys = [gather(0, near, rows[0]), gather(rows[0].numel(), far, rows[1])]
            out[own] = attend(_SCALE * q[own].to(wide), keys, hidden)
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
    loops = {f"PyTorch {x}": _torch(ours.inputs, ratio, x) for x in peers.dtypes(bench.dtype)}
    return bench.race(ours, loops, error=0.03)


WORKLOADS = [
    Workload(
        f"shared-key-{name}",
        f"{batch} x {tokens} tokens x {_HEADS} heads, at {context} with a ratio of {ratio}",
        partial(_attention, ratio=ratio, lengths=[context] * batch, tokens=tokens),
        needs_torch=True,
    )
    for name, ratio, batch, tokens, context in (
        ("decode", 4, 64, 1, 8192),
        ("prefill", 4, 1, 1024, 8192),
        ("prefill-128", 128, 1, 1024, 32768),
    )
]
