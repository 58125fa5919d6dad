"""vLLM's start and its decode step. In the environment of `make vllm-env`, run this twice:

sim-npu exec benchmarks/vllm_serve.py

It takes the batch sizes of `vllm serve`, but keeps the engine in this process.
"""

import os
import resource
import time

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(3, 23))


def judged(value, most):
    return f"{value:.2f}" + f" (MISSED: over {most})" * (value > most)


def start():
    imported = time.process_time()
    engine = LLM(MODEL, max_num_batched_tokens=2048, max_num_seqs=256).llm_engine
    started, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"The start took {started:.0f} s of CPU, {judged(started / imported, 7)} times the "
        f"{imported:.1f} s of importing vLLM, and {judged(peak / 2**20, 2.5)} GiB."
    )
    return engine


def transformers_step():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    forward, prompt = torch.inference_mode()(model), torch.tensor([PROMPT])
    cache = forward(prompt).past_key_values
    return lambda: forward(prompt[:, :1], past_key_values=cache)


def steps(engine):
    from sim_npu import torch_backend
    from sim_npu.bench.timing import interleave

    sanitizer = torch_backend.install().sanitizer
    endless = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
    engine.add_request("0", {"prompt_token_ids": PROMPT}, endless)

    def step(mode="raise"):
        sanitizer.mode = mode
        engine.step()

    contenders = {"ours": step, "cpu": transformers_step(), "off": lambda: step("off")}
    ours, cpu, off = interleave(contenders, rounds=15).values()
    print(
        f"A replayed decode step took {1e3 * ours:.0f} ms: {judged(ours / cpu, 4)} times "
        f"transformers on the CPU, and {ours / off:.2f} times the step without the sanitizer."
    )


if __name__ == "__main__":
    steps(start())
