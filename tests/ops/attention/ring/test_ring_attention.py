"""RingMLA's numbers."""

import numpy as np
import pytest
from helpers import SCALE, check

import sim_npu as npu
from sim_npu import testing

KEYS = ("key", "keyRope", "value")


def ring(**params):
    return npu.ops.RingMLA(**{"head_num": 2, "qk_scale": SCALE} | params)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("calc_type", ["first_ring", "default"])
@pytest.mark.parametrize("mask_type", ["no_mask", "triu"])
def test_matches_the_reference(dtype, calc_type, mask_type):
    params = ring(head_num=4, kv_head_num=2, calc_type=calc_type, mask_type=mask_type)
    sizes = {"lengths": [40, 0, 70, 1], "q_lengths": [40, 3, 9, 1]}
    check(params, testing.make_inputs(params, dtype=dtype, **sizes))


def test_the_mask_repeats_beyond_512_tokens_and_may_hide_with_infinity():
    params = ring(head_num=8, kv_head_num=1)
    inputs = testing.make_inputs(params, dtype="float16", lengths=[650, 5])
    finite = check(params, inputs)
    inputs["mask"][inputs["mask"] < 0] = -np.inf
    for got, want in zip(check(params, inputs), finite, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("seed", range(5))
def test_any_chunking_in_shared_buffers_equals_one_pass(seed):
    """Ragged prefixes in random chunks, some empty, after the queries' own causal chunk."""
    rng, device = np.random.default_rng(seed), npu.Device(sanitize="strict")
    prefix, new = rng.integers(1, 25, 3), rng.integers(1, 15, 3)
    first = ring(calc_type="first_ring")
    whole = testing.make_inputs(first, dtype="float16", seed=seed, lengths=prefix + new)
    start = np.cumsum(prefix + new) - prefix - new

    def rows(low, high):
        return np.concatenate(list(map(np.arange, start + low, start + high)))

    own = rows(prefix, prefix + new)

    def launch(params, low, high, previous=None):
        inputs = whole | {slot: whole[slot][own] for slot in ("query", "queryRope")}
        inputs |= {slot: whole[slot][rows(low, high)] for slot in KEYS}
        inputs["seqLen"] = np.array([new, high - low], np.int32)
        tensors = testing.to_device(params, [*inputs.values(), *(previous or ())], device)
        return npu.Operation(params, device)(*tensors, out=previous)

    result = launch(first, prefix, prefix + new)
    cuts = np.sort([0 * prefix, *rng.integers(0, prefix + 1, (2, 3)), prefix], axis=0)
    for chunk in rng.permutation(3):
        if (cuts[chunk + 1] > cuts[chunk]).any():
            launch(ring(mask_type="no_mask"), cuts[chunk], cuts[chunk + 1], result)
    out, lse = testing.reference(first, whole)
    testing.assert_close(result[0], out[own], tolerance=2**-8)
    testing.assert_close(result[1], lse[:, own])


def test_a_sequence_without_keys_is_left_as_it_was():
    params, device = ring(), npu.Device(sanitize="strict")
    inputs = testing.make_inputs(params, dtype="float16", lengths=[4, 0, 3], q_lengths=[4, 2, 3])
    out = [device.tensor(np.full_like(inputs[slot], 7)) for slot in ("prevOut", "prevLse")]
    npu.Operation(params, device)(*testing.to_device(params, inputs, device), out=out)
    skipped = np.isin(np.arange(9), [4, 5])
    np.testing.assert_array_equal((out[0].numpy() == 7).all(axis=(1, 2)), skipped)
    np.testing.assert_array_equal((out[1].numpy() == 7).all(axis=0), skipped)


def test_an_empty_previous_result_changes_nothing_unless_it_holds_nan():
    inputs = testing.make_inputs(ring(), dtype="float16", lengths=[9])
    out, lse = testing.launch(ring(calc_type="first_ring"), list(inputs.values())[:7])
    inputs["prevLse"][:] = -np.inf
    inputs["prevOut"][3, 1, 5] = out[3, 1, 5] = np.nan
    for got, want in zip(check(ring(), inputs), (out, lse), strict=True):
        np.testing.assert_array_equal(got, want)


def test_lengths_may_be_unsigned_and_have_any_number_of_rows():
    inputs = testing.make_inputs(ring(), dtype="float16", lengths=[5, 9])
    expected, _ = check(ring(), inputs)
    for lengths in ([[5, 9]], [[5, 9], [5, 9], [1, 1]]):
        got, _ = check(ring(), inputs | {"seqLen": np.array(lengths, np.uint32)})
        np.testing.assert_array_equal(got, expected)
