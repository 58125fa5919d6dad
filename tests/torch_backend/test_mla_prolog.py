"""`cann_ops_transformer.mla_prolog`, and the prologue without RoPE, as vLLM-Ascend calls them."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.gate.signature import fold
from tests.helpers import refused
from tests.ops.limits import Limits, bf16, i64
from tests.torch_backend.conversions import agree, to_numpy, to_torch

torch = pytest.importorskip("torch")
TILED = {"kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}


@pytest.fixture
def mla_prolog():
    from cann_ops_transformer import mla_prolog

    return mla_prolog


def keywords(arrays):
    schema = torch.ops.cann_ops_transformer.mla_prolog.default._schema
    names = {fold(each.name): each.name for each in schema.arguments}
    t = {names[fold(slot)]: to_torch(array).npu() for slot, array in arrays.items()}
    weights = "weight_dq", "weight_uq_qr", "weight_dkv_kr"
    return t | {name: torch.ops.npu.npu_format_cast(t[name], 29) for name in weights}


def test_a_decode_step_with_an_int8_cache_and_a_scale_of_rank_two(mla_prolog):
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 1, "query_quant_mode": 1}
    arrays = testing.make_inputs(params := ops.MlaProlog(cache_mode="PA_NZ", **modes))
    t = keywords(arrays)
    t["quant_scale_ckv"] = t["quant_scale_ckv"].repeat(1, 512)[:, :1]
    query, rope, scale, _, _ = mla_prolog(**t, cache_mode="PA_NZ", **modes)
    agree(params, arrays, query, rope, t["kv_cache"], t["kr_cache"], scale)


@pytest.mark.parametrize("empty", [False, True])
def test_without_tables_the_rope_channels_pass_through(mla_prolog, empty):
    """With three heads, int32 slots, and caches whose pages lie apart."""
    arrays = testing.make_inputs(params := ops.MlaProlog(), heads=3)
    arrays["cacheIndex"] = arrays["cacheIndex"].astype("i4")
    del arrays["ropeSin"], arrays["ropeCos"]
    t = keywords(arrays)
    for name in ("kv_cache", "kr_cache"):
        t[name] = torch.stack([t[name], t[name]], 1)[:, 1]
    table = t["token_x"][:, :0] if empty else None
    query, rope, *_ = mla_prolog(**t, rope_sin=table, rope_cos=table)
    agree(params, arrays, query, rope, t["kv_cache"].contiguous(), t["kr_cache"].contiguous())
    want = arrays["tokenX"].astype(float) @ arrays["weightDkvKr"][:, 512:].astype(float)
    got = to_numpy(t["kr_cache"]).reshape(-1, 64)[arrays["cacheIndex"]]
    np.testing.assert_allclose(got, want, rtol=2**-8, atol=1e-5)


def test_the_caches_follow_the_weights_and_the_weights_are_nz(mla_prolog):
    t = keywords(testing.make_inputs(ops.MlaProlog()))
    named = {name: t.pop(name) for name in ("rope_sin", "rope_cos", "cache_index")}
    new = mla_prolog(*t.values(), **named)
    old = torch.ops.npu.npu_mla_prolog_v3(**t, **named)
    assert all(map(torch.equal, new, old))
    with refused("PARAM_INVALID", "infer_shape", "mla-prolog.tables"):
        mla_prolog(**t, **named | {"rope_cos": None})
    with pytest.raises(npu.LaunchError, match="mla_prolog weight_dq: expected"):
        mla_prolog(**t | {"weight_dq": t["weight_dq"].cpu().npu()}, **named)


def test_a_model_without_rope_channels():
    arrays = testing.make_inputs(
        params := ops.MlaPrologV3(rope_dim=0, weight_quant_mode=2, **TILED)
    )
    t = keywords(arrays)
    none = torch.empty(3, 0, dtype=torch.bfloat16, device="npu")
    t |= {"rope_sin": none, "rope_cos": none, "kr_cache": none.flatten()}
    query, rope, *_ = torch.ops.npu.npu_mla_prolog_v3(**t, weight_quant_mode=2, **TILED)
    assert (rope.shape, rope.dtype) == ((3, 2, 0), torch.bfloat16)
    want_query, want_cache = testing.reference(params, arrays)
    testing.assert_close(to_numpy(query), want_query, tolerance=2**-6)

    def latents(cache):
        rows = cache.reshape(-1, 528)[arrays["cacheIndex"]].astype(np.int8)
        return rows[:, :512] * rows[:, 512:].copy().view(np.float32).repeat(128, axis=1)

    want = latents(want_cache)
    np.testing.assert_allclose(latents(to_numpy(t["kv_cache"])), want, atol=abs(want).max() / 100)


def test_other_modes_without_rope_channels_are_not_modelled(device):
    with pytest.raises(npu.UnsupportedError, match=r"only in the modes \(2, 3, 0\)"):
        npu.Operation(ops.MlaPrologV3(rope_dim=0), device)


limits = Limits()


@limits(("heads", 127, 129, "mla-prolog.head-count"), ("rope_dim", 64, 32, "mla-prolog.rope"))
def prolog(heads=2, **options):
    inputs = [bf16(3, 1024), bf16(1024, 1536), bf16(1536, heads * 192), bf16(heads, 128, 512)]
    inputs += [bf16(1024, 576), bf16(1536), bf16(512), None, None]
    return ops.MlaProlog(**options), [*inputs, bf16(2, 32, 1, 512), bf16(2, 32, 1, 64), i64(3)]


test_limit = limits.as_test()
