"""Usage: sim-npu sweep [FLAGS]

Does what `run` does for every combination of the listed values, and tabulates errors and times.
The flags marked "A list" take several values, and --vary does that for a parameter or a size.

Examples:
  sim-npu sweep --mode=decode,decode-int8 --context_len=128,1024 --output=study.csv --plot=study.png
  sim-npu sweep --heads=16 --batch=2 --context_len=512 --vary=qkScale=0.05,0.2
"""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

from sim_npu._atomic import check_writable
from sim_npu.cli import plots
from sim_npu.cli.arguments import Arguments, Setting
from sim_npu.cli.commands.run import config as run_config
from sim_npu.cli.output import Console, Result, track, write_csv
from sim_npu.errors import NpuError

_AXES = (
    *("op", "mode", "chip", "backend", "dtype", "heads", "tensor_parallel", "seed"),
    *("batch", "q_len", "blocks", "ragged", "context_len"),
)
_SHARED = ("preset", "param", "model_config", "lengths", "max_len", "table_width", "size", "check")
_OTHERS = ("repeats", "memory", "platform", "sanitize", "relax")
_FIGURES = {
    "error": "error against float64",
    "quantisation_error": "error against unquantised inputs",
    "run_seconds": "seconds on this machine",
}
_MOST_COMBINATIONS = 10_000


def _run_flags() -> flags.FlagValues:
    run_config.define_flags(values := flags.FlagValues())
    values.mark_as_parsed()
    return values


def define_flags(values: flags.FlagValues) -> None:
    run, text = _run_flags(), partial(flags.DEFINE_string, flag_values=values)
    for name in _AXES:
        flags.DEFINE_list(name, None, f"A list. {run[name].help}", flag_values=values)
    for name in (*_SHARED, *_OTHERS):
        values[name] = run[name]
    text("vary", None, "NAME=A,B for a parameter, or size.NAME=A,B for a size; repeatable.")
    text("output", None, "Write the table to this CSV file.")
    text("plot", None, "Draw errors and times against the last flag that varies.")


def _choices(setting: Setting) -> tuple[str, list[tuple[str, Setting]]]:
    """The column for a use of a flag, and each value as a label and as `run` takes it."""
    if setting.name == "vary":
        name, _, listed = setting.value.partition("=")
        flag, key = "size" if name.startswith("size.") else "param", name.removeprefix("size.")
        if not name or not listed:
            raise app.UsageError(f"--vary: expected NAME=A,B, got {setting.value[:80]!r}.")
        return name, [(x, Setting(flag, f"{key}={x}", setting.file)) for x in listed.split(",")]
    if setting.name not in _AXES:
        return setting.name, [("", setting)]
    flag, choices = _run_flags()[setting.name], []
    for word in setting.value or [""]:
        try:
            flag.parse(word)
        except flags.Error as error:
            raise app.UsageError(str(error)) from None
        choices.append((flag.value, setting._replace(value=flag.value)))
    return setting.name, choices


def _jobs(arguments: Arguments) -> list[tuple[dict[str, Any], run_config.RunConfig]]:
    given = [s for s in arguments.settings if s.name in (*_AXES, *_SHARED, *_OTHERS, "vary")]
    columns = list(map(_choices, given))
    if (count := math.prod(len(choices) for _, choices in columns)) > _MOST_COMBINATIONS:
        raise app.UsageError(f"Expected at most {_MOST_COMBINATIONS} combinations, got {count}.")
    jobs = []
    for chosen in itertools.product(*(choices for _, choices in columns)):
        values, settings = _run_flags(), tuple(setting for _, setting in chosen)
        for setting in settings:
            values[setting.name].value = setting.value
        pairs = zip(columns, chosen, strict=True)
        labels = {name: label for (name, choices), (label, _) in pairs if len(choices) > 1}
        jobs.append((labels, run_config.RunConfig.from_arguments(Arguments(values, (), settings))))
    return jobs


def _row(config: run_config.RunConfig) -> dict[str, Any]:
    from sim_npu.cli.commands.run import launching

    row: dict[str, Any] = dict.fromkeys(
        ("ok", "tolerance", *_FIGURES, "gflops_per_second", "problem")
    )
    try:
        report = launching.run(config).json
    except (NpuError, ValueError, app.UsageError) as error:
        return row | {"ok": False, "problem": str(error)}
    for check in report["checks"][:1]:
        row |= {"error": check["error"], "tolerance": check["tolerance"]}
    problems = [
        f"{x['name']} is off by {x['error']:.3g}" for x in report["checks"] if not x["passed"]
    ]
    problems += [finding["message"] for finding in report["findings"]]
    return (
        row
        | {key: report[key] for key in row if key in report}
        | {"problem": " ".join(problems) or None}
    )


def main(arguments: Arguments) -> Result:
    if arguments.operands:
        raise app.UsageError(f"sweep takes only flags, got {arguments.operands[0]!r}.")
    values, jobs = arguments.values, _jobs(arguments)
    plot, output = plots.plot_path(values.plot), values.output and Path(values.output).expanduser()
    if output:
        check_writable(output)
    from sim_npu.cli.commands.run import workload

    for _, config in jobs:  # So that a typing mistake shows before any long work.
        workload.params_of(config)
        config.device.profile()
    rows, axes = [], list(jobs[0][0])
    try:
        for labels, config in track(jobs, "Sweep"):
            rows.append(labels | _row(config))
    finally:  # An interrupted sweep keeps what it has done.
        if output and rows:
            write_csv(output, [rows[0], *(row.values() for row in rows)])
    if plot:
        _draw(rows, axes, plot)
    ok = all(row["ok"] for row in rows)
    return Result({"ok": ok, "rows": rows}, partial(_show, rows, axes), ok)


def _show(rows: list[dict[str, Any]], axes: list[str], console: Console) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        figures = row["error"], row["tolerance"], row["quantisation_error"], row["run_seconds"]
        shown = zip(figures, (1, 1, 1, 1e3), (".3g", ".3g", ".2%", ".2f"), strict=True)
        texts = ["-" if x is None else format(x * unit, form) for x, unit, form in shown]
        return [*(row[axis] for axis in axes), *texts, "passed" if row["ok"] else "FAILED"]

    headers = [*axes, "error", "tolerance", "against unquantised", "ms here", "verdict"]
    console.table(headers, map(cells, rows))
    for row in rows:
        if row["problem"]:
            console.line(
                f"\n{_label(row, axes)}: {row['problem']}", "yellow" if row["ok"] else "red"
            )


def _label(row: dict[str, Any], axes: list[str]) -> str:
    return ", ".join(f"{axis}={row[axis]}" for axis in axes) or "all"


def _draw(rows: list[dict[str, Any]], axes: list[str], path: Path) -> None:
    shown = [key for key in _FIGURES if any(row[key] for row in rows)] or ["error"]
    figure, across = plots.new_figure(4.5 * len(shown), 4), axes[-1] if axes else "ok"
    for panel, key in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for label, own in itertools.groupby(rows, lambda row: _label(row, axes[:-1])):
            if points := [(str(row[across]), row[key]) for row in own if row[key]]:
                panel.semilogy(*zip(*points, strict=True), "o-", label=label)
        panel.set(xlabel=across, ylabel=_FIGURES[key])
        if panel.lines:
            panel.legend(fontsize=8)
    plots.save(figure, path)
