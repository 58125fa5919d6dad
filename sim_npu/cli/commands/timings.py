"""Usage: sim-npu timings FILE.csv [FLAGS]

Sets the timing model beside measured device times, and shows its errors for each kind of work.
With --refit it first fits the model to them. The manual's page on sizing gives the columns.

Example:
  sim-npu timings mine.csv --refit=mine.json --plot=errors.png
"""

from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

from sim_npu._atomic import check_writable, write_atomically
from sim_npu.cli import plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result


def define_flags(values: flags.FlagValues) -> None:
    text = "Fit curves to the file and write them here, for SIM_NPU_TIMING to name."
    flags.DEFINE_string("refit", None, text, flag_values=values)
    flags.DEFINE_string("plot", None, "Draw estimated against measured times.", flag_values=values)


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"Expected one CSV file, got {len(arguments.operands)}.")
    plot, target = plots.plot_path(arguments.values.plot), arguments.values.refit
    if target:
        check_writable(target := Path(target).expanduser())
        if target.resolve() == Path(arguments.operands[0]).resolve():
            raise app.UsageError("--refit would overwrite the measurements. Name a new file.")
    from sim_npu.device.timing import model as timing
    from sim_npu.files.timings import read_timings
    from sim_npu.serving.sizing import calibration

    rows, model = read_timings(arguments.operands[0]), timing.current()
    if target:
        model = calibration.refit(rows, model.curves)
        with write_atomically(target) as file:
            file.write(model.to_json().encode())
    series: dict[tuple[Any, ...], list[float]] = {}
    for row in rows:
        row |= dict.fromkeys(("predicted_microseconds", "range_microseconds", "basis"))
        if sample := calibration.sample_of(row):
            seconds, *edges, row["basis"] = model.estimate(sample.chip, sample.demand, row["op"])
            row["predicted_microseconds"] = 1e6 * seconds
            row["range_microseconds"] = [1e6 * edge for edge in edges]
            if row["microseconds"]:
                curve = model.curve(sample.demand, row["op"], sample.chip)
                held_out = tuple((curve and curve.op == row["op"] and curve.held_out_errors) or ())
                key = row["kind"], row["op"], row["chip"], row["dtype"], held_out or None
                series.setdefault(key, []).append(1e6 * seconds / row["microseconds"])
    names = "kind", "op", "chip", "dtype", "held_out_errors"
    table = [
        dict(zip(names, key, strict=True))
        | {"rows": len(ratios), "errors": calibration.errors(ratios)}
        for key, ratios in series.items()
    ]
    if plot:
        _draw(rows, plot)
    report = {"rows": rows, "series": table}
    return Result(report, partial(_show, report), ok=any(row["basis"] for row in rows))


def _show(report: dict[str, Any], console: Console) -> None:
    def pair(errors: Any) -> str:
        return " / ".join(f"{error:.0%}" for error in errors) if errors else "-"

    names = ["kind", "op", "chip", "dtype", "rows"]
    console.table(
        [*names, "error here", "held out of the fit"],
        [
            [*(each[name] for name in names), pair(each["errors"]), pair(each["held_out_errors"])]
            for each in report["series"]
        ],
    )
    console.line("\nErrors are the median and the 90th percentile.")
    if unknown := [row["kind"] for row in report["rows"] if not row["basis"]]:
        kinds = ", ".join(dict.fromkeys(unknown))
        console.line(
            f"No estimate for {len(unknown)} rows, for want of a chip, a size or a kind: {kinds}."
        )
    if blank := sum(row["basis"] is not None and not row["microseconds"] for row in report["rows"]):
        console.line(f"{blank} rows have no measurement. --json gives their estimates.")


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
