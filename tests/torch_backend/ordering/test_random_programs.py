"""Random programs raise exactly when a model of what happens before what finds a hazard."""

import pytest

from tests.torch_backend.ordering import compare as comparison
from tests.torch_backend.ordering.model import RACE, judge
from tests.torch_backend.ordering.programs import generate


def test_the_first_programs():
    comparison.compare(range(200))


def test_a_disagreement_is_shrunk_and_printed_as_a_script(monkeypatch):
    # With a wait that does nothing, the simulator seems to raise false alarms.
    monkeypatch.setattr(comparison.torch.npu.Stream, "wait_stream", lambda self, other: None)
    program = next(
        program
        for program in map(generate, range(2, 50, 2))
        if program.devices == 1
        and RACE in str(comparison.disagreement(program, judge(program.steps)))
    )
    problem, _ = comparison.disagreement(program, judge(program.steps))
    small = comparison.shrink(program, problem)
    script = comparison.report(small)
    assert script.startswith(f"# Seed {program.seed}: a false alarm, got {RACE}")
    assert len(small.steps) < min(10, len(program.steps))
    with pytest.raises(comparison.npu.SanitizerError, match=RACE):
        exec(script, {})
    monkeypatch.undo()
    comparison.npu.torch_backend.install(comparison.npu.Device())
    exec(script, {})
