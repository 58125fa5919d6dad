"""DispatchFfnCombine on one rank. `tests/torch_backend/distributed` has it on several."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import check
from tests.ops.limits import Limits, bf16, f32, i8, i32, i64

limits = Limits()
PREFIX = "dispatch-ffn-combine"


@limits(
    ("buffer", 10498048, 10498047, f"{PREFIX}.buffer"),  # 3 * 8 * 2 * 256 + 10 MiB
    ("tokens", 512, 513, f"{PREFIX}.buffer", {"buffer": 11272192}),
    ("capacity", 1, 0, f"{PREFIX}.capacity"),
    ("columns", 128, 64, f"{PREFIX}.weights"),
    ("scale", i64, f32, f"{PREFIX}.dtype"),
    ("ids", i32, i64, f"{PREFIX}.dtype"),
    ("probs", f32, bf16, f"{PREFIX}.dtype"),
    ("scales", (512,), (128,), f"{PREFIX}.shapes"),
)
def w8a8(
    tokens=8, buffer=200 << 20, capacity=64, columns=128, scale=i64, ids=i32, probs=f32, scales=None
):
    params = ops.DispatchFfnCombine(weight_bits=8, buffer_bytes=buffer, max_output_size=capacity)
    given = {"x": bf16(tokens, 256), "expertIdx": ids(tokens, 2), "probs": probs(tokens, 2)}
    given |= {"weight1": i8(4, 256, columns), "scale1": scale(*scales or (4, 128))}
    return params, given | {"weight2": i8(4, 64, 256), "scale2": i64(4, 1, 256)}


test_limit = limits.as_test()


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_random_routings_capacities_and_limits(bits):
    rng = np.random.default_rng(bits)
    for seed in range(4):
        capacity, limit = int(rng.integers(1, 20)), float(rng.choice([-1, 0, 0.3, 1e6]))
        params = ops.DispatchFfnCombine(
            weight_bits=bits, max_output_size=capacity, swiglu_limit=limit
        )
        inputs = testing.make_inputs(params, seed=seed)
        check(params, inputs | {"activeMask": rng.random(7) < 0.7})


@pytest.mark.parametrize(
    ("bits", "token", "expert", "is_known"),
    [
        *((bits, 0, expert, expert == 2) for bits in (16, 8) for expert in (-1, 2, 4)),
        (8, 0, 3, True),  # As an earlier call has left it.
        (16, 0, 3, False),
        (8, -1, -1, True),  # The last token is masked.
        (16, -1, -1, False),
    ],
)
def test_an_id_that_no_rank_has(bits, token, expert, is_known):
    inputs = testing.make_inputs(params := ops.DispatchFfnCombine(weight_bits=bits))
    inputs["expertIdx"][token, 1] = expert
    if is_known:
        check(params, inputs)
    else:
        with pytest.raises(npu.SanitizerError, match=f"{PREFIX}.unknown-expert"):
            testing.launch(params, inputs)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_mega_moe_with_random_activations(bits):
    rng = np.random.default_rng(bits)
    for seed in range(4):
        names = "swiglu_limit", "alpha", "bias", "beta", "linear_beta"
        terms = dict(
            zip(names, rng.uniform(0.3, 2, 5) * [seed % 2, 1, 1, 1, seed % 2], strict=True)
        )
        params = ops.MegaMoe(weight_bits=bits, situ=seed > 1, **terms)
        inputs = testing.make_inputs(params, seed=seed)
        check(params, inputs | {"activeMask": (rng.random(7) < 0.7).astype(np.int8)})


def test_mega_moe_takes_a_stray_id_only_for_a_masked_token():
    inputs = testing.make_inputs(params := ops.MegaMoe())
    inputs["expertIdx"][-1, 1] = 3
    check(params, inputs)
    inputs["activeMask"][-1] = 1
    with pytest.raises(npu.SanitizerError, match=r"mega-moe\.unknown-expert"):
        testing.launch(params, inputs)
