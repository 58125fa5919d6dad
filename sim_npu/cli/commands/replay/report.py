"""What `sim-npu replay` prints and draws."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sim_npu.cli import plots
from sim_npu.cli.output import Console, Result, printable
from sim_npu.testing.replay import Outcome, OutputCheck

_STYLES = {"match": "green", "skipped": "yellow"}
_MAX_CELLS = 256


def report(outcomes: Mapping[str, Outcome], plot: Path | None, accept: frozenset[str]) -> Result:
    """`outcomes` go by the operations' labels, in launch order."""
    first = next((label for label, outcome in outcomes.items() if outcome.failed), None)
    rows = {label: _as_dict(label, outcome) for label, outcome in outcomes.items()}
    plot = plot if plot and _draw(outcomes, plot) else None
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    ok = "match" in verdicts and verdicts <= {"match", *accept}
    summary = {
        "ok": ok,
        "compared": sum(bool(outcome.checks) for outcome in outcomes.values()),
        "first_failure": None if first is None else rows[first],
        "operations": list(rows.values()),
        "plot": plot,
    }
    return Result(summary, partial(_show, outcomes, first, plot, ok), ok)


def _as_dict(label: str, outcome: Outcome) -> dict[str, Any]:
    return {
        "path": label,
        "verdict": outcome.verdict,
        "detail": outcome.detail,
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
        f"{result.name} at {where}: the dump has {result.got:.6g}, and the rerun "
        f"{result.expected:.6g}. Error {result.error:.3g} against a tolerance of "
        f"{result.tolerance:.3g}, which {result.wrong:,} of {result.size:,} elements exceed."
    )


def _show(
    outcomes: Mapping[str, Outcome],
    first: str | None,
    plot: Path | None,
    ok: bool,
    console: Console,
) -> None:
    for label, outcome in outcomes.items():
        errors = ", ".join(f"{c.comparison.name} {c.comparison.error:.3g}" for c in outcome.checks)
        text = f"{outcome.verdict:<10}{label}" + (f"  (error: {errors})" if errors else "")
        console.line(text, _STYLES.get(outcome.verdict, "red"))
        for note in filter(None, (outcome.detail, *outcome.findings)):
            console.line(f"{'':<10}{note}")
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    console.line("")
    if first is not None:
        failed = [check for check in outcomes[first].checks if not check.comparison.passed]
        console.line(f"First to {'diverge' if failed else 'fail'}: {first}", "bold red")
        for check in failed:
            console.line(f"  {_explain(check)}")
    elif not counts["match"]:
        console.line("Nothing was compared.", "red")
    elif not ok:
        console.line("Not every operation was compared. --accept=skipped allows that.", "red")
    if plot:
        console.line(f"Wrote {plot}")
    console.line(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".")


def _draw(outcomes: Mapping[str, Outcome], path: Path) -> bool:
    """Maps the first output that diverges, or else the one with the largest error."""
    checks = [(label, check) for label, outcome in outcomes.items() for check in outcome.checks]
    if not checks:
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
