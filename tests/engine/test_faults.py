"""The model runs in a child process. What goes wrong there must not end in "no findings"."""

import re
from pathlib import Path

from tests.engine import models, runs


def test_a_fault_in_the_engine_shows_in_the_parents_summary(tmp_path):
    models.save(models.deepseek(), tmp_path)
    run = runs.generate(
        tmp_path,
        rounds=[],
        flags=["--sanitize=warn"],
        env={"PYTHONPATH": str(Path(__file__).parent)},
        in_workers=["write_past_the_cache"],
        worker_extension_cls="planted.Planted",
        enforce_eager=True,
        max_num_batched_tokens=64,
        max_num_seqs=2,
    )
    assert run.status == 0, run.output  # In this mode a finding is reported, not raised.
    runs.assert_findings(run.output, "cache.slot-range")
    assert re.search(r"(?m)^  EngineCore .*planted.py.*slot 256.*cache.slot-range", run.output)
