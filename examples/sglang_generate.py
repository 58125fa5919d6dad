"""Asks a small language model a question, with SGLang's Ascend back end.

    sim-npu exec examples/sglang_generate.py "What is the capital of France?"

Nothing here knows about sim-npu: the same file runs on an Ascend machine.
"""

import os
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "SGLANG_ENABLE_WAR_BARRIER": "1",  # Or its scheduler writes a table that a step still reads.
    "SGLANG_HOST_IP": "127.0.0.1",  # Or it finds its address by connecting to a public one.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

if __name__ == "__main__":
    os.environ.update(SETTINGS | dict(os.environ))
    import sglang

    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    small = {"max_running_requests": 1, "max_total_tokens": 8192}
    with sglang.Engine(model_path=MODEL, host="127.0.0.1", **small) as engine:
        prompt = engine.tokenizer_manager.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        answer = engine.generate(prompt, {"temperature": 0, "max_new_tokens": 24})
    print(answer["text"])
