"""Hugging Face's DeepSeek-V3 attention layer, opened up to feed the MLA operator.

    layer = deepseek.Layer(heads=16)
    seen = layer.forward(rng.standard_normal((200, layer.hidden_size)))
    latents = ...  # Causal attention of seen.query(_rope) to seen.latent and seen.key_rope.
    layer.project(latents)  # Equals seen.output.

Importing this module skips the importing test (or file) if torch or transformers is missing.
"""

import dataclasses
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")
modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

LATENT, ROPE, NOPE, VALUE = 512, 64, 128, 128
_YARN = {  # As in DeepSeek-V3's published configuration.
    "rope_type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


@dataclasses.dataclass(frozen=True)
class Capture:
    """What one causal forward pass over T tokens computed, as float64 NumPy arrays."""

    output: np.ndarray  # [T, hidden_size], the layer's result.
    query: np.ndarray  # [T, H, 512], absorbed through the key half of kv_b_proj.
    query_rope: np.ndarray  # [T, H, 64], rotated.
    latent: np.ndarray  # [T, 512], normed.
    key_rope: np.ndarray  # [T, 64], rotated; shared by all heads.
    query_nope: np.ndarray  # [T, H, 128], not absorbed. Prefill takes this and the next two.
    key_nope: np.ndarray  # [T, H, 128]
    value: np.ndarray  # [T, H, 128]


class Layer:
    """A float64 `DeepseekV3Attention` at the model's true head widths, with seeded weights.

    For hidden states of unit variance, scores have a standard deviation of about `sharpness`,
    so the softmax is peaked and a wrong key shows. `scale` is the layer's own softmax scale.
    """

    def __init__(
        self, *, heads=16, hidden_size=256, q_lora_rank=96, yarn=False, sharpness=3.0, seed=0
    ):
        config = modeling.DeepseekV3Config(
            hidden_size=hidden_size,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            q_lora_rank=q_lora_rank,
            kv_lora_rank=LATENT,
            qk_rope_head_dim=ROPE,
            qk_nope_head_dim=NOPE,
            v_head_dim=VALUE,
            max_position_embeddings=163840,
            rope_parameters={"rope_theta": 1e4, **(_YARN if yarn else {"rope_type": "default"})},
            attn_implementation="sdpa",
        )
        self.heads, self.hidden_size = heads, hidden_size
        self.rotary = modeling.DeepseekV3RotaryEmbedding(config)
        self.module = modeling.DeepseekV3Attention(config, layer_idx=0)
        self.module.double().eval().requires_grad_(False)
        self.scale = float(self.module.scaling)

        generator = torch.Generator().manual_seed(seed)
        for weight in self.module.parameters():
            if weight.ndim == 1:  # A norm's gain.
                weight.uniform_(0.5, 1.5, generator=generator)
            else:
                weight.copy_(torch.randn(weight.shape, generator=generator))
                weight /= weight.shape[1] ** 0.5
        to_query = self.module.q_proj if q_lora_rank is None else self.module.q_b_proj
        to_query.weight *= sharpness / (self.scale * (NOPE + ROPE) ** 0.5)

        up = self.module.kv_b_proj.weight.numpy().reshape(heads, NOPE + VALUE, LATENT)
        self._key_up, self._value_up = up[:, :NOPE], up[:, NOPE:]

    def forward(self, hidden, *, start=0):
        """Runs one sequence, `hidden` [T, hidden_size], whose first position is `start`."""
        states = torch.from_numpy(np.array(hidden, np.float64))[None]
        angles = self.rotary(states, start + torch.arange(len(hidden))[None])
        attend = mock.Mock(wraps=modeling.ALL_ATTENTION_FUNCTIONS["sdpa"])
        expand = mock.Mock(wraps=self.module.kv_b_proj.forward)
        with (
            mock.patch.object(self.module.kv_b_proj, "forward", expand),
            mock.patch.object(
                modeling.ALL_ATTENTION_FUNCTIONS, "get_interface", return_value=attend
            ),
        ):
            output, _ = self.module(states, angles, attention_mask=None)  # No mask means causal.
        query, key, value = (x[0].transpose(0, 1).numpy() for x in attend.call_args.args[1:4])
        absorbed = (query[..., :NOPE].swapaxes(0, 1) @ self._key_up).swapaxes(0, 1)
        arrays = {
            "output": output[0].numpy(),
            "query": absorbed,
            "query_rope": query[..., NOPE:],
            "latent": expand.call_args.args[0].reshape(-1, LATENT).numpy(),
            "key_rope": key[:, 0, NOPE:],
            "query_nope": query[..., :NOPE],
            "key_nope": key[..., :NOPE],
            "value": value,
        }
        return Capture(**{name: np.ascontiguousarray(x) for name, x in arrays.items()})

    def project(self, latents):
        """Takes paged attention's output [T, H, 512] to the layer's, [T, hidden_size]."""
        per_head = np.asarray(latents).astype(np.float64).swapaxes(0, 1)
        return self.project_values((per_head @ self._value_up.swapaxes(1, 2)).swapaxes(0, 1))

    def project_values(self, values):
        """Takes prefill's output [T, H, 128] to the layer's, [T, hidden_size]."""
        merged = np.asarray(values).astype(np.float64).reshape(len(values), -1)
        return self.module.o_proj(torch.from_numpy(merged)).numpy()
