"""Runs SGLang on small random models, and prints how far it is from transformers on the CPU.

    sglang_engine.py '[["qwen", {}], ["deepseek", {"tp_size": 2}]]'

Each pair is a model and the engine's options. The second batch extends prompts of the first, so
that a cached prefix is used.
"""

import json
import sys
import tempfile

import torch
import transformers

COMMON = {
    "vocab_size": 640,
    "hidden_size": 384,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "norm_topk_prob": True}
LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 192}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = {
    "rope_parameters": YARN | {"original_max_position_embeddings": 256},
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
MODELS = {
    "qwen": ("qwen3", GROUPED),
    "qwen-moe": ("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 8}),
    "deepseek": ("deepseek_v3", LATENT | EXPERTS | DEEPSEEK),
}
SMALL = {"context_length": 512, "max_running_requests": 4, "max_total_tokens": 4096}
SETTINGS = SMALL | {"skip_tokenizer_init": True, "host": "127.0.0.1", "watchdog_timeout": 3000}
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


def judged(judge, prompt, answer):
    """For each new token: the error of its log probability, and how far it is behind the best."""
    claimed, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    scores = judge(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    scores = scores.log_softmax(-1)
    chosen = scores[range(len(tokens)), tokens]
    return torch.stack([(chosen - torch.tensor(claimed)).abs(), scores.amax(-1) - chosen])


def run(folder, name, options):
    import sglang

    torch.manual_seed(3)
    kind, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **COMMON, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    first = [torch.randint(2, 640, (length,)).tolist() for length in (3, 125, 140)]
    second = [[*prompt, 7, 8, 9] for prompt in first[1:]]
    with sglang.Engine(model_path=folder, **SETTINGS | options) as engine:
        answers = [
            answer
            for batch in (first, second)
            for answer in engine.generate(None, GREEDY, input_ids=batch, return_logprob=True)
        ]
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    pairs = zip(first + second, answers, strict=True)
    errors, behind = torch.cat([judged(judge, *pair) for pair in pairs], 1).tolist()
    cached = [answer["meta_info"]["cached_tokens"] for answer in answers]
    return {"model": name, "errors": errors, "behind": behind, "cached": cached}


if __name__ == "__main__":
    for name, options in json.loads(sys.argv[1]):
        with tempfile.TemporaryDirectory() as folder:
            print("RESULT", json.dumps(run(folder, name, options)), flush=True)
