"""A kernel in Triton's IR, as a tree of operations with every call inlined."""

import math
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

INLINED = "inlined"
"""The name of an operation that holds the blocks of a function with an early `return`."""


class Type(NamedTuple):
    shape: tuple[int, ...]
    """Empty for a scalar."""
    element: str
    """As MLIR spells it, such as `i1`, `bf16` or `f8E5M2`, but `*f32` for a pointer."""

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith("*")

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("f", "bf"))

    @property
    def itemsize(self) -> int:
        """Of one lane in memory, where a boolean takes a byte."""
        return 8 if self.is_pointer else -(-int(re.findall(r"\d+", self.element)[0]) // 8)


@dataclass(eq=False)
class Value:
    type: Type


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    ops: list["Op"] = field(default_factory=list, repr=False)
    """The last one leaves the block."""


Region = list[Block]
"""Its blocks that can be reached, each after one that leads to it."""


@dataclass(eq=False)
class Op:
    name: str
    """With its dialect, such as `tt.load`."""
    operands: list[Value]
    results: list[Value]
    place: str
    """The file and line in the user's code."""
    attributes: str = ""
    regions: list[Region] = field(default_factory=list)
    targets: list[Block] = field(default_factory=list)
    """Where a branch goes."""

    def attribute(self, name: str, default: str = "") -> str:
        """Its text, without a type or quotes."""
        for key, text in re.findall(r'([\w.]+) = (@?"[^"]*"|\w+<[^>]*>|[^ ,}]+)', self.attributes):
            if key == name:
                return unquoted(text.removeprefix("@"))
        return default

    def numbers(self, name: str) -> list[int]:
        """The items of an attribute that is an array."""
        return [int(each) for each in re.findall(r"-?\d+", self.attribute(name).partition(":")[2])]

    def walk(self) -> Iterator["Op"]:
        """Itself and all that is inside it, in the order of the source."""
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()

    @property
    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region]


def unquoted(text: str) -> str:
    """MLIR writes a byte that is not plain ASCII as a backslash and two hexadecimal digits."""
    escaped = text.strip('"').replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%")
    return urllib.parse.unquote(escaped)
