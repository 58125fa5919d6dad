"""The delta rule over whole prompts, each from a state of its own to a new one."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.core.bits import Bits, aligned_empty, from_bits, narrow
from sim_npu.kernels.core.programs import jit
from sim_npu.kernels.core.threads import in_threads
from sim_npu.kernels.linear_attention.chunked import XLA_OPTIONS, delta_rule
from sim_npu.ops.define import Tolerance, Work
from sim_npu.ops.define.indexing import in_steps, put, take
from sim_npu.ops.define.poison import more, taint, uninitialised
from sim_npu.ops.define.protocol import Arrays, Taint, Write, Writes
from sim_npu.ops.define.rows import as_operand, leading, padded, to_numpy, written
from sim_npu.ops.linear_attention.pools import UNWRITTEN_STATE
from sim_npu.ops.linear_attention.requests import tiles
from sim_npu.ops.linear_attention.rule import DeltaRule, Preparation
from sim_npu.reference import linear_attention as reference
from sim_npu.tensor import DType, TensorDesc
from sim_npu.tensor.buffer import Data

_HEADS_AT_ONCE = 8
"""Heads are independent, so groups of them go to different threads."""
_CARD_TOKENS = 8192
"""The tokens of all requests that a card takes at a time, padding included."""


class Chunked(DeltaRule):
    """Its outputs are `out` and, if it has that, `finalState`. The input `state` is not changed."""

    checks: ClassVar[tuple[Check, ...]] = (UNWRITTEN_STATE,)
    sizes = {"lengths": (70, 1, 45), "key_heads": 1, "heads": 2, "depth": 128, "width": 128}
    work = Work(cube="batch * tokens * heads * (6 * depth * width + 128 * (depth + width))")

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if found := taint(call, "state"):
            wrong = np.flatnonzero(found.rows & (self.requests(call).lengths > 0))
            if wrong.size:
                problem = (
                    f"{call.label('state')}: request {wrong[0]} starts from "
                    f"{uninitialised(found.origin)}{more(wrong.size, 'request')}"
                )
                yield UNWRITTEN_STATE.found(call, problem, ())

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        offsets = self.requests(call).offsets.tolist()
        count, shape = plan["batch"] * plan["tokens"], (plan["heads"], plan["width"], plan["depth"])
        if "state" in call:
            states = _converted(self.oriented(call.data("state")), np.float32)
        else:
            states = (jnp if call.on_card else np).zeros((len(offsets) - 1, *shape), np.float32)

        # A product would carry a NaN back to earlier tokens, so poison starts a run of its own.
        asks, writes, origin = self.poison(call, count)
        lost, edges = np.zeros(len(states), bool), []
        if found := taint(call, "state"):
            lost, origin = found
        for b, (start, stop) in enumerate(pairwise(offsets)):
            sound = start if lost[b] else start + int(np.append(writes[start:stop], True).argmax())
            asks[sound:stop], lost[b] = True, lost[b] or sound < stop
            edges.append([*tiles(start, sound), *tiles(sound, stop)])

        advance = self._advance_together if call.on_card else self._advance
        out, states = advance(call, edges, states, offsets[-1])
        is_whole = len(out) == count and not asks.any()
        results: dict[str, Write] = {"out": out if is_whole else leading(out, Taint(asks, origin))}
        if "finalState" in self.outputs:
            final = _converted(self.oriented(states), call["finalState"].dtype.numpy)
            results["finalState"] = written(final, Taint(lost, origin) if lost.any() else None)
        return results

    def _advance(
        self, call: Call, runs: list[list[tuple[slice, int]]], states: Data, count: int
    ) -> tuple[Data, Data]:
        """`count` output rows, and what each request's `runs` make of its one of `states`."""
        tokens, weights, steps = self.tokens(call), self.weights(call), self.preparation
        heads, key_heads = states.shape[1], self.axes(call)["key_heads"]
        out = aligned_empty((count, *states.shape[1:3]), call["out"].dtype.numpy)
        groups = key_heads // math.gcd(key_heads, max(_HEADS_AT_ONCE * key_heads // heads, 1))

        def advance(item: tuple[int, int]) -> None:
            b, group = item

            def own(x: np.ndarray, axis: int = 1) -> np.ndarray:
                return np.split(x, groups, axis)[group]

            state = own(states[b], 0)
            gates = [None if x is None else as_operand(own(x, 0)) for x in weights]
            for rows, size in runs[b]:
                tile = [None if x is None else padded(own(x[rows]), size) for x in tokens]
                used = rows.stop - rows.start
                result, state = _tile(steps, tile, gates, state, used, self.scale)
                own(out[rows])[...] = to_numpy(result)[:used]
            own(states[b], 0)[...] = state

        in_threads(advance, [*np.ndindex(len(runs), groups)])
        return out, states

    def _advance_together(
        self, call: Call, runs: list[list[tuple[slice, int]]], states: Data, count: int
    ) -> tuple[Data, Data]:
        """The same on a card, where requests take their next runs side by side, if of one size."""
        tokens, states = jax.tree.map(jnp.asarray, (self.tokens(call), states))
        spare = max(math.prod(call["out"].shape[:-2]), len(runs))  # No token or request has it.
        gates = [None if x is None else as_operand(x) for x in self.weights(call)]
        out = jnp.zeros((count, *states.shape[1:3]), call["out"].dtype.numpy)
        turns = defaultdict(list)
        for b, own in enumerate(runs):
            for turn, (rows, size) in enumerate(own):
                turns[turn, size].append((b, rows.start, rows.stop))
        for (_, size), listed in sorted(turns.items()):
            for step in in_steps(np.array(listed), _CARD_TOKENS // size, spare):
                requests, starts, stops = step.T
                at = starts[:, None] + np.arange(size)
                at[at >= stops[:, None]] = spare
                tile = [None if x is None else as_operand(take(x, at)) for x in tokens]
                result, last = _tiles(
                    self.preparation,
                    tile,
                    gates,
                    take(states, requests),
                    stops - starts,
                    self.scale,
                )
                out, states = put(out, at, from_bits(result)), put(states, requests, last)
        return out, states

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        initial = self.oriented(inputs["state"]).astype(float) if "state" in inputs else None
        offsets = self.exact_offsets(inputs)
        out, final = reference.delta_rule(
            *self.exact_tokens(inputs), offsets, initial, scale=self.scale
        )
        return [out.reshape(self.output_shape(inputs)), self.oriented(final)][: len(self.outputs)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        """A key that is rounded the other way changes the state by about as much as itself."""
        least = Tolerance.of_rounding(
            descs["query"].dtype if self.preparation.rounds else DType.FLOAT
        )
        return max(super().tolerance(descs, output), least)


def _converted(x: Data, dtype: Any) -> Data:
    """On the host, as a contiguous copy."""
    return x.astype(dtype, order="C") if isinstance(x, np.ndarray) else x.astype(dtype)


@partial(jit, xla=XLA_OPTIONS)
def _tile(
    steps: Preparation,
    tokens: list[Any],
    weights: list[Bits | None],
    state: jax.Array,
    used: int,
    scale: float,
) -> tuple[Bits, jax.Array]:
    """Rows beyond those `used` are zeros, which write nothing but would still decay."""
    q, k, v, g, beta = steps.apply(tokens, weights)
    g = jnp.where(jnp.arange(len(g))[:, None, None] < used, g, 0)
    out, state = delta_rule(q, k, v, g, beta, state, scale=scale)
    return narrow(out, tokens[0].dtype), state


@jit
def _tiles(*arguments: Any) -> tuple[Bits, jax.Array]:
    """`_tile` for several sequences at once."""
    return jax.vmap(_tile, (None, 0, None, 0, 0, None))(*arguments)
