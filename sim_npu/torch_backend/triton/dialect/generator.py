"""How Triton-Ascend reads a kernel's Python."""

import ast
import copy
from collections.abc import Callable
from typing import Any

import triton.language as tl

from sim_npu.torch_backend.triton.dialect import names
from sim_npu.torch_backend.triton.dialect.block_pointers import Window
from sim_npu.torch_backend.triton.dialect.carries import CarryingGenerator
from sim_npu.torch_backend.triton.dialect.semantic import Semantic, plain


class Adjusted(ast.expr):
    """An expression whose value passes through a function before Triton sees it."""

    def __init__(self, inner: ast.expr, adjust: Callable[[Any], Any]) -> None:
        self.inner, self.adjust = inner, adjust
        ast.copy_location(self, inner)


def _changed(node: Any, **fields: Any) -> Any:
    """A copy, since the body of a loop is read more than once."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _leading(target: ast.expr, value: Any) -> Any:
    """As many of a tuple's values as there are names to take them."""
    if not isinstance(target, ast.Tuple) or not isinstance(value, tl.tuple):
        return value
    values = [*map(_leading, target.elts, value.values)]
    return tl.tuple([tl.constexpr(None) if each is None else each for each in values])


def _scalar(value: Any) -> Any:
    if isinstance(value, tl.tensor) and value.type.is_block():
        raise TypeError(f"Expected a scalar, got a block of type {value.type}.")
    return value


class Generator(CarryingGenerator):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not self.is_gluon:
            self.semantic = Semantic(self)

    def call_Function(self, node: ast.AST, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        """Goes by the function and not its name, so that `exp = tl.exp` works as well."""
        function = getattr(fn, "__func__", fn)
        if ours := names.SUBSTITUTES.get(id(function)):
            fn, args = ours, args if function is fn else [fn.__self__, *args]
        return super().call_Function(node, fn, args, kws)

    def _is_constexpr_global(self, name: str) -> bool:
        """Releases that are built on Triton 3.2 take `SIZE: tl.constexpr = 8` for one too."""
        annotation = self.gscope.get("__annotations__", {}).get(name)
        return "constexpr" in str(annotation) or super()._is_constexpr_global(name)

    def visit_Adjusted(self, node: Adjusted) -> Any:
        return node.adjust(self.visit(node.inner))

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Tuple):
            node = _changed(node, value=Adjusted(node.value, lambda x: _leading(target, x)))
        super().visit_Assign(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        """A number that a function returns has the methods of a tensor."""

        def typed(value: Any) -> Any:
            is_number = isinstance(plain(value), int | float) and hasattr(tl.tensor, node.attr)
            return self.semantic.to_tensor(value) if is_number else value

        if isinstance(node.value, ast.Call):
            return super().visit_Attribute(_changed(node, value=Adjusted(node.value, typed)))
        return super().visit_Attribute(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            raise self._unsupported(node, "Comparisons cannot be chained. Join them with &.")
        return super().visit_Compare(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return super().visit_IfExp(_changed(node, test=Adjusted(node.test, _scalar)))

    def visit_While(self, node: ast.While) -> None:
        def truth(value: Any) -> Any:
            if isinstance(value, tl.condition):
                value = value.condition
            return self.semantic.truth(value) if isinstance(_scalar(value), tl.tensor) else value

        super().visit_While(_changed(node, test=Adjusted(node.test, truth)))

    def visit_For(self, node: ast.For) -> None:
        if isinstance(call := node.iter, ast.Call):
            call = _changed(call, args=[Adjusted(each, _scalar) for each in call.args])
            if self.visit(call.func) is names.PARALLEL:
                call.func = Adjusted(call.func, lambda _: tl.range)
                call.keywords = [each for each in call.keywords if each.arg != "bind_sub_block"]
        super().visit_For(_changed(node, iter=call))

    def _verify_loop_carried_variable(self, name: str, after: Any, before: Any) -> None:
        super()._verify_loop_carried_variable(name, after, before)
        if isinstance(before, Window) and after.type != before.type:
            raise TypeError(f"The loop changes {name} from {before.type} to {after.type}.")
