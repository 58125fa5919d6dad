"""One call that checks an implementation of paged MLA decode on awkward lengths and layouts."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sim_npu.ops.define.samples import SCORE_SPREAD, normal, paged_cache
from sim_npu.reference.attention import mla as oracle
from sim_npu.tensor import DType, cache_to_nz
from sim_npu.testing.comparison import Comparison, compare
from sim_npu.testing.inputs import to_numpy

_LATENT, _ROPE, _PAGE = 512, 64, 128
_TOLERANCES = {DType.FLOAT16: 2**-7, DType.BF16: 2**-6, DType.FLOAT: 2**-14}
_STALE_SPREAD = 4.0
"""Of finite unused rows: enough for one of them to take over the softmax of some head."""
_REPORTED = 6


class _Case(NamedTuple):
    name: str
    lengths: tuple[int, ...]
    scale: float = 192**-0.5
    shared_blocks: int = 0
    table_width: int | None = None


_CASES = (
    _Case("one key", (1,)),
    _Case("page edges", (127, 128, 129)),
    _Case("long", (701,), scale=0.1352),
    _Case("ragged", (2, 1153, 17, 256, 385)),
    _Case("shared pages", (300, 256, 130), scale=0.1147, shared_blocks=2),
    _Case("wide table", (129, 5), table_width=19),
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
) -> list[Comparison]:
    """Checks `fn(q, q_rope, kv, kv_rope, block_table, lengths, scale=...)` against float64.

    `fn` is called as `kernels.mla_decode` is, on NumPy arrays: queries [B, H, 512] and [B, H, 64],
    caches [N, 128, 1, 512] and [N, 128, 1, 64] in shuffled pages, and int32 [B, M] and [B]. It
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

    Returns:
        A comparison for each case and output.

    Raises:
        AssertionError: naming the cases that failed, and the worst element of each. An exception
            from `fn` passes through, with a note that names the case.
    """
    __tracebackhide__ = True
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance must be finite and not negative, got {tolerance}.")
    results, failures = [], []
    for dtype, count, layout, group, case in _runs(dtypes, heads, layouts, tokens):
        case = case._replace(lengths=tuple(max(length, group) for length in case.lengths))
        label = (
            f"{case.name} (lengths {list(case.lengths)}, {dtype.numpy}, {count} heads, {layout}"
            + (f", {group} tokens)" if group > 1 else ")")
        )
        rng = np.random.default_rng([seed, *case.lengths])
        q, q_rope, kv, kv_rope, table, seen = _inputs(rng, case, dtype.numpy, count, group)
        expected = _expected(q, q_rope, kv, kv_rope, table, seen, case.scale)[: 1 + lse]
        if not negative_entries:
            table[table < 0] = np.setdiff1d(np.arange(len(kv)), table)[0]
        if not nan_rows:
            for cache in (kv, kv_rope):
                unused = np.isnan(cache)
                cache[unused] = normal(rng, (int(unused.sum()),), cache.dtype, _STALE_SPREAD)
        options: dict[str, Any] = {"scale": case.scale} | ({"return_lse": True} if lse else {})
        if layout == "nz":
            kv, kv_rope, options["layout"] = cache_to_nz(kv), cache_to_nz(kv_rope), layout
        band = _TOLERANCES[dtype] if tolerance is None else tolerance
        try:
            outputs = _outputs(fn(q, q_rope, kv, kv_rope, table, seen, **options), lse)
        except Exception as error:
            error.add_note(f"In check_mla's case: {label}.")
            raise
        for name, got, want in zip(("output", "lse"), outputs, expected, strict=False):
            results.append(compare(got, want, tolerance=band, name=f"{label}: {name}"))
            if not results[-1].passed:
                failures.append(_describe(results[-1], case, group))
    if failures:
        more = [f"and {len(failures) - _REPORTED} more."] if len(failures) > _REPORTED else []
        title = f"{len(failures)} of {len(results)} comparisons with the float64 reference failed:"
        raise AssertionError("\n  ".join([title, *failures[:_REPORTED], *more]))
    return results


def _runs(
    dtypes: Any, heads: Any, layouts: Any, tokens: Any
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
        _CASES,
    )


def _inputs(
    rng: np.random.Generator, case: _Case, dtype: np.dtype, heads: int, tokens: int
) -> Sequence[np.ndarray]:
    lengths = np.array(case.lengths, np.int32)
    table, caches = paged_cache(
        rng,
        lengths,
        [(_LATENT, dtype), (_ROPE, dtype)],
        block_size=_PAGE,
        table_width=case.table_width,
        shared_blocks=case.shared_blocks,
    )
    seen: np.ndarray = lengths[:, None] + np.arange(1 - tokens, 1, dtype=np.int32)
    width = _LATENT + _ROPE
    q = normal(rng, (*seen.shape, heads, width), np.float32, SCORE_SPREAD / case.scale / width**0.5)
    # One lost key among hundreds would go unseen, so a head leans on each end of the sequence.
    for head, position in zip(range(heads), (seen - 1, 0 * seen), strict=False):
        pages = np.take_along_axis(table, position // _PAGE, axis=1)
        key = np.concatenate([cache[pages, position % _PAGE, 0] for cache in caches], axis=-1)
        q[:, :, head] += key.astype(np.float32) * (4 * SCORE_SPREAD / case.scale / width)
    if tokens == 1:
        q, seen = q[:, 0], lengths
    return q[..., :_LATENT].astype(dtype), q[..., _LATENT:].astype(dtype), *caches, table, seen


def _expected(
    q: np.ndarray,
    q_rope: np.ndarray,
    kv: np.ndarray,
    kv_rope: np.ndarray,
    table: np.ndarray,
    seen: np.ndarray,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The output and its log-sum-exp, with each token as a sequence of its own."""
    queries, rotary = (x.reshape(seen.size, *x.shape[-2:]) for x in (q, q_rope))
    tables = table.repeat(seen.size // len(table), axis=0)
    out, lse = oracle.paged(queries, rotary, kv, kv_rope, tables, seen.ravel(), scale=scale)
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])


def _outputs(result: Any, lse: bool) -> list[np.ndarray]:
    arrays = result if isinstance(result, tuple) else (result,)
    if len(arrays) != 1 + lse or any(array is None for array in arrays):
        wanted = "the pair (output, lse)" if lse else "one array (for a pair, pass lse=True)"
        got = ", ".join(type(array).__name__ for array in arrays)
        raise AssertionError(f"Expected fn to return {wanted}, got ({got}).")
    # NumPy cannot read a torch tensor that is bfloat16, on a GPU or in a graph.
    return [to_numpy(x.detach().cpu().double() if hasattr(x, "detach") else x) for x in arrays]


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
