"""One call that checks an implementation of paged MLA decode on awkward lengths and layouts."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sim_npu.ops.define import samples
from sim_npu.ops.widths import LATENT, ROPE
from sim_npu.tensor import DType, cache_to_nz
from sim_npu.testing import causes
from sim_npu.testing.causes import Problem
from sim_npu.testing.comparison import Comparison, compare
from sim_npu.testing.inputs import to_numpy

_TOLERANCES = {DType.FLOAT16: 2**-7, DType.BF16: 2**-6, DType.FLOAT: 2**-14}
_REPORTED = 6
_LARGE = 110
"""A score whose exponential overflows float32, and whose negative gives 0."""


class _Case(NamedTuple):
    name: str
    lengths: tuple[int, ...]
    scale: float = 192**-0.5
    shared_blocks: int = 0
    table_width: int | None = None
    offset: float = 0
    """Added to every score of even heads, and taken from those of odd heads."""


_CASES = (
    _Case("one key", (1,)),
    _Case("page edges", (127, 128, 129)),
    _Case("long", (701,), scale=0.1352),
    _Case("ragged", (2, 1153, 17, 256, 385)),
    _Case("shared pages", (300, 256, 130), scale=0.1147, shared_blocks=2),
    _Case("wide table", (129, 5), table_width=19),
    _Case("large scores", (150,), offset=_LARGE),
    _Case("very long", (4099, 32900)),
)


def check_mla(
    fn: Callable[..., Any],
    *,
    dtypes: Any = ("float16", "bfloat16"),
    heads: int | Iterable[int] = 16,
    layouts: str | Iterable[str] = "nd",
    tokens: int | Iterable[int] = 1,
    lse: bool = False,
    nan_rows: bool = True,
    negative_entries: bool = True,
    tolerance: float | None = None,
    seed: int = 0,
    lengths: Sequence[int] | None = None,
    block_size: int = 128,
) -> list[Comparison]:
    """Checks `fn(q, q_rope, kv, kv_rope, block_table, lengths, scale=...)` against float64.

    `fn` is called as `kernels.mla_decode` is, on NumPy arrays: queries [B, H, 512] and [B, H, 64],
    caches [N, S, 1, 512] and [N, S, 1, 64] in shuffled pages, and int32 [B, M] and [B]. It
    returns [B, H, 512] as any kind of array. Every case runs for each combination of the first
    four options, which take one value or several.

    Args:
        dtypes: of queries and caches: float16, bfloat16 or float32.
        heads: query heads.
        layouts: "nd" or "nz". For NZ caches, `fn` also gets `layout="nz"`.
        tokens: new tokens in each sequence. Above 1, queries and output are [B, G, H, width], and
            `lengths` is [B, G]: how many keys each token sees.
        lse: pass `return_lse=True`, and expect the pair of the output and its log-sum-exp.
        nan_rows: whether unused cache rows hold NaN. If not, they hold large finite values.
        negative_entries: whether unused table entries hold -1. If not, they name an unused page.
        tolerance: as in `assert_close`; by default, that of the inputs' dtype.
        seed: of the inputs.
        lengths: those of one batch, in place of the built-in ones, which reach 32900.
        block_size: S, the tokens in a page.

    Returns:
        A comparison for each case and output.

    Raises:
        AssertionError: naming the cases that failed, the worst element of each, and any usual
            mistake that explains them. An exception from `fn` passes through, with a note that
            names the case.
    """
    __tracebackhide__ = True
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance must be finite and not negative, got {tolerance}.")
    if not isinstance(block_size, int) or block_size < 1:
        raise ValueError(f"block_size must be a whole number from 1, got {block_size!r}.")
    results, failures, cause = [], [], None
    runs = _runs(dtypes, heads, layouts, tokens, _cases(lengths, block_size))
    for dtype, count, layout, group, case in runs:
        case = case._replace(lengths=tuple(max(length, group) for length in case.lengths))
        label = (
            f"{case.name} (lengths {list(case.lengths)}, {dtype.numpy}, {count} heads, {layout}"
            + (f", {group} tokens)" if group > 1 else ")")
        )
        rng = np.random.default_rng([seed, *case.lengths])
        problem = _problem(rng, case, dtype.numpy, count, group, block_size)
        expected = problem.solution()[: 1 + lse]
        given = problem.tamed(rng, rows=not nan_rows, entries=not negative_entries)
        call = partial(_call, fn, layout, lse, label)
        band = _TOLERANCES[dtype] if tolerance is None else tolerance
        for name, got, want in zip(("output", "lse"), call(given), expected, strict=False):
            results.append(compare(got, want, tolerance=band, name=f"{label}: {name}"))
            if not results[-1].passed:
                failures.append(_describe(results[-1], case, group))
                if name == "output" and not cause and len(failures) <= _REPORTED:
                    cause = causes.find(call, problem.tamed(rng), band, offset=case.offset)
    if failures:
        more = [f"and {len(failures) - _REPORTED} more."] if len(failures) > _REPORTED else []
        title = f"{len(failures)} of {len(results)} comparisons with the float64 reference failed:"
        why = [f"Likely cause: {cause}."] if cause else []
        raise AssertionError("\n  ".join([title, *failures[:_REPORTED], *more, *why]))
    return results


def _call(
    fn: Callable[..., Any], layout: str, lse: bool, label: str, problem: Problem
) -> list[np.ndarray]:
    q, q_rope, kv, kv_rope, table, seen = (array.copy() for array in problem[:6])
    options: dict[str, Any] = {"scale": problem.scale} | ({"return_lse": True} if lse else {})
    if layout == "nz":
        kv, kv_rope, options["layout"] = cache_to_nz(kv), cache_to_nz(kv_rope), layout
    try:
        return _outputs(fn(q, q_rope, kv, kv_rope, table, seen, **options), lse)
    except Exception as error:
        error.add_note(f"In check_mla's case: {label}.")
        raise


def _runs(
    dtypes: Any, heads: Any, layouts: Any, tokens: Any, cases: Sequence[_Case]
) -> Iterable[tuple[DType, int, str, int, _Case]]:
    def each(name: str, given: Any, wanted: str, valid: Callable[[Any], bool]) -> list[Any]:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        values = list(given) if several else [given]
        if not values or not all(map(valid, values)):
            raise ValueError(f"{name} must be one or more of {wanted}, got {given!r}.")
        return values

    def is_count(value: Any) -> bool:
        return isinstance(value, int | np.integer) and 1 <= int(value) <= 256

    floats = each(
        "dtypes", dtypes, "float16, bfloat16, float32", lambda d: DType.of(d) in _TOLERANCES
    )
    return itertools.product(
        map(DType.of, floats),
        each("heads", heads, "1 to 256", is_count),
        each("layouts", layouts, "nd, nz", lambda layout: layout in ("nd", "nz")),
        each("tokens", tokens, "1 to 256", is_count),
        cases,
    )


def _cases(lengths: Sequence[int] | None, block_size: int) -> Sequence[_Case]:
    if lengths is not None:
        own = tuple(samples.lengths_array(lengths, "lengths").tolist())
        return _Case("yours", own), _Case("large scores", own, offset=_LARGE)
    one, edges, *rest = _CASES
    return one, edges._replace(lengths=(block_size - 1, block_size, block_size + 1)), *rest


def _problem(
    rng: np.random.Generator, case: _Case, dtype: np.dtype, heads: int, tokens: int, block_size: int
) -> Problem:
    lengths = np.array(case.lengths, np.int32)
    table, caches = samples.paged_cache(
        rng,
        lengths,
        [(LATENT, dtype), (ROPE, dtype)],
        block_size=block_size,
        table_width=case.table_width
        and max(case.table_width, 2 * int(lengths.max()) // block_size),
        shared_blocks=case.shared_blocks,
    )
    seen: np.ndarray = lengths[:, None] + np.arange(1 - tokens, 1, dtype=np.int32)
    spread = samples.SCORE_SPREAD / case.scale / (LATENT + ROPE) ** 0.5
    queries = [samples.normal(rng, (seen.size, heads, n), dtype, spread) for n in (LATENT, ROPE)]
    samples.emphasise_edges(queries, caches, table.repeat(tokens, 0), seen.ravel(), case.scale)
    if case.offset:  # One rotary channel is the same in every key.
        caches[1][..., -1] = caches[1][..., -1] * 0 + 8
        queries[1][..., -1] = case.offset / case.scale / 8 * (-1) ** np.arange(heads)
    seen = lengths if tokens == 1 else seen
    q, q_rope = (x.reshape(*seen.shape, heads, -1) for x in queries)
    return Problem(q, q_rope, caches[0], caches[1], table, seen, case.scale)


def _outputs(result: Any, lse: bool) -> list[np.ndarray]:
    arrays = result if isinstance(result, tuple) else (result,)
    if len(arrays) != 1 + lse or any(array is None for array in arrays):
        wanted = "the pair (output, lse)" if lse else "one array (for a pair, pass lse=True)"
        got = ", ".join(type(array).__name__ for array in arrays)
        raise AssertionError(f"Expected fn to return {wanted}, got ({got}).")
    return list(map(to_numpy, arrays))


def _describe(result: Comparison, case: _Case, tokens: int) -> str:
    sequence, *rest = result.index
    axes = ("token", "head", "channel") if tokens > 1 else ("head", "channel")
    where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, rest, strict=False))
    hint = ""
    if np.isnan(result.got):
        hint = " Unused rows hold NaN unless nan_rows=False, and 0 * NaN is NaN."
    return (
        f"{result.name} is off by {result.error:.3g} (tolerance {result.tolerance:.3g}) at "
        f"sequence {sequence} (length {case.lengths[sequence]}), {where}: "
        f"got {result.got:.6g}, expected {result.expected:.6g}; "
        f"{result.wrong} of {result.size} are wrong.{hint}"
    )
