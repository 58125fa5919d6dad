"""Running vLLM as its users do: `sim-npu exec` on a script, with the engine in child processes."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from tests.engine.models import VOCABULARY

SIM_NPU = Path(sys.executable).with_name("sim-npu")
_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL = {"max_num_batched_tokens": 128, "max_num_seqs": 4}
"""vLLM's warm-up runs its largest batch and captures each size, which by default takes minutes."""


class Run(NamedTuple):
    status: int
    output: str
    peak_bytes: int
    """The most that all of its processes held at once, with shared pages counted once."""
    results: list


def environment(folder, **changes):
    return os.environ | _LOCAL | {"VLLM_CACHE_ROOT": str(folder / "cache")} | changes


def request(length, *, seed=0, prefix=(), **sampling):
    prompt = [*prefix, *np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()]
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
    return {"prompt": prompt, "sampling": greedy | sampling}


def _held(root):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def generate(folder, rounds, *, flags=(), env=None, in_workers=(), **engine):
    """Serves the rounds of requests from the model in `folder`."""
    job, results, log = (folder / name for name in ("job.json", "results.json", "output.txt"))
    engine = {"model": str(folder), "skip_tokenizer_init": True, **engine}
    job.write_text(json.dumps({"engine": engine, "in_workers": in_workers, "rounds": rounds}))
    results.write_text("[]")
    command = [SIM_NPU, "exec", *flags, Path(__file__).with_name("generate.py"), job, results]
    with log.open("w") as output:
        env = environment(folder, **env or {})
        process = psutil.Popen(command, stdout=output, stderr=output, env=env, cwd=folder)
    peak, deadline = 0, time.monotonic() + 900
    while process.poll() is None:
        peak = max(peak, _held(process))
        if time.monotonic() > deadline:
            process.terminate()
        time.sleep(0.25)
    return Run(process.returncode, log.read_text(), peak, json.loads(results.read_text()))
