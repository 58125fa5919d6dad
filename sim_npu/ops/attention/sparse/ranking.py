"""What every indexer does: it scores the keys that each query sees, and keeps the best."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.attention.ranking import best_keys
from sim_npu.kernels.attention.sparse import index_scores
from sim_npu.kernels.core.threads import in_threads
from sim_npu.ops.attention.sparse.layouts import CHECKS, Sparse
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import Require, T, Tensors, Work
from sim_npu.ops.define.indexing import in_steps, put, take
from sim_npu.ops.define.protocol import Arrays, Cost, Taint, Writes
from sim_npu.ops.define.rows import as_operand, padded, row_taint
from sim_npu.ops.define.samples import draw
from sim_npu.tensor.buffer import Data, bucket

WIDTH = 128
HEADS = Require("heads", "heads <= 64", "Split the heads, and add their scores yourself.")
_QUERIES, _FEWEST_KEYS, _MOST_KEYS = 16, 256, 4096
"""A tile. All heads' scores exist only for this much at a time: 16 MiB."""
_CARD_SCORES = 1 << 27
"""The same on a card, unless one query alone has more: 512 MiB."""


class Ranking(NamedTuple):
    """A row for each query that a request owns."""

    chosen: Data
    """The best keys in falling order of score, and then -1."""
    scores: Data | None
    """Theirs in float32, and then -inf, if the call gives them."""


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the largest, falling. Ties go to the lower position, and NaN comes last."""
    bits = np.where(np.isnan(scores), -np.inf, scores + np.float32(0)).view(np.int32)
    falling = ~(bits ^ (bits >> 31 & 0x7FFFFFFF))
    ranks = falling.astype(np.int64) << 32 | np.arange(len(scores))
    kept = np.partition(ranks, count - 1)[:count] if count < len(ranks) else ranks
    return np.sort(kept) & 0x7FFFFFFF


def _by_query(call: Call) -> list[Data | None]:
    """The first operands of `index_scores`, with a row for each query."""
    lead = call["query"].rank - 2
    return [
        call.data(slot).reshape(-1, *call[slot].shape[lead:]) if slot in call else None
        for slot in ("query", "weights", "queryDequantScale")
    ]


class Indexer(Sparse):
    """Its outputs are `sparseIndices` and, if it has them, `sparseValues`."""

    prefix, spaced = "indexer", ("key", "keyDequantScale")
    checks: ClassVar[tuple[Check, ...]] = CHECKS
    work = Work(kind="indexer")
    sizes = {"lengths": (300, 40), "q_lengths": 2, "heads": 8, "block_size": 128}

    def _operands(self, *, int8: bool) -> Tensors:
        """The first inputs."""
        query, key, by_head = (
            f"{self._rows} heads {WIDTH}",
            f"{self._keys} 1",
            f"{self._rows} heads",
        )
        if not int8:
            weights = T(by_head, ("query", "float"))
            return {"query": T(query), "key": T(f"{key} {WIDTH}"), "weights": weights}
        return {
            "query": T(query, "int8"),
            "key": T(f"{key} {WIDTH}"),
            **dict.fromkeys(("weights", "queryDequantScale"), T(by_head, "float16")),
            "keyDequantScale": T(key, "float16"),
        }

    def _needs_keys(self, requests: Requests) -> np.ndarray:
        """The queries for which an uninitialised key is an error."""
        return requests.initialised

    def _poison(self, requests: Requests) -> Taint | None:
        grid = requests.call["query"].shape[:-2]
        return row_taint(requests.call, grid, query=grid, weights=grid, queryDequantScale=grid)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        requests = self.requests(call, plan)
        for slot in requests.suspect(*self.spaced):
            keys = np.zeros_like(requests.keys)
            np.maximum.at(keys, requests.owner, requests.visible * self._needs_keys(requests))
            yield from requests.check_written(
                slot, np.arange(len(keys)).repeat(keys), ranks_within(keys)
            )

    def _scores(self, requests: Requests, own: slice) -> np.ndarray:
        """`[queries, the positions that the last sees]`, for some queries of one request."""
        call, rows, seen = requests.call, requests.rows[own], requests.visible[own.stop - 1]
        height = bucket(len(rows))
        queries = [None if x is None else padded(x[rows], height) for x in _by_query(call)]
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

    def _rank(self, requests: Requests, count: int) -> Ranking:
        if requests.call.on_card:
            return self._rank_together(requests, count)
        chosen = np.full((len(requests.rows), count), -1, np.int32)
        valued = "sparseValues" in requests.call
        values = np.full(chosen.shape, -np.inf, np.float32) if valued else None

        def choose(own: slice) -> None:
            for at, scores in enumerate(self._scores(requests, own), own.start):
                best = _best(scores[: requests.visible[at]], count)
                chosen[at, : len(best)] = best
                if values is not None:
                    values[at, : len(best)] = scores[best]

        ends = requests.queries.cumsum().tolist()
        spans = zip([0, *ends], ends, strict=False)
        in_threads(
            choose,
            [slice(a, min(a + _QUERIES, b)) for s, b in spans for a in range(s, b, _QUERIES)],
        )
        return Ranking(chosen, values)

    def _rank_together(self, requests: Requests, count: int) -> Ranking:
        """On a card, a step takes many groups of queries. Each group shares its request's keys."""
        call, total = requests.call, len(requests.rows)
        chosen = jnp.full((total, count), -1, jnp.int32)
        values = jnp.full((total, count), -np.inf, jnp.float32)
        # One more query, which sees nothing, pads the groups.
        rows, visible, owner = (
            np.append(x, 0) for x in (requests.rows, requests.visible, requests.owner)
        )
        keys, heads = bucket(visible.max(), _FEWEST_KEYS, step=2), call.dim("query", -2)
        height = bucket(
            min(requests.queries.max(initial=0), _QUERIES, _CARD_SCORES // (4 * keys * heads))
        )
        firsts = np.flatnonzero(ranks_within(requests.queries) % height == 0)
        groups = (firsts[:, None] + np.arange(height)).clip(max=total)
        groups[owner[groups] != owner[groups[:, :1]]] = total
        groups, queries = groups[visible[groups].any(axis=1)], _by_query(call)
        for at in in_steps(groups, _CARD_SCORES // (keys * max(height * heads, WIDTH)), total):
            seen = visible[at].max(axis=1, keepdims=True)
            positions = np.arange(bucket(seen.max(), _FEWEST_KEYS, step=2))
            slots = requests.slots(owner[at[:, :1]], positions * (positions < seen))
            operands = [take(x, rows[at]) for x in queries] + [
                requests.read(x, slots.ravel()).reshape(*slots.shape, -1) if x in call else None
                for x in self.spaced
            ]
            bits = [None if x is None else as_operand(x) for x in operands]
            best, scores = best_keys(bits, visible[at], count=count)
            chosen, values = put(chosen, at, best), put(values, at, scores)
        return Ranking(chosen, values if "sparseValues" in call else None)

    def _results(self, requests: Requests, ranking: Ranking) -> Writes:
        call, poison = requests.call, self._poison(requests)
        writes = {"sparseIndices": self._written(requests, ranking.chosen, -1, poison)}
        if ranking.scores is not None:
            with np.errstate(over="ignore"):
                values = ranking.scores.astype(call["sparseValues"].dtype.numpy)
            writes["sparseValues"] = self._written(requests, values, -np.inf, poison)
        return writes

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """For requests as long as they can be."""
        keys = self._reach(call, plan)
        moved = plan["batch"] * keys * WIDTH * call["key"].dtype.numpy.itemsize
        moved += call["query"].nbytes + call["sparseIndices"].nbytes
        return Cost(query_rows(call) * keys * plan["heads"] * (2 * WIDTH + 2), moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Values are small whole numbers, so that float32 ranks them exactly, with some ties."""
        arrays, lead = self._layout_sample(rng, size)
        query, key = (*lead["query"], size.heads), (*lead["key"], 1)
        int8 = "keyDequantScale" in self.inputs
        kind, half = (np.int8, np.float16) if int8 else (dtype, dtype)
        drawn: dict[str, Any] = {
            "query": ((*query, WIDTH), kind, (-20, 20) if int8 else (-2, 2)),
            "key": ((*key, WIDTH), kind, (-20, 20) if int8 else (-2, 2)),
            "weights": (query, half, (-1, 3)),
            "queryDequantScale": (query, half, (1, 2)),
            "keyDequantScale": (key, half, (1, 3)),
        }
        numbers = {
            n: draw(rng, shape, np.int8, span).astype(t) for n, (shape, t, span) in drawn.items()
        }
        return self._drawn(arrays | numbers)
