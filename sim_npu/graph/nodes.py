"""The parts of a graph: declared inputs, views of tensors, nodes, and how they are joined."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from sim_npu.ops import Operator
from sim_npu.tensor import DType, Format, TensorDesc

Shape = tuple[int, ...]
InferFunction = Callable[[Sequence[TensorDesc]], Sequence[TensorDesc]]
_PRODUCT = re.compile(r"(d[0-7]|[0-9]{1,18})(\*(d[0-7]|[0-9]{1,18}))*")


@dataclass(frozen=True)
class Input:
    """A graph input as it is expected. A dim that is a name, such as `"T"`, is dynamic.

    This serves listings and plans. A launch goes by the descriptors that it is given.
    """

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    format: Format = Format.ND

    def desc(self, sizes: Mapping[str, int]) -> TensorDesc:
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in self.shape]
        return TensorDesc(self.dtype, shape, self.format)


@dataclass(frozen=True)
class Reshape:
    """New dims from old ones, as data, so that it can be saved.

    Each is a number, -1 for whatever is left, or a product such as `"d0*d1"` of old dims.
    """

    dims: tuple[int | str, ...]

    def __post_init__(self) -> None:
        def valid(dim: Any) -> bool:
            return bool(_PRODUCT.fullmatch(dim)) if isinstance(dim, str) else type(dim) is int

        if not all(map(valid, self.dims)) or self.dims.count(-1) > 1:
            raise ValueError(
                'A reshape takes numbers, one -1 and products such as "d0*d1", '
                f"got {list(self.dims)}."
            )

    def __call__(self, old: Shape) -> Shape:
        def factor(text: str) -> int:  # As on the device, a dim beyond the rank reads as 0.
            return (*old, *[0] * 8)[int(text[1])] if text[0] == "d" else int(text)

        new = [d if isinstance(d, int) else math.prod(map(factor, d.split("*"))) for d in self.dims]
        rest = math.prod(old) // (-math.prod(new) or 1)
        return tuple(rest if dim == -1 else dim for dim in new)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.dims))}]"


@dataclass(frozen=True)
class View:
    """How one node sees a tensor: reshaped, then cut to part `index` of `count` along axis 0."""

    tensor: str
    reshape: Callable[[Shape], Sequence[int]] | None = None
    count: int = 1
    index: int = 0


@dataclass(frozen=True)
class Node:
    """An operator, which may be a graph. An input of `None` is an absent optional tensor."""

    operator: Operator
    inputs: tuple[View | None, ...]
    outputs: tuple[str, ...]
    name: str = ""

    @property
    def reads(self) -> list[str]:
        return [view.tensor for view in self.inputs if view is not None]

    def label(self, index: int) -> str:
        """How messages name it."""
        return f"node {index} ({f'{self.name}: ' if self.name else ''}{self.operator.name})"


@dataclass(frozen=True, kw_only=True)
class Structure:
    """A graph as data, which is all that running or analysing it needs."""

    title: str = ""
    inputs: tuple[Input, ...] = ()
    outputs: tuple[str, ...] = ()
    nodes: tuple[Node, ...] = ()
    infer_function: InferFunction | Literal["chunks"] | None = None

    @property
    def name(self) -> str:
        return self.title or "GraphOperation"

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.inputs)

    @cached_property
    def internals(self) -> tuple[str, ...]:
        """In order of first mention."""
        mentioned = (name for node in self.nodes for name in (*node.reads, *node.outputs))
        outer = {*self.input_names, *self.outputs}
        return tuple(name for name in dict.fromkeys(mentioned) if name not in outer)

    @property
    def dynamic_axes(self) -> list[str]:
        return list({d: None for each in self.inputs for d in each.shape if isinstance(d, str)})

    def input_descs(self, /, **sizes: int) -> list[TensorDesc]:
        """The declared inputs, with a size for each dynamic axis."""
        if set(sizes) != set(self.dynamic_axes):
            axes = ", ".join(self.dynamic_axes) or "none"
            raise ValueError(f"Expected a size for each dynamic axis ({axes}), got {sizes}.")
        return [each.desc(sizes) for each in self.inputs]
