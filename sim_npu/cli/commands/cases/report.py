"""What `sim-npu cases` shows: progress, a summary, JSON and a result table."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sim_npu.cli.output import Console, Result, write_csv
from sim_npu.files.case_table import ACCEPT, ACCEPTABLE, COLUMNS

if TYPE_CHECKING:
    from sim_npu.testing.cases import Judgement


_STYLES = {
    "pass": "",
    "fail": "red",
    "undefined": "red",
    "unchecked": "yellow",
    "skip": "dim",
    "unsupported": "yellow",
    "malformed": "red",
}
_RESULT_COLUMNS = (
    *("ActualError", "CasePassed", "Verdict", "File", "Row"),
    *("Error", "Tolerance", "Seconds", "Findings", "Detail"),
)


class SkippedFile(NamedTuple):
    file: Path
    reason: str
    unreadable: bool
    """If so the run fails. If not, the file is simply something else."""


def report(
    results: Sequence["Judgement"], skipped: Sequence[SkippedFile], *, chip: str, verbose: bool
) -> Result:
    counts = {verdict: sum(r.verdict == verdict for r in results) for verdict in _STYLES}
    accepted = Counter[str](r.verdict for r in results if r.accepted and r.verdict in ACCEPTABLE)
    ran = sum(counts.values()) - counts["skip"] - counts["unsupported"]
    ok = ran > 0 and all(r.accepted for r in results) and not any(f.unreadable for f in skipped)
    compared = sum(bool(result.comparisons) for result in results)

    def show(console: Console) -> None:
        for file in skipped:
            console.line(f"Left out {file.reason}", "red" if file.unreadable else "dim")
        for result in results:
            notable = result.findings or result.seconds is not None
            if verbose or notable or result.verdict not in ("pass", "skip", "unsupported"):
                _show_row(console, result)
        idle = Counter(
            (r.verdict, r.detail) for r in results if r.verdict in ("unsupported", "skip")
        )
        for (verdict, reason), count in idle.items():
            console.line(f"{count} {verdict}: {reason}", _STYLES[verdict])
        if not ran:
            console.line("Nothing was checked.", "red")
        elif open_ := [verdict for verdict in ACCEPTABLE if counts[verdict] > accepted[verdict]]:
            console.line(f"Not every row was checked. --accept={','.join(open_)} allows that.")
        tally = ", ".join(
            f"{count} {verdict}" + f" ({accepted[verdict]} accepted)" * bool(accepted[verdict])
            for verdict, count in counts.items()
            if count
        )
        summary = f"Rows on {chip}: {tally}. Values were compared in {compared}."
        console.line(summary, "green" if ok else "red")

    json = {
        "ok": ok,
        "chip": chip,
        "summary": counts,
        "skipped_files": [file._asdict() for file in skipped],
        "rows": list(map(_as_json, results)),
    }
    return Result(json, show, ok)


def _show_row(console: Console, result: "Judgement") -> None:
    row = result.row
    line = f"{result.verdict}  {row.path}, row {row.number} ({row['CaseName']})"
    if result.actual == row["ExpectedError"]:
        line += f": {result.actual}"
    elif result.actual:
        line += f": expected {row['ExpectedError']}, got {result.actual}"
    if result.seconds is not None:
        line += f", {result.seconds * 1e3:.3g} ms on this machine"
    console.line(line.replace("\n", "\\n"), _STYLES[result.verdict])
    for note in filter(None, (*result.findings, result.detail)):
        console.line(f"    {note}".replace("\n", "\n    "))


def _as_json(result: "Judgement") -> dict[str, Any]:
    return {
        "file": str(result.row.path),
        "row": result.row.number,
        "name": result.row["CaseName"],
        "expected": result.row["ExpectedError"] or None,
        "actual": result.actual,
        "verdict": result.verdict,
        "accepted": result.accepted,
        "detail": result.detail,
        "findings": [asdict(finding) for finding in result.findings],
        "comparisons": [asdict(comparison) for comparison in result.comparisons],
        "seconds": result.seconds,
    }


def write_results(path: Path, results: Iterable["Judgement"]) -> None:
    """The rows that were not skipped, with their outcomes, as CSV that a spreadsheet opens."""
    rows: list[Sequence[object]] = [(*COLUMNS, ACCEPT, *_RESULT_COLUMNS)]
    for result in results:
        if result.verdict == "skip":
            continue
        row = result.row
        cells = (
            *(row[column] for column in (*COLUMNS, ACCEPT)),
            result.actual or "",
            "Yes" if result.verdict == "pass" else "No",
            *(result.verdict, row.path, row.number),
            ";".join(f"{each.error:.3g}" for each in result.comparisons),
            ";".join(f"{each.tolerance:.3g}" for each in result.comparisons),
            "" if result.seconds is None else f"{result.seconds:.3g}",
            ";".join(finding.rule for finding in result.findings),
            result.detail,
        )
        rows.append(cells)
    write_csv(path, rows)
