"""Random programs raise exactly when a model of what happens before what finds a hazard."""

from contextlib import nullcontext

import pytest

import sim_npu as npu
from tests.helpers import found
from tests.torch_backend.ordering.compare import compare, disagreement, report, shrink
from tests.torch_backend.ordering.model import RACE, judge
from tests.torch_backend.ordering.programs import generate

torch = pytest.importorskip("torch")


def test_the_first_programs(shortcut):
    compare(range(200))


@pytest.mark.parametrize("racy", [False, True])
def test_a_planted_fault_is_found_shrunk_and_printed_as_a_script(monkeypatch, racy):
    """A wait that does nothing gives false alarms, and one that waits for too much gives misses."""
    problem = f"a miss of {RACE}" if racy else f"a false alarm, got {RACE}"
    wait = (lambda *_: torch.npu.synchronize()) if racy else (lambda *_: None)
    monkeypatch.setattr(torch.npu.Stream, "wait_stream", wait)
    program = next(
        each
        for each in map(generate, range(2 + racy, 200, 2))
        if each.devices == 1
        and len(each.steps) < 50
        and problem in (disagreement(each, judge(each.steps)) or ())
    )
    small = shrink(program, problem)
    script = report(small)
    assert script.startswith(f"# Seed {program.seed}: {problem}")
    assert len(small.steps) < min(10, len(program.steps))
    for raises in (not racy, racy):  # With the fault, and then without it.
        npu.torch_backend.install(npu.Device())
        with found(RACE) if raises else nullcontext():
            exec(script, {})
        monkeypatch.undo()
