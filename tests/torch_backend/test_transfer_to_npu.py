"""Runs `cuda_code.py`."""

import os
import subprocess
import sys
from pathlib import Path


def test_code_for_cuda_runs_on_the_npu(tmp_path):
    command = [sys.executable, Path(__file__).with_name("cuda_code.py")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.stdout == "passed\n", done.stderr
