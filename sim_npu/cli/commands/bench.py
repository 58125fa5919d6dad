"""Usage: sim-npu bench [WORKLOAD...] [FLAGS]

Measures this machine's matrix and memory ceilings, then times whole gated launches with the
sanitizer on. PyTorch joins in as a peer when it is installed. All workloads take a few minutes and
about 8 GiB; use a quiet machine. A missed target is reported, and is not a failure.

Examples:
  sim-npu bench --list
  sim-npu bench decode-128 prefill --dtype=float16,bfloat16 --plot=roofline.png
"""

from functools import partial
from typing import Any

from absl import app, flags

from sim_npu.cli import device_flags, plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result

_DTYPES = {"float16": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("list", False, "List the workloads and run none.", flag_values=values)
    flags.DEFINE_list("dtype", ["bfloat16"], "float16, bfloat16 or both.", flag_values=values)
    flags.DEFINE_integer(
        "rounds", 5, "Turns that each contender takes.", lower_bound=1, flag_values=values
    )
    flags.DEFINE_bool("peers", True, "Time PyTorch too, if it is installed.", flag_values=values)
    flags.DEFINE_string("plot", None, "Draw a roofline: .png, .svg or .pdf.", flag_values=values)
    device_flags.define_flags(values)


def main(arguments: Arguments) -> Result:
    values = arguments.values
    if not values.dtype or not _DTYPES.keys() >= set(values.dtype):
        raise app.UsageError(f"--dtype takes float16 and bfloat16, got {values.dtype}.")
    plot, config = plots.plot_path(values.plot), device_flags.from_flags(values)
    from sim_npu.bench import machine, peers, roofline, suite
    from sim_npu.bench.harness import Bench

    workloads = suite.select(arguments.operands)
    if values.list:
        listed = {workload.name: workload.description for workload in workloads}
        return Result(listed, lambda console: console.table(["workload", "is"], listed.items()))
    jax_device, rows = config.create().jax_device, []
    with_peers = values.peers and peers.have_torch()
    skipped = [each.name for each in workloads if not suite.runnable(each)]
    workloads = [each for each in workloads if each.name not in skipped]
    with Console(stderr=True).rich.status("ceilings") as status:
        ceilings = machine.ceilings(jax_device, values.rounds)
        for workload in workloads:
            for dtype in (_DTYPES[name] for name in values.dtype):
                status.update(f"{workload.name}, {dtype}")
                bench = Bench(config.create(), dtype, values.rounds, with_peers)
                rows.append(suite.run(workload, bench, ceilings))
    report = {
        "machine": machine.describe(jax_device),
        "ceilings": {"gflops": ceilings.flops / 1e9, "gbps": ceilings.bandwidth / 1e9},
        "peers": with_peers,
        "workloads": rows,
        "skipped": skipped,
    }
    if plot:
        plots.save(roofline.draw(plots.new_figure(11, 4.2), report), plot)
    return Result(report, partial(_show, report))


def _show(report: dict[str, Any], console: Console) -> None:
    def figures(row: dict[str, Any]) -> str:
        return "\n".join(
            f"{f['label']}: {f['value']:.3g}"
            + ("" if f["target"] is None else f" ({f['sense']} {f['target']:g})")
            + ("" if f["met"] else " MISSED")
            for f in row["figures"]
        )

    ceilings = report["ceilings"]
    console.line(report["machine"], "bold")
    console.line(f"Ceilings: {ceilings['gflops']:.0f} GFLOP/s, {ceilings['gbps']:.1f} GB/s\n")
    console.table(
        ["workload", "dtype", "ms", "GFLOP/s", "GB/s", "of ceiling", "figure (target)"],
        [
            [
                *(row["name"], row["dtype"], f"{1e3 * row['seconds']:.2f}", f"{row['gflops']:.1f}"),
                *(f"{row['gbps']:.2f}", f"{row['share']:.0%}", figures(row)),
            ]
            for row in report["workloads"]
        ],
    )
    if report["skipped"]:
        names = ", ".join(report["skipped"])
        console.line(f"\nSkipped, since PyTorch or Triton is not installed: {names}.")
    if not report["peers"]:
        console.line("\nNo peer ran. PyTorch joins in when it is installed, unless --nopeers.")
