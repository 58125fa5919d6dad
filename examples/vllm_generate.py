"""Asks a small language model a question, with vLLM-Ascend.

    sim-npu exec examples/vllm_generate.py "What is the capital of France?"

Nothing here knows about sim-npu: the same file runs on an Ascend machine.
"""

import sys

from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    llm = LLM(MODEL)
    greedy = SamplingParams(temperature=0, max_tokens=24)
    (result,) = llm.chat([{"role": "user", "content": question}], greedy)
    print(result.outputs[0].text)
