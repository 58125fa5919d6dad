"""The delta rule token by token, on states that stay in a pool. It serves decoding and drafts."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.core.bits import Bits, narrow
from sim_npu.kernels.core.programs import jit
from sim_npu.kernels.linear_attention.step import delta_rule_step
from sim_npu.ops.cache.tables import runs
from sim_npu.ops.define import Work, samples
from sim_npu.ops.define.indexing import put, take
from sim_npu.ops.define.poison import POISONED_INDEX, more
from sim_npu.ops.define.protocol import Arrays, Cost, Rows, Taint, Writes
from sim_npu.ops.define.rows import as_operand, map_rows
from sim_npu.ops.linear_attention.pools import SHARED_SLOT, STRAY_SLOT, UNWRITTEN_STATE, Pool
from sim_npu.ops.linear_attention.requests import (
    BAD_COUNT,
    BAD_LENGTHS,
    Requests,
    check_counts,
    check_entries,
)
from sim_npu.ops.linear_attention.rule import DeltaRule, Preparation
from sim_npu.reference import linear_attention as reference
from sim_npu.tensor.buffer import Data

MOST_TOKENS = 8
LONG_REQUEST = Check(
    "linear-attention.long-request",
    "error",
    f"A recurrent call has a request of more than {MOST_TOKENS} tokens, and stops in silence.",
    "Use the chunked call for prompts.",
)
MISSING_SLOT = Check(
    "state.missing-slot",
    "error",
    "A request has more tokens than slots, so the device takes the others from whatever follows.",
    "Give every token a slot to leave its state in.",
)
SLOTS, COUNTS = "ssmStateIndices", "numAcceptedTokens"


class _Served(NamedTuple):
    """The requests that have tokens, and those tokens."""

    requests: np.ndarray
    lengths: np.ndarray
    owner: np.ndarray
    """For each token, which of `requests` has it."""
    place: np.ndarray
    """For each token, how many of its request come before it."""
    rows: np.ndarray

    @classmethod
    def of(cls, requests: Requests) -> "_Served":
        at = np.flatnonzero(requests.lengths)
        owner, place = runs(lengths := requests.lengths[at])
        return cls(at, lengths, owner, place, requests.offsets[at][owner] + place)


class Recurrent(DeltaRule):
    """Its outputs are `out` and `stateOut`, which is the pool `state` itself."""

    spaced = strided = ("state",)
    checks: ClassVar[tuple[Check, ...]] = (
        *(BAD_LENGTHS, LONG_REQUEST, BAD_COUNT, STRAY_SLOT, SHARED_SLOT, UNWRITTEN_STATE),
        *(MISSING_SLOT, POISONED_INDEX),
    )
    sizes = {"lengths": (3, 1, 2), "key_heads": 1, "heads": 2, "depth": 128, "width": 128}
    work = Work(vector="7 * batch * tokens * heads * depth * width")
    skips: ClassVar[bool] = False
    """Whether the first request may start after token 0."""

    def long_request(self, call: Call) -> Check:
        return LONG_REQUEST

    def _entries(self, call: Call, served: _Served) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices into the slots: of each request's first state, and of each token's."""
        if SLOTS not in call:
            return served.requests, served.requests[served.owner]
        by_request = call[SLOTS].rank == 2
        firsts = (
            served.requests * call.dim(SLOTS, 1) if by_request else served.rows[served.place == 0]
        )
        accepted = call.array(COUNTS)[served.requests] if COUNTS in call else 1
        return firsts + accepted - 1, firsts[served.owner] + served.place

    def _slots(self, call: Call, served: _Served) -> list[np.ndarray]:
        """Where each request starts from, and where each token leaves its state."""
        entries = self._entries(call, served)
        return [call.array(SLOTS).ravel()[at] if SLOTS in call else at for at in entries]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        requests, source = self.requests(call), self.lengths_slot
        if source in call:
            yield from requests.check(
                call, source, plan["batch"] * plan["tokens"], skips=self.skips
            )
        served, pool = _Served.of(requests), _pool(call)
        label = call.label(source if source in call else "query")
        yield from _check_longest(call, self.long_request(call), label, served, MOST_TOKENS)
        most = served.lengths
        if SLOTS in call:
            by_request = call[SLOTS].rank == 2
            room = call.dim(SLOTS, -1) - (0 if by_request else requests.offsets[served.requests])
            yield from _check_longest(call, MISSING_SLOT, call.label(SLOTS), served, room)
            most = np.broadcast_to(room, most.shape) if by_request else most
        yield from check_counts(call, COUNTS, served.requests, most)
        yield from check_entries(call, SLOTS, np.concatenate(self._entries(call, served)))
        loads, stores = self._slots(call, served)
        owners = np.concatenate([served.requests, served.requests[served.owner]])
        for check in (pool.check_range, pool.check_owners):
            yield from check(SLOTS, owners, np.concatenate([loads, stores]))
        yield from pool.check_reads(served.requests, pool.parts(loads), "head")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        served, pool = _Served.of(self.requests(call)), _pool(call)
        loads, stores = self._slots(call, served)
        kept = len(stores) - 1 - np.unique(stores[::-1], return_index=True)[1]  # The last one wins.
        out, stored = self._advance(call, served, pool.read(pool.parts(loads)), kept)

        asks, writes, origin = self.poison(call, plan["batch"] * plan["tokens"])
        writes = writes[served.rows]
        if found := pool.taint(pool.parts(loads)):
            writes, origin = writes | found.rows[served.owner].any(axis=1), found.origin
        order = np.arange(len(writes))
        lost = np.maximum.accumulate(np.where(writes, order, -1)) >= order - served.place
        return {
            "out": Rows(served.rows, out, Taint(asks[served.rows] | lost, origin)),
            "stateOut": pool.write(pool.parts(stores[kept]), stored, Taint(lost[kept], origin)),
        }

    def _advance(
        self, call: Call, served: _Served, first: Data, kept: np.ndarray
    ) -> tuple[Data, Data]:
        """Every token's output, and the states after the tokens `kept`, as the pool holds them."""
        tokens = self.tokens(call)
        weights = [None if x is None else as_operand(x) for x in self.weights(call)]
        states = self.oriented(first).astype(np.float32, copy=False)
        xp = first.__array_namespace__()
        out = xp.empty((len(served.rows), *states.shape[1:3]), call["out"].dtype.numpy)
        stored = xp.empty((len(kept), *first.shape[1:]), first.dtype)
        target = np.full(len(out), len(kept))
        target[kept] = np.arange(len(kept))
        for place in range(served.lengths.max(initial=0)):
            now = np.flatnonzero(served.place == place)
            if place:
                goes_on = served.lengths[served.lengths >= place] > place
                states = take(states, np.flatnonzero(goes_on))
            rows = [take(x, served.rows[now]) for x in tokens]
            result, states = map_rows(_step, [states, *rows], self.preparation, weights, self.scale)
            out = put(out, now, result)
            if xp is np:  # One by one, they are copied only once.
                for at in np.flatnonzero(target[now] < len(kept)):
                    stored[target[now[at]]] = self.oriented(states[at])
            else:
                stored = put(stored, target[now], self.oriented(states))
        return out, stored

    def cost(self, call: Call, plan: Sizes) -> Cost:
        uses = plan["requests"] + plan["batch"] * plan["tokens"]
        return _pool(call).cost(super().cost(call, plan), uses)

    def draw_pooled(
        self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace, *, by_request: bool
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """All but the lengths' input, and the lengths. Each token has a slot of its own."""
        lengths = samples.lengths_array(size.lengths, "lengths")
        count, tokens, longest = len(lengths), int(lengths.sum()), int(lengths.max())
        shape = (count, longest) if by_request else (tokens,)
        slots = rng.permutation(np.prod(shape) + 1).astype(np.int32)
        arrays = self.draw_tokens(rng, dtype, size, batch=1, tokens=tokens, slots=len(slots))
        counts = rng.integers(1, 1 + (longest if by_request else lengths.clip(1)), count, np.int32)
        return arrays | {SLOTS: slots[1:].reshape(shape), COUNTS: counts}, lengths

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        offsets = self.exact_offsets(inputs)
        own = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        out, pool = reference.pooled_delta_rule(
            *self.exact_tokens(inputs),
            offsets,
            self.oriented(inputs["state"]).astype(float),
            inputs.get(SLOTS, own),
            inputs.get(COUNTS),
            scale=self.scale,
        )
        return out.reshape(self.output_shape(inputs)), self.oriented(pool)


def _pool(call: Call) -> Pool:
    """Slot 0 is vLLM's null block. But where no slots are given, it is the first request's own."""
    return Pool(call, "state", null=0 if SLOTS in call else None)


def _check_longest(
    call: Call, check: Check, label: str, served: _Served, most: np.ndarray | int
) -> Iterator[Hazard]:
    most = np.broadcast_to(most, served.lengths.shape)
    if (wrong := np.flatnonzero(served.lengths > most)).size:
        at = wrong[0]
        problem = (
            f"expected at most {max(most[at], 0)} tokens in request {served.requests[at]}, got "
            f"{served.lengths[at]}{more(wrong.size, 'request')}"
        )
        yield check.found(call, f"{label}: {problem}")


@jit
def _step(state: Bits, *rest: Any) -> tuple[Bits, jax.Array]:
    *tokens, steps, weights, scale = rest
    out, new = delta_rule_step(*Preparation.apply(steps, tokens, weights), state, scale=scale)
    return narrow(out, tokens[0].dtype), new
