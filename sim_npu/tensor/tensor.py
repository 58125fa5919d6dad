"""Tensors and packs: a descriptor with the memory that it describes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

from sim_npu.errors import Finding
from sim_npu.tensor.buffer import Buffer, Data, aligned_copy, reinterpret
from sim_npu.tensor.card import CardBuffer
from sim_npu.tensor.desc import MkiTensorDesc, TensorDesc

_BLANK = TensorDesc()


@dataclass(eq=False, init=False)
class _Storage:
    desc: Any
    buffer: Buffer | None
    host: np.ndarray | None = field(repr=False)
    data_size: int
    _blank: ClassVar[Any]

    def __init__(
        self,
        desc: Any = None,
        buffer: Buffer | None = None,
        host: np.ndarray | None = None,
        data_size: int | None = None,
    ) -> None:
        self.desc, self.buffer = self._blank if desc is None else desc, buffer
        self.host = host if host is None or isinstance(host, np.ndarray) else as_array(host)
        if data_size is None:
            data_size = 0 if buffer is None and host is None else self.desc.nbytes
        self.data_size = data_size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.shape

    @property
    def has_data(self) -> bool:
        """Whether it has a device or a host address."""
        return self.buffer is not None or self.host is not None

    @property
    def is_empty(self) -> bool:
        """An empty descriptor, a data size of 0 and no address: how to omit an optional slot."""
        return self.desc.is_empty and self.data_size == 0 and not self.has_data

    def __str__(self) -> str:
        return f"{self.desc}, dataSize:{self.data_size}"


class Tensor(_Storage):
    """A descriptor, an optional device buffer, an optional host array and a data size.

    `Device.tensor`, `Device.empty` and `host_tensor` make them; `Tensor()` is the empty tensor.
    As in ATB, `data_size` is the caller's claim. It defaults to the descriptor's size when there
    is any memory, and to 0 otherwise.
    """

    desc: TensorDesc
    _blank = _BLANK

    def _view(self) -> tuple[np.dtype, tuple[int, ...]]:
        shape = self.shape
        if min(shape, default=0) < 0 or not (self.has_data or 0 in shape):
            raise ValueError(f"This tensor ({self}) has no memory. Allocate it with device.empty.")
        return self.desc.dtype.numpy, shape

    def _read(self, buffer: Buffer, read: Callable[[], Data]) -> Data:
        memory = buffer.root.owner
        return memory.download(buffer, self.data_size, read) if memory else read()

    def peek(self) -> np.ndarray:
        """The contents without a copy, to be read and dropped before the next launch."""
        dtype, shape = self._view()
        if self.buffer is not None:
            return self.buffer.peek(dtype, shape)
        return np.empty(shape, dtype) if self.host is None else reinterpret(self.host, dtype, shape)

    def numpy(self) -> np.ndarray:
        """A copy of the device buffer, or of the host array if there is no device buffer."""
        if self.buffer is None:
            return np.array(self.peek())
        return self._read(self.buffer, lambda: aligned_copy(self.peek()))

    def jax(self) -> jax.Array:
        """A copy, on the buffer's JAX device. 64-bit data is narrowed unless x64 is enabled."""
        if isinstance(buffer := self.buffer, CardBuffer) and self._view()[0].itemsize <= 4:
            with jax.core.eval_context():  # Inside a `jit`, the buffer would be left with a tracer.
                return self._read(buffer, lambda: buffer.data(*self._view()))
        data = self.numpy()
        narrow = jax.dtypes.canonicalize_dtype(data.dtype)
        if narrow != data.dtype and narrow.kind in "iu" and (data.astype(narrow) != data).any():
            raise ValueError(f"These {data.dtype} values do not fit JAX's {narrow}. Use .numpy().")
        return jax.device_put(data, self.buffer.jax_device if self.buffer else None)

    def overwrite(self, data: Data) -> None:
        """Puts `data` over the leading bytes of what `peek` reads. Users call `Device.copy`."""
        if self.buffer is not None:
            self.buffer.write(data)
        elif self.host is not None:
            whole = np.array(self.host, order="C")
            whole.reshape(-1).view(np.uint8)[: data.nbytes] = data.reshape(-1).view(np.uint8)
            self.host[...] = whole

    def to_mki(self) -> "MkiTensor":
        """The same memory under a Mki descriptor."""
        return MkiTensor(self.desc.to_mki(), self.buffer, self.host, self.data_size)


class MkiTensor(_Storage):
    """A tensor as Mki, ATB's kernel layer, sees it."""

    desc: MkiTensorDesc
    _blank = MkiTensorDesc()

    def to_atb(self, findings: list[Finding] | None = None) -> Tensor:
        """The same memory under an ATB descriptor; see `MkiTensorDesc.to_atb`."""
        return Tensor(self.desc.to_atb(findings), self.buffer, self.host, self.data_size)


def as_array(values: Any) -> np.ndarray:
    """A NumPy array in native byte order. Python numbers become int32 or float32."""
    array = np.asarray(values)
    if not hasattr(values, "dtype") and array.dtype.kind in "iuf":
        if array.dtype.kind == "f":
            return array.astype(np.float32)
        if (array.astype(np.int32) != array).any():
            raise ValueError("These integers do not fit int32. Pass a NumPy array of their dtype.")
        return array.astype(np.int32)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def host_tensor(array: Any, *, format: Any = "nd") -> Tensor:
    """A tensor with a host buffer only, which is how lengths are passed.

    A NumPy array is shared, as a host address is: edit it, and the next setup sees the edit.
    """
    array = as_array(array)
    return Tensor(TensorDesc(array.dtype, array.shape, format), host=array)


_T = TypeVar("_T", Tensor, MkiTensor)


def copy_tensors(tensors: Iterable[_T]) -> list[_T]:
    """New handles to the same memory, which later edits of the originals do not reach."""
    return [type(t)(t.desc, t.buffer, t.host, t.data_size) for t in tensors]


def rebind_tensors(tensors: Sequence[Tensor], source: Sequence[Tensor]) -> list[Tensor]:
    """The memory and data sizes of `source` under the descriptors of `tensors`.

    The result is as long as `source`; slots beyond `tensors` get a blank descriptor.
    """
    descs = [t.desc for t in tensors] + [_BLANK] * (len(source) - len(tensors))
    return [Tensor(d, t.buffer, t.host, t.data_size) for d, t in zip(descs, source, strict=False)]


def have_descs(tensors: Sequence[Tensor], descs: Sequence[TensorDesc]) -> bool:
    """Whether the tensors have exactly these descriptors, in order."""
    return [t.desc for t in tensors] == list(descs)


@dataclass(eq=False)
class VariantPack:
    """The inputs and outputs of one launch."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs, self.outputs = list(self.inputs), list(self.outputs)

    def copy(self) -> "VariantPack":
        """The snapshot that setup takes; see `copy_tensors`."""
        return VariantPack(copy_tensors(self.inputs), copy_tensors(self.outputs))

    def rebind(self, source: "VariantPack") -> "VariantPack":
        """What execute launches: these descriptors on the memory of `source`."""
        return VariantPack(
            rebind_tensors(self.inputs, source.inputs), rebind_tensors(self.outputs, source.outputs)
        )

    def same_input_descs(self, other: "VariantPack") -> bool:
        """The key of the setup cache."""
        return have_descs(self.inputs, [t.desc for t in other.inputs])

    def same_descs(self, other: "VariantPack") -> bool:
        return self.same_input_descs(other) and have_descs(
            self.outputs, [t.desc for t in other.outputs]
        )

    def same_addresses(self, other: "VariantPack") -> bool:
        """Whether every slot has the same device buffer. Host arrays play no part."""
        return self._buffers() == other._buffers()

    def _buffers(self) -> list[list[Buffer | None]]:
        return [[t.buffer for t in side] for side in (self.inputs, self.outputs)]
