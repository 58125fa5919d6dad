"""Device memory on an accelerator, whose contents stay there from one launch to the next."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.kernels import Bits
from sim_npu.kernels.core.platforms import on_card
from sim_npu.kernels.core.programs import make_room
from sim_npu.kernels.core.rows import put_rows, take_rows
from sim_npu.tensor.buffer import POISON, Buffer, Data, bits_dtype, bucket
from sim_npu.tensor.shadow import Mark

_BYTE = np.dtype(np.uint8)


def new_buffer(nbytes: int, jax_device: Any, *, fill: int = POISON, origin: str = "") -> Buffer:
    kind = CardBuffer if on_card(jax_device) else Buffer
    return kind(nbytes, jax_device, fill=fill, origin=origin)


class CardBuffer(Buffer):
    """Only `peek` and `read_rows` bring its contents to the host.

    Small data that the host wrote stays there too, so the sanitizer reads indices without a copy.
    """

    def _upload(self, bits: np.dtype = _BYTE, shape: tuple[int, ...] = ()) -> jax.Array:
        """The whole. It first reaches the card as this view, if that is all of it."""
        if self._device is not None:
            return self._device
        if math.prod(shape) * bits.itemsize != self.nbytes:
            bits, shape = _BYTE, (self.nbytes,)
        if self._host is None:
            fill = np.full(bits.itemsize, self._fill, _BYTE).view(bits)[0]
            self._device = jnp.full(shape, fill, bits, device=self.jax_device)
        else:
            self._device = jax.device_put(self.peek(bits, shape), self.jax_device)
        return self._device

    def bits(self, dtype: np.dtype, shape: tuple[int, ...]) -> Bits:
        held = self._upload(wanted := bits_dtype(dtype), shape)
        if held.shape != shape or held.dtype != wanted:
            held = _viewed(held, wanted, shape)
            if held.nbytes == self.nbytes:
                self._device = held
        return Bits(held, dtype)

    def data(self, dtype: np.dtype, shape: tuple[int, ...]) -> Data:
        if dtype.itemsize > 4:
            return self.peek(dtype, shape)
        return _viewed(self._upload(bits_dtype(dtype), shape), dtype, shape)

    def data_rows(self, at: np.ndarray, width: int, dtype: np.dtype) -> Data:
        if dtype.itemsize > 4:
            return self.read_rows(at, width, dtype)
        held, _ = self._in_rows(bits_dtype(dtype), width)
        return take_rows(held, at.astype(np.int32), width).view(dtype)

    def read_rows(self, at: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        if self._is_known():
            return super().read_rows(at, width, dtype)
        padded, bits = np.pad(at, (0, bucket(len(at), 16) - len(at))), bits_dtype(dtype)
        rows = self.data_rows(padded, width * dtype.itemsize // bits.itemsize, bits)
        return np.array(rows)[: len(at)].view(dtype)

    def write(self, data: Data | Bits) -> None:
        array = data.array if isinstance(data, Bits) else data
        if not isinstance(array, jax.Array):
            if array.nbytes == self.nbytes or self._is_known():
                return super().write(array)
            array = np.ascontiguousarray(array).view(bits_dtype(array.dtype))
        self.shadow.fill_range(0, array.nbytes, Mark.WRITTEN)
        if array.nbytes != self.nbytes:
            self._array = _over(self._upload(), array)
        elif isinstance(data, Bits):
            self._array = array
        else:  # This also makes a copy, so that a write in place cannot reach another buffer.
            self._array = _viewed(array, bits_dtype(array.dtype), array.shape)

    def write_rows(
        self,
        at: np.ndarray,
        rows: Data,
        marks: int | np.ndarray = 0,
        *,
        pool: bool = False,
        shape: tuple[int, ...] = (),
    ) -> None:
        if not len(at):
            return
        bits = bits_dtype(rows.dtype)
        if isinstance(rows, np.ndarray):
            if self._is_known() and not pool:
                return super().write_rows(at, rows, marks)
            rows = np.ascontiguousarray(rows)
        data = rows.reshape(len(at), -1).view(bits)
        held, is_whole = self._in_rows(bits, data.shape[1], shape)
        make_room(put_rows, held.shape)
        written = put_rows(held, at.astype(np.int32), data)
        self._array = written if is_whole else _over(self._upload(), written)
        self.shadow.write(data.shape[1] * bits.itemsize, at, marks)

    def _is_known(self) -> bool:
        """Whether the host has the contents."""
        return self._host is not None or self._device is None

    def _in_rows(
        self, bits: np.dtype, width: int, shape: tuple[int, ...] = ()
    ) -> tuple[jax.Array, bool]:
        """As many rows as fit, in whatever shape spares a copy, and whether they are all of it."""
        count, spare = divmod(self.nbytes, width * bits.itemsize)
        shape = shape if math.prod(shape) == count * width else (count, width)
        if not spare and (held := self._upload(bits, shape)).dtype == bits:
            return held, True
        return self.bits(bits, shape).array, not spare


def is_on_card(array: jax.Array, jax_device: Any) -> bool:
    """Whether a buffer there can take this array with no help from the host."""
    return on_card(jax_device) and array.dtype.itemsize <= 4 and array.devices() == {jax_device}


@partial(jax.jit, static_argnums=(1, 2))
def _viewed(array: jax.Array, dtype: np.dtype, shape: tuple[int, ...]) -> jax.Array:
    """A copy of the leading bytes as another dtype and shape; poison where they run out."""
    size = math.prod(shape) * dtype.itemsize
    if array.dtype.itemsize != dtype.itemsize or array.nbytes != size:
        leading, missing = array.reshape(-1).view(_BYTE)[:size], max(size - array.nbytes, 0)
        array = jnp.pad(leading, (0, missing), constant_values=POISON)
    return jnp.copy(array.reshape(-1).view(dtype).reshape(shape))


@partial(jax.jit, donate_argnums=0)
def _over(whole: jax.Array, leading: jax.Array) -> jax.Array:
    """`whole`, which is donated and keeps its view, with other leading bytes."""
    is_alike = whole.dtype.itemsize == leading.dtype.itemsize
    unit = whole.dtype if is_alike else _BYTE
    flat, part = (array.reshape(-1).view(unit) for array in (whole, leading))
    flat = jax.lax.dynamic_update_slice(flat, part[: flat.size], (0,))
    return flat.view(whole.dtype).reshape(whole.shape)
