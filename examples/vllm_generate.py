"""Generates with vLLM-Ascend from a small DeepSeek-V3 with random weights.

    sim-npu exec examples/vllm_generate.py

Nothing here knows about sim-npu: the same file runs on an Ascend machine.
"""

import json
import tempfile
from pathlib import Path

from vllm import LLM, SamplingParams

CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "max_position_embeddings": 2048,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, enforce_eager=True)
        prompts = [{"prompt_token_ids": [5, 6, 7]}, {"prompt_token_ids": list(range(200))}]
        for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8)):
            print(len(result.prompt_token_ids), "tokens in, then", result.outputs[0].token_ids)
