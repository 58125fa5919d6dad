"""Reads the file that the script saves. It is only ever data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sim_npu.files.text import read_json
from sim_npu.probe.script.outcomes import KINDS, VALUE, Answer, plain
from sim_npu.probe.script.runner import FORMAT, VERSION

_DEEPEST = 8


@dataclass(frozen=True)
class Answers:
    chip: str
    versions: dict[str, str]
    by_name: dict[str, Answer]

    @property
    def are_simulated(self) -> bool:
        return "sim_npu" in self.versions


def _is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return not isinstance(value, int) or abs(value) < 2**64


def _is_answer(answer: Any) -> bool:
    if not isinstance(answer, dict) or answer.get("kind") not in KINDS or not _is_plain(answer):
        return False
    return "value" in answer if answer["kind"] == VALUE else isinstance(answer.get("text", ""), str)


def read_answers(path: str | Path) -> Answers:
    record = read_json(path)
    fix = "Give the file that the script saved, as it saved it."
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"{path}: these are not a probe's answers. {fix}")
    if (version := record.get("version")) != VERSION:
        raise ValueError(
            f"{path}: expected version {VERSION} of the answers, got {version!r:.40}. "
            "Use the release of sim-npu that wrote the script, or a later one."
        )
    for key, kind in {"chip": str, "versions": dict, "answers": dict}.items():
        if not isinstance(record.get(key), kind):
            raise ValueError(f'{path}: "{key}" is missing or malformed. {fix}')
    for name, answer in record["answers"].items():
        if not _is_answer(answer):
            raise ValueError(
                f"{path}: the answer to {name[:80]!r} is malformed. Expected a form such as "
                f'{{"kind": "value", "value": 5}} or {{"kind": "error", "text": "why"}}. {fix}'
            )
    versions = {name: str(each) for name, each in record["versions"].items()}
    return Answers(record["chip"], versions, plain(record["answers"]))
