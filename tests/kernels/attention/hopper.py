"""Problems for the Hopper kernel, with their answers in float64."""

import numpy as np

from sim_npu.kernels import mla_decode
from tests.helpers import SCALE

# The worst row's relative error, and the worst log-sum-exp's absolute one.
TOLERANCES = {"bfloat16": (6e-3, 1e-4), "float16": (8e-4, 1e-4)}


class Problem:
    """Peaked scores, shuffled pages, and rubbish wherever no token looks."""

    def __init__(self, dtype, heads, tokens, lengths, latent=512, page=128):
        rng, needs = np.random.default_rng(heads), [-(-length // page) for length in lengths]
        seen = np.maximum(np.int32(lengths)[:, None] - np.arange(tokens, dtype=np.int32)[::-1], 0)
        pool = np.full((sum(needs) + 2, page, 1, latent + 64), np.nan, dtype)
        q = (1.7 * rng.standard_normal((len(lengths), tokens, heads, latent + 64))).astype(dtype)
        table = np.full((len(lengths), max(needs) + 1), 10**6, np.int32)
        self.out, self.lse = np.zeros((*q.shape[:3], latent)), np.full(q.shape[:3], -np.inf)
        free = rng.permutation(len(pool))
        for b, (length, need) in enumerate(zip(lengths, needs, strict=True)):
            table[b, :need], free, j = free[:need], free[need:], np.arange(length)
            keys = rng.standard_normal((length, latent + 64), np.float32).astype(dtype)
            pool[table[b, j // page], j % page, 0] = keys
            for token in np.flatnonzero(seen[b]):
                own = keys[: seen[b, token]].astype(np.float64)
                scores = SCALE * q[b, token].astype(np.float64) @ own.T
                self.lse[b, token] = lse = np.logaddexp.reduce(scores, axis=1)
                self.out[b, token] = np.exp(scores - lse[:, None]) @ own[:, :latent]
        halves = [part for x in (q, pool) for part in np.split(x, [latent], axis=-1)]
        self.arguments, self.table, self.seen = (*halves, table, seen), table, seen

    def spoil(self, b):
        self.out[b] = self.lse[b] = np.nan

    def check(self, out, lse):
        most, most_lse = TOLERANCES[out.dtype.name]
        np.testing.assert_allclose(np.float64(lse), self.lse, rtol=0, atol=most_lse, strict=True)
        np.testing.assert_array_equal(np.isnan(out := np.float64(out)), np.isnan(self.out))
        error, size = np.linalg.norm(np.nan_to_num([out - self.out, self.out]), axis=-1)
        assert (error <= most * size).all(), (error / size.clip(1e-30)).max()


def decode(*arguments, backend=None):
    return mla_decode(*arguments, scale=SCALE, return_lse=True, backend=backend)
