"""Usage: sim-npu sweep [FLAGS]

Does what `run` does for every combination of the listed values, and tabulates errors and times.
The flags marked "A list" take several values, and --vary does that for a parameter or a size.
A list that another flag overrides is refused.

Examples:
  sim-npu sweep --mode=decode,decode-int8 --context_len=128,1024 --output=study.csv --plot=study.png
  sim-npu sweep --heads=16 --batch=2 --context_len=512 --vary=qkScale=0.05,0.2
"""

import contextlib
import hashlib
import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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


class _Job(NamedTuple):
    settings: tuple[Setting, ...]
    axes: dict[int, tuple[str, Any]]
    """The column and label of each setting that varies, by its place among them."""
    config: run_config.RunConfig

    def others(self, place: int) -> tuple[int, str]:
        """What it shares with the jobs that differ from it only in that axis."""
        return place, repr([axis for at, axis in self.axes.items() if at != place])

    def label(self, place: int) -> str:
        return "{}={}".format(*self.axes[place])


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


def _config(settings: Sequence[Setting]) -> run_config.RunConfig:
    values = _run_flags()
    for setting in settings:
        values[setting.name].value = setting.value
    return run_config.RunConfig.from_arguments(Arguments(values, (), tuple(settings)))


def _jobs(arguments: Arguments) -> list[_Job]:
    given = [s for s in arguments.settings if s.name in (*_AXES, *_SHARED, *_OTHERS, "vary")]
    columns = list(map(_choices, given))
    for place, each in enumerate(given):  # A later use of a flag replaces a flag file's list.
        if each.file and each.name in _AXES and each.name in (s.name for s in given[place + 1 :]):
            del columns[place][1][:-1]
    if (count := math.prod(len(choices) for _, choices in columns)) > _MOST_COMBINATIONS:
        raise app.UsageError(f"Expected at most {_MOST_COMBINATIONS} combinations, got {count}.")
    varied = {place: name for place, (name, choices) in enumerate(columns) if len(choices) > 1}
    jobs = []
    for chosen in itertools.product(*(choices for _, choices in columns)):
        settings = tuple(setting for _, setting in chosen)
        axes = {place: (name, chosen[place][0]) for place, name in varied.items()}
        jobs.append(_Job(settings, axes, _config(settings)))
    return jobs


def _digest(config: run_config.RunConfig, *more: object) -> bytes:
    """Of the operator with its parameters, the device, and `more`."""
    from sim_npu.cli.commands.run import workload

    params, device = workload.params_of(config), config.device
    values = [getattr(params, field.name) for field in fields(params)]
    whole = params.name, values, device.profile(), device.backend, more
    return hashlib.sha256(repr(whole).encode()).digest()


def _settled(config: run_config.RunConfig) -> object:
    """All that the flags come to. Sizes that are refused equal no others."""
    from sim_npu.cli.commands.run import workload

    try:
        sizes: object = sorted(workload.build_sizes(config.sizes, config.seed).items())
    except (ValueError, app.UsageError):
        return _digest(config), object()
    return _digest(config, sizes, config.dtype, config.seed)


def _refuse_overridden(jobs: Sequence[_Job]) -> None:
    """Also meets every typing mistake, before any long work."""
    seen: dict[object, _Job] = {}
    for job in jobs:
        config, settled = job.config, _settled(job.config)
        for place in job.axes:
            if (twin := seen.setdefault((job.others(place), settled), job)) is not job:
                both = f"{twin.label(place)} and {job.label(place)} would be the same run"
                raise app.UsageError(f"{both}. {_cause(twin, job, place)}")
            if (setting := job.settings[place]).name == "heads":  # Key heads may still follow it.
                last = replace(config, params=(*config.params, setting))
                if _digest(config) != _digest(last):
                    raise app.UsageError("Another flag overrides --heads. Drop one of them.")


def _cause(one: _Job, other: _Job, place: int) -> str:
    """Names a flag without which the two would differ."""
    for at, setting in reversed(list(enumerate(one.settings))):
        without = (_config(job.settings[:at] + job.settings[at + 1 :]) for job in (one, other))
        with contextlib.suppress(NpuError, ValueError, app.UsageError):
            if at != place and len(set(map(_settled, without))) > 1:
                flag = one.label(at) if at in one.axes else f"--{setting.name}"
                source = f" in {setting.file.name}" if setting.file else ""
                return f"{flag}{source} overrides that list. Drop one of them."
    return "They mean the same, or other flags override them. Drop one."


def _launched(job: _Job, seen: dict[object, _Job]) -> dict[str, Any]:
    """`run`'s report. It refuses a value that turns out to change nothing for this operator."""
    from sim_npu.cli.commands.run import launching, workload
    from sim_npu.device.tasks.activity import Activity, Observer

    config, ran = job.config, set[str]()
    if job.axes:
        arrays = workload.build_inputs(config, workload.params_of(config)).items()
        inputs = [(name, x.dtype, x.shape, zlib.crc32(x.tobytes())) for name, x in arrays]
        del arrays
        digest = _digest(config, inputs)
        twins = {place: seen.setdefault((job.others(place), digest), job) for place in job.axes}
        for place, twin in twins.items():
            if twin is not job:
                raise ValueError(f"It has no effect: {twin.label(place)} makes the same inputs.")
    if config.device.backend == "auto" or "backend" not in dict(job.axes.values()):
        return launching.run(config).json

    class Backends(Observer):
        def after(self, activity: Activity) -> None:
            ran.update(activity.task.backends if activity.task else ())

    report = launching.run(config, Backends()).json
    if config.device.backend not in ran:
        instead = f"{', '.join(sorted(ran))} ran instead" if ran else "nothing here is paged"
        raise ValueError(f"This backend has no effect: {instead}.")
    return report


def _row(job: _Job, seen: dict[object, _Job]) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(
        ("ok", "tolerance", *_FIGURES, "gflops_per_second", "problem")
    )
    try:
        report = _launched(job, seen)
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
    _refuse_overridden(jobs)
    rows, axes, seen = [], [name for name, _ in jobs[0].axes.values()], dict[object, _Job]()
    try:
        for job in track(jobs, "Sweep"):
            rows.append(dict(job.axes.values()) | _row(job, seen))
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
