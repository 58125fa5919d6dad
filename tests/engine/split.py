"""As `generate.py`, on a prefill engine and a decode engine. A round is one request.

The decoder is told the request's `decoy`, so only the prefiller's cache gives the right tokens.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import psutil
from generate import describe
from vllm import LLM, SamplingParams


def start(options, role, port):
    sizes = {"dp_size": 1, "tp_size": options.get("tensor_parallel_size", 1)}
    transfer = {"kv_role": role, "kv_port": port, "engine_id": role}
    transfer |= {"kv_connector_extra_config": {"prefill": sizes, "decode": sizes}}
    return LLM(**options | {"kv_transfer_config": options["kv_transfer_config"] | transfer})


def ask(llm, prompt, sampling, transfer):
    sampling = SamplingParams(**sampling, extra_args={"kv_transfer_params": transfer})
    return llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)[0]


if __name__ == "__main__":
    job, results = json.loads(Path(sys.argv[1]).read_text()), []
    with contextlib.ExitStack() as at_end:
        prefiller = start(job["engine"], "kv_producer", 28100)
        at_end.callback(prefiller.llm_engine.engine_core.shutdown)
        its_processes = [x for x in psutil.Process().children(True) if "VLLM" in x.name()]
        decoder = start(job["engine"], "kv_consumer", 28200)
        at_end.callback(decoder.llm_engine.engine_core.shutdown)
        for request in job["rounds"]:
            remote = {"do_remote_decode": True, "do_remote_prefill": False}
            where = ask(prefiller, request["prompt"], {"max_tokens": 1}, remote).kv_transfer_params
            for process in its_processes if request.get("kill") else ():
                process.kill()
            began = time.monotonic()
            answer = ask(decoder, request["decoy"], request["sampling"], where)
            ending = {
                "reason": answer.outputs[0].finish_reason,
                "seconds": time.monotonic() - began,
            }
            results.append(describe(answer) | ending)
    Path(sys.argv[2]).write_text(json.dumps([results, {}]))
