"""Whether a device's answer bears out the simulator's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sim_npu.probe.answers import Answers
from sim_npu.probe.script import questions  # noqa: F401 (It fills `QUESTIONS`.)
from sim_npu.probe.script.asking import CONTROL_FAILED, QUESTIONS, Question
from sim_npu.probe.script.outcomes import (
    CRASH,
    ERROR,
    FAULT,
    HANG,
    NOT_ASKED,
    NOT_MODELLED,
    UNDEFINED,
    VALUE,
    Answer,
)
from sim_npu.probe.script.runner import chosen, describe

Verdict = Literal["agrees", "differs", "open", "not asked"]
"""An open answer is news, but sim-npu claims nothing that it could contradict."""
VERDICTS = get_args(Verdict)
_ROUNDING = 1e-3
"""How far the simulator's own answer may move from one machine to the next."""


@dataclass(frozen=True)
class Row:
    name: str
    verdict: Verdict
    why: str
    rule: str | None = None
    claim: str | None = None
    device: Answer | None = None
    simulator: Answer | None = None


def close(a: Any, b: Any, within: float) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(close(a[key], b[key], within) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(close(x, y, within) for x, y in zip(a, b, strict=True))
    if {type(a), type(b)} <= {int, float}:
        return abs(a - b) <= within
    return type(a) is type(b) and a == b


def _judge_hazard(question: Question, theirs: Answer) -> tuple[Verdict, str]:
    """The claim is that the device takes the call, and then goes wrong in one way or another."""
    if theirs["kind"] == ERROR and not question.refusable:
        return "differs", "the device refuses what sim-npu takes it to accept in silence"
    if theirs["kind"] != VALUE:
        return "agrees", "the hazard is real"
    if close(theirs["value"], question.harmless, question.within):
        return "differs", "the device gives the intended result, so this may be a false alarm"
    return "agrees", "the device does not give the intended result"


def judge(
    question: Question, theirs: Answer, ours: Answer, *, simulated: bool = False
) -> tuple[Verdict, str]:
    """A `simulated` answer has none of a device's leeway: it must simply come out again."""
    if ours["kind"] == NOT_ASKED and ours["text"].startswith(CONTROL_FAILED):
        if "UnsupportedError" in ours["text"] or theirs["kind"] in (HANG, CRASH):
            return "open", "sim-npu does not run its ordinary form"
        return "differs", "its ordinary form fails on sim-npu, and passes on the device"
    if ours["kind"] in (NOT_ASKED, HANG, CRASH, FAULT):
        return "not asked", f"sim-npu could not answer ({describe(ours)})"
    if simulated or theirs["kind"] in (UNDEFINED, NOT_MODELLED):
        if close(theirs, ours, min(question.within, _ROUNDING)):
            return "agrees", "sim-npu gives the same answer again"
        return "differs", "sim-npu does not give this answer now"
    if ours["kind"] == NOT_MODELLED:
        return "open", "sim-npu does not model it"
    if ours["kind"] == UNDEFINED:
        return _judge_hazard(question, theirs)
    if ours["kind"] == ERROR:
        if theirs["kind"] in (ERROR, FAULT):
            return "agrees", "both raise an error"
        return "differs", "sim-npu raises an error, and the device does not"
    if theirs["kind"] != VALUE:
        return "differs", "this passes on sim-npu, and fails on the device"
    if close(theirs["value"], ours["value"], question.within):
        return "agrees", "the results are the same"
    margin = f" by more than {question.within:g}" if question.within else ""
    return "differs", f"the results differ{margin}"


def answered(theirs: Mapping[str, Answer]) -> list[str]:
    """The questions that the simulator must answer too."""
    return [name for name in QUESTIONS if name in theirs and theirs[name]["kind"] != NOT_ASKED]


def compare(answers: Answers, ours: Mapping[str, Answer]) -> list[Row]:
    """A row for every question, and for every answer to one that this release does not know."""
    rows, asked = [], answered(theirs := answers.by_name)
    for name in chosen(()):
        question, answer = QUESTIONS[name], theirs.get(name)
        verdict: Verdict = "not asked"
        if name in asked:
            verdict, why = judge(
                question, theirs[name], ours[name], simulated=answers.are_simulated
            )
        else:
            why = answer.get("text", "") if answer else "the file has no answer"
        rows.append(Row(name, verdict, why, question.rule, question.claim, answer, ours.get(name)))
    why = "this release of sim-npu has no such question"
    return rows + [Row(x, "not asked", why, device=theirs[x]) for x in theirs if x not in QUESTIONS]
