"""Paged attention as every back end and the gradient see it: one problem, cut into tiles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..core.bits import Bits, Operand, narrow, rearrange, widen
from .pages import Layout, page_size

ScoreFn = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
"""`(scores, head, query, key) -> scores`, element by element. The indices broadcast."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    """How to attend when `q` and `kv` are int8. The rotary parts are never quantised.

    Attributes:
        qk_descale: float32 [H], multiplies each head's `q . kv`.
        pv_descale: float32 [H], multiplies each head's output.
        tile: probabilities are rounded to 127ths of the largest in each run of this many keys.
    """

    qk_descale: Any
    pv_descale: Any
    tile: int = field(metadata={"static": True})


class Queries(NamedTuple):
    """What each sequence has of its own. A row is one head of one of its G tokens."""

    q: Any  # [B, G * H, C]
    q_rope: Any  # [B, G * H, R], or None
    scale: Any  # float32 [B, G * H]
    bias: Any  # [B, G, W], or None

    def of(self, b: jax.Array) -> "Queries":
        return Queries(*(x if x is None else rearrange(x, lambda array: array[b]) for x in self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paged:
    """The arguments of `mla_decode`. It fills in defaults and these shapes for the back ends."""

    queries: Queries
    pools: tuple[Any, Any, Any]  # Latents; rotary keys or None; values, or None for the latents.
    table: Any  # [B, M]
    lengths: Any  # [B, G]
    first: Any  # [B, G], or None
    bias_start: Any  # [B]
    quant: Int8 | None
    score_fn: Any
    layout: Layout = field(metadata={"static": True})
    value_width: Any = field(metadata={"static": True})
    unrounded: bool = field(default=False, metadata={"static": True})

    @property
    def page(self) -> int:
        return page_size(self.pools[0], self.layout)

    @property
    def tokens(self) -> int:
        return self.lengths.shape[1]

    @property
    def heads(self) -> int:
        return self.queries.q.shape[1] // self.tokens

    @property
    def like(self) -> Operand:
        """The operand whose dtype and form the output takes."""
        return self.queries.q if self.queries.q_rope is None else self.queries.q_rope

    @property
    def out_dtype(self) -> Any:
        return jnp.float32 if self.unrounded else self.like.dtype

    def sound(self, b: jax.Array) -> jax.Array:
        """Whether the sequence stays inside its table and the pool."""
        pages, count = self.table[b], (self.lengths[b].max() - 1) // self.page + 1
        stray = (jnp.arange(len(pages)) < count) & ((pages < 0) | (pages >= self.pools[0].shape[0]))
        return (count <= len(pages)) & ~stray.any()

    def span(self, b: jax.Array) -> tuple[Any, jax.Array]:
        """The keys that any token of the sequence sees: from, and up to. None if it is unsound."""
        length = jnp.where(self.sound(b), self.lengths[b].max(), 0)
        if self.first is None:
            return 0, length
        first = self.first[b]
        return first.min(where=first < self.lengths[b], initial=length).clip(0), length

    def finished(self, out: jax.Array, lse: jax.Array) -> tuple[Bits, jax.Array]:
        """Rounds the whole batch's output, and makes that of unsound sequences NaN."""
        sound = jax.vmap(self.sound)(jnp.arange(len(out)))[:, None]
        out = jnp.where(sound[..., None], out, jnp.nan)
        return narrow(out, self.out_dtype), jnp.where(sound, lse, jnp.nan)

    def adjusted(self, b: jax.Array, own: Queries, scores: jax.Array, keys: jax.Array) -> jax.Array:
        """Adds the bias to scaled `scores` [G * H, T], then applies the score function."""
        if own.bias is not None:
            scores += jnp.repeat(window(widen(own.bias), self.bias_start[b], keys), self.heads, 0)
        if self.score_fn is None:
            return scores
        head = jnp.tile(jnp.arange(self.heads), self.tokens)[:, None]
        query = jnp.repeat(self.lengths[b] - 1, self.heads)[:, None]
        return jnp.broadcast_to(self.score_fn(scores, head, query, keys[None]), scores.shape)

    def masked(self, b: jax.Array, scores: jax.Array, keys: jax.Array) -> jax.Array:
        seen = keys < self.lengths[b][:, None]
        if self.first is not None:
            seen &= keys >= self.first[b][:, None]
        return jnp.where(jnp.repeat(seen, self.heads, axis=0), scores, -jnp.inf)


class Tiles:
    """All sequences' tiles of `size` keys as one list, so that work follows the keys in use."""

    def __init__(self, problem: Paged, size: int) -> None:
        self._problem, self._size = problem, size
        self._low, self._high = jax.vmap(problem.span)(jnp.arange(len(problem.table)))
        self._counts = jnp.maximum(-(-self._high // size) - self._low // size, 0)
        self._ends = jnp.cumsum(self._counts)
        self.count = self._ends[-1]

    def __getitem__(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """A tile's sequence, its keys, which of them are in use, and its pages.

        Past the end of the list, no key is in use.
        """
        table, page = self._problem.table, self._problem.page
        b = jnp.minimum((self._ends <= index).sum(), len(table) - 1)
        start = (index - self._ends[b] + self._counts[b] + self._low[b] // self._size) * self._size
        keys = start + jnp.arange(self._size, dtype=jnp.int32)
        used = (keys >= self._low[b]) & (keys < self._high[b])
        pages = jnp.take(table[b], start // page + jnp.arange(self._size // page), mode="clip")
        return b, keys, used, pages


def window(bias: jax.Array, first: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns [G, T]: the columns of `bias` [G, W], which begins at key `first`, or 0 outside."""
    column = keys - first
    inside = (column >= 0) & (column < bias.shape[1])
    return jnp.where(inside, jnp.take(bias, column, axis=1, mode="clip"), 0)
