"""DeepSeek-V3.2's indexer and sparse attention."""

import importlib
import time
from functools import partial
from typing import Any

import numpy as np

from sim_npu.bench import machine
from sim_npu.bench.harness import SCALE, Bench, Launcher, Workload
from sim_npu.bench.report import Figure, Measurement
from sim_npu.ops.attention.sparse.indexer import LightningIndexer
from sim_npu.ops.attention.sparse.operators import SparseFlashAttention
from sim_npu.ops.attention.sparse.requests import PAGED
from sim_npu.testing import assert_close

_TOP_K, _PAGE = 2048, 128
_INDEXER = LightningIndexer(**PAGED, sparse_count=_TOP_K)  # type: ignore[arg-type]


def _tensors(launcher: Launcher) -> list[Any]:
    torch = importlib.import_module("torch")
    return [
        torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
        for x in launcher.inputs.values()
    ]


def _raced(bench: Bench, ours: Launcher, peer: Any, **others: Launcher) -> dict[str, float]:
    if bench.peers:
        assert_close(ours()[0], peer().numpy())
    return bench.time(ours=ours, **others, **({"PyTorch": peer} if bench.peers else {}))


def _result(ours: Launcher, seconds: dict[str, float], *figures: Figure) -> Measurement:
    peers = {name: value for name, value in seconds.items() if name == "PyTorch"}
    speeds = (Figure("speed / PyTorch", each / seconds["ours"], ">=", 1) for each in peers.values())
    return ours.measured(seconds["ours"], *figures, *speeds, peers=peers)


def _attention(bench: Bench) -> Measurement:
    params = SparseFlashAttention(**PAGED, head_num=128, scale_value=SCALE)  # type: ignore[arg-type]
    at = partial(bench.launcher, params, q_lengths=1, top_k=_TOP_K)
    ours, short = at(lengths=[1 << 17] * 2), at(lengths=[1 << 13] * 2)
    torch = importlib.import_module("torch")
    query, key, _, chosen, query_rope, key_rope, table, *_ = _tensors(ours)

    def loop() -> Any:
        rows = []
        for q, q_rope, (positions,), pages in zip(query, query_rope, chosen, table, strict=True):
            slots = pages[positions // _PAGE] * _PAGE + positions % _PAGE
            k, k_rope = (x.flatten(0, 2).index_select(0, slots).float() for x in (key, key_rope))
            rows.append((SCALE * (q.float() @ k.T + q_rope.float() @ k_rope.T)).softmax(-1) @ k)
        return torch.stack(rows)

    seconds = _raced(bench, ours, loop, short=short)
    return _result(
        ours, seconds, Figure("time / at 8192", seconds["ours"] / seconds["short"], "<=", 1.3)
    )


def _indexer(bench: Bench) -> Measurement:
    ours = bench.launcher(_INDEXER, lengths=[1 << 15] * 8, q_lengths=1, heads=64)
    torch, (query, key, weights, table, *_) = importlib.import_module("torch"), _tensors(ours)

    def loop() -> Any:
        rows = []
        for q, own, pages in zip(query, weights, table, strict=True):
            keys = key.index_select(0, pages).flatten(0, 2).float()
            scores = own.float() @ (q.float() @ keys.T).relu_()
            rows.append((scores.double() - torch.arange(len(scores)) / 2**20).topk(_TOP_K)[1])
        return torch.stack(rows)[:, None]

    return _result(ours, _raced(bench, ours, loop))


def _indexer_prefill(bench: Bench) -> Measurement:
    ours = bench.launcher(_INDEXER, lengths=[1 << 14], q_lengths=1 << 14, heads=64)
    outputs, start = list[Any](), time.perf_counter()
    growth = machine.peak_growth(lambda: outputs.extend(ours()))
    seconds, extra = time.perf_counter() - start, max((growth or 0) - outputs[0].data_size, 0)
    return ours.measured(seconds, *[Figure("extra MiB", extra / 2**20, "<=", 512)] * bool(growth))


WORKLOADS = (
    Workload("sparse-decode", "2 x 128 heads x 2048 of 131072", _attention, needs_torch=True),
    Workload("indexer", "8 x 64 heads x 32768, top 2048", _indexer, needs_torch=True),
    Workload("indexer-prefill", "64 heads x 16384 tokens, top 2048", _indexer_prefill),
)
