"""A user's script, which imports only vLLM: `generate.py JOB.json RESULTS.json`.

The job holds the arguments of `LLM`, methods to call in its workers, and rounds of requests that
are served one after another.
"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def describe(result):
    output = result.outputs[0]
    return {
        "prompt": result.prompt_token_ids,
        "tokens": list(output.token_ids),
        "cached": result.num_cached_tokens,
        "logprobs": [
            {token: each.logprob for token, each in step.items()} for step in output.logprobs or ()
        ],
    }


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(**job["engine"])
    results = []
    for method in job["in_workers"]:
        llm.collective_rpc(method)
    for requests in job["rounds"]:
        prompts = [{"prompt_token_ids": request["prompt"]} for request in requests]
        sampling = [SamplingParams(**request["sampling"]) for request in requests]
        results += map(describe, llm.generate(prompts, sampling, use_tqdm=False))
    Path(sys.argv[2]).write_text(json.dumps(results))
