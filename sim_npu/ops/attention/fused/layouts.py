"""Layout names, and the way between each layout and `[tokens, heads, width]`."""

import math
from functools import cached_property
from typing import NamedTuple

from sim_npu.ops.define.params import Choice
from sim_npu.tensor.buffer import Data


class Layout(Choice):
    """The query's axes and, after `_`, the output's.

    B is the batch, S the sequence, T packed tokens, N heads, D width, and H is N and D merged.
    """

    BSH = 0
    BSND = 1
    BNSD = 2
    TND = 3
    NTD = 4
    BSH_NBSD = 5
    BSND_NBSD = 6
    BNSD_NBSD = 7
    TND_NTD = 8
    NTD_TND = 9
    BSH_BNSD = 10
    BSND_BNSD = 11
    BNSD_BSND = 12
    NSD = 13

    @cached_property
    def axes(self) -> str:
        return self.name.partition("_")[0]

    @cached_property
    def out_axes(self) -> str:
        return self.name.rpartition("_")[2]

    @cached_property
    def lse_axes(self) -> str:
        return "TND" if self.packed else "BNSD"

    @cached_property
    def packed(self) -> bool:
        return "T" in self.name


class Extents(NamedTuple):
    """A tensor's sizes in any layout. Packed tokens are one batch, and a cache's pages are many."""

    batch: int
    rows: int
    heads: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: str, heads: int) -> "Extents":
        """`heads` serves only to split a merged axis; if it cannot, they come out as 0."""
        size = dict(zip(axes.replace("T", "S"), shape, strict=True))
        if "H" in size:
            size["N"], size["D"] = (0, 0) if size["H"] % heads else (heads, size["H"] // heads)
        return cls(size.get("B", 1), size["S"], size["N"], size["D"] * size.get("c", 1))

    def shape(self, axes: str) -> tuple[int, ...]:
        size = dict(zip("BSND", self, strict=True), T=self.rows, H=self.heads * self.width)
        return tuple(size[axis] for axis in axes)


CACHE_AXES = {3: "BSH", 4: "BNSD", 5: "BNDSc"}
"""A paged cache goes by its rank. The last is NZ, whose width is cut into strips of c."""


def to_tokens(array: Data, axes: str, heads: int) -> Data:
    """`[tokens, heads, width]`, request by request. It is a view where the strides allow."""
    array = array.transpose([axes.index(axis) for axis in "BSTHNDc" if axis in axes])
    if "H" in axes:
        return array.reshape(-1, heads, array.shape[-1] // heads)
    return array.reshape(-1, heads, math.prod(array.shape[-2 if "c" in axes else -1 :]))


def from_tokens(array: Data, axes: str, batch: int) -> Data:
    """The inverse of `to_tokens` for a query's or an output's axes, as a view."""
    if "T" in axes:
        return array.transpose(["TND".index(axis) for axis in axes])
    array = array.reshape(batch, -1, *array.shape[1:])
    if "H" in axes:
        return array.reshape(*array.shape[:2], -1).swapaxes(0, axes.index("B"))
    return array.transpose(["BSND".index(axis) for axis in axes])
