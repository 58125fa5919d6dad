"""The workload that writes to a paged cache."""

import numpy as np

from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Figure, Measurement
from sim_npu.ops.cache.reshape_and_cache import ReshapeAndCache
from sim_npu.runtime import Operation
from sim_npu.tensor import TensorDesc

_TOKENS, _BLOCK_SIZE, _WIDTHS = 8, 128, (512, 64)
_SMALL_POOL, _LARGE_POOL = 16 << 20, 2 << 30


class _Writer:
    """Whole gated launches, each to other slots of a pool that starts uninitialised."""

    def __init__(self, bench: Bench, pool_bytes: int, *, nz: bool) -> None:
        params = ReshapeAndCache(kv_cache_cfg="k_cache_v_cache_nz" if nz else "k_cache_v_cache")
        self.op = Operation(params, bench.device)
        key, value, *caches, _ = bench.launcher(params, lengths=[_TOKENS]).tensors
        blocks = pool_bytes // (2 * _BLOCK_SIZE * sum(_WIDTHS))
        descs = [TensorDesc(c.desc.dtype, (blocks, *c.shape[1:]), c.desc.format) for c in caches]
        self._tensors = [key, value, *map(bench.device.empty, descs)]
        self._capacity = blocks * _BLOCK_SIZE
        self._rng = np.random.default_rng(0)

    def __call__(self) -> None:
        slots = self._rng.choice(self._capacity, _TOKENS, replace=False).astype(np.int32)
        self.op(*self._tensors, self.op.device.tensor(slots))
        self.op.device.synchronize()


def _race(bench: Bench, layout: str) -> Measurement:
    small, large = (_Writer(bench, size, nz=layout == "NZ") for size in (_SMALL_POOL, _LARGE_POOL))
    seconds = bench.time(small=small, large=large)
    ratio = Figure(f"{layout} time / 16 MiB pool", seconds["large"] / seconds["small"], "<=", 1.2)
    return Measurement(seconds["large"], *large.op.cost(), [ratio])


def _write(bench: Bench) -> Measurement:
    nd, nz = _race(bench, "ND"), _race(bench, "NZ")
    slowdown = Figure("NZ time / ND", nz.seconds / nd.seconds, "<=", None)
    return Measurement(nd.seconds, nd.flops, nd.bytes, [*nd.figures, *nz.figures, slowdown])


WORKLOADS = (Workload("cache-write", "8 tokens into a 2 GiB pool, ND and NZ", _write),)
