"""What the two causal convolutions share: each request's history, followed by its tokens."""

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.core.bits import Bits, from_bits, narrow, widen
from sim_npu.kernels.core.programs import jit
from sim_npu.kernels.linear_attention.convolution import causal_conv1d
from sim_npu.ops.cache.tables import runs
from sim_npu.ops.define import Declared, Int, Require, Rules, Shapes, T, Text, Work, param, samples
from sim_npu.ops.define.indexing import put, take
from sim_npu.ops.define.poison import POISONED_INDEX, taint
from sim_npu.ops.define.protocol import Arrays, Cost, Rows, Taint, Writes
from sim_npu.ops.define.rows import as_operand, padded, to_numpy
from sim_npu.ops.define.unmodelled import only
from sim_npu.ops.linear_attention.pools import SHARED_SLOT, STRAY_SLOT, UNWRITTEN_STATE, Pool
from sim_npu.ops.linear_attention.requests import BAD_LENGTHS, Requests, check_entries, tiles
from sim_npu.tensor.buffer import Data, bucket

INTEGERS = ("int32", "int64")
EACH_REQUEST = T(
    "requests", INTEGERS, optional=True, shape_rule="requests", fix="Give each request one entry."
)
INPUTS = {
    "x": T("*batch tokens width", fix="Channels come last, in the weight and the pool too."),
    "weight": T("taps width"),
    "bias": T("width", optional=True),
    "convStates": T("slots kept width"),
    "queryStartLoc": replace(EACH_REQUEST, axes="requests+1"),
    "cacheIndices": EACH_REQUEST,
}
RULES: Rules = [
    Require("activation", "activation in ('', 'silu', 'swish')", "Leave it out for none."),
    Require("rank", "x.rank <= 3", "Pass [tokens, channels] or [batch, tokens, channels]."),
    Require("alignment", "width % 16 == 0", "Pad the channels."),
    Require("taps", "2 <= taps <= 4", "The weight is [taps, channels]."),
    Require("history", "kept >= taps - 1", "A slot holds all but the last token of a window."),
    only(
        "causal-conv1d.modelled-offsets",
        "with offsets for an x of rank 2",
        lambda call: "queryStartLoc" in call and call["x"].rank > 2 and "rank 3",
    ),
]


class Served(NamedTuple):
    """The requests that are not skipped, and for each of those what it needs."""

    requests: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray


class Convolution(Declared):
    """The computation, over rows z: for each request, `taps - 1` of history and then its tokens."""

    activation: str = param("", Text(), "`silu` or `swish` for SiLU, or empty for none.")
    null_block_id: int = param(0, Int(64), "A slot that marks padding, unless it is negative.")

    prefix = "causal-conv1d"
    spaced = strided = ("convStates",)
    checks: ClassVar[tuple[Check, ...]] = (
        BAD_LENGTHS,
        STRAY_SLOT,
        SHARED_SLOT,
        UNWRITTEN_STATE,
        POISONED_INDEX,
    )
    work = Work(vector="(2 * taps + 3) * prod(batch) * tokens * width")

    @property
    def skipped(self) -> tuple[int, ...]:
        """The slots that mark padding."""
        return (self.null_block_id,) if self.null_block_id >= 0 else ()

    def first_rows(self, call: Call, served: Served) -> np.ndarray:
        """The row of its slot at which each request's history starts, or -1 if it has none."""
        raise NotImplementedError

    def kept_rows(self, call: Call, served: Served) -> np.ndarray:
        """How many of its last rows of z each request leaves in its slot."""
        return np.full(len(served.requests), call.dim("weight", 0) - 1)

    def check_history(self, call: Call, served: Served) -> Iterator[Hazard]:
        """Looks at the input that `first_rows` reads."""
        raise NotImplementedError

    def output(self, call: Call, tokens: np.ndarray, y: Data, poison: Taint | None) -> Rows:
        return Rows(tokens, y, poison)

    def known_axes(self, shapes: Shapes) -> Sizes:
        x = shapes["x"]
        return {"batch": x[:-2]} | ({} if "queryStartLoc" in shapes else {"requests": x[0]})

    def _requests(self, call: Call) -> Requests:
        if "queryStartLoc" in call:
            return Requests.at(call.array("queryStartLoc"))
        return Requests.even(call.dim("x", 0), math.prod(call["x"].shape[1:-1]))

    def _wanted(self, call: Call, requests: Requests) -> Served:
        """Those that are not padding."""
        lengths = requests.lengths
        slots, wanted = np.arange(len(lengths)), lengths > 0
        if "cacheIndices" in call:
            slots = call.array("cacheIndices")
            for slot in self.skipped:
                wanted &= slots != slot
        at = np.flatnonzero(wanted)
        return Served(at, requests.offsets[at], lengths[at], slots[at])

    def _served(self, call: Call, wanted: Served) -> Served:
        """The device skips a slot outside the pool too."""
        if "convStates" not in call:
            return wanted
        inside = Pool(call, "convStates").holds(wanted.slots)
        return Served(*(each[inside] for each in wanted))

    def _history(self, call: Call, served: Served) -> tuple[np.ndarray, np.ndarray]:
        """Which of the served requests have a history, and its parts in the pool."""
        firsts = self.first_rows(call, served)
        at = np.flatnonzero(firsts >= 0)
        within = firsts[at, None] + np.arange(call.dim("weight", 0) - 1)
        return at, Pool(call, "convStates").parts(served.slots[at], within)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        requests = self._requests(call)
        if "queryStartLoc" in call:
            yield from requests.check(call, "queryStartLoc", plan["tokens"])
        yield from check_entries(call, "cacheIndices", np.flatnonzero(requests.lengths))
        if "convStates" in call:
            wanted, pool = self._wanted(call, requests), Pool(call, "convStates")
            yield from defined(pool.check_range("cacheIndices", wanted.requests, wanted.slots))
            served = self._served(call, wanted)
            yield from pool.check_owners("cacheIndices", served.requests, served.slots)
            yield from self.check_history(call, served)
            at, parts = self._history(call, served)
            yield from pool.check_reads(served.requests[at], parts, "row")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        served = self._served(call, self._wanted(call, self._requests(call)))
        x, before = call.data("x").reshape(-1, plan["width"]), plan["taps"] - 1
        owner, place = runs(served.lengths)
        tokens = served.starts[owner] + place
        stops = np.cumsum(served.lengths + before)
        starts = stops - served.lengths - before
        windows = starts[owner] + place  # The row of z at which each token's window starts.

        xp = x.__array_namespace__()
        z = xp.zeros((len(tokens) + before * len(stops), plan["width"]), x.dtype)
        z = put(z, windows + before, take(x, tokens))
        poisoned, origin = np.zeros(len(z), bool), ""
        if found := taint(call, "x", rows=len(x)):
            poisoned[windows + before], origin = found.rows[tokens], found.origin
        writes = {}
        if "convStates" in call:
            pool, (at, parts) = Pool(call, "convStates"), self._history(call, served)
            history = starts[at, None] + np.arange(before)
            z = put(z, history, pool.read(parts))
            if found := pool.taint(parts):
                poisoned[history], origin = found
            kept = self.kept_rows(call, served)
            keeper, row = runs(kept)
            left = (stops - kept)[keeper] + row
            parts = pool.parts(served.slots[keeper], row[:, None])
            writes["convStatesOut"] = pool.write(
                parts, take(z, left), Taint(poisoned[left], origin)
            )

        poison = Taint(poisoned[windows[:, None] + np.arange(plan["taps"])].any(axis=1), origin)
        if found := taint(call, "weight", "bias", rows=1):
            poison = found.join(poison.rows)
        y = take(self._convolved(call, z, before), windows)
        return {"y": self.output(call, tokens, y, poison), **writes}

    def _convolved(self, call: Call, z: Data, before: int) -> Data:
        """The result of every window of z, those that span two requests too. A card pads it."""
        weight, bias = (call.bits(name) if name in call else None for name in ("weight", "bias"))
        if not isinstance(z, np.ndarray):
            tile = as_operand(take(z, before + np.arange(bucket(len(z), 64, step=2))))
            history = as_operand(take(z, np.arange(before)))
            return from_bits(_convolve(tile, weight, bias, history, bool(self.activation)))
        y = np.empty_like(z[before:])
        for rows, size in tiles(0, len(y)):
            tile, history = padded(z[before:][rows], size), as_operand(z[rows.start :][:before])
            result = _convolve(tile, weight, bias, history, bool(self.activation))
            y[rows] = to_numpy(result)[: rows.stop - rows.start]
        return y

    def cost(self, call: Call, plan: Sizes) -> Cost:
        whole = super().cost(call, plan)
        if "convStates" not in call:
            return whole
        return Pool(call, "convStates").cost(whole, 2 * plan["requests"])


def defined(hazards: Iterator[Hazard]) -> Iterator[Hazard]:
    """For mistakes after which we know what the device does, so that they spoil nothing."""
    return (hazard._replace(spoils=()) for hazard in hazards)


@functools.partial(jit, static_argnums=4)
def _convolve(x: Bits, weight: Bits, bias: Bits | None, history: Bits, silu: bool) -> Bits:
    y, _ = causal_conv1d(widen(x), weight, bias, history)
    return narrow(jax.nn.silu(y) if silu else y, x.dtype)


def draw_requests(
    rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace, drafts: int = 0
) -> Arrays:
    """Requests on shuffled slots, none of which is slot 0."""
    lengths = samples.lengths_array(size.lengths, "lengths")
    count, width = len(lengths), size.width
    return {
        "x": samples.draw(rng, (int(lengths.sum()), width), dtype),
        "weight": samples.draw(rng, (size.taps, width), dtype, 0.5),
        "bias": samples.draw(rng, (width,), dtype),
        "convStates": samples.draw(rng, (count + 2, size.taps - 1 + drafts, width), dtype),
        "queryStartLoc": np.cumsum([0, *lengths], dtype=np.int32),
        "cacheIndices": 1 + rng.permutation(count + 1)[:count].astype(np.int32),
    }


def flat_arguments(inputs: Arrays) -> tuple[Any, Any, Any, Any, Any, Any]:
    """What the references take first: x as `[tokens, width]`, the weights, pool, offsets, slots."""
    x, weight = (inputs[name].astype(float) for name in ("x", "weight"))
    offsets = inputs.get("queryStartLoc", np.arange(len(x) + 1) * math.prod(x.shape[1:-1]))
    slots = inputs.get("cacheIndices")
    unused = np.zeros((len(offsets) + (0 if slots is None else slots.max()), *weight.shape))
    bias, pool = inputs.get("bias"), inputs.get("convStates", unused)
    bias = None if bias is None else bias.astype(float)
    return x.reshape(-1, x.shape[-1]), weight, bias, pool.astype(float), offsets, slots
