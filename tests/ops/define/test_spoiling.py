"""Under `sanitize="warn"`, an error in a declared operator's inputs leaves no valid result."""

import jax.numpy as jnp
import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing


class FirstRows(ops.Whole):
    """Each sequence's first cached row. JAX clamps a stray block id, so it would look valid."""

    inputs = {
        "cache": ops.T("blocks size width"),
        "table": ops.T("batch entries", "int32", values=ops.BlockTable("cache", "lengths")),
        "lengths": ops.T("batch", "int32"),
    }
    outputs = {"rows": ops.T("batch width")}

    def kernel(cache, table, lengths):
        return jnp.take(cache[:, 0], table[:, 0], axis=0, mode="clip")


@pytest.mark.parametrize(
    ("block", "length", "rules"),
    [(1, 4, []), (2, 4, ["paged.block-id"]), (1, 5, ["paged.table-width"])],
)
def test_an_error_in_one_sequence_spoils_the_output(block, length, rules):
    cache = np.arange(64, dtype=np.float16).reshape(2, 4, 8)
    inputs = [cache, np.array([[0], [block]], np.int32), np.array([4, length], np.int32)]
    device = npu.Device(sanitize="warn")
    (rows,) = testing.launch(FirstRows(), inputs, device)
    assert [finding.rule for finding in device.findings] == rules
    np.testing.assert_array_equal(rows, np.full((2, 8), np.nan) if rules else cache[:, 0])


@pytest.mark.parametrize(
    ("params", "slot", "value", "rule"),
    [
        (ops.TopKTopP(), "k", 0, "input.out-of-range"),
        (ops.Mrope(), "positions", 40, "input.out-of-range"),
        (ops.MoeFinalizeRouting(), "expandedRowIdx", 12, "input.out-of-range"),
        (ops.AddRmsNormQuant(), "scales1", 0, "input.zero-divisor"),
        (ops.GroupedMatmul(), "groupList", 22, "groups.invalid-list"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_bad_value_spoils_every_output(params, slot, value, rule):
    inputs, device = testing.make_inputs(params), npu.Device(sanitize="warn")

    def spoiled():
        outputs = testing.launch(params, inputs, device)
        return [np.isnan(x).all() for x in outputs if x.dtype.kind != "i"]

    assert not any(spoiled()) and not device.findings
    inputs[slot][-1] = value
    assert all(spoiled())
    assert [finding.rule for finding in device.findings] == [rule]
