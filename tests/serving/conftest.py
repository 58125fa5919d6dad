import functools

import numpy as np
import pytest

from sim_npu import serving


class Model:
    """Transformers' attention layer behind an input norm, and the same weights as ours."""

    def __init__(self, hidden_size=2048, heads=8, interleave=True):
        import deepseek

        self.theirs = deepseek.Layer(
            heads=heads, hidden_size=hidden_size, q_lora_rank=1536, yarn=True
        )
        self.theirs.module.config.rope_interleave = interleave
        rng = np.random.default_rng(1)
        self.gain = rng.uniform(0.5, 1.5, hidden_size)
        self.calibration = rng.standard_normal((256, hidden_size))
        self.config = serving.ModelConfig.from_json(self.theirs.module.config.to_dict())
        state = self.theirs.module.state_dict()
        self.weights = {f"0.self_attn.{name}": x.numpy() for name, x in state.items()}
        self.weights["0.input_layernorm.weight"] = self.gain
        self.layer = serving.AttentionLayer.from_hugging_face(
            self.weights, self.config, prefix="0."
        )

    def forward(self, hidden, start=0):
        normed = hidden / np.sqrt(np.mean(hidden**2, axis=-1, keepdims=True) + 1e-6)
        return self.theirs.forward(normed * self.gain, start=start)

    def pack(self, **options):
        return serving.pack_attention(self.layer, calibration=self.calibration, **options)


@pytest.fixture(scope="package")
def make_model():
    return functools.cache(Model)
