"""Rules that ATB's operators which fill and read a pair of paged caches have in common."""

from collections.abc import Iterator, Sequence
from typing import Any

from sim_npu.ops.define import Require

CACHES = ("keyCache", "valueCache")


def each(name: str, slots: Sequence[str], condition: str, fix: str, **how: Any) -> list[Require]:
    """The same requirement of several slots, with `{0}` standing for the slot."""
    return [Require(name, condition.format(slot), fix, **how) for slot in slots]


def nz_block_size() -> Iterator[Require]:
    fix = "An NZ cache is [blocks, strips, block size, strip width]; see cache_to_nz."
    yield Require("block-size", "dim(valueCache, 2) == dim(keyCache, 2)", fix)
    yield Require("block-size", "dim(keyCache, 2) % 16 == 0 < dim(keyCache, 2)", fix)


def nz_strips() -> list[Require]:
    fix = "Strips are 32 bytes. Take the shape from nz_shape, or convert it with cache_to_nz."
    return each("strip", CACHES, "dim({0}, 3) == nz_strip({0}.dtype)", fix)
