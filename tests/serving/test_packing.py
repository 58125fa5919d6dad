import dataclasses

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import serving
from sim_npu.reference.preprocess import preprocess


def error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("shape", "dtype", "quantise", "cache_mode", "bound"),
    [
        ((), "float16", None, "kvcache", 0.001),
        ((2048, 1, False), "bfloat16", None, "nzcache", 0.008),
        ((), "float16", "per_tensor", "krope_ctkv", 0.03),
        ((7168, 1), "bfloat16", "per_tensor", "int8_nzcache", 0.03),
        ((7168, 1), "float16", "per_token", "int8_nzcache", 0.03),
        ((7168, 1), "bfloat16", "per_token", "int8_nzcache", 0.03),
    ],
)
def test_preprocessing_matches_transformers(make_model, shape, dtype, quantise, cache_mode, bound):
    model = make_model(*shape)
    packed = model.pack(dtype=dtype, quantise=quantise, cache_mode=cache_mode)
    hidden = 5 * np.random.default_rng(2).standard_normal((16, model.config.hidden_size))
    want = model.forward(hidden, start=500)
    cos, sin = serving.rope_tables(model.config, 500 + np.arange(16), dtype)
    slots = np.arange(16, dtype=np.int32)
    step = {"input": packed.input(hidden), "cos": cos, "sin": sin, "slotmapping": slots}

    mislabelled = (dtype, quantise) == ("bfloat16", "per_token")
    device = npu.Device(sanitize="raise" if mislabelled else "strict")
    pools = {name: device.zeros(desc) for name, desc in packed.cache_descs(1).items()}
    arrays = step | packed.inputs | {name: pool.numpy() for name, pool in pools.items()}
    params = packed.params
    oracle = preprocess(
        arrays, cache_mode=params.cache_mode, quant_mode=params.quant_mode, epsilon=params.epsilon
    )
    launched = npu.Operation(params, device)(
        **{name: device.tensor(x) for name, x in step.items()}, **packed.upload(device), **pools
    )
    assert len(device.findings) == mislabelled

    for outputs in (oracle, [tensor.numpy() for tensor in launched]):
        caches = [serving.cache_from_nz(x) if "nz" in cache_mode else x for x in outputs[1::2]]
        query = np.concatenate([x.astype(np.float64) for x in outputs[::2]], axis=-1)
        keys = np.hstack([x[0, :16, 0].astype(np.float64) for x in caches])
        if packed.descales:
            query[..., :512] *= (packed.descales["qkDescale"] / packed.latent_scale)[:, None]
        assert error(query[..., :512], want.query) < bound
        assert error(query[..., 512:], want.query_rope) < bound
        assert error(keys[:, :512] * packed.latent_scale, want.latent) < bound
        assert error(keys[:, 512:], want.key_rope) < bound


def test_per_tensor_offsets_cover_lopsided_activations(make_model):
    model = make_model()
    hidden = np.abs(model.calibration)
    packed = serving.pack_attention(model.layer, quantise="per_tensor", calibration=hidden)
    cos, sin = serving.rope_tables(model.config, np.arange(8))
    arrays = packed.inputs | {"input": packed.input(hidden[:8]), "cos": cos, "sin": sin}
    arrays |= {"slotmapping": np.arange(8), "kvCache": np.zeros((1, 8, 1, 576), np.float16)}
    _, cache = preprocess(arrays, cache_mode=0, quant_mode=0, epsilon=1e-6)
    assert packed.inputs["quantOffset0"] == -128
    assert error(cache[0, :, 0, :512], model.forward(hidden[:8]).latent) < 0.015


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"dtype": "float32"}, "float16 or bfloat16"),
        ({"quantise": "int4"}, "got 'int4'"),
        ({"quantise": "per_token"}, "only at hidden size 7168, got 2048"),
        ({"quantise": "per_tensor"}, "needs calibration"),
        ({"cache_mode": "int8_nzcache"}, "INT8 cache needs calibration"),
        ({"quantise": "per_tensor", "calibration": np.ones((4, 7))}, r"\[T, 2048\], got \[4, 7\]"),
        ({"quantise": "per_tensor", "calibration": np.full((4, 2048), np.nan)}, "finite"),
    ],
)
def test_bad_options_are_refused(make_model, options, says):
    with pytest.raises(ValueError, match=says):
        serving.pack_attention(make_model().layer, **options)


@pytest.mark.parametrize(
    ("weights", "config", "says"),
    [
        ({"0.input_layernorm.weight": None}, {}, "lack '0.input_layernorm.weight'"),
        ({"0.self_attn.q_a_proj.bias": np.zeros(1536)}, {}, "without biases"),
        ({"0.input_layernorm.weight": np.ones(2048, np.int8)}, {}, "Dequantise"),
        ({"0.input_layernorm.weight": np.full(2048, np.inf)}, {}, "finite"),
        ({}, {"num_attention_heads": 16}, r"\[3072, 1536\] by the config, got \[1536, 1536\]"),
        ({}, {"q_lora_rank": None}, "q_lora_rank 1536, got None"),
    ],
)
def test_other_layers_are_refused(make_model, weights, config, says):
    model = make_model()
    weights = {name: x for name, x in (model.weights | weights).items() if x is not None}
    config = dataclasses.replace(model.config, **config)
    with pytest.raises(ValueError, match=says):
        serving.AttentionLayer.from_hugging_face(weights, config, prefix="0.")
