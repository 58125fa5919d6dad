"""FlashAttentionScore on a card, where one program loops over all the tiles of one shape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sim_npu.kernels.attention.tile import attend_tile
from sim_npu.ops.attention.arrays import padded_indices, padded_mask
from sim_npu.ops.attention.flash.tiles import FEWEST_KEYS, Problem, Span, tile_shape
from sim_npu.ops.define.rows import resized
from sim_npu.tensor.buffer import Data, bucket

_FEWEST_TILES = 64


class CardProblem(Problem):
    """Its arrays are on a card, but for the lengths."""

    def first_hidden_row(self) -> tuple[int, int] | None:
        (hidden,) = self._over_tiles(_hidden_rows, (), [()], np.bool_)
        if not (rows := np.flatnonzero(np.asarray(hidden))).size:
            return None
        request = int(self.lengths[0].cumsum().searchsorted(rows[0], "right"))
        return request, rows[0] - self.lengths[0][:request].sum()

    def attend(self) -> list[Data]:
        operands = [resized([x], bucket(len(x), FEWEST_KEYS, 2))[0] for x in self._operands]
        given = operands, self.arrays.get("sink"), np.float32(self.p.scale), self.may_hide_rows
        heads = self.p.head_num
        rests = (heads, self.sizes["value_width"]), (heads,), (heads,)
        return self._over_tiles(_attend, given, rests, np.float32)

    def _over_tiles(
        self, kernel: Callable[..., Any], given: Any, rests: Sequence[tuple[int, ...]], dtype: Any
    ) -> list[Data]:
        """The results of `kernel`, whose rows have the shapes `rests`, for every query."""
        groups, tokens = defaultdict(list), int(self.lengths[0].sum())
        for span in self.spans():
            rows, _ = shape = tile_shape(len(span.stop), span.high - span.low)
            start, stop = (padded_indices(x, rows) for x in (span.start, span.stop))
            groups[shape].append(span._replace(start=start, stop=stop))
        mask = None if self.own_mask is None else padded_mask(self.own_mask, FEWEST_KEYS)
        results = [jnp.zeros((bucket(tokens, FEWEST_KEYS, 2), *rest), dtype) for rest in rests]
        for (_, keys), spans in groups.items():
            spare = spans[:1] * (bucket(len(spans), _FEWEST_TILES) - len(spans))
            stacked = Span(*(np.array(x, np.int32) for x in zip(*spans, *spare, strict=True)))
            results = _loop(kernel, keys, results, given, mask, stacked, len(spans))
        return list(resized(results, tokens))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _loop(
    kernel: Callable[..., Any],
    keys: int,
    results: list[jax.Array],
    given: Any,
    mask: jax.Array | None,
    spans: Span,
    count: int,
) -> list[jax.Array]:
    """Runs the first `count` of `spans`, which are padded to `keys` keys."""

    def step(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        span = Span(*(x[index] for x in spans))
        i, j = span.top + jnp.arange(len(span.stop)), span.low + jnp.arange(keys)
        hidden = ((j < span.start[:, None]) | (j >= span.stop[:, None]))[None]
        if mask is not None:
            own = mask.at[span.request % len(mask), :, i[:, None], j].get(mode="clip")
            hidden |= jnp.moveaxis(own, 2, 0) != 0
        at = jnp.where(i < span.end, span.row + i, len(results[0]))
        parts = kernel(given, hidden, at, span.key + j, j < span.high)
        return [x.at[at].set(part, mode="drop") for x, part in zip(results, parts, strict=True)]

    return lax.fori_loop(0, count, step, results)


def _hidden_rows(given: Any, hidden: jax.Array, *_: jax.Array) -> list[jax.Array]:
    return [hidden.all(axis=2).any(axis=0)]


def _attend(
    given: Any, hidden: jax.Array, queries: jax.Array, keys: jax.Array, inside: jax.Array
) -> tuple[jax.Array, ...]:
    """Attends the rows `queries` to those of the rows `keys` that are `inside` the tile."""
    (q, k, v), sinks, scale, may_hide_rows = given

    def take(x: jax.Array, at: jax.Array, kept: jax.Array) -> jax.Array:
        return jnp.where(kept[:, None, None], jnp.take(x, at, 0, mode="clip"), 0).astype("float32")

    # Padding may hold an earlier layer's undefined rows.
    asks, seen = (~(may_hide_rows & hidden.all(axis=axes)) for axes in ((0, 2), (0, 1)))
    operands = take(q, queries, asks), take(k, keys, inside & seen), take(v, keys, inside & seen)
    return attend_tile((*operands, sinks), hidden, scale)
