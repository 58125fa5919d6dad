"""Asks a small language model a question, with SGLang's Ascend back end.

    sim-npu exec examples/sglang_generate.py "What is the capital of France?"

Nothing here knows about sim-npu: the same file runs on an Ascend machine.
"""

import argparse
import os
import tempfile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model: str, question: str) -> str:
    import sglang
    from huggingface_hub import snapshot_download

    if not os.path.isdir(model):
        files = ["*.json", "*.safetensors", "*.jinja", "*.model"]
        model = snapshot_download(model, allow_patterns=files)
    small = {"max_running_requests": 1, "max_total_tokens": 8192}
    with sglang.Engine(model_path=model, host="127.0.0.1", **small) as engine:
        prompt = engine.tokenizer_manager.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        return engine.generate(prompt, {"temperature": 0, "max_new_tokens": 24})["text"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question", nargs="*", default=["What is the capital of France?"])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, value in {
            # Or its scheduler writes a table that the step before may still read.
            "SGLANG_ENABLE_WAR_BARRIER": "1",
            # Or it may find its address by connecting to a public one.
            "SGLANG_HOST_IP": "127.0.0.1",
            # Or PyTorch's rendezvous listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }.items():
            os.environ.setdefault(name, value)
        print(answer(given.model, " ".join(given.question)))
