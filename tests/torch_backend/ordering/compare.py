"""Runs programs through PyTorch and holds the outcome against the model's verdict."""

from collections import Counter
from dataclasses import replace

import pytest

import sim_npu as npu
from tests.torch_backend.ordering.model import RACE, REFILLED, REUSED, TOO_SOON, Unspecified, judge
from tests.torch_backend.ordering.programs import Capture, generate, prelude, without_one

torch = pytest.importorskip("torch")


def disagreement(program, verdict):
    """Says how the simulator departs from the verdict, if it does."""
    device = npu.torch_backend.install(npu.Device(), devices=program.devices)
    names = {"torch": torch}
    exec(prelude(program.steps), names)
    number = 0
    for number, (step, read) in enumerate(zip(program.steps, verdict.reads, strict=False)):
        allowed = verdict.raises.get(number, set())
        try:
            exec(step.code(read), names)
        except npu.SanitizerError as error:
            rules = {finding.rule for finding in error.findings if finding.severity == "error"}
            if rules & allowed:
                return None
            what = f"expected {' or '.join(sorted(allowed))}" if allowed else "a false alarm"
            return f"{what}, got {' and '.join(sorted(rules))}", number
        except AssertionError:
            return "a wrong value", number
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:60]}", number
    if verdict.raises:
        return f"a miss of {' or '.join(sorted(allowed))}", number
    if rules := {each.rule for each in device.findings if not each.rule.startswith("aten.")}:
        return f"a false warning, {' and '.join(sorted(rules))}", number


def smaller(steps):
    size = len(steps) // 2
    while size:
        for at in reversed(range(0, len(steps), size)):
            yield steps[:at] + steps[at + size :]
        size //= 2
    for at, step in enumerate(steps):
        if isinstance(step, Capture):
            for body in without_one(step.body):
                yield [*steps[:at], replace(step, body=tuple(body)), *steps[at + 1 :]]


def shrink(program, problem, budget=3000):
    """Leaves out steps while the disagreement stays, until it has run `budget` steps."""
    candidates = smaller(program.steps)
    while budget > 0 and (steps := next(candidates, None)) is not None:
        try:
            verdict = judge(steps)
        except Unspecified:
            continue
        budget -= len(verdict.reads)
        found = disagreement(candidate := replace(program, steps=steps), verdict)
        if found and found[0] == problem:
            program, candidates = candidate, smaller(steps)
    return program


def report(program):
    """The program as a script, up to the step on which the two disagree."""
    verdict = judge(program.steps)
    problem, last = disagreement(program, verdict)
    steps = program.steps[: last + 1]
    return "\n".join(
        [
            f"# Seed {program.seed}: {problem}, in the last step.",
            "import sim_npu, torch",
            f"sim_npu.torch_backend.install(devices={program.devices})",
            prelude(steps),
            *(step.code(read) for step, read in zip(steps, verdict.reads, strict=False)),
        ]
    )


def compare(seeds):
    """Fails with one shrunk program for each kind of disagreement."""
    tally, failures = Counter(), {}
    try:
        for program in map(generate, seeds):
            verdict = judge(program.steps)
            assert not judge(program.twin or []).raises
            tally["racy" if verdict.raises else "clean"] += 1
            tally.update(set().union(*verdict.raises.values()))
            if found := disagreement(program, verdict):
                cut = replace(program, steps=program.steps[: max(found[1], *verdict.raises, 0) + 1])
                failures.setdefault(found[0], []).append(cut)
        reports = [
            f"# Seeds {[program.seed for program in programs]}\n"
            + report(shrink(min(programs, key=lambda each: len(each.steps)), problem))
            for problem, programs in failures.items()
        ]
    finally:
        npu.torch_backend.install(npu.Device(), devices=1)
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    assert tally["racy"] == tally["clean"], tally
    assert all(tally[rule] >= len(seeds) / 100 for rule in (RACE, REUSED, TOO_SOON, REFILLED)), (
        tally
    )
