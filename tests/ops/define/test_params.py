import pytest
from helpers import mla, refused

import sim_npu as npu
from sim_npu.ops.define.registry import from_options

NAME = "MultiLatentAttentionOperation"


def test_spellings_agree():
    typed = mla(calc_type="spec", mask_type="MASK_TYPE_MASK_FREE")
    assert typed == mla(calc_type=1, mask_type="mask_type_free", cache_mode=1)
    assert typed == npu.ops.from_json(NAME, typed.to_json())
    assert typed == from_options("multi_latent_attention", typed.to_json() | {"maskType": "free"})


def test_json_truncates_wraps_and_ignores_unknown_keys():
    params = npu.ops.from_json(NAME, {"headNum": 16.9, "cacheMode": 257, "windowSize": -1, "x": 1})
    assert (params.head_num, params.cache_mode, params.window_size) == (16, 1, 2**32 - 1)


@pytest.mark.parametrize(
    "values",
    [{"headNum": "16"}, {"headNum": True}, {"qkScale": None}, {"rsv": 0}, {"cacheMode": "nzcache"}],
)
def test_json_of_the_wrong_type_fails_creation(values):
    with refused("INVALID_PARAM", "create", "param.type", next(iter(values))):
        npu.ops.from_json(NAME, values)


@pytest.mark.parametrize(
    "values", [{"head_num": 2**32 + 16}, {"head_num": 1.5}, {"calc_type": "x"}]
)
def test_python_values_are_never_bent(values):
    with refused("INVALID_PARAM", "create", "param.type"):
        mla(**values)


def test_unknown_names_are_explained():
    with refused("INVALID_PARAM", "create", match="MultiLatentAttention"):
        npu.ops.from_json("SortOperation", {})
    with refused("INVALID_PARAM", "create", match="Did you mean head_num"):
        from_options(NAME, {"headNums": 8})
