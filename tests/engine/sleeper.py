"""A user's script: `sleeper.py JOB.json RESULTS.json`, which serves again after each sleep.

The job is that of `generate.py`. Each round is served after sleeping at the level that is its
position, and `in_workers` is called between waking the weights and the cache from level 2.
"""

import json
import sys
from pathlib import Path

import psutil
import torch
from generate import describe, prompt
from vllm import LLM, SamplingParams


class Measured:
    """A worker extension."""

    def held(self):
        """Bytes of the device's, and of the host's."""
        torch.npu.empty_cache()
        free, total = torch.npu.mem_get_info()
        return total - free, psutil.Process().memory_full_info().uss


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    llm, results, figures = LLM(**job["engine"], worker_extension_cls="sleeper.Measured"), [], {}
    for level, requests in enumerate(job["rounds"]):
        if level:
            awake = llm.collective_rpc("held")
            llm.sleep(level)
            figures[level] = {"awake": awake, "asleep": llm.collective_rpc("held")}
            llm.wake_up(["weights"])
            for method in job["in_workers"] if level == 2 else ():
                llm.collective_rpc(method)
            llm.wake_up(["kv_cache"])
        sampling = [SamplingParams(**request["sampling"]) for request in requests]
        results += map(describe, llm.generate([*map(prompt, requests)], sampling, use_tqdm=False))
        Path(sys.argv[2]).write_text(json.dumps([results, figures]))
