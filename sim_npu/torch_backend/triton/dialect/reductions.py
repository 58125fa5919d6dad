"""Reductions and scans."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton.language as tl

from sim_npu.torch_backend.triton.dialect.semantic import Semantic


def _combining(combine: Callable[..., Any]) -> SimpleNamespace:
    """Stands for the generator, of which `tl.reduce` only asks that it call a function."""

    def call(_: None, operands: list[tl.tensor], kwargs: Any) -> Any:
        results = combine(*operands)
        got = [each.type for each in ([results] if isinstance(results, tl.tensor) else results)]
        if got != (wanted := [each.type for each in operands[: len(operands) // 2]]):
            raise TypeError(f"The combining function must return {wanted}, got {got}.")
        return results

    return SimpleNamespace(call_JitFunction=call)


def _reduce(s: Semantic, x: Any, axis: Any, combine: Callable[..., Any], keep_dims: bool) -> Any:
    return tl.reduce(x, axis, None, keep_dims, _semantic=s, _generator=_combining(combine))


def _scan(s: Semantic, x: Any, axis: int, combine: Callable[..., Any], reverse: bool) -> Any:
    return tl.associative_scan(x, axis, None, reverse, _semantic=s, _generator=_combining(combine))


def _calling(s: Semantic, function: Any) -> Callable[..., Any]:
    return lambda *operands: s.generator.call_JitFunction(function, [*operands], {})


def reduce(s: Semantic, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    return _reduce(s, input, axis, _calling(s, combine_fn), keep_dims)


def associative_scan(
    s: Semantic, input: Any, axis: int, combine_fn: Any, reverse: bool = False
) -> Any:
    return _scan(s, input, axis, _calling(s, combine_fn), reverse)


def _summand(s: Semantic, x: tl.tensor, dtype: tl.dtype | None) -> tl.tensor:
    if dtype is None and x.dtype.is_int() and x.dtype.int_bitwidth < 32:
        dtype = tl.int32 if x.dtype.is_int_signed() else tl.uint32
    return x if dtype is None else s.cast(x, dtype)


def total(
    s: Semantic, input: tl.tensor, axis: Any = None, keep_dims: bool = False, dtype: Any = None
) -> tl.tensor:
    return _reduce(s, _summand(s, input, dtype), axis, lambda a, b: s.add(a, b, False), keep_dims)


def cumsum(
    s: Semantic, input: tl.tensor, axis: int = 0, reverse: bool = False, dtype: Any = None
) -> tl.tensor:
    """Booleans stay as they are, for the limits to refuse as the device's compiler does."""
    x = input if input.dtype.is_bool() and dtype is None else _summand(s, s.promoted(input), dtype)
    return _scan(s, x, axis, lambda a, b: s.add(a, b, False), reverse)


def cumprod(
    s: Semantic, input: tl.tensor, axis: int = 0, reverse: bool = False, dtype: Any = None
) -> tl.tensor:
    x = s.promoted(input) if dtype is None else s.cast(input, dtype)
    return s.cast(_scan(s, s.widened(x), axis, lambda a, b: s.mul(a, b, False), reverse), x.dtype)


def extreme(upstream: Any, pick: Callable[..., tl.tensor]) -> Callable[..., Any]:
    """`tl.max` or `tl.min`, from Triton's function and the one that picks between two values."""

    def call(
        s: Semantic,
        input: tl.tensor,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
        propagate_nan: Any = False,
    ) -> Any:
        if return_indices:
            options = axis, True, return_indices_tie_break_left, keep_dims
            return _calling(s, upstream)(s.promoted(input), *map(tl.constexpr, options))
        if not isinstance(propagate_nan, tl.PropagateNan):
            propagate_nan = tl.PropagateNan.ALL if propagate_nan else tl.PropagateNan.NONE
        x = s.widened(input)
        return _reduce(s, x, axis, lambda a, b: pick(s, a, b, propagate_nan), keep_dims)

    return call
