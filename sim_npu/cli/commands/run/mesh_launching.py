"""The work of `sim-npu run --mesh`: join, split, launch, check and report."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from absl import app

from sim_npu import parallel
from sim_npu._units import format_bytes
from sim_npu.cli import failures
from sim_npu.cli.commands.run import launching, workload
from sim_npu.cli.commands.run.config import RunConfig
from sim_npu.cli.commands.run.mesh_flags import MeshConfig
from sim_npu.cli.commands.run.outcome import Outcome
from sim_npu.cli.device_flags import findings_unlogged
from sim_npu.cli.output import Console, Result
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.ops.attention.mla.params import CalcType


def run(config: RunConfig, mesh: MeshConfig, *, as_json: bool) -> Result:
    try:
        with findings_unlogged(), _quiet_stdout() if mesh.coordinator else contextlib.nullcontext():
            return _run(config, mesh)
    except parallel.PeerError as error:
        status = failures.report(error, as_json=as_json)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # An ordinary exit would wait for the peer again, and then abort.


@contextlib.contextmanager
def _quiet_stdout() -> Iterator[None]:
    """Sends what Gloo prints as it connects to standard error."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _run(config: RunConfig, mesh: MeshConfig) -> Result:
    launching.check_destination(config)
    params = workload.params_of(config)
    if not isinstance(params, MultiLatentAttention) or params.calc_type == CalcType.PREFILL:
        raise app.UsageError("--mesh splits only the paged modes of MultiLatentAttention.")
    platform = config.device.platform or "cpu"
    if platform == "cpu":
        parallel.simulate_devices(mesh.local_devices)
    if mesh.coordinator is not None:
        parallel.join(
            mesh.coordinator,
            num_processes=mesh.num_processes,
            process_id=mesh.process_id,
            timeout=mesh.timeout,
        )
    device = config.device.create()
    inputs = workload.build_inputs(config, params)
    devices = parallel.make_mesh(**mesh.sizes, platform=platform)
    launch = parallel.ShardedLaunch(params, inputs, devices, device=device)

    seconds = []
    for _ in range(1 + config.repeats):
        start = time.perf_counter()
        results = parallel.within(mesh.timeout, launch) if mesh.coordinator else launch()
        seconds.append(time.perf_counter() - start)
    if mesh.coordinator:
        parallel.leave(timeout=mesh.timeout)

    slots = params.signature().outputs
    outputs = {slot.name: x for slot, x in zip(slots, results, strict=True)}
    outcome = Outcome(config, params, device, inputs, outputs, seconds)
    page_bytes = inputs["kvCache"][0].nbytes + inputs["kvCacheRope"][0].nbytes
    outcome.report |= {
        "platform": platform,
        "mesh": dict(launch.mesh.shape),
        "processes": mesh.num_processes,
        "shards": [_describe(shard, page_bytes) for shard in launch.shards],
    }
    return Result(outcome.report, partial(_show, outcome), outcome.ok)


def _describe(shard: parallel.Shard, page_bytes: int) -> dict[str, Any]:
    masking = [slot for slot in ("mask", "maskUseStatus") if slot in shard.arrays]
    calc_type = CalcType(int(shard.params.calc_type))
    return {
        "position": dict(shard.position),
        "params": shard.params.to_json(),
        "launch": " + ".join([calc_type.name.lower() if calc_type else "decode", *masking]),
        "tokens": len(shard.checked.visible),
        "keys": int(shard.checked.plan.keys.sum()),
        "cache_bytes": len(shard.pages) * page_bytes,
    }


def _show(outcome: Outcome, console: Console) -> None:
    report, shards = outcome.report, outcome.report["shards"]
    where = f"{len(shards)} simulated {report['chip']} ({report['platform']})"
    console.line(f"{report['op']} on {where}\n", "bold")
    console.table(
        (*report["mesh"], "launch", "headNum", "tokens", "keys", "cache"),
        (
            (
                *(*shard["position"].values(), shard["launch"], shard["params"]["headNum"]),
                *(shard["tokens"], shard["keys"], format_bytes(shard["cache_bytes"])),
            )
            for shard in shards
        ),
    )
    outcome.show(console)
