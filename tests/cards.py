"""Takes an accelerator's routes on any machine, and sees what they bring to the host."""

import contextlib
import ctypes

import jax
import pytest
from jax._src.array import ArrayImpl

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
