import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, found, refused

PAGED = npu.ops.MlaPrologV2(rmsnorm_epsilon_cq=0.5, rmsnorm_epsilon_ckv=0.1)


@pytest.fixture(scope="module")
def inputs():
    return testing.make_inputs(PAGED, tokens=6)


def test_matches_the_reference_without_smoothing(inputs):
    check(PAGED, inputs | {"smoothScalesCq": None})


def test_nz_with_two_token_axes_and_a_padding_row(inputs):
    names = "tokenX", "ropeSin", "ropeCos", "cacheIndex"
    folded = {name: inputs[name].reshape(3, 2, *inputs[name].shape[1:]).copy() for name in names}
    folded["tokenX"][2, 1], folded["cacheIndex"][2, 1] = 0, -1
    query, *_, scale = check(npu.ops.MlaPrologV2(cache_mode="PA_NZ"), inputs | folded)
    assert (query.shape, scale.shape) == ((3, 2, 2, 512), (6, 2, 1))


def test_a_stray_slot(inputs):
    with found("cache.slot-range", match="position 4 leads to slot 64"):
        testing.launch(PAGED, inputs | {"cacheIndex": np.arange(60, 66)})


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("scales", lambda x: {"quantScaleCkv": None}),
        ("half-dtype", lambda x: {"ropeSin": x["ropeSin"].astype("f2")}),
        ("shapes", lambda x: {"weightDkvKr": x["weightDkvKr"].T}),
        ("matching-shapes", lambda x: {"dequantScaleX": x["dequantScaleX"][:, 0]}),
        ("page-size", lambda x: {name: x[name][:, :16] for name in ("kvCache", "krCache")}),
    ],
)
def test_refusals(inputs, rule, change):
    with refused("", "infer_shape", f"prolog.{rule}"):
        testing.launch(PAGED, inputs | change(inputs))


def test_a_half_cache_is_not_modelled(inputs):
    with pytest.raises(npu.UnsupportedError, match="only int8 tokenX and kvCache"):
        testing.launch(PAGED, inputs | {"kvCache": inputs["kvCache"].astype("bfloat16")})


def test_it_is_a_mode_of_v3_that_reads_the_first_cache_scale(inputs):
    scales = inputs["quantScaleCkv"] * np.arange(1, 513, dtype="f4")
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 1, "query_quant_mode": 1}
    v3 = npu.ops.MlaPrologV3(rmsnorm_epsilon_cq=0.5, rmsnorm_epsilon_ckv=0.1, **modes)
    expected = testing.launch(v3, inputs | {"quantScaleCkv": scales[0, :1]})
    testing.assert_close(check(PAGED, inputs | {"quantScaleCkv": scales}), expected, tolerance=0)


@pytest.mark.parametrize("operator", [npu.ops.MlaPrologV2, npu.ops.MlaPrologV3])
def test_an_unwritten_weight_poisons_only_what_is_made_from_it(operator, device):
    params = operator()
    arrays = testing.make_inputs(params)
    arrays["weightUk"] = device.empty(npu.TensorDesc("bf16", arrays["weightUk"].shape))
    query, _, cache, *_ = npu.Operation(params, device)(*testing.to_device(params, arrays, device))
    device.synchronize()
    assert query.buffer.shadow.may_hold & Mark.POISON
    assert not cache.buffer.shadow.may_hold & Mark.POISON
