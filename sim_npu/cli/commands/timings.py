"""Usage: sim-npu timings FILE_OR_FOLDER [FLAGS]

Sets the timing model beside measured device times, shows its errors for each kind of work, and
counts the rows that it cannot use. With --refit it first fits the model to them. It takes the
profiler's kernel_details.csv, msprof's op_summary*.csv, a folder that holds one, or a table of
your own, whose columns are on the manual's page on timings.

Examples:
  sim-npu timings kernel_details.csv --chip=910B2
  sim-npu timings mine.csv --refit=mine.json --plot=errors.png
"""

import collections
import itertools
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import app, flags

from sim_npu._atomic import check_writable
from sim_npu.cli import plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result

if TYPE_CHECKING:
    from sim_npu.device.timing.model import Timing
    from sim_npu.files.measurements import Measurements, Row

_SHOWN_SHAPES, _SHOWN_TYPES = 20, 8


def define_flags(values: flags.FlagValues) -> None:
    text = "The chip that was measured, such as 910B2 or A3. A profile does not name it."
    flags.DEFINE_string("chip", None, text, flag_values=values)
    text = "Fit curves to the file and write them here, for SIM_NPU_TIMING to name."
    flags.DEFINE_string("refit", None, text, flag_values=values)
    flags.DEFINE_string("plot", None, "Draw estimated against measured times.", flag_values=values)


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"Expected one CSV file or folder, got {len(arguments.operands)}.")
    plot, target = plots.plot_path(arguments.values.plot), arguments.values.refit
    if target:
        check_writable(target := Path(target).expanduser())
    from sim_npu.device.timing import model as timing
    from sim_npu.files.timings import read_timings
    from sim_npu.serving.sizing import calibration

    model, curves = timing.current(), []
    found = read_timings(arguments.operands[0], arguments.values.chip)
    if target:
        if target.exists() and target.samefile(found.path):
            raise app.UsageError("--refit would overwrite the measurements. Name a new file.")
        curves = calibration.refit(found.rows, timing.shipped())
        model = model.with_curves(curves)
        timing.write_curves(target, model.refitted)
    series, (unused, totals) = _compare(found.rows, model), _account(found)
    if plot:
        _draw(found.rows, plot)
    names = "kind", "op", "chip", "int8", "rows"
    report = {"file": found.path, "rows": found.rows, "series": series, "unused": unused}
    report |= {"totals": totals, "refitted": [{x: getattr(c, x) for x in names} for c in curves]}
    return Result(report, partial(_show, report), ok=any(row["basis"] for row in found.rows))


def _compare(rows: "list[Row]", model: "Timing") -> list[dict[str, Any]]:
    """Gives each row its estimate or the reason that it has none. Returns each series' errors."""
    from sim_npu.serving.sizing import calibration

    series: dict[tuple[Any, ...], list[float]] = {}
    for row in rows:
        row |= dict.fromkeys(("predicted_microseconds", "range_microseconds", "basis", "reason"))
        if isinstance(sample := calibration.sample_of(row), str):
            row["reason"] = sample
            continue
        seconds, *edges, row["basis"] = model.estimate(sample.chip, sample.demand, sample.op)
        row["predicted_microseconds"] = 1e6 * seconds
        row["range_microseconds"] = [1e6 * edge for edge in edges]
        if row["microseconds"]:
            curve, held_out = model.curve(sample.demand, sample.op, sample.chip), None
            own = sample.op, sample.chip.name, sample.demand.int8
            if (
                curve
                and (curve.op, curve.chip, curve.int8) == own
                and not sample.demand.other_dtype
            ):
                held_out = tuple(curve.held_out_errors or ()) or None
            key = row["kind"], row["op"], row["chip"], row["dtype"], held_out
            series.setdefault(key, []).append(1e6 * seconds / row["microseconds"])
    names = "kind", "op", "chip", "dtype", "held_out_errors"
    return [
        dict(zip(names, key, strict=True))
        | {"rows": len(ratios), "errors": calibration.errors(ratios)}
        for key, ratios in series.items()
    ]


def _account(found: "Measurements") -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The file's rows that have no estimate, the longest first, and the totals of all its rows."""
    counts, times = collections.Counter[Any](), collections.defaultdict[Any, float](float)
    own = (
        (x["reason"], x["op" if x["profiled"] else "kind"], x["count"], x["total_microseconds"])
        for x in found.rows
    )
    for reason, name, count, time in itertools.chain(own, found.unused):
        key = (reason, name) if reason else None
        counts[key] += count
        times[key] += time or 0
    whole = sum(times.values())

    def part(key: Any) -> dict[str, Any]:
        share = times[key] / whole if whole else 0.0
        return {"rows": counts[key], "microseconds": times[key], "share": share}

    keys = sorted(filter(None, counts), key=lambda key: (-times[key], key))
    unused = [{"reason": key[0], "type": key[1]} | part(key) for key in keys]
    return unused, {"rows": counts.total(), "microseconds": whole, "used": part(None)}


def _show(report: dict[str, Any], console: Console) -> None:
    def pair(errors: Any) -> str:
        return " / ".join(f"{error:.0%}" for error in errors) if errors else "-"

    rows, totals, used = report["rows"], report["totals"], report["totals"]["used"]
    if shapes := [row for row in rows if row["profiled"] and row["basis"]]:
        _show_shapes(shapes, console)
    if report["series"]:
        names = ["kind", "op", "chip", "dtype", "rows"]
        console.table(
            [*names, "error here", "held out of the fit"],
            [
                [*(x[name] for name in names), pair(x["errors"]), pair(x["held_out_errors"])]
                for x in report["series"]
            ],
        )
        console.line("\nErrors are the median and the 90th percentile.")
    share = f", with {used['share']:.1%} of the time" if totals["microseconds"] else ""
    console.line(f"Used {used['rows']:,} of {totals['rows']:,} rows{share}.")
    if blank := sum(row["basis"] is not None and not row["microseconds"] for row in rows):
        console.line(f"{blank} rows have no measurement. --json gives their estimates.")
    if report["unused"]:
        _show_unused(report["unused"], console)
    if report["refitted"]:
        console.line()
    for each in report["refitted"]:
        work = " ".join(filter(None, (each["op"], "int8" * each["int8"], each["kind"])))
        console.line(f"Refitted {work} on {each['chip']} to {each['rows']} rows.")


def _show_shapes(rows: "list[Row]", console: Console) -> None:
    from sim_npu.files.measurements import SIZES

    def cells(row: "Row") -> list[object]:
        sizes = " ".join(f"{name}={row[name]}" for name in SIZES if row[name])
        times = (f"{row[name]:.1f}" for name in ("microseconds", "predicted_microseconds"))
        return [row["op"], row["dtype"], sizes, row["count"], *times, row["basis"]]

    headers = "kernel", "dtype", "sizes", "count", "median, us", "estimate, us", "basis"
    console.table(headers, map(cells, rows[:_SHOWN_SHAPES]))
    if more := len(rows[_SHOWN_SHAPES:]):
        console.line(f"{more:,} more shapes took less time. --json lists them.")
    console.line()


def _show_unused(unused: list[dict[str, Any]], console: Console) -> None:
    def cells(label: str, parts: list[dict[str, Any]]) -> list[str]:
        rows, share = (sum(part[name] for part in parts) for name in ("rows", "share"))
        return [label, f"{rows:,}", f"{share:.1%}"]

    reasons: dict[str, list[dict[str, Any]]] = {}
    for part in unused:
        reasons.setdefault(part["reason"], []).append(part)
    lines = []
    for reason, parts in reasons.items():
        lines.append(cells(reason, parts))
        lines += [cells(f"  {part['type']}", [part]) for part in parts[:_SHOWN_TYPES]]
        if rest := parts[_SHOWN_TYPES:]:
            lines.append(cells(f"  {len(rest)} more, which --json lists", rest))
    console.line()
    console.table(("not used because", "rows", "of the time"), lines)


def _draw(rows: list[dict[str, Any]], path: Path) -> None:
    figure = plots.new_figure(7, 6)
    axes, rows = figure.subplots(), [row for row in rows if row["basis"] and row["microseconds"]]
    for kind in dict.fromkeys(row["kind"] for row in rows):
        own = [(x["microseconds"], x["predicted_microseconds"]) for x in rows if x["kind"] == kind]
        axes.loglog(*zip(*own, strict=True), ".", label=kind)
    axes.axline((1, 1), (10, 10), color="grey", linewidth=0.8, label="equal")
    axes.set(xlabel="measured, µs", ylabel="estimated, µs")
    axes.legend(fontsize=8)
    plots.save(figure, path)
