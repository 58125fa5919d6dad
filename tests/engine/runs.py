"""Running vLLM as its users do: `sim-npu exec` on a script, with the engine in child processes."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import sys
import time
import urllib.request
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from tests.engine import models

SIM_NPU = Path(sys.executable).with_name("sim-npu")
_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL = {"max_num_batched_tokens": 128, "max_num_seqs": 4}
"""vLLM's warm-up runs its largest batch and captures each size, which by default takes minutes."""
IS_OLDER = version("vllm").startswith("0.27")
needs_newer = pytest.mark.skipif(IS_OLDER, reason="the older plug-in makes other calls for this")


class Run(NamedTuple):
    status: int
    output: str
    peak_bytes: int
    """The most that all of its processes held at once, with shared pages counted once."""
    results: list
    counters: dict
    """vLLM's own, if the engine keeps statistics."""


def environment(folder, **changes):
    if "PYTHONPATH" in changes and "PYTHONPATH" in os.environ:
        changes["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    activated = {"PATH": f"{SIM_NPU.parent}:{os.environ['PATH']}"}
    return os.environ | _LOCAL | activated | {"VLLM_CACHE_ROOT": str(folder / "cache")} | changes


def for_an_a3(folder):
    """Building the plug-in for an A3 changes one generated file, so a copy saves a second build."""
    installed = Path(importlib.util.find_spec("vllm_ascend").origin).parent
    plugin = shutil.copytree(installed, folder / "built" / installed.name)
    (plugin / "_build_info.py").write_text("__device_type__ = 'A3'\n")
    return {"PYTHONPATH": str(plugin.parent)}


def request(length, *, text=0, prefix=(), **sampling):
    prompt = [
        *prefix,
        *np.random.default_rng(text).integers(models.VOCABULARY, size=length).tolist(),
    ]
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
    return {"prompt": prompt, "sampling": greedy | sampling}


def _held(root):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def generate(
    folder,
    rounds,
    *,
    flags=(),
    env=None,
    in_workers=(),
    profiled=(),
    script="generate.py",
    **engine,
):
    """Serves the rounds of requests from the model in `folder`."""
    job, results, log = (folder / name for name in ("job.json", "results.json", "output.txt"))
    engine = {"model": str(folder), "skip_tokenizer_init": True, **engine}
    calls = {"in_workers": in_workers, "rounds": rounds, "profiled": profiled}
    job.write_text(json.dumps({"engine": engine, **calls}))
    results.write_text("[[], {}]")
    command = [SIM_NPU, "exec", *flags, Path(__file__).with_name(script), job, results]
    with log.open("w") as output:
        env = environment(folder, **env or {})
        process = psutil.Popen(command, stdout=output, stderr=output, env=env, cwd=folder)
    peak, deadline = 0, time.monotonic() + 900
    while process.poll() is None:
        peak = max(peak, _held(process))
        if time.monotonic() > deadline:
            process.terminate()
        time.sleep(0.25)
    return Run(process.returncode, log.read_text(), peak, *json.loads(results.read_text()))


PROMPTS = [request(5, text=1), request(200)]


def served(folder, requests=PROMPTS, **engine):
    run = generate(folder, [requests], **SMALL | engine)
    assert run.status == 0, run.output
    return run


def assert_greedy(model, results):
    assert results
    for result in results:
        assert len(result["tokens"]) == 8 and models.regret(model, result).max() < 0.1


def assert_logprobs(model, results):
    """Those of the generated tokens, which show a small error that leaves the tokens alone."""
    for result in results:
        steps = zip(result["tokens"], result["logprobs"], strict=True)
        want = models.logprobs(model, result)[np.arange(8), result["tokens"]]
        np.testing.assert_allclose([step[str(token)] for token, step in steps], want, atol=0.15)


def reported(result):
    """The log-probability of each token but the first, from a request with `prompt_logprobs`."""
    steps, tokens = result["prompt_logprobs"] + result["logprobs"], result["prompt"][1:]
    pairs = zip(steps, tokens + result["tokens"], strict=True)
    return np.array([step[str(token)] for step, token in pairs])


def errors(model, result):
    return np.abs(reported(result) - models.scores(model, result))


def assert_rounding(errors, slack=1):
    """Rounding alone gives a median of 0.005 to 0.009, and sends a few tokens to another expert."""
    assert np.median(errors) < 0.015 * slack and np.mean(errors > 0.06) < 0.1 * slack


def assert_findings(output, *allowed):
    """The run has checked launches, and has found nothing but these rules."""
    # Not always at the start of a line: a child can exit in the middle of one.
    verdict = re.findall("sim-npu: .*", output)[-1]
    assert re.fullmatch(r"sim-npu: \w+ findings? in \d+ launches by \d+ process(es)?", verdict), (
        output[-3000:]
    )
    found = set(re.findall(r"\[(?:error|warning|unsupported): ([\w.-]+)]", output))
    assert found <= set(allowed) and bool(found) != ("no findings" in verdict), output[-3000:]


@contextlib.contextmanager
def server(folder, model, *arguments, flags=()):
    """`vllm serve` on loopback. Yields a function that posts to it, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [SIM_NPU, "exec", *flags, "vllm", "serve", model, *arguments]
    command += ["--host=127.0.0.1", f"--port={port}", *(f"--{k}={v}" for k, v in SMALL.items())]
    env = environment(folder)
    with (log := folder / "output.txt").open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=env, cwd=folder)

    def post(path, body, **headers):
        url, headers["Content-Type"] = f"http://127.0.0.1:{port}/v1/{path}", "application/json"
        asking = urllib.request.Request(url, json.dumps(body).encode(), headers)
        while process.poll() is None:
            try:
                return json.load(urllib.request.urlopen(asking, timeout=600))["choices"][0]
            except urllib.error.URLError as error:
                assert isinstance(error.reason, ConnectionRefusedError), log.read_text()
                time.sleep(1)
        raise AssertionError(log.read_text())

    try:
        yield post
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()
    assert_findings(log.read_text())
