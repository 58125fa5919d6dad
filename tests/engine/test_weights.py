"""A trainer sends new weights to a running server. They are two runs, with a verdict each."""

import copy
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.engine import models, runs

HERE = Path(__file__).parent
ROUTES = {
    "npu_ipc": (models.deepseek, 1, []),
    "hccl": (models.qwen3, 2, ["--enforce-eager"]),
}
pytestmark = runs.needs_newer


def retrained(model, folder, seed):
    """The same values in another order."""
    model, order = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        flat = weight.data.view(-1)
        flat.copy_(flat[torch.randperm(len(flat), generator=order)])
    model.to(torch.bfloat16).save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32)


def completions(post):
    def complete(prompt):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
        answer = post("completions", body | {"return_token_ids": True})
        return {"prompt": prompt, "tokens": answer["token_ids"]}

    return [complete(request["prompt"]) for request in runs.PROMPTS]


@pytest.mark.parametrize("backend", ROUTES)
def test_tokens_follow_the_weights_packed_and_unpacked(backend, tmp_path, monkeypatch):
    config, ranks, options = ROUTES[backend]
    folders = [tmp_path / name for name in ("first", "packed", "unpacked")]
    versions = [first := models.save(config(), folders[0])]
    versions += [retrained(first, folder, seed) for seed, folder in enumerate(folders[1:])]
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setenv("PYTHONPATH", str(HERE / "offline"), prepend=os.pathsep)
    flags = [f"--devices={ranks + 1}"]
    options = [*options, "--skip-tokenizer-init", f"--tensor-parallel-size={ranks}"]
    options += [f"--weight-transfer-config={json.dumps({'backend': backend})}"]
    options += [f"--additional-config={json.dumps({'weight_nz_mode': 0})}"]

    with runs.server(tmp_path, folders[0], *options, flags=flags) as post:
        results = [completions(post)]
        url = re.search(r"http://127\.0\.0\.1:\d+", (tmp_path / "output.txt").read_text())[0]
        command = [runs.SIM_NPU, "exec", *flags, HERE / "trainer.py", url, backend, str(ranks)]
        with (
            (log := tmp_path / "trainer.txt").open("w") as errors,
            subprocess.Popen(
                [*command, *folders[1:]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=runs.environment(tmp_path),
                cwd=tmp_path,
                text=True,
            ) as trainer,
        ):
            for _ in filter("sent\n".__eq__, trainer.stdout):
                results.append(completions(post))
                print(file=trainer.stdin, flush=True)
        assert trainer.returncode == 0, log.read_text()

    runs.assert_findings(log.read_text())
    for model, served in zip(versions, results, strict=True):
        runs.assert_greedy(model, served)
        for other in (each for each in versions if each is not model):
            assert all(models.regret(other, result).mean() > 1 for result in served)
