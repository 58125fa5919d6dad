"""On a card too, a copy keeps every bit pattern: NaN payloads, denormals and the sign of 0."""

import jax.numpy as jnp
import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.cards import as_on_a_card

ALL = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16).reshape(32, 2, 1024)
CACHE, SLOTS = np.zeros((2, 16, 2, 1024), ALL.dtype), np.arange(32, dtype=np.int32)[::-1]


@pytest.mark.parametrize(
    ("params", "inputs", "expected"),
    [
        (ops.Concat(concat_dim=1), [ALL, ALL], np.hstack([ALL, ALL])),
        (ops.Transpose(perm=(2, 0, 1)), [ALL], ALL.transpose(2, 0, 1)),
        (ops.Transdata(transdata_type=2), [ALL], npu.tensor.to_nz(ALL)),
        (ops.ReshapeAndCache(kv_cache_cfg="k_cache_v_bypass"), [ALL, CACHE, SLOTS], ALL[::-1]),
    ],
    ids=["concat", "transpose", "transdata", "cache"],
)
def test_every_bit_pattern_survives(params, inputs, expected):
    with as_on_a_card():
        (result,) = testing.launch(params, inputs, npu.Device())
    assert result.tobytes() == expected.tobytes()
