"""The references for DeepSeek-V4, against what happens inside a tiny model of transformers."""

from types import SimpleNamespace

import numpy as np
import pytest

from sim_npu.reference.attention.shared_key import shared_key_attention
from sim_npu.reference.compressor import compressor, compressor_metadata
from sim_npu.reference.residual import hc_post, hc_pre, hf32
from sim_npu.reference.rope import rotary_mul

torch = pytest.importorskip("torch")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

TOKENS, WINDOW, WIDTH, ROTARY = 27, 6, 16, 4
RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
ONE_PAGE = np.array([[0]])


@pytest.fixture(scope="module")
def model():
    """The model after one request. Each module that ran has `given` and `gave`, as arrays."""
    config = modeling.DeepseekV4Config(
        **dict.fromkeys(["vocab_size", "hidden_size", "moe_intermediate_size"], 32),
        **dict.fromkeys(["q_lora_rank", "o_lora_rank", "index_head_dim", "head_dim"], WIDTH),
        **dict.fromkeys(["num_attention_heads", "index_n_heads", "n_routed_experts"], 4),
        num_experts_per_tok=2,
        num_hidden_layers=3,
        layer_types=[*RATIOS, "sliding_attention"],
        mlp_layer_types=["moe"] * 3,
        compress_rates=RATIOS,
        sliding_window=WINDOW,
        partial_rotary_factor=ROTARY / WIDTH,
        o_groups=2,
        hc_sinkhorn_iters=3,
        hc_eps=1e-2,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = modeling.DeepseekV4Model(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(parameter.normal_(std=0.3).bfloat16())  # HF32 holds these exactly.

    def record(module, given, gave):
        module.given, module.gave = (
            [x[0].numpy().astype(float) for x in values if torch.is_tensor(x)]
            for values in (given, gave if isinstance(gave, tuple) else [gave])
        )

    for module in model.layers.modules():
        module.register_forward_hook(record)
    model(torch.arange(TOKENS)[None], use_cache=False)
    return model


def weights(module):
    named = module.named_parameters()
    return SimpleNamespace(**{name.removesuffix(".weight"): x.numpy() for name, x in named})


def tables(model, kind):
    theta = model.config.rope_parameters[kind]["rope_theta"]
    angles = np.outer(range(TOKENS), theta ** -(np.arange(ROTARY) // 2 * 2 / ROTARY))
    return np.cos(angles), np.sin(angles)


def rotated(x, cos, sin):
    turned = rotary_mul(x[..., -ROTARY:], cos[:, None], sin[:, None], "interleave")
    return np.concatenate([x[..., :-ROTARY], turned], axis=-1)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-5, strict=True)


def test_hyper_connections(model):
    layer, config = model.layers[0], model.config
    (streams,), w = layer.attn_hc.given, weights(layer.attn_hc)
    y, post, comb = hc_pre(
        streams, w.fn, w.scale, w.base, config.hc_sinkhorn_iters, config.rms_norm_eps, config.hc_eps
    )
    for got, want in zip((post, comb, y), layer.attn_hc.gave, strict=True):
        assert_close(got, want)
    assert_close(hc_post(layer.self_attn.gave[0], streams, post, comb), layer.ffn_hc.given[0])


def test_hf32_clears_thirteen_bits():
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    np.testing.assert_array_equal(hf32(x), (x.view(np.int32) & -(1 << 13)).view(np.float32))


@pytest.mark.parametrize("cuts", [[], [3, 4, 13, 14, 15, 16, 17], range(1, TOKENS)])
@pytest.mark.parametrize("index", [0, 1])
def test_the_compressor_however_the_request_is_cut(model, index, cuts):
    module = model.layers[index].self_attn.compressor
    (x,), w = module.kv_proj.given, weights(module)
    cache, table = np.full((15, 2, 2 * len(w.kv_proj)), np.nan), np.arange(14, 0, -1)[None]
    entries = []
    for start, part in zip([0, *cuts], np.split(x, cuts), strict=True):
        lengths = [0, len(part)], [start]
        cos, sin, _ = compressor_metadata(
            *tables(model, "compress"),
            *lengths,
            table,
            page_size=2,
            ratio=module.compress_rate,
            rows=len(part),
        )
        operands = part, w.kv_proj, w.gate_proj, cache, w.position_bias, w.kv_norm, sin, cos
        finished, cache = compressor(*operands, table, *lengths, epsilon=1e-6)
        entries.append(finished)
    want = module.gave[0][0]  # This may end with an unfinished entry, which no query sees.
    assert_close(np.vstack(entries), want[: TOKENS // module.compress_rate])


@pytest.mark.parametrize("first", [0, 20])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_attention(model, index, first):
    module = model.layers[index].self_attn
    cos, sin = tables(model, module.rope_layer_type)
    q = rotated(module.q_b_norm.gave[0].swapaxes(0, 1), cos, sin)[first:]
    keys = rotated(module.kv_norm.gave[0][:, None], cos, sin)
    entries = {}
    if pooled := module.compressor:
        cache = pooled.gave[0][:, :, None]
        entries = {"entry_cache": cache, "entry_table": ONE_PAGE, "ratio": pooled.compress_rate}
    operands = q, [0, len(q)], [TOKENS], keys[None], ONE_PAGE, module.sinks.numpy()
    out, _ = shared_key_attention(*operands, scale=module.scaling, left=WINDOW - 1, **entries)
    want = module.o_a_proj.given[0].reshape(TOKENS, -1, WIDTH)[first:]
    assert_close(rotated(out, cos[first:], -sin[first:]), want)
