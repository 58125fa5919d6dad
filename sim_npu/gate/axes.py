"""Shapes as patterns of named axes, such as `"tokens heads 512"`.

| Axis | Stands for |
|---|---|
| `512`, `*` | that extent, and any extent |
| `heads` | the extent that it has where it first appears |
| `2*width`, `experts+1` | arithmetic without spaces; one name in it may be new |
| `...`, `*tail` | any number of axes, the same ones wherever it appears; one may be new |

`a | b` allows either pattern. Only arithmetic and comparison touch a size, so it may be symbolic.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sim_npu.tensor import DType, Format, TensorDesc, nz_strip

Sizes = dict[str, Any]
"""Extents by name. A run of axes is a tuple, under `"..."` or its name without the star."""


def dim(tensor: TensorDesc | None, axis: int) -> int:
    """An extent, or 0 beyond the rank: some rules read one before the rank is checked."""
    return tensor.shape[axis] if tensor and -tensor.rank <= axis < tensor.rank else 0


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether `shape` has the same rank, and the same extents or 1."""
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


_FUNCTIONS = (math.prod, min, max, len, all, sum, abs, sorted, list, range)
_BUILT_IN: dict[str, Any] = {f.__name__: f for f in (*_FUNCTIONS, dim, nz_strip, broadcasts)}
_BUILT_IN |= DType.__members__
_BUILT_IN["FRACTAL_NZ"] = Format.FRACTAL_NZ


class Formula:
    """An expression of named sizes in Python's syntax, where `/` divides and rounds down."""

    def __init__(self, text: str) -> None:
        self.text = text
        tree = ast.parse(text.replace("//", "/").replace("/", "//"), mode="eval")
        found = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        self.names = tuple(dict.fromkeys(name for name in found if name not in _BUILT_IN))
        self._code = compile(tree, text, "eval")

    def __call__(self, sizes: Mapping[str, Any]) -> Any:
        return eval(self._code, {"__builtins__": _BUILT_IN}, sizes)

    def solve(self, extent: Any, sizes: Sizes) -> None:
        """Binds the one name that is new, if any, so that a linear formula comes to `extent`."""
        new = [name for name in self.names if name not in sizes]
        if new == [self.text]:
            sizes[self.text] = extent
        elif len(new) == 1:
            offset, next_up = (self(sizes | {new[0]: value}) for value in (0, 1))
            sizes[new[0]] = (extent - offset) // (next_up - offset or 1)


formula = functools.cache(Formula)


def run_name(axis: str) -> str | None:
    """The name of a run of axes, or `None` for a single axis."""
    return axis.removeprefix("*") if axis == "..." or (axis[0] == "*" and axis != "*") else None


class Pattern:
    def __init__(self, text: str) -> None:
        self.options = tuple(tuple(option.split()) for option in text.split("|"))

    def bind(
        self,
        shape: Sequence[Any],
        sizes: Sizes,
        fits: Callable[[list[Any]], bool] | None = None,
    ) -> bool:
        """Adds the new axes of the first option that `shape` fits to `sizes`, if there is one.

        `fits` gets the extents that an option calls for, with `None` for any.
        """
        for axes in self.options:
            trial = dict(sizes)
            wanted = _match(axes, shape, trial)
            if wanted is not None and (fits(wanted) if fits else _equal(wanted, shape)):
                sizes.update(trial)
                return True
        return False

    def shape(self, sizes: Sizes) -> tuple[Any, ...]:
        """The first option's extents, all of which must be known."""
        runs = (
            sizes[name] if (name := run_name(axis)) else [formula(axis)(sizes)]
            for axis in self.options[0]
        )
        return tuple(extent for run in runs for extent in run)

    def follows_from(self, sizes: Sizes) -> bool:
        """Whether these are enough for `shape`."""
        return all(_value(axis, sizes) is not None for axis in self.options[0])

    def spell(self, sizes: Mapping[str, Any]) -> str:
        """For messages: `[tokens=3, heads, 512]`."""
        spelled = (", ".join(_spell(axis, sizes) for axis in axes) for axes in self.options)
        return " or ".join(f"[{each}]" for each in spelled)


pattern = functools.cache(Pattern)


def _match(axes: Sequence[str], shape: Sequence[Any], sizes: Sizes) -> list[Any] | None:
    names = [run_name(axis) for axis in axes]
    spare = len(shape) - sum(len(sizes.get(name, ())) if name else 1 for name in names)
    if spare < 0 or (spare and all(name is None or name in sizes for name in names)):
        return None
    wanted: list[Any] = []
    for axis, name in zip(axes, names, strict=True):
        at = len(wanted)
        if name:
            wanted += sizes.setdefault(name, tuple(shape[at : at + spare]))
        elif axis == "*":
            wanted.append(None)
        else:
            formula(axis).solve(shape[at], sizes)
            wanted.append(_value(axis, sizes))
    return wanted


def _equal(wanted: Sequence[Any], shape: Sequence[Any]) -> bool:
    return all(want is None or want == got for want, got in zip(wanted, shape, strict=True))


def _value(axis: str, sizes: Mapping[str, Any]) -> Any:
    if name := run_name(axis):
        return list(sizes[name]) if name in sizes else None
    known = axis != "*" and all(name in sizes for name in formula(axis).names)
    return formula(axis)(sizes) if known else None


def _spell(axis: str, sizes: Mapping[str, Any]) -> str:
    value = _value(axis, sizes)
    return axis if value is None or axis == str(value) else f"{axis}={value}"
