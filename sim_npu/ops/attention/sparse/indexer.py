"""The lightning indexer: which positions each query will attend to."""

import math
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.attention.sparse import index_scores
from sim_npu.kernels.core.threads import in_threads
from sim_npu.ops.attention.sparse.requests import CHECKS, PAGED, WINDOW, Requests, Sparse
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.protocol import Arrays, Cost, Writes
from sim_npu.ops.define.rows import padded, row_taint
from sim_npu.ops.define.samples import draw
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.buffer import bucket

HUGE_COUNT = Check(
    "indexer.count",
    "error",
    "sparseCount is above 8192, which the device lets through.",
    "Lower it.",
)
_QUERIES, _FEWEST_KEYS, _MOST_KEYS = 16, 256, 4096
"""A tile. All heads' scores exist only for this much at a time: 16 MiB."""
_LENGTHS = (
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, "
    "Tensor? block_table=None"
)
_LAYOUTS = "str layout_query='BSND', str layout_key='BSND', int sparse_count=2048"


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the largest, falling. Ties go to the lower position, and NaN comes last."""
    bits = np.where(np.isnan(scores), -np.inf, scores + np.float32(0)).view(np.int32)
    falling = ~(bits ^ (bits >> 31 & 0x7FFFFFFF))
    ranks = falling.astype(np.int64) << 32 | np.arange(len(scores))
    kept = np.partition(ranks, count - 1)[:count] if count < len(ranks) else ranks
    return np.sort(kept) & 0x7FFFFFFF


class _Indexer(Sparse):
    sparse_count: int = param(2048, Int(), "How many positions each query keeps.")

    prefix, checks, spaced = "indexer", (*CHECKS, HUGE_COUNT), ("key", "keyDequantScale")
    work = Work(kind="indexer")
    sizes = {"lengths": (300, 40), "q_lengths": 2, "heads": 8, "block_size": 128}

    @property
    def outputs(self) -> Tensors:
        return {"sparseIndices": T(f"{self._rows} 1 sparse_count", "int32")}

    @property
    def rules(self) -> Rules:
        counts = "sparse_count > 0 and (sparse_count <= 2048 or sparse_count % 1024 == 0)"
        return [
            *super().rules,
            Require("count-steps", counts, "Above 2048, use a multiple of 1024."),
            Require("heads", "heads <= 64", "Split the heads, and add their scores yourself."),
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if self.sparse_count > 8192:
            yield HUGE_COUNT.found(call, f"has sparseCount {self.sparse_count}")
        yield from super().sanitize(call, plan)
        requests = self.requests(call, plan)
        for slot in requests.suspect(*self.spaced):
            keys = requests.keys * (requests.queries > 0)
            yield from requests.check_written(
                slot, np.arange(len(keys)).repeat(keys), ranks_within(keys)
            )

    def _scores(self, requests: Requests, own: slice) -> np.ndarray:
        """`[queries, the positions that the last sees]`, for some queries of one request."""
        call, rows, seen = requests.call, requests.rows[own], requests.visible[own.stop - 1]

        def by_query(slot: str) -> np.ndarray:
            return call.array(slot).reshape(-1, *call[slot].shape[call["query"].rank - 2 :])[rows]

        slots, height = ("query", "weights", "queryDequantScale"), bucket(len(rows))
        queries = [padded(by_query(slot), height) if slot in call else None for slot in slots]
        scores = np.empty((len(rows), seen), np.float32)
        for first in range(0, seen, _MOST_KEYS):
            at = requests.slots(
                requests.owner[own.start], np.arange(first, min(first + _MOST_KEYS, seen))
            )
            size = bucket(len(at), _FEWEST_KEYS)
            keys = (padded(requests.read(s, at), size) if s in call else None for s in self.spaced)
            part = np.asarray(index_scores(*queries, *keys))
            scores[:, first : first + len(at)] = part[: len(at), : len(rows)].T
        return scores

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        requests = self.requests(call, plan)
        shape, valued = (len(requests.rows), self.sparse_count), "sparseValues" in call
        chosen = np.full(shape, -1, np.int32)
        values = np.full(shape, -np.inf, call["query"].dtype.numpy) if valued else None

        def choose(own: slice) -> None:
            for at, scores in enumerate(self._scores(requests, own), own.start):
                best = _best(scores[: requests.visible[at]], self.sparse_count)
                chosen[at, : len(best)] = best
                if values is not None:
                    values[at, : len(best)] = scores[best]

        ends = requests.queries.cumsum().tolist()
        spans = zip([0, *ends], ends, strict=False)
        in_threads(
            choose,
            [slice(a, min(a + _QUERIES, b)) for s, b in spans for a in range(s, b, _QUERIES)],
        )
        grid = call["query"].shape[:-2]
        poison = row_taint(call, grid, query=grid, weights=grid, queryDequantScale=grid)
        writes = {"sparseIndices": self._written(requests, chosen, -1, poison)}
        if values is not None:
            writes["sparseValues"] = self._written(requests, values, -np.inf, poison)
        return writes

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """For requests as long as they can be."""
        keys, rows = self._reach(call, plan), math.prod(call["query"].shape[:-2])
        moved = plan["batch"] * keys * 128 * call["key"].dtype.numpy.itemsize
        moved += call["query"].nbytes + call["sparseIndices"].nbytes
        return Cost(rows * keys * plan["heads"] * (2 * 128 + 2), moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Values are small whole numbers, so that float32 ranks them exactly, with some ties."""
        arrays, lead = self._layout_sample(rng, size)
        query, key = (*lead["query"], size.heads), (*lead["key"], 1)
        int8 = "keyDequantScale" in self.inputs
        kind, half = (np.int8, np.float16) if int8 else (dtype, dtype)
        drawn = {
            "query": ((*query, 128), kind, (-20, 20) if int8 else (-2, 2)),
            "key": ((*key, 128), kind, (-20, 20) if int8 else (-2, 2)),
            "weights": (query, half, (-1, 3)),
            "queryDequantScale": (query, half, (1, 2)),
            "keyDequantScale": (key, half, (1, 3)),
        }
        numbers = {
            n: draw(rng, shape, np.int8, span).astype(t) for n, (shape, t, span) in drawn.items()
        }
        return {name: {**arrays, **numbers}[name] for name in self.inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        results = reference.indexer(inputs, self.sparse_count, causal=self.sparse_mode == 3)
        return results[: len(self.outputs)]


@register
class LightningIndexer(_Indexer):
    """Scores each visible key as the sum over heads of `weights * max(0, query . key)`.

    It gives the best positions in falling order of score, and then -1. Positions count from the
    request's first token, and ties go to the lower. Lengths are read from the device as it runs,
    so a replay sees new ones. `TND` rows after the last total are unwritten.
    """

    return_value: bool = param(False, Bool(), "Whether to give the scores too, padded with -inf.")

    modes = {
        "paged": PAGED | {"sparse_count": 128},
        "batched": {"sparse_count": 64, "sparse_mode": 0, "return_value": True},
        "packed": {"sparse_count": 64, "layout_query": "TND", "layout_key": "TND"},
    }
    torch = TorchCall(
        *(
            f"{space}::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, "
            f"{_LENGTHS}, {_LAYOUTS}, {WINDOW}, bool return_value=False) -> (Tensor, Tensor)"
            for space in ("npu", "_C_ascend")
        ),
        returns=("sparseIndices", "sparseValues"),
    )

    @property
    def inputs(self) -> Tensors:
        return {
            "query": T(f"{self._rows} heads 128"),
            "key": T(f"{self._keys} 1 128"),
            "weights": T(f"{self._rows} heads", ("query", "float")),
            **self._lengths,
        }

    @property
    def outputs(self) -> Tensors:
        values = {"sparseValues": T(f"{self._rows} 1 sparse_count")} if self.return_value else {}
        return {**super().outputs, **values}


@register
class QuantLightningIndexer(_Indexer):
    """LightningIndexer for int8 queries and keys.

    A key's score is its scale times the sum over heads of `float16(weights * queryDequantScale)`
    times `float16(max(0, query . key) / 1024)`.
    """

    query_quant_mode: int = param(0, Int(), "Must be 0: a scale for each token and head.")
    key_quant_mode: int = param(0, Int(), "Must be 0.")

    modes = {"paged": PAGED | {"sparse_count": 128}}
    torch = TorchCall(
        "npu::npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, "
        "Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, "
        f"int key_quant_mode, *, {_LENGTHS}, {_LAYOUTS}, {WINDOW}, int? query_dtype=None, "
        "int? key_dtype=None) -> Tensor",
        "_C_ascend::npu_lightning_indexer_quant(Tensor query, Tensor key, Tensor weights, "
        f"Tensor query_dequant_scale, Tensor key_dequant_scale, *, {_LENGTHS}, "
        f"int query_quant_mode=0, int key_quant_mode=0, {_LAYOUTS}, int sparse_mode=3) -> Tensor",
    )

    @property
    def inputs(self) -> Tensors:
        by_head = T(f"{self._rows} heads", "float16")
        return {
            "query": T(f"{self._rows} heads 128", "int8"),
            "key": T(f"{self._keys} 1 128"),
            **dict.fromkeys(("weights", "queryDequantScale"), by_head),
            "keyDequantScale": T(f"{self._keys} 1", "float16"),
            **self._lengths,
        }

    @property
    def rules(self) -> Rules:
        modes = Require("quant-modes", "query_quant_mode == key_quant_mode == 0", "Pass 0.")
        return [*super().rules, modes]
