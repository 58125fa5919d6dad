"""Each test runs once on every JAX platform present: `pytest examples/test_with_pytest.py`."""

import pytest

import sim_npu as npu

DECODE = npu.ops.MultiLatentAttention(
    head_num=16, kv_head_num=1, qk_scale=192**-0.5, cache_mode="krope_ctkv"
)


def test_decode_matches_the_reference(npu_device):
    inputs = npu.testing.make_inputs(DECODE, dtype="bfloat16", lengths=[1, 129, 700])
    outputs = npu.testing.launch(DECODE, inputs, npu_device)
    npu.testing.assert_close(outputs, npu.testing.reference(DECODE, inputs))


def test_an_unallocated_page_is_reported(npu_device):
    inputs = npu.testing.make_inputs(DECODE, lengths=[128, 300])
    inputs["contextLens"][0] += 1  # One more token, and no page for it.
    with pytest.raises(npu.SanitizerError) as error:
        npu.testing.launch(DECODE, inputs, npu_device)
    assert [finding.rule for finding in error.value.findings] == ["paged.block-id"]
