"""Usage: sim-npu probe [ANSWERS.json] [FLAGS]

Without a file, writes a script that asks a real device the questions on which sim-npu's rules rest
by inference. It needs only torch_npu, saves its answers in a file, and sends nothing anywhere.

Given that file, asks the simulator the same questions for the same chip, and names the rule behind
each difference. The exit status is 1 if there is one, or if nothing could be compared.

Examples:
  sim-npu probe --script=npu_probe.py
  sim-npu probe answers.json
"""

import os
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

from sim_npu._atomic import write_atomically
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("script", "npu_probe.py", "Where to write the script.", flag_values=values)
    text = "Compare with this chip, and not with the one that the answers name."
    flags.DEFINE_string("chip", None, text, flag_values=values)


def main(arguments: Arguments) -> Result:
    operands, values = arguments.operands, arguments.values
    if len(operands) > 1:
        raise app.UsageError(f"Expected one file of answers or none, got {len(operands)}.")
    if operands and arguments.given("script"):
        raise app.UsageError("Give either --script, to write it, or the answers to compare.")
    if not operands and arguments.given("chip"):
        raise app.UsageError("--chip is for comparing answers. The script is the same for all.")
    if operands and operands[0].endswith(".py"):
        raise app.UsageError("Expected the answers that the script saved. --script names a script.")
    if operands:
        return _compare(Path(operands[0]).expanduser(), values.chip)
    return _write(Path(values.script).expanduser())


def _write(path: Path) -> Result:
    from sim_npu.probe import assembly
    from sim_npu.probe.script.asking import QUESTIONS

    if path.is_file() and not assembly.is_script(path):
        raise app.UsageError(f"{path} exists, and is not a probe. Name another --script.")
    with write_atomically(path) as file:
        file.write(assembly.script().encode())
    risky = [name for name, each in QUESTIONS.items() if each.risky]
    text = (
        f"Wrote {path}, which has {len(QUESTIONS)} questions. On a machine with an NPU, run:\n\n"
        f"  python {path.name} --safe\n\n"
        f"Without --safe it asks {len(risky)} of them that may hang or fault the device.\n"
        "Then compare its answers, here or there: sim-npu probe answers.json"
    )
    return Result.text(text, {"script": str(path), "questions": list(QUESTIONS), "risky": risky})


def _compare(path: Path, chip: str | None) -> Result:
    from sim_npu.device.chips import find_chip
    from sim_npu.probe import comparison, simulated
    from sim_npu.probe.answers import read_answers

    theirs = read_answers(path)
    try:
        profile = find_chip(chip or theirs.chip[:80])
    except ValueError as error:
        raise app.UsageError(f"{error} --chip says which to compare with.") from None
    names = comparison.answered(theirs.by_name)
    if names and os.isatty(2):
        Console(stderr=True).line(f"Asking a simulated {profile.name} {len(names)} questions...")
    rows = comparison.compare(theirs, simulated.ask(profile.name, names))
    counts = Counter(row.verdict for row in rows)
    ok = bool(counts["agrees"] and not counts["differs"])
    report = {
        "ok": ok,
        "chip": theirs.chip,
        "compared_with": profile.name,
        "versions": theirs.versions,
        "simulated": theirs.are_simulated,
        "counts": {verdict: counts[verdict] for verdict in comparison.VERDICTS},
        "questions": list(map(asdict, rows)),
    }
    return Result(report, partial(_show, report), ok=ok)


def _show(report: dict[str, Any], console: Console) -> None:
    from sim_npu.probe.script.runner import describe

    def line(text: str, style: str = "") -> None:  # The file's text must not start a line.
        console.line(text.replace("\n", " "), style)

    versions = ", ".join(f"{name} {each}" for name, each in report["versions"].items())
    line(f"{report['chip']} ({versions}) against a simulated {report['compared_with']}")
    if report["simulated"]:
        line("These answers are sim-npu's own, so they say nothing of a device.", "yellow")
    left_out: dict[str, list[str]] = {}
    for row in sorted(report["questions"], key=lambda row: row["verdict"] == "differs"):
        if row["verdict"] == "not asked":
            left_out.setdefault(row["why"], []).append(row["name"])
        elif row["verdict"] != "agrees":
            style = "red" if row["verdict"] == "differs" else ""
            console.line()
            line(f"{row['name']} {'differs' if style else 'is open'}: {row['why']}.", style)
            line(f"  claim    {row['claim']}")
            line(f"  device   {describe(row['device'])}")
            line(f"  sim-npu  {describe(row['simulator'])}")
            line(f"  rule     {row['rule']}")
    if left_out:
        console.line("\nNot asked:")
    for why, names in left_out.items():
        line(f"  {', '.join(names)}: {why}")
    agree, differ, unsettled, unasked = report["counts"].values()
    console.line(f"\nAgree: {agree}. Differ: {differ}. Open: {unsettled}. Not asked: {unasked}.")
    if not agree + differ:
        console.line("Nothing was compared, which is no pass.", "red")
