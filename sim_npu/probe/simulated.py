"""The simulator's own answers, which it computes afresh as the script would."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sim_npu._config import VISIBLE, DeviceConfig
from sim_npu.probe.answers import read_answers
from sim_npu.probe.script import questions, runner  # noqa: F401 (It fills `QUESTIONS`.)
from sim_npu.probe.script.outcomes import Answer
from sim_npu.torch_backend import install


def ask(chip: str, names: Sequence[str]) -> dict[str, Answer]:
    """In a new interpreter, which can still fork since it has not used the device."""
    if not names:
        return {}
    if importlib.util.find_spec("torch") is None:
        raise ValueError("Comparing answers needs PyTorch. Install sim-npu's torch extra.")
    unset = {VISIBLE, *runner.SETTINGS}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    with tempfile.TemporaryDirectory(prefix="sim-npu-") as folder:
        path, log = Path(folder, "answers.json"), Path(folder, "log")
        argv = [sys.executable, "-P", "-m", __name__, chip, f"--answers={path}", *names]
        with log.open("wb") as file:
            child = subprocess.Popen(argv, env=environment, stdout=file, stderr=file)
        try:
            status = child.wait()
        finally:
            child.terminate()  # Unlike a kill, this lets it end the question in hand.
            child.wait()
        if status:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"The simulator could not answer (status {status}). {last}")
        return read_answers(path).by_name


if __name__ == "__main__":
    install(DeviceConfig(sys.argv[1]).create(), devices=2)
    importlib.import_module("torch_npu")
    sys.exit(runner.main(sys.argv[2:]))
