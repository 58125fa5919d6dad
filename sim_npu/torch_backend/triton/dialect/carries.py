"""Carries from round to round the variables that Triton's front end overlooks.

Triton reads a loop's body once, and carries the variables that end it with another value. If `a`
and `b` start as one value, `a = b` seems to change nothing, although `b` changes. Here `a` is
carried too, and its first value passes through the operation `lost a`, for the limits to report.
"""

import ast
from collections.abc import Callable, Collection
from typing import Any

from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir

_Carries = tuple[list[str], list[ir.value], list[Any]]
"""The variables' names, the parts of their first values, and their types."""


def _assigned(loop: ast.AST) -> set[str]:
    names = (each for each in ast.walk(loop) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}


def _replaced(value: Any, replace: Callable[[ir.value], ir.value]) -> Any:
    """A tuple or a block pointer has several parts."""
    return value.type._unflatten_ir([*map(replace, flatten_values_to_ir([value]))], 0)[0]


class CarryingGenerator(CodeGenerator):
    _as_on_device = False
    """While this is set, inner loops overlook what they do on the device."""

    def _find_carries(
        self, node: ast.AST, liveins: dict[str, Any], ignore: Collection[str] = ()
    ) -> _Carries:
        if self._as_on_device:
            return super()._find_carries(node, liveins, ignore)
        self._as_on_device = True
        carried = self._changing(node, liveins, ignore)
        self._as_on_device = False

        first = {name: liveins[name] for name in carried}
        suspects = _assigned(node).intersection(liveins).difference(ignore)
        while suspects := suspects.difference(first):
            later = {name: self._unknown(value) for name, value in first.items()}
            changing = self._changing(node, liveins | later, ignore)
            if not (lost := [name for name in changing if name in suspects]):
                break
            first |= {name: self._marked(name, liveins[name]) for name in lost}
        self.lscope = liveins.copy()
        return [*first], flatten_values_to_ir(first.values()), [x.type for x in first.values()]

    def _changing(self, loop: ast.AST, scope: dict[str, Any], ignore: Collection[str]) -> list[str]:
        """The variables that one round changes, if it starts from this scope."""
        place = self._get_insertion_point_and_loc()
        self.lscope = scope.copy()
        names, _, _ = super()._find_carries(loop, scope, ignore)
        self._set_insertion_point_and_loc(*place)
        return names

    def _unknown(self, value: Any) -> Any:
        return _replaced(value, lambda part: self.builder.create_poison(part.get_type()))

    def _marked(self, name: str, value: Any) -> Any:
        create, symbol = self.builder.create_extern_elementwise, f"lost {name}"
        return _replaced(value, lambda part: create("", "", symbol, [part], part.get_type(), True))
