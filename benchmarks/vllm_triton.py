"""Triton's share of a start of vLLM. In the environment of `make vllm-env`, run this twice:

sim-npu exec benchmarks/vllm_triton.py
"""

import collections
import functools
import os
import time

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that the engine is in this process.

import sim_npu

sim_npu.torch_backend.install()
seconds, calls, running = collections.Counter(), collections.Counter(), []


def watch(owner, name, part):
    """Counts the time in a function, but for that in other watched ones."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*args, **keywords):
        running.append(part)
        start = time.perf_counter()
        try:
            return function(*args, **keywords)
        finally:
            spent = time.perf_counter() - start
            seconds[running.pop()] += spent
            calls[part] += 1
            if running:
                seconds[running[-1]] -= spent

    setattr(owner, name, timed)


def main():
    start = time.perf_counter()
    import triton

    from sim_npu.torch_backend.triton import kernels, task
    from sim_npu.torch_backend.triton.compiler import machine

    seconds["imports"] = time.perf_counter() - start
    watch(triton.JITFunction, "run", "dispatch")
    watch(kernels.Kernel, "__init__", "front end")
    watch(kernels.Kernel, "run", "launches")
    watch(machine, "build", "LLVM or its cache")
    watch(task.KernelTask, "run", "kernels")
    import vllm

    sizes = {"max_num_batched_tokens": 2048, "max_num_seqs": 256}
    vllm.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **sizes)
    for part, spent in seconds.items():
        print(f"{spent:6.2f} s  {part}" + f" ({calls[part]})" * (part in calls))
    print(f"Triton took {seconds.total():.1f} s of {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
