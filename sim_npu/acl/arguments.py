"""ACL's descriptors and data buffers, which travel in separate lists."""

import enum
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from sim_npu import tensor as atb
from sim_npu.tensor import DType, Format, Tensor


class Placement(enum.IntEnum):
    """Where a tensor's data lies."""

    DEVICE = 0
    HOST = 1
    HOST_COMPILE_INDEPENDENT = 2


@dataclass(frozen=True, init=False)
class TensorDesc:
    """An ACL descriptor: `TensorDesc("float16", (2, 64), group="x")`.

    Unlike in ATB, rank 0 is a scalar and a negative dim is dynamic; neither is empty. `group`
    names the variadic input that the tensor belongs to. `TensorDesc()` omits an optional slot.
    """

    dtype: DType
    shape: tuple[int, ...]
    format: Format
    group: str
    constant: bool
    placement: Placement

    def __init__(
        self,
        dtype: Any = -1,
        shape: Iterable[int] = (),
        format: Any = None,
        *,
        group: str = "",
        constant: bool = False,
        placement: int = Placement.DEVICE,
    ) -> None:
        plain = atb.TensorDesc(dtype, shape, format)
        vars(self).update(dtype=plain.dtype, shape=plain.shape, format=plain.format)
        vars(self).update(group=group, constant=constant, placement=Placement(placement))

    @classmethod
    def of(cls, tensor: Tensor, *, group: str = "", constant: bool = False) -> Self:
        """Describes a tensor. One that has only a host buffer is placed on the host."""
        on_host = tensor.buffer is None and tensor.host is not None
        desc, placement = tensor.desc, Placement.HOST if on_host else Placement.DEVICE
        return cls(
            desc.dtype, desc.shape, desc.format, group=group, constant=constant, placement=placement
        )

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_dynamic(self) -> bool:
        return any(dim < 0 for dim in self.shape)

    @property
    def nbytes(self) -> int:
        """The size with ACL's element sizes; 0 while a dim is dynamic."""
        return 0 if self.is_dynamic else math.prod(self.shape) * self.dtype.acl_size

    def to_atb(self) -> atb.TensorDesc:
        """The descriptor that operators see. A scalar becomes `[1]`."""
        scalar = not self.shape and self.dtype is not DType.UNDEFINED
        return atb.TensorDesc(self.dtype, (1,) if scalar else self.shape, self.format)


@dataclass(frozen=True, init=False)
class DataBuffer:
    """An address and a length in bytes: the memory of a tensor, whose descriptor plays no part.

    The length defaults to the tensor's data size. `DataBuffer()` has a null address.
    """

    memory: Tensor
    length: int

    def __init__(self, memory: Tensor | None = None, length: int | None = None) -> None:
        memory = Tensor() if memory is None else memory
        if not isinstance(memory, Tensor):
            got = type(memory).__name__
            raise TypeError(f"Expected a Tensor, got {got}. Wrap arrays with device.tensor.")
        length = memory.data_size if length is None else operator.index(length)
        if length < 0:
            raise ValueError(f"Expected a length of 0 bytes or more, got {length}.")
        vars(self).update(memory=memory, length=length)

    @property
    def address(self) -> int:
        """The device address, or else the host address; 0 is null."""
        if self.memory.buffer is not None:
            return self.memory.buffer.address
        return 0 if self.memory.host is None else self.memory.host.ctypes.data


def describe(
    *tensors: Tensor | Mapping[str, Iterable[Tensor]],
) -> tuple[list[TensorDesc], list[DataBuffer]]:
    """The two lists for these tensors. A mapping names groups: `describe({"x": parts})`."""
    named = [
        (group, tensor)
        for item in tensors
        for group, members in (item if isinstance(item, Mapping) else {"": [item]}).items()
        for tensor in members
    ]
    buffers = [DataBuffer(tensor) for _, tensor in named]
    return [TensorDesc.of(tensor, group=group) for group, tensor in named], buffers
