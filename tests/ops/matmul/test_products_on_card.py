"""What one sample of each operator does not reach on a card: long runs, and packed scales."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.cards import as_on_a_card, downloads
from tests.helpers import check, found


@pytest.fixture
def card():
    with as_on_a_card():
        yield npu.Device(sanitize="strict")


def test_runs_of_any_length_keep_to_their_own_rows(card):
    """The first run takes two tiles, and the last one's tile reaches past every row."""
    params = ops.GroupedMatmul(group_list_type=1)
    inputs = testing.make_inputs(params, rows=2048, experts=4, k=16, n=16)
    check(params, inputs | {"groupList": np.array([1030, 0, 3, 1015])}, card)


def test_scales_that_are_packed_on_the_card_are_used_there(card):
    params = ops.QuantMatmul(output_dtype="int8")
    inputs = dict(testing.make_inputs(params))
    parts = {"scale": inputs["scale"], "offset": np.linspace(-90, 90, 48, dtype=np.float32)}
    del inputs["offset"]
    (inputs["scale"],) = testing.reference(ops.TransQuantParam(), parts)
    tensors = list(testing.to_device(params, inputs, card))
    with downloads() as seen:
        (tensors[2],) = npu.Operation(ops.TransQuantParam(), card)(
            *map(card.tensor, parts.values())
        )
        (y,) = npu.Operation(params, card)(*tensors)
        card.synchronize()
    assert [each.size for each in seen] == [1]
    assert (tensors[2].numpy() == inputs["scale"]).all()
    expected = testing.reference(params, inputs)
    (comparison,) = testing.compare_outputs(params, inputs, [y.numpy()], expected)
    assert comparison.passed, comparison


def test_a_scale_that_was_only_cast_is_found_on_the_card(card):
    params = ops.QuantMatmul(output_dtype="int8")
    inputs = testing.make_inputs(params) | {"scale": np.arange(-24, 24)}
    with found("quant.unpacked-scale", "warning", match="largest value is 24"):
        testing.launch(params, inputs, card)
