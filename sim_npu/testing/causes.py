"""Explaining a wrong result of paged MLA, by making the usual mistakes in the reference."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from sim_npu.ops.define.samples import normal
from sim_npu.reference.attention import mla as oracle
from sim_npu.testing.comparison import compare

_STALE_SPREAD = 4.0
"""Of finite unused rows: enough for one of them to take over the softmax of some head."""


class Problem(NamedTuple):
    """The arguments of `kernels.mla_decode`, for an ND cache."""

    q: np.ndarray
    q_rope: np.ndarray
    kv: np.ndarray
    kv_rope: np.ndarray
    table: np.ndarray
    seen: np.ndarray
    scale: float

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The output and its log-sum-exp, with each token as a sequence of its own."""
        queries = (x.reshape(self.seen.size, *x.shape[-2:]) for x in self[:2])
        tables = self.table.repeat(self.seen.size // len(self.table), axis=0)
        arguments = *queries, self.kv, self.kv_rope, tables, self.seen.ravel()
        out, lse = oracle.paged(*arguments, scale=self.scale)
        return out.reshape(self.q.shape), lse.reshape(self.q.shape[:-1])

    def tamed(self, rng: np.random.Generator, *, rows: bool = True, entries: bool = True) -> Self:
        """With finite values in unused `rows`, and a spare page in unused table `entries`."""
        kv, kv_rope, table = self.kv.copy(), self.kv_rope.copy(), self.table.copy()
        if entries:
            table[table < 0] = np.setdiff1d(np.arange(len(kv)), table)[0]
        for cache in (kv, kv_rope) * rows:
            unused = np.isnan(cache)
            cache[unused] = normal(rng, (int(unused.sum()),), cache.dtype, _STALE_SPREAD)
        return self._replace(kv=kv, kv_rope=kv_rope, table=table)


def _mistakes(p: Problem) -> Iterator[tuple[str, Problem]]:
    size, (batch, width) = p.kv.shape[1], p.table.shape

    def seeing(seen: np.ndarray) -> Problem:
        return p._replace(seen=np.clip(seen, 0, width * size))

    yield "the length is one too short, so the last key is lost", seeing(p.seen - 1)
    yield "the length is one too long", seeing(p.seen + 1)
    yield "the length is rounded up to whole pages", seeing(-(-p.seen // size) * size)
    yield "the last, partial page is lost", seeing(p.seen // size * size)
    yield "the rotary part is ignored", p._replace(q_rope=0 * p.q_rope)
    in_order = np.arange(batch * width).reshape(batch, width) % len(p.kv)
    for table in (in_order, in_order[[0] * batch]):
        yield "the block table is ignored, and pages are read in order", p._replace(table=table)
    yield "every sequence reads the first one's pages", p._replace(table=p.table[[0] * batch])
    yield "every sequence has the first one's length", seeing(p.seen[[0] * batch])
    if p.seen.ndim == 2:
        yield "new tokens see those after them", seeing(p.seen[:, [-1] * p.seen.shape[1]])
    for limit in 2 ** np.arange(4, int(p.seen.max()).bit_length()):
        yield f"keys past {limit} are lost", seeing(np.minimum(p.seen, limit))


def _fitted_scale(p: Problem, got: np.ndarray) -> float:
    from scipy import optimize  # It is slow to import, and only a failure needs it.

    shortest = int(np.where(p.seen > 1, p.seen, np.inf).reshape(len(got), -1).min(1).argmin())
    own = slice(shortest, shortest + 1)
    one = p._replace(q=p.q[own], q_rope=p.q_rope[own], table=p.table[own], seen=p.seen[own])

    def distance(log: float) -> float:
        return float(np.square(one._replace(scale=np.exp(log)).solution()[0] - got[own]).sum())

    return float(np.exp(optimize.minimize_scalar(distance, bounds=np.log([1e-3, 2])).x))


def find(
    call: Callable[[Problem], list[np.ndarray]], tame: Problem, tolerance: float, *, offset: float
) -> str | None:
    """`tame` is the problem that failed, with nothing harmful in its unused rows and entries."""
    got = call(tame)[0].astype(np.float64)

    def explains(problem: Problem) -> bool:
        sound = problem.seen > 0  # What a sequence without keys gives is anyone's choice.
        want = problem.solution()[0][sound]
        return bool(sound.any()) and compare(got[sound], want, tolerance=tolerance).passed

    if explains(tame):
        return "unused cache rows or table entries reach the result, as when NaN is weighted by 0"
    if offset and not np.isfinite(got).all():
        return "the softmax overflows, as it does unless the largest score is subtracted first"
    if cause := next((text for text, problem in _mistakes(tame) if explains(problem)), None):
        return cause
    if np.isfinite(got).all() and explains(fitted := tame._replace(scale=_fitted_scale(tame, got))):
        return f"the scores are scaled by about {fitted.scale:.3g}, not by {tame.scale:.3g}"
    return "large scores lose digits, as they do in half precision" if offset else None
