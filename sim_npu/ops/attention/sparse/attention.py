"""Latent attention over the positions that a list selects, by the kernel of dense MLA."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.errors import Check, Hazard, UnsupportedError
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import Bits, mla_decode
from sim_npu.kernels.attention.sparse import peak_scores
from sim_npu.kernels.core.bits import as_bits
from sim_npu.kernels.core.threads import in_threads
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.attention.sparse.layouts import CHECKS, Windowed, sample_lengths
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.attention.sparse.selection import AFTER_END, UNREAD, Selection
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import Require, Rules, T, Tensors, Work
from sim_npu.ops.define.indexing import in_steps, put, take
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, taint, uninitialised
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Writes
from sim_npu.ops.define.rows import as_operand, padded, row_taint
from sim_npu.ops.define.samples import draw
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.buffer import Data, bucket

IGNORED_VALUE = Check(
    "sparse-attention.ignored-value",
    "warning",
    "The value differs from the key, but the key's latents serve as values.",
    "Pass the key as the value.",
)
LATENT, ROPE = 512, 64
KEYS_AS_VALUES = 4
"""Up to this size of entry the device never reads the value."""
_PAGE, _CHECKED_ROWS = 128, 256
_GATHERED = 1 << 18
"""The rows of the cache that a card gathers at a time: 288 MiB."""
_NOTHING = -2e38
"""The largest score of a row that sees keys and selects none."""


class SelectedAttention(Windowed):
    """It reads a half-precision cache, unless a subclass gathers from another."""

    scale_value: float = param(1.0, Float(), "Multiplies the scores.")
    sparse_block_size: int = param(1, Int(), "How many consecutive positions an entry selects.")
    attention_mode: int = param(2, Int(), "Must be 2, which is not `torch_npu`'s default.")
    return_softmax_lse: bool = param(False, Bool(), "Whether to give the maxima and sums too.")
    head_num: int = param(0, Int(), "If not 0, the heads that the query must have.")
    fork: bool = param(False, Bool(), "Whether this is vLLM-Ascend's version.")

    prefix, spaced = "sparse-attention", ("key", "value", "keyRope")
    head_counts = "heads <= 64 or heads == 128"
    work = Work(kind="sparse_attention")
    checks = (*CHECKS, AFTER_END, UNREAD, IGNORED_VALUE)
    sizes = {"lengths": (300, 40), "q_lengths": 2, "top_k": 128, "block_size": 128}

    @property
    def outputs(self) -> Tensors:
        each = T(self._rows.replace("tokens", "1 tokens heads"), "float")
        statistics = ("softmaxMax", "softmaxSum") * self.return_softmax_lse
        return {
            "attentionOut": T(f"{self._rows} heads {LATENT}"),
            **dict.fromkeys(statistics, each),
        }

    @property
    def rules(self) -> Rules:
        sizes = "Use a power of two that divides the page size."
        return [
            *super().rules,
            Require("attention-mode", "attention_mode == 2", "Pass attention_mode=2."),
            Require("entry-size", "sparse_block_size in (1, 2, 4, 8, 16, 32, 64, 128)", sizes),
            Require(
                "paged-statistics",
                "fork or not return_softmax_lse or layout_key != 'PA_BSND'",
                "Only vLLM-Ascend's version gives them for a paged cache.",
            ),
            Require("heads", self.head_counts, "Pad or split the heads."),
            Require("head-count", "head_num in (0, heads)", "Correct headNum."),
            Require("entry-pages", "block_size % sparse_block_size == 0", sizes),
        ]

    @property
    def _reads_value(self) -> bool:
        return self.sparse_block_size > KEYS_AS_VALUES

    def _gather(self, requests: Requests, slots: np.ndarray) -> list[Data]:
        """The latents and rotary keys in these rows, and the values if they are other tensors."""
        key, *value = (requests.read(x, slots) for x in ("key", *["value"] * self._reads_value))
        has_rope = "keyRope" in requests.call
        return [key, requests.read("keyRope", slots) if has_rope else no_rope(key), *value]

    def _query(self, call: Call) -> list[Data]:
        query = call.data("query")
        return [query, call.data("queryRope") if "queryRope" in call else no_rope(query)]

    def _empty_sum(self, entries: int, visible: int) -> int:
        """The sum of weights of a row that sees keys and selects none."""
        return 1

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        requests, poison = (
            self.requests(call, plan),
            taint(call, "sparseIndices", rows=query_rows(call)),
        )
        used = requests.rows[(requests.visible > 0) & requests.initialised]
        if poison and (wrong := used[poison.rows[used]]).size:
            problem = f"row {wrong[0]} is {uninitialised(poison.origin)}"
            yield POISONED_INDEX.found(call, f"{call.label('sparseIndices')}: {problem}")
        key, value = call.buffer("key"), call.buffer("value" if "value" in call else "key")
        ignored = not self._reads_value and (key.root, key.offset) != (value.root, value.offset)
        call.followed.add("value")  # Unless it is read, its poison does not matter.
        suspects = requests.suspect("key", "keyRope", *["value"] * self._reads_value)
        told: set[str] = set()
        for first in range(0, len(requests.rows), _CHECKED_ROWS):
            own = slice(first, first + _CHECKED_ROWS)
            selection = Selection(requests, own, self.sparse_block_size)
            found = list(selection.check())
            if suspects or ignored:
                query, positions = selection.positions()
                owners, real = requests.owner[own][query], requests.initialised[own][query]
                for slot in suspects:
                    found += requests.check_written(slot, owners[real], positions[real])
                if ignored:
                    found += self._check_value(requests, requests.slots(owners, positions))
            yield from (hazard for hazard in found if hazard.finding.rule not in told)
            told |= {hazard.finding.rule for hazard in found}

    def _check_value(self, requests: Requests, slots: np.ndarray) -> Iterator[Hazard]:
        call, unread = requests.call, self.sparse_block_size <= KEYS_AS_VALUES
        if not _differ(requests, slots, LATENT if unread else call.dim("value", -1)):
            return
        if not unread:
            raise UnsupportedError(
                f"{self.name} {call.label('value')}: a value other than the key is not modelled "
                f"for entries of more than {KEYS_AS_VALUES} positions. Pass the key as the value."
            )
        yield IGNORED_VALUE.found(call, f"{call.label('value')}: is not the key")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        requests, heads = self.requests(call, plan), plan["heads"]
        queries = [x.reshape(-1, heads, x.shape[-1]) for x in self._query(call)]
        xp, count = jnp if call.on_card else np, len(requests.rows)
        results = [xp.zeros((count, heads, LATENT), queries[0].dtype)]
        if self.return_softmax_lse:  # These stand for a row that selects nothing.
            seen = requests.visible.tolist()
            peaks = [_NOTHING if each else 0 for each in seen]
            sums = [each and self._empty_sum(plan["count"], each) for each in seen]
            results += [
                xp.asarray(np.array(x, np.float32)[:, None].repeat(heads, 1)) for x in (peaks, sums)
            ]
        (self._together if call.on_card else self._one_by_one)(requests, queries, results)
        grid = call["query"].shape[:-2]
        poison = row_taint(call, grid, query=grid, queryRope=grid)
        named = zip(self.outputs, results, strict=True)
        return {name: self._written(requests, data, 0, poison) for name, data in named}

    def _one_by_one(self, requests: Requests, queries: list[Data], results: list[Data]) -> None:
        """Fills the rows of `results` that select something. A query's keys stay in the cache."""

        def attend(at: int) -> None:
            selection = Selection(requests, slice(at, at + 1), self.sparse_block_size)
            _, positions = selection.positions()
            if not len(positions):
                return
            size, count = bucket(len(positions), _PAGE), np.array([len(positions)], np.int32)
            slots = np.resize(requests.slots(requests.owner[at], positions), size)
            own = [padded(x[requests.rows[at], None], 1) for x in queries]
            for whole, part in zip(results, self._attend(requests, own, slots, count), strict=True):
                whole[at] = part[0]

        in_threads(attend, range(len(requests.rows)))

    def _together(self, requests: Requests, queries: list[Data], results: list[Data]) -> None:
        """The same on a card, which takes many queries at a time."""
        block, count = self.sparse_block_size, len(requests.rows)
        longest = min(
            requests.call.dim("sparseIndices", -1) * block, requests.visible.max(initial=0)
        )
        for at in in_steps(np.arange(count), _GATHERED // bucket(longest, _PAGE, step=2), count):
            own = slice(at[0], at[0] + len(at))
            query, positions = Selection(requests, own, block).positions()
            counts = np.bincount(query, minlength=len(at)).astype(np.int32)
            slots = np.zeros((len(at), bucket(counts.max(), _PAGE, step=2)), np.int64)
            owners = requests.owner[own][query]
            slots[query, ranks_within(counts)] = requests.slots(owners, positions)
            rows = [as_operand(take(x, requests.rows.take(at, mode="clip"))) for x in queries]
            parts = self._attend(requests, rows, slots.ravel(), counts)
            kept = np.where(counts, at, count)
            results[:] = [put(whole, kept, x) for whole, x in zip(results, parts, strict=True)]

    def _selected(self, requests: Requests) -> np.ndarray:
        """For each query that a request owns, the rows of the key that it selects, and then -1."""
        block, seen = self.sparse_block_size, requests.visible.max(initial=0)
        longest = min(requests.call.dim("sparseIndices", -1), -(-seen // block)) * block
        slots = np.full((len(requests.rows), bucket(longest, _PAGE, step=2)), -1, np.int32)
        for first in range(0, len(slots), _CHECKED_ROWS):
            own = slice(first, first + _CHECKED_ROWS)
            query, positions = Selection(requests, own, block).positions()
            places = query, ranks_within(np.bincount(query))
            slots[own][places] = requests.slots(requests.owner[own][query], positions)
        return slots

    def _attend(
        self, requests: Requests, queries: list[Bits], slots: np.ndarray, counts: np.ndarray
    ) -> list[Data]:
        """The outputs' rows. Each query sees the first `counts` of its equal share of `slots`."""
        rows, scale = self._gather(requests, slots), np.float32(self.scale_value)
        pools, xp = [as_operand(x) for x in rows], rows[0].__array_namespace__()
        kv, rope, *value = (_viewed(x, -1, _PAGE, 1, x.shape[1]) for x in pools)
        table = np.arange(len(slots) // _PAGE, dtype=np.int32).reshape(len(counts), -1)
        options: dict[str, Any] = {"values": value[0]} if value else {}
        result, lse = mla_decode(
            queries[0], queries[1], kv, rope, table, counts, scale=scale, return_lse=True, **options
        )
        out = xp.asarray(result.array).view(result.dtype)
        if not self.return_softmax_lse:
            return [out]
        keys = (_viewed(x, len(counts), -1, x.shape[1]) for x in pools[:2])
        peaks = xp.asarray(peak_scores(*queries, *keys, counts, scale))
        return [out, peaks, xp.exp(xp.asarray(lse) - peaks)]

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """For full lists."""
        keys = query_rows(call) * min(
            plan["count"] * self.sparse_block_size, self._reach(call, plan)
        )
        width = call.dim("query", -1) + ROPE * ("queryRope" in call)
        row = call.dim("key", -1) + ROPE * ("keyRope" in call)
        moved = keys * row * call["key"].dtype.numpy.itemsize
        moved += sum(call[slot].nbytes for slot in ("query", "sparseIndices", "attentionOut"))
        return Cost(2 * keys * plan["heads"] * (width + LATENT), moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        lengths, lead = self._layout_sample(rng, size)
        queries, keys = sample_lengths(size)
        lists = draw(rng, (*lead["query"], 1, size.top_k), np.int32, (-1, -1))
        owners = np.arange(len(keys)).repeat(queries)
        for row, (b, i) in enumerate(zip(owners, ranks_within(queries), strict=True)):
            seen = max(keys[b] - (queries[b] - 1 - i) * self._causal, 0)
            entries = rng.permutation(-(-seen // self.sparse_block_size))[: size.top_k]
            own = lists[row] if self.layout_query == "TND" else lists[b, i]
            own[0, : len(entries)] = entries
        spread = query_spread(self.scale_value, LATENT + ROPE)
        query = draw(rng, (*lead["query"], self.head_num or 16, LATENT + ROPE), dtype, spread)
        operands = self._operands(rng, query, (*lead["key"], 1))
        return self._drawn({**lengths, "sparseIndices": lists, **operands})

    def _operands(
        self, rng: np.random.Generator, query: np.ndarray, rows: tuple[int, ...]
    ) -> Arrays:
        key, rope = (draw(rng, (*rows, width), query.dtype) for width in (LATENT, ROPE))
        value = draw(rng, key.shape, key.dtype) if self._reads_value else key
        plain, turned = (x.copy() for x in np.split(query, [LATENT], axis=-1))
        return {"query": plain, "queryRope": turned, "key": key, "value": value, "keyRope": rope}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        options = self.scale_value, self.sparse_block_size
        results = reference.attention(inputs, *options, causal=self._causal)
        return results[: len(self.outputs)]

    def tolerance(self, descs: Any, output: str) -> Tolerance:
        return super().tolerance(descs, output) if output == "attentionOut" else Tolerance(2**-14)


def no_rope(rows: Data) -> Data:
    """Rotary parts for rows that have none. Zeros add nothing to any score."""
    return rows.__array_namespace__().zeros((*rows.shape[:-1], ROPE), rows.dtype)


def _viewed(x: Bits, *shape: int) -> Bits:
    return Bits(x.array.reshape(shape), x.dtype)


def _differ(requests: Requests, slots: np.ndarray, width: int) -> bool:
    """The host compares a few rows at a time, which stay in the cache."""
    slots = np.sort(slots)
    slots = slots[np.diff(slots, prepend=-1) > 0]  # Ten times sooner than `np.unique`.
    if requests.call.on_card:
        return any(
            _bits_differ(requests.read("key", at), requests.read("value", at), width)
            for first in slots[:1]
            for at in in_steps(slots, _GATHERED, first)
        )

    def part(first: int) -> bool:
        rows = (requests.read(x, slots[first : first + _CHECKED_ROWS]) for x in ("key", "value"))
        key, value = (each[:, :width].view(np.uint64) for each in rows)
        return not np.array_equal(key, value)

    return any(in_threads(part, range(0, len(slots), _CHECKED_ROWS)))


@partial(jax.jit, static_argnums=2)
def _bits_differ(key: jax.Array, value: jax.Array, width: int) -> jax.Array:
    return (as_bits(key).array[:, :width] != as_bits(value).array[:, :width]).any()
