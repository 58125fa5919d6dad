"""The attention workloads."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from sim_npu import kernels
from sim_npu.bench import machine, peers
from sim_npu.bench.harness import SCALE, Bench, Launcher, Workload, mla
from sim_npu.bench.report import Figure, Measurement
from sim_npu.bench.timing import interleave
from sim_npu.runtime import Operation
from sim_npu.tensor import host_tensor

_RAGGED = [int(900 * math.exp(NormalDist().inv_cdf((5 * b % 16 + 0.5) / 16))) for b in range(16)]
"""The 16 quantiles of a log-normal distribution with median 900 and sigma 1, out of order."""
_LIGHT = [4096] * 16
"""With 16 heads, the workload in which loading keys weighs most."""
_ROUNDED_SCORES = 2**-4
"""How far, as a whole, a peer may be that rounds its scores to bfloat16."""
_POOL_BLOCKS = {"16 MiB": 114, "2 GiB": 14564}


def _decode(heads: int, bench: Bench, **sizes: Any) -> Measurement:
    ours = bench.launcher(mla(heads), **sizes)
    rivals = {
        f"{name} in {dtype}": peers.torch_decode(ours.inputs, SCALE, dtype, tuned=tuned)
        for name, tuned in (("PyTorch", False), ("tuned PyTorch", True))
        for dtype in peers.dtypes(bench.dtype) * bench.peers
    }
    return bench.race(ours, rivals, least=1.2, error=_ROUNDED_SCORES)


def _causal(bench: Bench, tokens: int) -> Launcher:
    params = mla(16, kv_head_num=16, calc_type="prefill", mask_type="causal_mask")
    return bench.launcher(params, lengths=[tokens])


def _prefill(bench: Bench) -> Measurement:
    ours = _causal(bench, 2048)
    dtypes = peers.dtypes(bench.dtype) * bench.peers
    rivals = {f"PyTorch in {x}": peers.torch_prefill(ours.inputs, 16, SCALE, x) for x in dtypes}
    return bench.race(ours, rivals, least=1.5, error=_ROUNDED_SCORES)


def _variant(label: str, most: float, bench: Bench, q_lengths: int = 1, **mode: Any) -> Measurement:
    ours = bench.launcher(mla(16, **mode), lengths=_LIGHT, q_lengths=q_lengths)
    return bench.race(ours, within={label: (bench.launcher(mla(16), lengths=_LIGHT), most)})


def _pool(bench: Bench) -> Measurement:
    small, large = (
        bench.launcher(mla(16), lengths=[1024] * 8, blocks=blocks)
        for blocks in _POOL_BLOCKS.values()
    )
    return bench.race(large, within={"16 MiB pool": (small, 1.2)})


def _smallest(bench: Bench) -> Measurement:
    ours = bench.launcher(mla(8), lengths=[1])
    *halves, table, lengths = ours.inputs.values()
    bits = [kernels.Bits(array.view(np.uint16), array.dtype) for array in halves]
    arrays = jax.device_put([*bits, table, lengths], bench.device.jax_device)
    seconds = bench.time(
        ours=ours, bare=lambda: kernels.mla_decode(*arrays, scale=SCALE).array.block_until_ready()
    )
    added = 1e6 * (seconds["ours"] - seconds["bare"])
    return ours.measured(seconds["ours"], Figure("µs over the bare kernel", added, "<=", 200))


def serving_steps(steps: int = 300) -> Iterator[np.ndarray]:
    """The lengths of a batch that wanders between 1 and 64 while its sequences grow."""
    rng, lengths = np.random.default_rng(0), np.empty(0, np.int32)
    for step in range(steps):
        swing = 32.5 - 34 * np.cos(4 * np.pi * step / steps) + rng.integers(-3, 4)
        batch = int(np.clip(swing, 1, 64))
        staying = rng.permutation(lengths)[:batch] + 1
        joining = rng.integers(1, 20 + 5 * step, batch - len(staying))
        lengths = np.concatenate([staying, joining]).astype(np.int32)
        yield lengths


def _serving(bench: Bench) -> Measurement:
    device, rng = bench.device, np.random.default_rng(0)
    pool = bench.launcher(mla(16), lengths=[128] * 64, blocks=64)
    op, total = Operation(mla(16), device), np.zeros(2, int)
    jax.clear_caches()
    start = time.perf_counter()
    with machine.compilations() as compiled:
        for lengths in serving_steps():
            table = rng.integers(0, 64, (len(lengths), lengths.max() // 128 + 1), np.int32)
            queries = [
                device.tensor(pool.inputs[s][: len(lengths)]) for s in ("query", "queryRope")
            ]
            op(*queries, *pool.tensors[2:4], device.tensor(table), host_tensor(lengths))[0].numpy()
            total += op.cost()
    figure = Figure("compilations", len(compiled), "<=", 12)
    return Measurement(time.perf_counter() - start, int(total[0]), int(total[1]), [figure])


def _tenfold(launcher: Callable[[Bench, int], Launcher], usual: int, bench: Bench) -> Measurement:
    small, large = launcher(bench, usual), launcher(bench, 10 * usual)
    memory = machine.extra_memory(large)  # Compilation counts too.
    small()
    seconds = interleave({"small": small, "large": large}, min(bench.rounds, 2), warm_up=False)
    arithmetic = large.op.cost().flops / small.op.cost().flops
    growth_in_time = seconds["large"] / seconds["small"] / arithmetic
    scaling = Figure("time per FLOP / usual size", growth_in_time, "<=", 1.0)
    return large.measured(seconds["large"], scaling, *memory)


def _wide(bench: Bench, tokens: int) -> Launcher:
    return bench.launcher(mla(128), lengths=[tokens] * 8)


WORKLOADS = (
    Workload(
        "decode-128",
        "batch 8 x 128 heads x 4096",
        partial(_decode, 128, lengths=[4096] * 8),
    ),
    Workload("decode-16", "batch 16 x 16 heads x 4096", partial(_decode, 16, lengths=_LIGHT)),
    Workload(
        "decode-ragged",
        "batch 16 x 128 heads, log-normal lengths (median 900), table 64 wide",
        partial(_decode, 128, lengths=_RAGGED, table_width=64),
    ),
    Workload(
        "decode-long", "batch 1 x 128 heads x 131072", partial(_decode, 128, lengths=[131072])
    ),
    Workload(
        "decode-many", "batch 256 x 16 heads x 128", partial(_decode, 16, lengths=[128] * 256)
    ),
    Workload(
        "draft",
        "decode-16 with 4 draft tokens and a causal mask",
        partial(_variant, "one token", 2.2, q_lengths=4, calc_type="spec", mask_type="mask_free"),
    ),
    Workload("nz", "decode-16 on an NZ cache", partial(_variant, "ND", 1.15, cache_mode="nzcache")),
    Workload(
        "int8",
        "decode-16 on an INT8 cache",
        partial(_variant, "ND", 1.5, cache_mode="int8_nzcache"),
    ),
    Workload("prefill", "causal, 16 heads x 2048", _prefill),
    Workload("pool", "batch 8 x 16 heads x 1024 in a 2 GiB pool", _pool),
    Workload("smallest", "batch 1 x 8 heads x 1 token", _smallest),
    Workload("serving", "300 steps, 16 heads, batch 1 to 64, compilation included", _serving),
    Workload("decode-tenfold", "batch 8 x 128 heads x 40960", partial(_tenfold, _wide, 4096)),
    Workload("prefill-tenfold", "causal, 16 heads x 20480", partial(_tenfold, _causal, 2048)),
)
