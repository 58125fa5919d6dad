"""Grouped decode on both of its routes, against float64."""

import numpy as np
import pytest

from sim_npu.kernels import Bits
from sim_npu.kernels.attention.grouped import grouped_decode

SCALE, PAGE, KEY_HEADS, HEADS, WIDTH, VALUE_WIDTH = 0.5, 48, 2, 6, 32, 16


def bits(x):
    return Bits(x.view(f"u{x.itemsize}"), x.dtype)


def stored(pool, layout):
    """`pool` is [P, S, Hk, D]."""
    if layout == "rows":
        return bits(pool.reshape(*pool.shape[:2], -1))
    if layout == "heads":
        return bits(pool.swapaxes(1, 2).copy())
    return bits(pool.reshape(*pool.shape[:3], -1, 8).transpose(0, 2, 3, 1, 4).copy())


class Case:
    """Runs of keys in shuffled pages. Other rows hold NaN, and other entries of the table junk."""

    def __init__(self, runs, dtype, *, int8=False):
        rng, (self.start, self.stop) = np.random.default_rng(0), np.int32(runs).T
        self.q = rng.standard_normal((len(runs), HEADS, WIDTH)).astype(dtype)
        width = -(-self.stop.max() // PAGE) + 1
        self.table = rng.permutation(len(runs) * width).reshape(-1, width).astype(np.int32)
        shapes = [(self.table.size, PAGE, KEY_HEADS, n) for n in (WIDTH, VALUE_WIDTH)]
        self.pools, self.steps = [np.full(shape, np.nan, dtype) for shape in shapes], None
        for b, (start, stop) in enumerate(runs):
            self.table[b, : start // PAGE], self.table[b, -(-stop // PAGE) :] = -7, 10**6
            for pool in self.pools:
                pool[self.rows(b)] = rng.standard_normal(pool[self.rows(b)].shape)
        if int8:
            self.pools = [rng.integers(-128, 128, shape, np.int8) for shape in shapes]
            self.steps = [(rng.random((KEY_HEADS, 1, s[3])) / 50).astype(dtype) for s in shapes]

    def rows(self, b):
        j = np.arange(self.start[b], self.stop[b])
        return self.table[b, j // PAGE], j % PAGE

    def run(self, layout="rows"):
        pools = (stored(pool, layout) for pool in self.pools)
        steps = self.steps and tuple(map(bits, self.steps))
        found = grouped_decode(
            bits(self.q), *pools, self.table, self.start, self.stop, SCALE, steps
        )
        return [np.asarray(each) for each in found]

    def expected(self):
        out = np.zeros((len(self.q), HEADS, VALUE_WIDTH))
        lse = np.full(out.shape[:2], -np.inf)
        for b in np.flatnonzero(self.start < self.stop):
            own = [pool[self.rows(b)].astype(float) for pool in self.pools]
            for n, step in enumerate(self.steps or ()):
                own[n] = (own[n] * step[:, 0].astype(float)).astype(self.q.dtype).astype(float)
            k, v = (x.repeat(HEADS // KEY_HEADS, axis=1) for x in own)
            scores = SCALE * (self.q[b].astype(float) * k).sum(axis=2)
            lse[b] = np.logaddexp.reduce(scores)
            out[b] = np.einsum("jh,jhd->hd", np.exp(scores - lse[b]), v)
        return out, lse

    def check(self, layout="rows"):
        for got, want in zip(self.run(layout), self.expected(), strict=True):
            assert (got.dtype, got.shape) == (np.float32, want.shape)
            np.testing.assert_allclose(got, want, rtol=3e-5, atol=3e-5)


RUNS = [(0, 700), (0, 0), (100, 101), (300, 650), (9, 3), (0, 288)]


@pytest.mark.usefixtures("either_route")
def test_ragged_runs_and_a_bad_value_that_reaches_only_its_own_channel():
    case = Case(RUNS, np.float16)
    case.pools[1][case.table[3, 7], 5, 1, 2] = np.nan
    assert np.isnan(case.expected()[0]).sum() == HEADS // KEY_HEADS
    case.check()
