"""Small random models, and what `transformers` makes of a sequence."""

import contextlib

import numpy as np
import torch
import transformers

VOCABULARY = 1024
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}


def deepseek(**changes):
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
    dense = {"first_k_dense_replace": 2, "n_routed_experts": 8, "num_experts_per_tok": 2}
    groups = {"n_group": 2, "topk_group": 1, "moe_intermediate_size": 128}
    return transformers.DeepseekV3Config(**_SMALL | shape | dense | groups | changes)


def deepseek_moe(**changes):
    return deepseek(
        first_k_dense_replace=1, topk_method="noaux_tc", scoring_func="sigmoid", **changes
    )


def deepseek_sparse():
    """Without experts: rounding swaps keys at the edge of the top-k, and routing magnifies that."""
    values = deepseek().to_diff_dict() | {"index_n_heads": 64, "index_topk": 2048}
    values |= {"max_position_embeddings": 4096}
    return transformers.DeepseekV32Config(**{k: v for k, v in values.items() if k != "model_type"})


def deepseek_wide():
    """The smallest hidden size that an A3 dispatches, and the query rank that its prolog needs."""
    return deepseek_moe(hidden_size=1024, q_lora_rank=1536)


_GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}


def qwen3():
    return transformers.Qwen3Config(**_SMALL | _GROUPED)


def qwen3_moe(**changes):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return transformers.Qwen3MoeConfig(**_SMALL | _GROUPED | experts | changes, norm_topk_prob=True)


def glm5():
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
    experts = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}
    experts |= {"moe_intermediate_size": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    return transformers.GlmMoeDsaConfig(**_SMALL | shape | experts, indexer_rope_interleave=True)


_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
_HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_PARTLY_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}


def qwen3_5(**changes):
    rope = _PARTLY_ROTARY | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return transformers.Qwen3_5TextConfig(**_SMALL | _HYBRID | changes, rope_parameters=rope)


def qwen3_next():
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    experts |= {"shared_expert_intermediate_size": 128}
    return transformers.Qwen3NextConfig(
        **_SMALL | _HYBRID | experts, rope_parameters=_PARTLY_ROTARY
    )


def save(config, folder, kind=transformers.AutoModelForCausalLM):
    """Saves bfloat16 weights, and returns the same model in float32.

    Queries are large, so that attention is peaked and a wrong or missing key changes the tokens.
    A recurrent state decays slowly, so that a lost one does too.
    """
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -4, -1)
        elif weight.ndim == 1:
            torch.nn.init.uniform_(weight, *(2, 4) if "q_norm" in name else (0.5, 1.5))
        else:
            gain = 3 if "q_b_proj" in name else 1
            torch.nn.init.normal_(
                weight, std=1 if "embed" in name else gain / weight.shape[-1] ** 0.5
            )
    for name, bias in model.named_buffers():
        if "e_score_correction_bias" in name:
            torch.nn.init.normal_(bias, std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32)


def logprobs(model, result):
    """[generated token, vocabulary]: the reference's view of each step, on vLLM's own prefix."""
    with torch.no_grad():
        logits = model(torch.tensor([result["prompt"] + result["tokens"][:-1]])).logits
    return logits[0, len(result["prompt"]) - 1 :].log_softmax(-1).numpy()


def scores(model, result, **options):
    """The log-probability of each token but the first."""
    tokens = torch.tensor(result["prompt"] + result["tokens"])
    with torch.no_grad():
        logits = model(tokens[None, :-1], **options).logits[0].float()
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy()


def regret(model, result):
    """How far below the reference's best token each of vLLM's tokens is.

    Ties may go either way, between experts too. So the reference is also run with its routers'
    inputs moved by a step of bfloat16, and each token is judged by the run that suits it best.
    """

    def once():
        scores = logprobs(model, result)
        return scores.max(-1) - scores[np.arange(len(scores)), result["tokens"]]

    def nudge(_, inputs):
        return inputs[0] * (1 + 2**-7 * torch.randn(inputs[0].shape, generator=noise))

    routers = [each for name, each in model.named_modules() if name.endswith("mlp.gate")]
    regrets, noise = [once()], torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_pre_hook(nudge))
        regrets += [once() for _ in range(16 if routers and regrets[0].any() else 0)]
    return np.min(regrets, axis=0)
