"""Running workloads, and their results as plain data."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sim_npu.bench import (
    attention,
    cache,
    collectives,
    layer,
    linear_attention,
    models,
    peers,
    shared_key,
    sparse,
    stand_in,
)
from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Ceilings

_FAMILIES = (
    *(attention, cache, layer, stand_in, models),
    *(sparse, shared_key, linear_attention, collectives),
)
WORKLOADS = [workload for family in _FAMILIES for workload in family.WORKLOADS]


def select(names: Sequence[str]) -> list[Workload]:
    """The workloads of these names; all of them if there are none."""
    known = {workload.name: workload for workload in WORKLOADS}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"Unknown workload {unknown[0]!r}. Use one of: {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(names or known)]


def runnable(workload: Workload) -> bool:
    """Whether the packages that it needs are installed."""
    needs = (workload.needs_torch, peers.have_torch), (workload.needs_triton, peers.have_triton)
    return all(installed() for needed, installed in needs if needed)


def run(workload: Workload, bench: Bench, ceilings: Ceilings) -> dict[str, Any]:
    result = workload.run(bench)
    return {
        "name": workload.name,
        "description": workload.description,
        "dtype": bench.dtype,
        "seconds": result.seconds,
        "peer_seconds": result.peers,
        "flops": result.flops,
        "bytes": result.bytes,
        "gflops": result.flops / result.seconds / 1e9,
        "gbps": result.bytes / result.seconds / 1e9,
        "share": ceilings.seconds(result.flops, result.bytes) / result.seconds,
        "figures": [asdict(figure) | {"met": figure.met} for figure in result.figures],
    }
