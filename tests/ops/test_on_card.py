"""On an accelerator, a launch is right and leaves its data on the card."""

import numpy as np
import pytest

from sim_npu import testing
from sim_npu.tensor.card import Buffer, CardBuffer
from tests.cards import downloads, is_verdict, launching
from tests.ops.test_contract import MODES


@pytest.mark.parametrize("name", MODES)
def test_a_launch_leaves_its_data_on_the_card(name, monkeypatch):
    def peek(buffer, dtype, shape):
        """The sanitizer reads the indices that an earlier node made, which are held as bits."""
        with downloads() as its:
            values = Buffer.peek(buffer, dtype, shape)
        del seen[len(seen) - len(its) * (dtype == np.int32) :]
        return values

    params = MODES[name]
    inputs = testing.make_inputs(params)
    with launching(params, inputs, "strict") as (operation, tensors):
        with downloads() as seen:
            monkeypatch.setattr(CardBuffer, "peek", peek)
            results = operation(*tensors)
            operation.device.synchronize()
        outputs = [each.numpy() for each in results]
    expected = testing.reference(params, inputs)
    for comparison in testing.compare_outputs(params, inputs, outputs, expected):
        assert comparison.passed, comparison
    assert [each for each in seen if not is_verdict(each)] == []
