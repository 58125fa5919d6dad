"""A user's script, which imports only vLLM: `generate.py JOB.json RESULTS.json`.

The job holds the arguments of `LLM`, methods to call in its workers, and rounds of requests that
are served one after another. It also says which rounds are profiled.
"""

import json
import sys
from pathlib import Path

from PIL import Image
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def prompt(request):
    images = {"image": Image.open(request["image"])} if "image" in request else None
    return {"prompt_token_ids": request["prompt"], "multi_modal_data": images}


def adapter(request):
    return LoRARequest(*request["adapter"]) if "adapter" in request else None


def plain(steps):
    return [{token: each.logprob for token, each in step.items()} for step in steps]


def describe(result):
    output = result.outputs[0]
    return {
        "prompt": result.prompt_token_ids,
        "tokens": list(output.token_ids),
        "cached": result.num_cached_tokens,
        "logprobs": plain(output.logprobs or ()),
        "prompt_logprobs": plain((result.prompt_logprobs or ())[1:]),
    }


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(**job["engine"])
    results = []
    for method in job["in_workers"]:
        llm.collective_rpc(method)
    for number, requests in enumerate(job["rounds"]):
        if number in job["profiled"]:
            llm.start_profile()
        sampling = [SamplingParams(**request["sampling"]) for request in requests]
        adapters = [*map(adapter, requests)]
        answers = llm.generate(
            [*map(prompt, requests)], sampling, use_tqdm=False, lora_request=adapters
        )
        results += map(describe, answers)
        if number in job["profiled"]:
            llm.stop_profile()
    metrics = [] if job["engine"].get("disable_log_stats", True) else llm.get_metrics()
    counters = {x.name.removeprefix("vllm:"): x.value for x in metrics if hasattr(x, "value")}
    Path(sys.argv[2]).write_text(json.dumps([results, counters]))
