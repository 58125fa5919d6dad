"""Un-absorbed prefill, which MultiLatentAttention and RingMLA tile and mask alike."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Rule, Stage, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.attention.dense import attend_dense, mask_bias
from sim_npu.ops.attention.overflows import lost_rows
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import more
from sim_npu.ops.define.protocol import Cost
from sim_npu.ops.define.samples import normal
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data

WIDTH, ROPE_WIDTH = 128, 64
OPERANDS = {"query": 128, "queryRope": 64, "key": 128, "keyRope": 64, "value": 128}
TILE = 128
"""The device skips keys by whole tiles of this size; masks do the rest."""
FOLD = 512
"""A "free" mask is a square of this side, laid over each diagonal block of a sequence."""
SKIP_EMPTY = "Skip the launch for an empty batch."

MaskKind = Literal["free", "swa", "causal"] | None
Lengths = tuple[np.ndarray, np.ndarray]
"""Each sequence's queries, and its keys."""


def overflow_check(name: str) -> Check:
    text = "A float16 score overflows. The device keeps scores in float16, so that row is NaN."
    return Check(name, "warning", text, "Scale the query down and qk_scale up, or use bfloat16.")


def first_wrong(lengths: Lengths, wrong: np.ndarray) -> Problem:
    """Describes the first sequence that is `wrong`."""
    b, (queries, keys) = wrong.argmax(), lengths
    return bool(wrong[b]) and f"{queries[b]} queries and {keys[b]} keys in sequence {b}"


def work_rule(name: str, lengths: Callable[[Call], Lengths], slot: str | None = None) -> Rule:
    def idle(call: Call) -> Problem:
        least = np.minimum(*lengths(call))
        return first_wrong(lengths(call), least < 0) or (not least.any() and "no such sequence")

    text = "no negative length, and a sequence with both queries and keys"
    return require(name, text, idle, SKIP_EMPTY, stage=Stage.PLAN, slot=slot)


@dataclass(frozen=True)
class Prefill:
    """The plan of a launch. Arrays have one entry a sequence, and no length is negative."""

    queries: np.ndarray
    keys: np.ndarray
    first_key: np.ndarray
    """The row of key 0, with keys viewed as `[rows, key heads, width]`."""
    heads: tuple[int, int]
    """Those of the query, and of the key."""
    scale: float
    mask: MaskKind
    window: int = 0

    @property
    def live(self) -> np.ndarray:
        return (self.queries > 0) & (self.keys > 0)

    @cached_property
    def owner(self) -> np.ndarray:
        """Each query's sequence."""
        return np.repeat(np.arange(len(self.keys)), self.queries)

    def reach(self, position: np.ndarray, sequence: Any = slice(None)) -> np.ndarray:
        """How many keys the query at `position` reads: under a mask, to the end of its tile."""
        keys = self.keys[sequence]
        if self.mask == "causal":
            return np.clip(position + 1 + (keys - self.queries[sequence]) // TILE * TILE, 0, keys)
        return np.minimum(keys, (position // TILE + 1) * TILE) if self.mask else keys

    @cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """From and up to which row of keys each query reads, even keys that a mask hides."""
        i, first = ranks_within(self.queries), self.first_key[self.owner]
        skipped = np.maximum(i // TILE + -self.window // TILE, 0) * TILE if self.window else 0
        return first + skipped, first + self.reach(i, self.owner)

    def _operands(self, call: Call, count: int = len(OPERANDS)) -> list[Data]:
        """The first `count` of them, as `[rows, heads, width]`."""
        rows = {slot: (self.heads["query" not in slot], width) for slot, width in OPERANDS.items()}
        return [call.data(slot).reshape(-1, *rows[slot]) for slot in list(rows)[:count]]

    def attend(self, call: Call, spoiled: Collection[int]) -> tuple[Data, Data]:
        """The output and the log-sum-exp, as `attend_dense` gives them but for overflows."""
        sound = self.live[self.owner] & ~np.isin(self.owner, list(spoiled))
        i, first, bias = ranks_within(self.queries), self.first_key[self.owner] * sound, None
        if self.mask == "free":
            bias = mask_bias(call.data("mask", (FOLD, FOLD)), i % FOLD, first + i // FOLD * FOLD)
        if self.mask == "swa":
            bias = mask_bias(call.data("mask"), i, first)
        start, stop = (bound * sound for bound in self._runs)
        operands = self._operands(call)
        out, lse = attend_dense(*operands, start=start, stop=stop, scale=self.scale, bias=bias)
        lost = self._overflows(call)
        return filled(out, lost, np.nan), filled(lse, lost, np.nan)

    def _overflows(self, call: Call) -> np.ndarray:
        """`[tokens, heads]`: the rows that the device loses by keeping scores in float16."""
        # The causal kernel alone keeps its scores in float32.
        is_half = self.mask != "causal" and call["query"].dtype is DType.FLOAT16
        if not (is_half and np.isfinite(self.scale)):
            return np.zeros((len(self.owner), self.heads[0]), bool)
        parts = self._operands(call, 4)
        return lost_rows(parts[:2], parts[2:], *self._runs, self.scale)

    def check_scores(self, call: Call, check: Check) -> Iterator[Hazard]:
        if len(lost := np.argwhere(self._overflows(call))):
            problem = (
                f"token {lost[0, 0]}, head {lost[0, 1]} is NaN{more(len(lost), 'row')}, since its "
                "dot product with a key overflows: float16 ends at 65504"
            )
            yield check.found(call, f"{call.label('query')}: {problem}")

    def cost(self, call: Call) -> Cost:
        pairs = 0
        if self.queries.sum() <= call.dim("query", 0):
            pairs = int(np.maximum(self._runs[1] - self._runs[0], 0).sum())
        moved = (s.name for s in call.signature.slots.values() if not s.host and s.name != "mask")
        flops = 2 * self.heads[0] * (2 * WIDTH + ROPE_WIDTH) * pairs
        return Cost(flops, sum(call[slot].nbytes for slot in moved))


def draw_operands(
    rng: np.random.Generator,
    dtype: np.dtype,
    lengths: Lengths,
    heads: tuple[int, int],
    scale: float,
) -> dict[str, np.ndarray]:
    """A sample's queries, keys and values, packed."""
    spreads, operands = (query_spread(scale, WIDTH + ROPE_WIDTH), 1.0), {}
    for slot, width in OPERANDS.items():
        side = "query" not in slot
        shape = int(lengths[side].sum()), heads[side], width
        operands[slot] = normal(rng, shape, dtype, spreads[side])
    return operands
