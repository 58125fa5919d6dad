"""A tiny random Kimi-K3, and the same model in plain float32, since `transformers` lacks it."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.engine.models import VOCABULARY

HIDDEN, LAYERS, BLOCK, EPSILON = 256, 3, 2, 1e-5
HEADS, DELTA_HEADS, WIDTH, LOWEST_GATE = 16, 2, 128, -5.0
EXPERTS, CHOSEN, LATENT, BETA, LINEAR_BETA = 8, 4, 128, 2.0, 3.0
FULL_LAYER = 1
CONFIG = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "attn_res_block_size": BLOCK,
    "rms_norm_eps": EPSILON,
    "linear_attn_config": {
        "kda_layers": [layer + 1 for layer in range(LAYERS) if layer != FULL_LAYER],
        "full_attn_layers": [FULL_LAYER + 1],
        "num_heads": DELTA_HEADS,
        "head_dim": WIDTH,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
        "gate_lower_bound": LOWEST_GATE,
    },
    "num_attention_heads": HEADS,
    "q_lora_rank": LATENT,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": WIDTH,
    "qk_rope_head_dim": 64,
    "v_head_dim": WIDTH,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": BETA,
    "activation_situ_linear_beta": LINEAR_BETA,
    "intermediate_size": WIDTH,
    "first_k_dense_replace": 1,
    "num_experts": EXPERTS,
    "num_experts_per_token": CHOSEN,
    "num_shared_experts": 1,
    "moe_intermediate_size": WIDTH,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
}


class Kimi:
    """It maps tokens `[1, n]` to `.logits`. Each weight is drawn when it is first used."""

    def __init__(self):
        self.weights = {}

    def weight(self, name, *shape, spread=1.0, mean=0.0):
        if name not in self.weights:
            self.weights[name] = (mean + spread * torch.randn(shape)).bfloat16()
        return self.weights[name].float()

    def linear(self, name, x, width, gain=1):
        spread = gain / x.shape[-1] ** 0.5
        return x @ self.weight(f"{name}.weight", width, x.shape[-1], spread=spread).T

    def norm(self, name, x):
        gamma = self.weight(f"{name}.weight", x.shape[-1], spread=0.25, mean=1)
        return functional.rms_norm(x, x.shape[-1:], gamma, EPSILON)

    def mix(self, name, candidates):
        values = torch.stack(candidates)
        scores = self.linear(f"{name}_res_proj", self.norm(f"{name}_res_norm", values), 1)
        return (scores.softmax(0) * values).sum(0)

    def convolved(self, name, x):
        rows = functional.pad(self.linear(f"{name}_proj", x, DELTA_HEADS * WIDTH).T, (3, 0))
        taps = self.weight(f"{name}_conv1d.weight", len(rows), 1, 4, spread=0.5)
        y = functional.silu(functional.conv1d(rows, taps, groups=len(rows)))
        return y.T.view(-1, DELTA_HEADS, WIDTH)

    def delta_attention(self, name, x):
        q, k, v = (self.convolved(f"{name}.{part}", x) for part in "qkv")
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        size, state, outputs = DELTA_HEADS * WIDTH, torch.zeros(DELTA_HEADS, WIDTH, WIDTH), []
        forget = self.linear(f"{name}.f_b_proj", self.linear(f"{name}.f_a_proj", x, WIDTH), size)
        forget = (forget + self.weight(f"{name}.dt_bias", size, mean=-4)).view(v.shape)
        rate = self.weight(f"{name}.A_log", DELTA_HEADS, spread=0.2).exp()[:, None]
        decay = (LOWEST_GATE * (rate * forget).sigmoid()).exp()
        beta = self.linear(f"{name}.b_proj", x, DELTA_HEADS).sigmoid()
        for t in range(len(x)):
            state = state * decay[t, :, :, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / WIDTH**0.5)
        return self.norm(f"{name}.o_norm", torch.stack(outputs)).flatten(1)

    def latent_attention(self, name, x):
        q = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x, LATENT))
        q = self.linear(f"{name}.q_b_proj", q, HEADS * (WIDTH + 64), gain=3).view(len(x), HEADS, -1)
        latent, shared = self.linear(f"{name}.kv_a_proj_with_mqa", x, 576).split([512, 64], -1)
        latent = self.norm(f"{name}.kv_a_layernorm", latent)
        kv = self.linear(f"{name}.kv_b_proj", latent, HEADS * 2 * WIDTH).view(len(x), HEADS, -1)
        k = torch.cat([kv[..., :WIDTH], shared[:, None].expand(-1, HEADS, -1)], -1)
        by_head = (each.transpose(0, 1) for each in (q, k, kv[..., WIDTH:]))
        y = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return y.transpose(0, 1).flatten(1)

    def attention(self, name, x, full):
        y = (self.latent_attention if full else self.delta_attention)(name, x)
        gate = self.linear(f"{name}.g_proj", x, y.shape[-1]).sigmoid()
        return self.linear(f"{name}.o_proj", y * gate, HIDDEN, gain=2)

    def mlp(self, name, x, parts=("gate_proj", "up_proj", "down_proj")):
        a, b = (self.linear(f"{name}.{part}", x, WIDTH, gain=2) for part in parts[:2])
        y = BETA * (a / BETA).tanh() * a.sigmoid() * LINEAR_BETA * (b / LINEAR_BETA).tanh()
        return self.linear(f"{name}.{parts[2]}", y, x.shape[-1])

    def experts(self, name, x):
        scores = self.linear(f"{name}.gate", x, EXPERTS).sigmoid()
        bias = self.weight(f"{name}.gate.e_score_correction_bias", EXPERTS, spread=0.1)
        chosen = torch.zeros_like(scores).scatter(1, (scores + bias).topk(CHOSEN).indices, 1)
        shares = functional.normalize(scores * chosen, p=1)
        latent = self.linear(f"{name}.routed_expert_down_proj", x, LATENT)
        y = sum(
            share[:, None] * self.mlp(f"{name}.experts.{expert}", latent, ("w1", "w3", "w2"))
            for expert, share in enumerate(shares.T)
        )
        y = self.norm(f"{name}.routed_expert_norm", y)
        y = self.linear(f"{name}.routed_expert_up_proj", y, HIDDEN, gain=0.5)
        return y + self.mlp(f"{name}.shared_experts", x)

    def __call__(self, tokens):
        blocks, total = [], self.weight("model.embed_tokens.weight", VOCABULARY, HIDDEN)[tokens[0]]
        for layer in range(LAYERS):
            name = f"model.layers.{layer}"
            x = self.mix(f"{name}.self_attention", [*blocks, total])
            if layer % BLOCK == 0:
                blocks, total = [*blocks, total], 0
            x = self.norm(f"{name}.input_layernorm", x)
            total = total + self.attention(f"{name}.self_attn", x, layer == FULL_LAYER)
            x = self.mix(f"{name}.mlp", [*blocks, total])
            x = self.norm(f"{name}.post_attention_layernorm", x)
            sparse = f"{name}.block_sparse_moe"
            total = total + (self.experts(sparse, x) if layer else self.mlp(f"{name}.mlp", x))
        x = self.norm("model.norm", self.mix("model.output_attn", [*blocks, total]))
        return SimpleNamespace(logits=self.linear("lm_head", x, VOCABULARY)[None])


def save(folder, *, int8_experts=False):
    """Saves bfloat16 weights, or with `int8_experts` ModelSlim's W8A8, and returns the model."""
    torch.manual_seed(0)
    (model := Kimi())(torch.zeros(1, 1, dtype=torch.int64))
    saved, kinds = dict(model.weights), dict.fromkeys(model.weights, "FLOAT")
    for name in [name for name in saved if int8_experts and "experts." in name]:
        scale = (saved[name].float().abs().amax(1, keepdim=True) / 127).bfloat16()
        levels = (saved[name].float() / scale).round().clamp(-128, 127)
        parts = {name: levels.to(torch.int8), f"{name}_scale": scale, f"{name}_offset": 0 * scale}
        saved, kinds = saved | parts, kinds | dict.fromkeys(parts, "W8A8_DYNAMIC")
        model.weights[name] = levels * scale
    if int8_experts:
        (folder / "quant_model_description.json").write_text(json.dumps(kinds))
    save_file(saved, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return model


def add_indexer(folder):
    """Makes it a Kimi-K3.1, whose indexer leaves nothing out of a prompt of 2048 tokens."""
    heads, weights = 32, load_file(folder / "model.safetensors")
    shapes = {"wq_b.weight": (heads * WIDTH, LATENT), "weights_proj.weight": (heads, HIDDEN)}
    shapes |= {"wk.weight": (WIDTH, HIDDEN), "k_norm.weight": (WIDTH,), "k_norm.bias": (WIDTH,)}
    for name, shape in shapes.items():
        weight = torch.randn(shape) / shape[-1] ** 0.5
        weights[f"model.layers.{FULL_LAYER}.self_attn.indexer.{name}"] = weight.bfloat16()
    save_file({f"language_model.{k}": x for k, x in weights.items()}, folder / "model.safetensors")
    sparse = {"dsa_layers": [FULL_LAYER + 1], "index_topk": 2048, "index_k_norm_type": "layernorm"}
    sparse |= {"index_num_heads": heads, "index_head_dim": WIDTH}
    config = {"architectures": ["KimiK31ForConditionalGeneration"], "model_type": "kimi_k31"}
    config |= {"dtype": "bfloat16", "text_config": CONFIG | {"dsa_config": sparse}}
    (folder / "config.json").write_text(json.dumps(config))
