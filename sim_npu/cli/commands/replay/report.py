"""What `sim-npu replay` prints and draws."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sim_npu.cli import plots
from sim_npu.cli.output import Console, Result, printable
from sim_npu.testing.replay import Outcome, OutputCheck

_STYLES = {"match": "green", "skipped": "yellow"}
_MAX_CELLS, _MAX_LISTED = 256, 50


def report(
    outcomes: Mapping[str, Outcome],
    plot: Path | None,
    accept: frozenset[str],
    notes: Sequence[str] = (),
    *,
    is_brief: bool = False,
) -> Result:
    """`outcomes` go by the operations' labels, in launch order.

    A brief report has a line for each that failed, and only counts the others.
    """
    first = next((label for label, outcome in outcomes.items() if outcome.failed), None)
    rows = {label: _as_dict(label, outcome) for label, outcome in outcomes.items()}
    plot = plot if plot and _draw(outcomes, plot) else None
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    ok = "match" in verdicts and verdicts <= {"match", "ignored", *accept}
    summary = {
        "ok": ok,
        "compared": sum(bool(outcome.checks) for outcome in outcomes.values()),
        "counts": Counter(outcome.verdict for outcome in outcomes.values()),
        "first_failure": None if first is None else rows[first],
        "operations": list(rows.values()),
        "notes": notes,
        "plot": plot,
    }
    return Result(summary, partial(_show, outcomes, first, plot, ok, notes, is_brief), ok)


def _as_dict(label: str, outcome: Outcome) -> dict[str, Any]:
    return {
        "path": label,
        "verdict": outcome.verdict,
        "detail": outcome.detail,
        "module": outcome.module,
        "line": outcome.line,
        "outputs": [
            asdict(check.comparison)
            | {"passed": check.comparison.passed, "where": check.where}
            | {"unwritten": check.unwritten}
            for check in outcome.checks
        ],
        "findings": [asdict(finding) for finding in outcome.findings],
    }


def _explain(check: OutputCheck) -> str:
    result, where = check.comparison, ", ".join(f"{k} {v}" for k, v in check.where.items())
    return (
        f"{result.name}{where and ' at '}{where}: the dump has {result.got:.6g}, and the rerun "
        f"{result.expected:.6g}. Error {result.error:.3g} against a tolerance of "
        f"{result.tolerance:.3g}, which {result.wrong:,} of {result.size:,} elements exceed."
    )


def _list(outcomes: Mapping[str, Outcome], console: Console) -> None:
    for label, outcome in outcomes.items():
        errors = ", ".join(f"{c.comparison.name} {c.comparison.error:.3g}" for c in outcome.checks)
        text = f"{outcome.verdict:<10}{label}" + (f"  (error: {errors})" if errors else "")
        console.line(text, _STYLES.get(outcome.verdict, "red"))
        for note in filter(None, (outcome.detail, *outcome.findings)):
            console.line(f"{'':<10}{note}")


def _list_briefly(outcomes: Mapping[str, Outcome], console: Console) -> None:
    """Calls with the same remark, such as the reason for skipping them, share a line."""
    groups: dict[object, list[str]] = {}
    for label, each in outcomes.items():
        if each.failed or each.findings or each.verdict == "skipped":
            key = label if each.failed else (each.detail, *each.findings)
            groups.setdefault(key, []).append(label)
    shown = {
        first + f" and {len(rest):,} more" * bool(rest): outcomes[first]
        for first, *rest in list(groups.values())[:_MAX_LISTED]
    }
    _list(shown, console)
    if more := len(groups) - len(shown):
        console.line(f"And {more:,} more, which --json lists.")
    if reasons := Counter(x.detail for x in outcomes.values() if x.verdict == "ignored"):
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        console.line(f"{'ignored':<10}what cannot be compared: {counts}")


def _show(
    outcomes: Mapping[str, Outcome],
    first: str | None,
    plot: Path | None,
    ok: bool,
    notes: Sequence[str],
    is_brief: bool,
    console: Console,
) -> None:
    (_list_briefly if is_brief else _list)(outcomes, console)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    console.line("")
    if first is not None:
        failed = [check for check in outcomes[first].checks if not check.comparison.passed]
        verb = "diverge" if outcomes[first].verdict == "diverged" else "fail"
        console.line(f"First to {verb}: {first}", "bold red")
        for word, place in (("in", outcomes[first].module), ("at", outcomes[first].line)):
            if place:
                console.line(f"  {word} {place}")
        for check in failed:
            console.line(f"  {_explain(check)}")
    elif not counts["match"]:
        console.line("Nothing was compared.", "red")
    elif not ok:
        console.line("Not every operation was compared. --accept=skipped allows that.", "red")
    for note in notes:
        console.line(note)
    if plot:
        console.line(f"Wrote {plot}")
    if counts:
        console.line(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".")


def _draw(outcomes: Mapping[str, Outcome], path: Path) -> bool:
    """Maps the first output that diverges, or else the one with the largest error."""
    checks = [(label, check) for label, outcome in outcomes.items() for check in outcome.checks]
    if not (checks := [each for each in checks if each[1].heat is not None]):
        return False
    failed = [each for each in checks if not each[1].comparison.passed]
    label, check = failed[0] if failed else max(checks, key=lambda each: each[1].comparison.error)
    assert check.heat is not None
    heat, (rows, columns) = check.heat, check.heat.shape
    for axis, size in enumerate(heat.shape):  # Resampling would lose a single bad cell.
        heat = np.fmax.reduceat(heat, np.arange(0, size, -(-size // _MAX_CELLS)), axis)
    top = max(heat[np.isfinite(heat)].max(initial=0), check.comparison.tolerance) or 1
    figure = plots.new_figure(8, 5)
    axes = figure.subplots()
    image = axes.imshow(
        np.minimum(heat, top),
        vmin=0,
        vmax=top,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )
    axes.set(ylabel=check.axes[0], xlabel=(*check.axes, "")[1])
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set_title(printable(f"{label}\n{check.comparison.name}"), parse_math=False)
    legend = f"largest error (tolerance {check.comparison.tolerance:.3g}; blank: not written)"
    figure.colorbar(image, label=legend)
    plots.save(figure, path)
    return True
