"""What the sanitizer adds to a decode step of vLLM. In the environment of `make vllm-env`, run

sim-npu exec benchmarks/vllm_sanitizer.py
"""

import os
import statistics
import time

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that this process has the engine's device.

import vllm

import sim_npu

STEPS = 6


def main():
    sanitizer = sim_npu.torch_backend.install().sanitizer
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 2}
    engine = vllm.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **sizes)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
    seconds = {"raise": [], "off": []}
    for _ in range(5):
        for sanitizer.mode, turns in seconds.items():
            start = time.perf_counter()
            engine.generate("Hello", sampling, use_tqdm=False)
            turns.append((time.perf_counter() - start) / STEPS)
    on, off = map(statistics.median, seconds.values())
    print(
        f"A step takes {1e3 * on:.0f} ms, and {1e3 * off:.0f} without the sanitizer: {on / off:.2f}"
    )


if __name__ == "__main__":
    main()
