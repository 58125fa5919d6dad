"""On an accelerator, a launch is right and leaves its data on the card."""

import jax
import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.kernels import Bits
from sim_npu.tensor.card import Buffer, CardBuffer
from tests.cards import as_on_a_card, downloads
from tests.ops.test_contract import MODES


def leave_on_card(tensor):
    """As an earlier launch would. The host still knows its indices, lengths and requests' flags."""
    dtype = tensor.desc.dtype.numpy if tensor.buffer else np.int32
    if dtype not in (np.int32, np.int64) and (dtype, len(tensor.shape)) != (np.bool_, 1):
        bits = tensor.numpy().view(f"u{min(dtype.itemsize, 4)}")
        tensor.buffer.write(Bits(jax.device_put(bits), dtype))


def is_verdict(download):
    """What a check computes on the card, for the host to judge: a number, flags or indices."""
    return download.size == 1 or download.dtype in (np.bool_, np.int32)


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
    with as_on_a_card():
        device = npu.Device(sanitize="strict")
        tensors = testing.to_device(params, inputs, device)
        for tensor in tensors:
            leave_on_card(tensor)
        with downloads() as seen:
            monkeypatch.setattr(CardBuffer, "peek", peek)
            results = npu.Operation(params, device)(*tensors)
            device.synchronize()
        outputs = [each.numpy() for each in results]
    expected = testing.reference(params, inputs)
    for comparison in testing.compare_outputs(params, inputs, outputs, expected):
        assert comparison.passed, comparison
    assert [each for each in seen if not is_verdict(each)] == []
