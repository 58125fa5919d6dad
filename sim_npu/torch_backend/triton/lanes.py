"""Following poison through a kernel's values, lane by lane, as through PyTorch's operators."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from sim_npu.torch_backend.triton.arithmetic import shape_of, tensor, widened

POISON = "sim_npu.poison"
"""The attribute of a handle that says which lanes are poison, if any is."""
_MOVES = re.compile(
    r"create_(reshape|trans|expand_dims|broadcast|cat|join|split|(un)?splat)|\w+_slice|get_element"
)
_MEMORY = re.compile(r"create_(\w*(load|store)|atomic\w+|descriptor\w+)")

Function = Callable[..., Any]


def _handle(value: Any) -> Any:
    """Values here are handles or tensors."""
    return getattr(value, "handle", value)


def of(value: Any) -> np.ndarray:
    handle = _handle(value)
    return np.broadcast_to(handle.attr.get(POISON, False), handle.data.shape)


def holds(value: Any) -> bool:
    return isinstance(x := _handle(value), TensorHandle) and POISON in x.attr


def mark(value: Any, poison: Any) -> Any:
    if poison is not None and np.any(poison):
        _handle(value).attr[POISON] = poison
    return value


def _settled(name: str, args: Sequence[TensorHandle], result: np.ndarray) -> Any:
    """Where a clean operand decides the result, or bounds it so that it is a valid index."""
    if name in ("create_srem", "create_urem"):
        return ~of(args[1]) & (result >= 0)
    if re.fullmatch("create_(min|max)[su]i", name):
        decides = [x.data == result for x in args]
    elif name == "create_and" and result.dtype != bool:
        decides = [x.data >= 0 for x in args]
    elif name in ("create_and", "create_mul", "create_fmul"):
        decides = [(x.data == 0) & ~np.isnan(widened(result)) for x in args]
    elif name == "create_or" and result.dtype == bool:
        decides = [x.data for x in args]
    else:
        return np.False_
    return (decides[0] & ~of(args[0])) | (decides[1] & ~of(args[1]))


def _computed(name: str, args: Sequence[Any], result: Any) -> Any:
    data = _handle(result).data
    if name == "create_select":
        return np.where(args[0].data, of(args[1]), of(args[2]))
    if name == "create_gather":
        return np.take_along_axis(of(args[0]), args[1].data, args[2]) | of(args[1])
    if name == "create_dot":
        return of(args[0]).any(-1, keepdims=True) | of(args[1]).any(-2, keepdims=True) | of(args[2])
    if name in ("create_dot_scaled", "create_histogram", "sort"):
        return np.True_
    spoiled = functools.reduce(np.logical_or, map(of, filter(holds, args)))
    return spoiled & ~_settled(name, args, data)


def _as_value(value: Any) -> Any:
    """Its poison, in the place of its data."""
    if isinstance(value, TensorHandle):
        return TensorHandle(of(value), tl.int1)
    is_block = isinstance(value, tl.tensor) and value.shape
    return tensor(of(value), tl.int1, shape_of(value)) if is_block else value


def following(function: Function, name: str = "") -> Function:
    """An operation on lanes, which is taken to be element-wise unless `name` is known here."""
    moves = _MOVES.fullmatch(name)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        if not any(map(holds, (*args, *options.values()))) or result is None:
            return result
        if not moves:
            first = name.startswith("create_")  # Such a method is given the builder too.
            values = [*args[first:], *options.values()]
            return mark(result, _computed(name, values, result))
        twin = function(*map(_as_value, args), **{x: _as_value(options[x]) for x in options})
        pairs = zip(result, twin, strict=True) if type(twin) is tuple else [(result, twin)]
        for each, moved in pairs:
            mark(each, _handle(moved).data.astype(bool))
        return result

    return call


def follower(builder: type) -> type:
    """A slower builder, for the rest of a launch that has loaded poison."""
    names = [x for x in dir(builder) if x.startswith("create_") and not _MEMORY.fullmatch(x)]
    return type("Follower", (builder,), {x: following(getattr(builder, x), x) for x in names})


def _along_an_axis(apply: Function) -> Function:
    """Reductions and scans. The position of an extreme is valid whatever the values were."""

    def call(self: Any, values: Any) -> Any:
        results = apply(self, values)
        if not isinstance(values, tuple) or not any(map(holds, values)):
            return results
        poison = functools.reduce(np.logical_or, map(of, values))
        if isinstance(self, interpreter.ScanOps):
            flip = functools.partial(np.flip, axis=self.axis if self.reverse else ())
            poison = flip(np.logical_or.accumulate(flip(poison), self.axis))
        else:
            poison = poison.any(self.axis, keepdims=self.keep_dims)
        finds = getattr(self.combine_fn, "__name__", "").startswith(("_argmax", "_argmin"))
        for each in results[:1] if finds else results:
            mark(each, poison)
        return results

    return call


def install() -> None:
    base = interpreter.ReduceScanOpInterface
    base.apply = _along_an_axis(base.apply)
    tl.tensor.T = property(tl.trans)
