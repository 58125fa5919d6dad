"""Takes an accelerator's routes on any machine, and sees what they bring to the host."""

import contextlib
import ctypes

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl

import sim_npu as npu
from sim_npu import testing
from sim_npu.kernels import Bits
from sim_npu.kernels.core import platforms

_TP_AS_BUFFER = 20 * ctypes.sizeof(ctypes.c_void_p)


@contextlib.contextmanager
def as_on_a_card():
    """Without an accelerator, the CPU counts as one in the block."""
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setattr(platforms, "_HOST", None)
        yield


@contextlib.contextmanager
def downloads():
    """Lists the dtype and shape of each JAX array that the host reads in the block.

    JAX's transfer guard ignores a CPU, where NumPy reads arrays as plain buffers. With that
    protocol taken away, NumPy asks for their values, as it must on an accelerator.
    """
    seen, value = [], ArrayImpl._value

    def watched(array):
        seen.append(jax.ShapeDtypeStruct(array.shape, array.dtype))
        return value.fget(array)

    protocol = ctypes.c_void_p.from_address(id(ArrayImpl) + _TP_AS_BUFFER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ArrayImpl, "_value", property(watched))
        before, protocol.value = protocol.value, None
        try:
            yield seen
        finally:
            protocol.value = before


on_the_host = pytest.mark.skipif(platforms.on_card(), reason="It is about the CPU's routes.")


def _leave_on_card(tensor):
    """As an earlier launch would. The host still knows its indices, lengths and requests' flags."""
    dtype = tensor.desc.dtype.numpy if tensor.buffer else np.int32
    if dtype not in (np.int32, np.int64) and (dtype, len(tensor.shape)) != (np.bool_, 1):
        bits = tensor.numpy().view(f"u{min(dtype.itemsize, 4)}")
        tensor.buffer.write(Bits(jax.device_put(bits), dtype))


def is_verdict(download):
    """What a check computes on the card, for the host to judge: a number, flags or indices."""
    return download.size == 1 or download.dtype in (np.bool_, np.int32)


@contextlib.contextmanager
def launching(params, inputs, sanitize):
    """An operation on a card and its operands, whose data only the card has."""
    with as_on_a_card():
        device = npu.Device(sanitize=sanitize)
        tensors = testing.to_device(params, inputs, device)
        for tensor in tensors:
            _leave_on_card(tensor)
        yield npu.Operation(params, device), tensors
