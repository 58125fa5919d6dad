"""Turns a kernel's source into a Python function that means what the compiler takes it to mean.

The interpreter runs Python's own `and`, `or`, `not`, `min`, `max` and `range`. To the compiler the
first five work on each lane of a block, and a loop's counter is a tensor.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from sim_npu.torch_backend.triton.arithmetic import tensor
from sim_npu.torch_backend.triton.speed import remembering

_semantic = interpreter.interpreter_semantic
_counter = remembering(tensor)


def _logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts the evaluation short."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value if value.dtype.is_bool() else value != 0)
        elif bool(value) == is_or:
            return value
    combine = _semantic.logical_or if is_or else _semantic.logical_and
    return functools.reduce(combine, tensors) if tensors else value


def _not(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _lanewise(python: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, name), values)
        return python(*values)

    return extreme


def _iterate(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    values = function(*args, **kwargs)
    if function is not builtins.range and function is not tl.range:
        return values
    return _counters(values, [*args, kwargs.get("step")])


def _counters(values: range, bounds: list[Any]) -> Iterator[tl.tensor]:
    dtypes = [bound.dtype for bound in bounds if isinstance(bound, tl.tensor)]
    wide = builtins.max(abs(values.start), abs(values.stop)) >= 2**31
    dtype = functools.reduce(_semantic.integer_promote_impl, dtypes, tl.int64 if wide else tl.int32)
    return (_counter(value, dtype) for value in values)


_HELPERS = {
    "interpreter_semantic": _semantic,
    "_InterpreterComparison": getattr(interpreter, "_InterpreterComparison", None),
    "_sim_npu_logical": _logical,
    "_sim_npu_not": _not,
    "_sim_npu_iterate": _iterate,
    "min": _lanewise(min, "minimum"),
    "max": _lanewise(max, "maximum"),
}


def _call(helper: str, like: ast.AST, *args: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), list(args), []), like)


class _Transformer(interpreter.ASTTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call("_sim_npu_logical", node, ast.Constant(isinstance(node.op, ast.Or)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_sim_npu_not", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(call := node.iter, ast.Call):
            node.iter = _call("_sim_npu_iterate", call, call.func, *call.args)
            node.iter.keywords = call.keywords
        return node


@functools.cache
def interpreted(function: Any) -> Callable[..., Any]:
    """It keeps the function's globals, file and line numbers. Helpers come in as a closure."""
    lines, first = inspect.getsourcelines(function)
    indented = lines[0][0].isspace()  # Dedenting would fail on a comment at the margin.
    module: Any = ast.parse("if True:\n" * indented + "".join(lines))
    definition = module.body[0].body[0] if indented else module.body[0]
    ast.increment_lineno(definition, first - 1 - indented)
    parameters = definition.args
    definition.decorator_list, definition.returns, parameters.defaults = [], None, []
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None

    scope = {name: each for name, each in _HELPERS.items() if name not in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope |= {name: cell.cell_contents for name, cell in cells}
    definition.name = "_sim_npu_kernel"  # Or it would hide the global of its own name.
    outer: Any = ast.parse(f"def make({', '.join(scope)}): return {definition.name}")
    outer.body[0].body.insert(0, _Transformer().visit(definition))
    made: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(outer), function.__code__.co_filename, "exec")
    exec(code, function.__globals__, made)
    result = made["make"](**scope)
    result.__code__ = result.__code__.replace(co_name=function.__name__)
    result.__qualname__ = function.__qualname__
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result
