"""DeepSeek-V3.2's indexer and sparse attention."""

import importlib
import time
from functools import partial
from typing import Any

from sim_npu.bench import machine
from sim_npu.bench.harness import SCALE, Bench, Workload
from sim_npu.bench.peers import to_torch
from sim_npu.bench.report import Measurement
from sim_npu.ops.attention.sparse.indexer import LightningIndexer
from sim_npu.ops.attention.sparse.operators import SparseFlashAttention
from sim_npu.ops.attention.sparse.requests import PAGED

_TOP_K, _PAGE = 2048, 128
_INDEXER = LightningIndexer(**PAGED, sparse_count=_TOP_K)  # type: ignore[arg-type]


def _attention(bench: Bench) -> Measurement:
    params = SparseFlashAttention(**PAGED, head_num=128, scale_value=SCALE)  # type: ignore[arg-type]
    at = partial(bench.launcher, params, q_lengths=1, top_k=_TOP_K)
    ours, short = at(lengths=[1 << 17] * 2), at(lengths=[1 << 13] * 2)
    torch = importlib.import_module("torch")
    query, key, _, chosen, query_rope, key_rope, table, *_ = map(to_torch, ours.inputs.values())

    def loop() -> Any:
        rows = []
        for q, q_rope, (positions,), pages in zip(query, query_rope, chosen, table, strict=True):
            slots = pages[positions // _PAGE] * _PAGE + positions % _PAGE
            k, k_rope = (x.flatten(0, 2).index_select(0, slots).float() for x in (key, key_rope))
            rows.append((SCALE * (q.float() @ k.T + q_rope.float() @ k_rope.T)).softmax(-1) @ k)
        return torch.stack(rows)

    return bench.race(ours, {"PyTorch": loop}, within={"at 8192": (short, 1.3)})


def _indexer(bench: Bench) -> Measurement:
    ours = bench.launcher(_INDEXER, lengths=[1 << 15] * 8, q_lengths=1, heads=64)
    torch = importlib.import_module("torch")
    query, key, weights, table, *_ = map(to_torch, ours.inputs.values())

    def loop() -> Any:
        rows = []
        for q, own, pages in zip(query, weights, table, strict=True):
            keys = key.index_select(0, pages).flatten(0, 2).float()
            scores = own.float() @ (q.float() @ keys.T).relu_()
            rows.append((scores.double() - torch.arange(len(scores)) / 2**20).topk(_TOP_K)[1])
        return torch.stack(rows)[:, None]

    return bench.race(ours, {"PyTorch": loop})


def _indexer_prefill(bench: Bench) -> Measurement:
    ours = bench.launcher(_INDEXER, lengths=[1 << 14], q_lengths=1 << 14, heads=64)
    start, memory = time.perf_counter(), machine.extra_memory(ours)
    return ours.measured(time.perf_counter() - start, *memory)


WORKLOADS = (
    Workload("sparse-decode", "2 x 128 heads x 2048 of 131072", _attention, needs_torch=True),
    Workload("indexer", "8 x 64 heads x 32768, top 2048", _indexer, needs_torch=True),
    Workload("indexer-prefill", "64 heads x 16384 tokens, top 2048", _indexer_prefill),
)
