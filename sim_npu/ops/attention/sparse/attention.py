"""Latent attention over the positions that a list selects, by the kernel of dense MLA."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard, UnsupportedError
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import Bits, mla_decode
from sim_npu.kernels.attention.sparse import peak_scores
from sim_npu.kernels.core.threads import in_threads
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.attention.sparse.layouts import CHECKS, Windowed, sample_lengths
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.attention.sparse.selection import AFTER_END, UNREAD, Selection
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import Require, Rules, T, Tensors, Work
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, taint, uninitialised
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Writes
from sim_npu.ops.define.rows import as_operand, padded, row_taint, to_numpy
from sim_npu.ops.define.samples import draw
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.buffer import bucket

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

    def _gather(self, requests: Requests, slots: np.ndarray) -> list[np.ndarray]:
        """The latents and rotary keys in these rows, and the values if they are other tensors."""
        key, *value = (requests.read(x, slots) for x in ("key", *["value"] * self._reads_value))
        has_rope = "keyRope" in requests.call
        return [key, requests.read("keyRope", slots) if has_rope else no_rope(key), *value]

    def _query(self, call: Call) -> list[np.ndarray]:
        query = call.array("query")
        return [query, call.array("queryRope") if "queryRope" in call else no_rope(query)]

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
        requests, heads, half = self.requests(call, plan), plan["heads"], call["query"].dtype.numpy
        queries = [x.reshape(-1, heads, x.shape[-1]) for x in self._query(call)]
        out = np.zeros((len(requests.rows), heads, LATENT), half)
        peaks, sums = np.zeros((2, len(out), heads), np.float32)
        block, scale = self.sparse_block_size, np.float32(self.scale_value)

        def attend(at: int) -> None:
            _, positions = Selection(requests, slice(at, at + 1), block).positions()
            if not len(positions):
                if seen := requests.visible[at]:
                    peaks[at], sums[at] = _NOTHING, self._empty_sum(plan["count"], seen)
                return
            size, count = bucket(len(positions), _PAGE), np.array([len(positions)], np.int32)
            slots = np.resize(requests.slots(requests.owner[at], positions), size)
            pools = [as_operand(rows) for rows in self._gather(requests, slots)]
            own = [padded(x[requests.rows[at], None], 1) for x in queries]
            kv, rope, *value = (_viewed(x, -1, _PAGE, 1, x.shape[1]) for x in pools)
            table = np.arange(size // _PAGE, dtype=np.int32)[None]
            options: dict[str, Any] = {"values": value[0]} if value else {}
            result, lse = mla_decode(
                own[0], own[1], kv, rope, table, count, scale=scale, return_lse=True, **options
            )
            out[at] = to_numpy(result)[0]
            if self.return_softmax_lse:
                keys = (_viewed(x, 1, *x.shape) for x in pools[:2])
                peaks[at] = np.asarray(peak_scores(*own, *keys, count, scale))[0]
                sums[at] = np.exp(np.asarray(lse)[0] - peaks[at])

        in_threads(attend, range(len(out)))
        grid = call["query"].shape[:-2]
        poison = row_taint(call, grid, query=grid, queryRope=grid)
        results = zip(self.outputs, (out, peaks, sums), strict=False)
        return {name: self._written(requests, data, 0, poison) for name, data in results}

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


def no_rope(rows: np.ndarray) -> np.ndarray:
    """Rotary parts for rows that have none. Zeros add nothing to any score."""
    return np.zeros((*rows.shape[:-1], ROPE), rows.dtype)


def _viewed(x: Bits, *shape: int) -> Bits:
    return Bits(x.array.reshape(shape), x.dtype)


def _differ(requests: Requests, slots: np.ndarray, width: int) -> bool:
    """It compares a few rows at a time, which stay in the cache."""
    slots = np.sort(slots)
    slots = slots[np.diff(slots, prepend=-1) > 0]  # Ten times sooner than `np.unique`.

    def part(first: int) -> bool:
        rows = (requests.read(x, slots[first : first + _CHECKED_ROWS]) for x in ("key", "value"))
        key, value = (each[:, :width].view(np.uint64) for each in rows)
        return not np.array_equal(key, value)

    return any(in_threads(part, range(0, len(slots), _CHECKED_ROWS)))
