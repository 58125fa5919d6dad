"""The computation that Compressor and KeyPool share: store each token's state, and pool them."""

import math
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.lengths import Spans, check_between, running_totals
from sim_npu.ops.cache.slots import REPEATED_SLOT, Cache
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table, ranks_within
from sim_npu.ops.compressor.steps import BAD_LENGTH, Runs, Step, most_entries, sample_step
from sim_npu.ops.define import Declared, Require, Rules, Shapes, T, Tensors, Work
from sim_npu.ops.define.indexing import take
from sim_npu.ops.define.params import Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, more, uninitialised
from sim_npu.ops.define.protocol import Arrays, Cost, Rows, Taint, Writes
from sim_npu.ops.define.rows import row_taint
from sim_npu.ops.define.samples import draw, paged_cache
from sim_npu.tensor.buffer import Data

UNWRITTEN_STATE = Check(
    "compressor.unwritten-state",
    "error",
    "An entry pools an earlier token whose state was never stored, or came from such memory.",
    "Give every earlier token of the entry to a call with the same cache and pages first.",
)
NULL_PAGE = Check(
    "compressor.null-page",
    "warning",
    "An entry pools an earlier token from page 0, where no state is ever stored.",
    "Keep a page until the last entry that pools its tokens is finished.",
)
STATE, TABLE = "stateCache", "stateBlockTable"


class Pooling(Declared):
    """A subclass says what a token's state is, and what becomes of the states of an entry."""

    cmp_ratio: int = param(4, Int(), "The tokens of an entry.")
    norm_eps: float = param(1e-6, Float(), "Added to the norm's mean square.")

    prefix, spaced = "compressor", (STATE,)
    checks = (
        *(BAD_LENGTH, POISONED_INDEX, TABLE_WIDTH, BLOCK_ID),
        *(UNWRITTEN_STATE, NULL_PAGE, REPEATED_SLOT),
    )
    work = Work(cube="4 * prod(lead) * hidden * width", kind="matmul")
    sizes = {"lengths": (262, 40), "q_lengths": 13, "hidden": 1024, "head_dim": 128}
    sizes |= {"block_size": 8, "packed": True}
    state_weights: ClassVar[tuple[str, ...]]
    """The inputs beside `x` that every token's state is made from."""

    @property
    def _runs(self) -> int:
        """How many runs of `cmp_ratio` tokens an entry pools."""
        return 1

    def _states(self, call: Call, x: Data, positions: np.ndarray) -> Data:
        raise NotImplementedError

    def _entries(self, call: Call, windows: Data, rows: np.ndarray) -> Rows:
        """These rows of the result, with any poison that is not in the windows."""
        raise NotImplementedError

    @property
    def _operands(self) -> Tensors:
        """The first inputs."""
        weight = T("width hidden")
        return {
            "x": T("*lead hidden"),
            "wkv": weight,
            "wgate": weight,
            STATE: T("blocks block_size 2*width", "float"),
            "ape": T("cmp_ratio width", "float"),
        }

    @property
    def outputs(self) -> Tensors:
        state = T(self._operands[STATE].axes, in_place=STATE)
        return {"cmpKv": T(f"*entries width/{self._runs}"), "stateCacheOut": state}

    def known_axes(self, shapes: Shapes) -> Sizes:
        x, ratio = shapes["x"], self.cmp_ratio
        if "cuSeqlens" not in shapes:
            return {"batch": x[0], "entries": (x[0], -(-math.prod(x[1:-1]) // ratio))}
        batch = shapes["cuSeqlens"][0] - 1
        return {"batch": batch, "entries": (most_entries(x[0], batch, ratio),)}

    @property
    def rules(self) -> Rules:
        layout = "x.rank == (3 if cuSeqlens is None else 2) and batch > 0"
        widths = f"width in ({128 * self._runs}, {512 * self._runs})"
        return [
            Require("ratio", "cmp_ratio in (2, 4, 8, 16, 32, 64, 128)", "Use one of those."),
            Require("layout", layout, "Pass totals from 0 with packed tokens, and only then."),
            "shapes",
            Require("head-dim", widths, "Make entries 128 or 512 wide."),
            Require("table-rows", "table_rows >= batch", "Give each request a row."),
        ]

    def _spans(self, plan: Sizes) -> Spans:
        return Spans(plan["batch"], plan["lead"][-1], "cuSeqlens", "seqused", from_zero=True)

    def _step(self, call: Call, plan: Sizes) -> Step:
        counts = self._spans(plan).used(call)
        starts = call.array("startPos").astype(np.int64) if "startPos" in call else 0 * counts
        reach = (self._runs - 1) * self.cmp_ratio
        return Step(starts * (counts > 0), counts, self.cmp_ratio, reach)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        spans, cache = self._spans(plan), Cache.of(call, STATE, nz=False)
        yield from spans.check(call, BAD_LENGTH)
        yield from check_between(call, BAD_LENGTH, "startPos", 0, active=spans.used(call) > 0)
        step, table = self._step(call, plan), call.array(TABLE)
        spare = 0, len(table) - plan["batch"]
        first = np.pad(step.oldest // cache.block_size, spare)
        lengths = np.pad(step.ends, spare) - first * cache.block_size
        pool = cache.blocks, cache.block_size
        for hazard in check_table(call, TABLE, table, lengths, *pool, first=first):
            yield hazard._replace(spoils=None)
        cache.note_reads(call, table, step.starts, step.oldest)
        yield from _check_history(call, cache, step.history)
        yield from _check_sharing(call, cache, step.tokens)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        step, cache = self._step(call, plan), Cache.of(call, STATE, nz=False)
        rows = self._spans(plan).firsts(call)[step.tokens.owner] + ranks_within(step.counts)
        call.followed.update(self.inputs)  # Their poison goes only into the rows that use them.
        if not len(rows):
            return {"stateCacheOut": cache.write(rows, np.zeros((0, cache.width), cache.dtype))}
        x = take(call.data("x").reshape(-1, plan["hidden"]), rows)
        states, lead = self._states(call, x, step.tokens.number), plan["lead"]
        poison = row_taint(call, lead, x=lead, **dict.fromkeys(self.state_weights, ()))
        poison = poison and Taint(poison.rows[rows], poison.origin)
        slots = _slots(call, cache, step.tokens)
        stored = cache.write(np.where(slots < cache.block_size, -1, slots), states, poison)
        return {"stateCacheOut": stored, **self._finish(call, plan, step, states, poison)}

    def _finish(
        self, call: Call, plan: Sizes, step: Step, states: Data, poison: Taint | None
    ) -> Writes:
        """The entries, from the new tokens' states and those of the cache before this call."""
        if not len(owner := step.entries.owner):
            return {}
        cache, index = Cache.of(call, STATE, nz=False), step.windows()
        slots, nothing = _slots(call, cache, step.history), np.repeat([0, -np.inf], plan["width"])
        earlier = cache.read(call, slots)
        known = states.__array_namespace__().vstack([earlier, states, nothing], dtype=np.float32)
        run = np.arange(index.shape[1]) // self.cmp_ratio  # Each has its own share of the channels.
        windows = known.reshape(len(known), 2, self._runs, -1)[index, :, run]
        rows = np.arange(len(owner))
        if "cuSeqlens" not in call:
            rows = owner * plan["entries"][1] + ranks_within(np.bincount(owner))
        entries = self._entries(call, windows, rows)
        for each, first in ((cache.taint(call, slots), 0), (poison, len(slots))):
            if each:
                hit = np.isin(index, first + np.flatnonzero(each.rows)).sum(axis=1) > 0
                joined = entries.taint.join(hit) if entries.taint else Taint(hit, each.origin)
                entries = entries._replace(taint=joined)
        return {"cmpKv": entries}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        moved = sum(call[slot].nbytes for slot in ("x", "wkv", "wgate", "cmpKv"))
        return Cost(self.work.flops(plan), moved + math.prod(plan["lead"]) * 8 * plan["width"])

    def _sample(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """`_operands`, the table and the lengths. Page 0 is left out, as engines do."""
        step, width = sample_step(size, self.cmp_ratio), self._runs * size.head_dim
        parts = [(2 * width, np.dtype(np.float32))]
        table, (cache,) = paged_cache(rng, step.ends, parts, block_size=size.block_size)
        lead = (step.counts.sum(),) if size.packed else (len(table), step.counts.max())
        wkv, wgate = (draw(rng, (width, size.hidden), dtype, x / size.hidden**0.5) for x in (1, 2))
        return {
            "x": draw(rng, (*lead, size.hidden), dtype),
            "wkv": wkv,
            "wgate": wgate,
            STATE: np.pad(np.nan_to_num(cache[:, :, 0]), ((1, 0), (0, 0), (0, 0))),
            "ape": draw(rng, (self.cmp_ratio, width), np.float32),
            TABLE: table + 1,
            "startPos": step.starts,
            **(
                {"cuSeqlens": running_totals(step.counts)}
                if size.packed
                else {"seqused": step.counts}
            ),
        }


def _slots(call: Call, cache: Cache, tokens: Runs) -> np.ndarray:
    column, row = np.divmod(tokens.number, cache.block_size)
    return call.array(TABLE)[tokens.owner, column].astype(np.int64) * cache.block_size + row


def _check_history(call: Call, cache: Cache, history: Runs) -> Iterator[Hazard]:
    slots = _slots(call, cache, history)
    null, poison = slots < cache.block_size, cache.taint(call, slots)
    faults = [(NULL_PAGE, TABLE, null, "is read from page 0")]
    if poison:
        faults += [
            (UNWRITTEN_STATE, STATE, poison.rows & ~null, f"is {uninitialised(poison.origin)}")
        ]
    for check, slot, wrong, what in faults:
        if wrong.any():
            b, position = (each[wrong] for each in history)
            problem = f"sequence {b[0]}, position {position[0]} {what}{more(len(np.unique(b)))}"
            yield check.found(call, f"{call.label(slot)}: {problem}")


def _check_sharing(call: Call, cache: Cache, tokens: Runs) -> Iterator[Hazard]:
    """One request may reuse a page, so that only its latest tokens stay. Two may not share it."""
    slots = _slots(call, cache, tokens)
    order = np.argsort(slots, kind="stable")
    slots, owner = slots[order], tokens.owner[order]
    shared = (np.diff(slots) == 0) & (np.diff(owner) != 0) & (slots[1:] >= cache.block_size)
    for at in np.flatnonzero(shared)[:1]:
        page, row = divmod(slots[at], cache.block_size)
        problem = f"sequences {owner[at]} and {owner[at + 1]} both write row {row} of page {page}"
        yield REPEATED_SLOT.found(call, f"{call.label(TABLE)}: {problem}")
