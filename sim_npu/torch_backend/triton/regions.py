"""The memory that a kernel can reach: its arguments, and any tensor whose address it makes."""

from typing import Any

import torch

from sim_npu.device.memory.allocator import block_size
from sim_npu.tensor import Format
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.tensors.addresses import Place
from sim_npu.torch_backend.triton.compiler.shared import Entry

_BY_ADDRESS = "a tensor that it reaches by address"


class Region:
    """A tensor's whole storage. It keeps the bytes alive, but not the caller's claim on them."""

    def __init__(self, name: str, start: int, nbytes: int, owner: Any, *, tiled: bool) -> None:
        self.start, self.nbytes = start, nbytes
        self.names = [name]
        """Of all the arguments that lie in it."""
        self.limit = start + (nbytes and block_size(nbytes))
        """Where the allocator's padding ends."""
        self.tiled = tiled
        self.buffer = owner if isinstance(owner, BorrowedBuffer) else None
        self.storage = None if self.buffer else owner
        """It has this instead if it is on the host, or empty."""
        self.users: list[torch.Tensor | None] = []
        """The caller's own objects for host memory."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Region":
        storage = tensor.untyped_storage()
        held = None if tensor.is_cpu else memory.allocation(tensor)
        owner = held.buffer if held else storage
        return cls(name, storage.data_ptr(), storage.nbytes(), owner, tiled=_is_tiled(held))

    @classmethod
    def at(cls, place: Place) -> "Region":
        holder = place.owner.holder if isinstance(place.owner, BorrowedBuffer) else None
        return cls(_BY_ADDRESS, *place, tiled=_is_tiled(holder and holder()))

    def name(self, conjunction: str = "or") -> str:
        *others, last = dict.fromkeys(self.names)
        return f"{', '.join(others)} {conjunction} {last}" if others else last

    def entry(self) -> Entry:
        """It holds for as long as the shadow is left alone."""
        entry = Entry(self.start, self.start + self.nbytes, self.limit)
        if self.buffer and self.buffer.shadow.may_hold & Mark.POISON:
            span, marks, rows, grain, detail = self.buffer.shadow.tables()
            entry.span, entry.marks, entry.grain = span, marks.ctypes.data, grain
            if rows is not None and detail is not None:
                entry.rows, entry.detail = rows.ctypes.data, detail.ctypes.data
        return entry


def _is_tiled(held: object) -> bool:
    return isinstance(held, memory.Allocation) and held.format is Format.FRACTAL_NZ
