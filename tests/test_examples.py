import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("runner", "name", "says"),
    [
        (["-m", "pytest", "-v"], "test_with_pytest.py", "reference[cpu] PASSED"),
        ([], "test_with_absltest.py", "__with_jit"),
        ([], "check_your_mla.py", "shared pages"),
    ],
)
def test_example_runs(runner, name, says, tmp_path):
    command = [sys.executable, *runner, EXAMPLES / name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert says in done.stdout + done.stderr
